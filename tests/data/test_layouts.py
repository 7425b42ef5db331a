"""Each layout's row, as the exact tokens that are read and [learnt]."""

from dataclasses import replace
from functools import partial

import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import as_demonstration, as_pair, as_prompt
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model
from tests import tiny

CONFIG = DataConfig(train="rows", max_tokens=30)
ROLES = {"S": ("system", "system"), "U": ("user", "human"), "A": ("assistant", "gpt")}
TEMPLATE = tiny.TEMPLATE.replace("<{{ m.role }}>", "{{ 'l' if m.role == 'system' else '<' + m.role + '>' }}")


def openai(*turns):
    return [{"role": ROLES[turn[0]][0], "content": turn[1:]} for turn in turns]


def sharegpt(*turns):
    return [{"from": ROLES[turn[0]][1], "value": turn[1:]} for turn in turns]


@pytest.fixture
def encoder(llama):
    return PolicyEncoder(Tokenizer(open_model("model.path", str(llama))), TEMPLATE, [tiny.EOS])


def shown(encoder, make, row):
    example = make(Row("rows", 1, row), read_dialogue(row))
    short = {"<user>": "U", "<assistant>": "A", "<end>": ".", "<unk>": "?"}

    def letters(ids):
        return [short.get(token, token) for token in encoder.tokenizer.inner.convert_ids_to_tokens(ids)]

    def completion(sequence):
        start = len(example.ids)
        assert sequence.ids[:start].tolist() == example.ids.tolist() and not sequence.loss_mask[:start].any()
        tokens = zip(letters(sequence.ids[start:]), sequence.loss_mask[start:], strict=True)
        return "".join(f"[{token}]" if is_trained else token for token, is_trained in tokens)

    return "".join(letters(example.ids)) + " / ".join(map(completion, example.sequences)).replace("][", "")


@pytest.mark.parametrize(
    ("row", "prompt", "demonstration"),
    [
        ({"prompt": "a", "completion": "b c"}, "Ua.A", "Ua.A[bc.]"),
        ({"question": "a", "answer": "b", "prompt": None}, "Ua.A", "Ua.A[b.]"),
        ({"instruction": "a", "input": "b", "output": "c", "system": ""}, "Uab.A", "Uab.A[c.]"),
        (
            {"instruction": "a", "output": "b", "system": "c", "history": [["d", "e"]]},
            "lc.Ud.Ae.Ua.A",
            "lc.Ud.A[e.]Ua.A[b.]",
        ),
        (
            {"conversations": sharegpt("Sa", "Ub", "Ac", "Ud", "Ae"), "system": "f"},
            "la.Ub.Ac.Ud.A",
            "la.Ub.A[c.]Ud.A[e.]",
        ),
        ({"prompt": "a", "messages": openai("Ua", "Ab", "Uc", "Ad")}, "Ua.Ab.Uc.A", "Ua.A[b.]Uc.A[d.]"),
        ({"messages": openai("Ua", "Ab", "Uc")}, "Ua.Ab.Uc.A", "Ua.A[b.]"),
        ({"prompt": openai("Ua", "Ab", "Uc"), "completion": openai("Ad")}, "Ua.Ab.Uc.A", "Ua.Ab.Uc.A[d.]"),
        (
            {"messages": [*openai("Ua"), openai("Ab")[0] | {"weight": 0}, *openai("Uc", "Ad")]},
            "Ua.Ab.Uc.A",
            "Ua.Ab.Uc.A[d.]",
        ),
        ({"prompt": "a", "completion": "b <end> c"}, "Ua.A", "Ua.A[b???c.]"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "Ua.A", "Ua.A[b.]"),
        ({"text": "a b <end> c"}, None, "a[b.c.]"),
    ],
)
def test_prompts_and_demonstrations(encoder, row, prompt, demonstration):
    assert shown(encoder, partial(as_demonstration, CONFIG, encoder), row) == demonstration
    if prompt:
        assert shown(encoder, partial(as_prompt, CONFIG, encoder), row) == prompt


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "a", "chosen": "b c", "rejected": "b"}, "Ua.A[bc.] / [b.]"),
        ({"instruction": "a", "input": "", "chosen": "b", "rejected": "c"}, "Ua.A[b.] / [c.]"),
        ({"instruction": "a", "output": ["b", "c"]}, "Ua.A[b.] / [c.]"),
        (
            {"conversations": sharegpt("Ua", "Ab", "Uc"), "chosen": sharegpt("Ad")[0], "rejected": sharegpt("Ae")[0]},
            "Ua.Ab.Uc.A[d.] / [e.]",
        ),
        ({"prompt": openai("Ua"), "chosen": openai("Ab"), "rejected": openai("Ac")}, "Ua.A[b.] / [c.]"),
        ({"chosen": openai("Ua", "Ab", "Uc", "Ad"), "rejected": openai("Ua", "Ae")}, "Ua.A[b.]Uc.A[d.] / [e.]"),
        (
            {
                "prompt": "a",
                "messages": openai("Ua", "Ab"),
                "chosen": openai("Ua", "Ab"),
                "rejected": openai("Ua", "Ac"),
            },
            "Ua.A[b.] / [c.]",
        ),
        ({"chosen": "a b c", "rejected": "a b d e"}, "ab[c.] / [de.]"),
    ],
)
def test_pairs(encoder, row, expected):
    assert shown(encoder, partial(as_pair, CONFIG, encoder), row) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "a[b.]"),
        (TEMPLATE.replace("<end> ", "<end> k "), "Ua.kA[b.]"),  # as a newline follows <|im_end|>
        (TEMPLATE.replace("<end> ", ""), "UaA[b.]"),
    ],
    ids=["raw", "text after the end of a turn", "no end of turn"],
)
def test_a_completion_ends_with_one_stop_token_under_any_template(encoder, template, expected):
    make = partial(as_demonstration, CONFIG, replace(encoder, template=template))
    assert shown(encoder, make, {"prompt": "a", "completion": " b"}) == expected


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "a", "chosen": "b"}, "no `rejected`"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        ({"prompt": "a", "completion": "b"}, "no `chosen` and `rejected`"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "margin": "wide"}, "`margin`"),
        ({"chosen": openai("Ua", "Ab"), "rejected": openai("Uc", "Ab")}, "should start and end with the assistant"),
        ({"chosen": "a", "rejected": "b"}, "it has no `prompt`"),
        ({"prompt": "a", "chosen": "b " * 30, "rejected": "c"}, r"35 tokens is above data.max_tokens \(30\)"),
        ({"instruction": "a", "history": ["b"], "chosen": "b", "rejected": "c"}, "`history`"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "tools": '[{"name": "f"}]'}, "would leave out its tools"),
    ],
)
def test_a_bad_pair_says_why(encoder, row, reason):
    with pytest.raises(InputError, match=reason):
        shown(encoder, partial(as_pair, CONFIG, encoder), row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a"},
        {"instruction": "a", "output": " "},
        {"messages": openai("Ua")},
        {"prompt": "a", "completion": "b", "label": False},
    ],
)
def test_sft_learns_nothing_from_a_row_without_a_good_completion(encoder, row):
    with pytest.raises(InputError, match="no completion to learn"):
        shown(encoder, partial(as_demonstration, CONFIG, encoder), row)


def test_a_template_that_rewrites_earlier_turns_is_not_guessed_at(encoder):
    forgetful = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '' }}")
    make = partial(as_demonstration, CONFIG, replace(encoder, template=forgetful))
    with pytest.raises(InputError, match="would leave out the text of its message 2"):
        shown(encoder, make, {"messages": openai("Ua", "Ab c d", "Ue", "Af")})
