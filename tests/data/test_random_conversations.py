"""Random conversations under the makers' templates: the ids are transformers', and the assistant's are trained.

Every text is a word of its own, so the trained tokens show whose they are.
"""

import json
import random
import re
from itertools import count, groupby

import numpy as np
import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.examples import as_demonstration, as_pair, as_prompt
from jaxrl.data.sources.row import Row
from tests import tiny
from tests.data.real_templates import FORMATS, SPARE

pytestmark = pytest.mark.torch  # TRL, which ships the templates, comes with it

CONFIG = DataConfig(train="rows", max_tokens=10**5, max_prompt_tokens=10**5)
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
FRILLS = ("", "", " ", "\n", "\n\n", "  é中", SPARE, "{{ x }}", '"q"')
THINKING = ("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "glm4moe", "gptoss")  # these read `reasoning_content`
NO_SYSTEM = ("gemma",)


def conversation(rng, name):
    """A row, its messages as transformers takes them, and the words that must and must not be trained."""
    numbers, learnt, unlearnt = count(), [], []

    def word(into):
        into.append(f"w{next(numbers)}z")
        return into[-1]

    def text(into):
        return rng.choice(FRILLS) + word(into) + rng.choice(FRILLS)

    has_system = rng.random() < 0.5 and name not in NO_SYSTEM and not name.startswith("mistral")
    turns = [{"role": "system", "content": text(unlearnt)}] * has_system if has_system else []
    has_tools, rounds = FORMATS[name].has_tools and rng.random() < 0.5, rng.randint(1, 3)
    for number in range(rounds):
        turns.append({"role": "user", "content": text(unlearnt)})
        for _ in range(rng.randint(0, 2) * has_tools):
            function = {"name": word(learnt), "arguments": {"key": word(learnt)}}
            call = {"id": "call12345", "type": "function", "function": function}
            turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
            turns.append({"role": "tool", "content": text(unlearnt), "tool_call_id": call["id"]})
        is_last = number == rounds - 1
        is_learnt = is_last or rng.random() < 0.8
        turn = {"role": "assistant", "content": text(learnt if is_learnt else unlearnt)}
        if name in THINKING and rng.random() < 0.6:
            turn["reasoning_content"] = word(learnt if is_last else unlearnt)
        turns.append(turn if is_learnt else turn | {"weight": 0})
    tools = [
        {"type": "function", "function": {"name": word(unlearnt), "description": "Does.", "parameters": PARAMETERS}}
    ]
    return turns, tools if has_tools else None, learnt, unlearnt


def as_saved(rng, turns, tools):
    """The row as one exporter or another writes it."""
    turns = json.loads(json.dumps(turns))
    for turn in turns:
        for call in turn.get("tool_calls", ()) if rng.random() < 0.5 else ():
            turn["content"], call["function"]["arguments"] = None, json.dumps(call["function"]["arguments"])
        if turn["role"] == "user" and rng.random() < 0.3:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
    return {"messages": turns, "tools": json.dumps(tools) if tools and rng.random() < 0.5 else tools}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seeds", [range(12), tiny.long(range(12, 500))], ids=["few", "many"])
def test_the_ids_are_those_of_transformers_and_the_assistants_are_trained(encoder_with, name, seeds):
    form, encoders = FORMATS[name], [encoder_with(name, is_base) for is_base in (False, True)]
    for seed in seeds:
        rng, encoder = random.Random(f"{name} {seed}"), encoders[seed % 2]
        turns, tools, learnt, unlearnt = conversation(rng, name)
        row, inner = as_saved(rng, turns, tools), encoder.tokenizer.inner
        template = inner.chat_template.replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')
        options = {"tools": tools, "chat_template": template, "return_dict": False, "date_string": "26 Jul 2024"}

        prompt = as_prompt(CONFIG, encoder, Row("rows", seed, row), read_dialogue(row)).ids.tolist()
        assert prompt == inner.apply_chat_template(turns[:-1], add_generation_prompt=True, **options), seed

        ids, loss_mask, *_ = as_demonstration(CONFIG, encoder, Row("rows", seed, row), read_dialogue(row)).sequences[0]
        theirs = inner.apply_chat_template(turns, **options) + [inner.eos_token_id] * (name == "glm4moe")
        assert ids.tolist() == theirs[: len(ids)], seed
        assert inner.decode(theirs[len(ids) :]).replace(inner.eos_token, "").strip() == "", seed

        # As the chosen side of a pair, it has the same ids, and only its last turn is trained.
        pair = row | {"messages": row["messages"][:-1], "chosen": row["messages"][-1], "rejected": "No"}
        chosen = as_pair(CONFIG, encoder, Row("rows", seed, pair), read_dialogue(pair)).sequences[0]
        assert chosen.ids.tolist() == ids.tolist(), seed
        assert chosen.loss_mask.tolist() == np.logical_and.accumulate(loss_mask[::-1])[::-1].tolist(), seed

        pairs = groupby(zip(ids.tolist(), loss_mask, strict=True), lambda pair: pair[1])
        runs = [inner.decode([token for token, _ in run]) for _, run in pairs]
        read, trained = runs[::2], runs[1::2]
        assert len(trained) == sum(turn["role"] == "assistant" and "weight" not in turn for turn in turns), seed
        assert re.findall(r"w\d+z", "".join(trained)) == sorted(learnt, key="".join(trained).find), seed
        assert not any(word in "".join(trained) for word in unlearnt), seed
        for before, turn in zip(read, trained, strict=True):
            # A token that spans the header's last line break and the turn's first is trained.
            starts = (before, before + "\n" * turn.startswith("\n\n"), before + " " * turn.startswith(" "))
            assert any(re.search(f"({form.header})\\Z", start) for start in starts), (seed, before, turn)
            assert turn.endswith(form.ends), (seed, turn)
        assert trained[-1].endswith(form.ends[0]) and ids[-1] in encoder.stop_ids, seed
