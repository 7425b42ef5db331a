import operator
import re
import runpy
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

FOLDER = Path(__file__).parents[2] / "configs" / "calculator"
ARITHMETIC = runpy.run_path(str(FOLDER / "arithmetic.py"))


def test_the_held_out_problems_share_no_name_thing_or_small_number_with_any_others():
    def parts(prompts):
        for prompt in prompts:
            yield from re.findall(r"\b\d\d\b", prompt)
            yield from set(re.findall(r"\w+", prompt)) & {*ARITHMETIC["NAMES"], *ARITHMETIC["THINGS"]}

    held_out = [row["prompt"] for row in ARITHMETIC["held_out_rows"]()]
    seen = [row["prompt"] for row in ARITHMETIC["training_rows"]() + ARITHMETIC["tuning_rows"]()]
    seen += [row["messages"][0]["content"] for row in ARITHMETIC["demonstrations"]()]
    assert len(set(held_out)) == len(held_out) and set(parts(held_out)).isdisjoint(parts(seen))


def test_an_answer_follows_from_the_story_and_not_from_the_distractor():
    meanings = {"others": operator.add, "lost": operator.sub, "rows": operator.mul, "piles": operator.truediv}
    for row in ARITHMETIC["training_rows"]() + ARITHMETIC["held_out_rows"]():
        (story,) = re.findall(r"[^.]*\d{3}[^.]*", row["prompt"])
        (operation,) = (meanings[word] for word in meanings if word in story)
        assert operation(*map(int, re.findall(r"\d+", story))) == int(row["answer"])
        assert len(set(re.findall(r"\d+", row["prompt"]))) == 3


@pytest.mark.parametrize(
    ("expression", "result"),
    [("4821 * 37", "178377"), ("12-30", "-18"), ("0.1 + 0.2", "0.3"), ("84 / 12", "7"), ("10 / -3", "-3.33")],
)
def test_the_calculator_calculates(expression, result):
    assert ARITHMETIC["calculator"](expression) == result


@pytest.mark.parametrize("expression", ["", "12", "2 ** 3", "1 + 2 + 3", "len('a') + 1"])
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ValueError, match="two numbers"):
        ARITHMETIC["calculator"](expression)


def test_the_template_shows_the_tool_its_call_and_the_result():
    row = ARITHMETIC["demonstrations"]()[0]
    a, b = map(int, re.findall(r"\d+", row["messages"][0]["content"]))
    template = (FOLDER / "chat_template.jinja").read_text()
    (text,), _ = render_jinja_template([row["messages"]], tools=row["tools"], chat_template=template)
    assert text == (
        "<|im_start|>system\nTools: calculator(expression)<|im_end|>\n"
        f"<|im_start|>user\nWhat is {a} plus {b}?<|im_end|>\n"
        "<|im_start|>assistant\n<tool_call>\n"
        f'{{"name": "calculator", "arguments": {{"expression": "{a} + {b}"}}}}\n</tool_call><|im_end|>\n'
        f"<|im_start|>tool\n{a + b}<|im_end|>\n"
        f"<|im_start|>assistant\n{a + b}<|im_end|>\n"
    )
