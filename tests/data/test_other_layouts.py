"""Other tools' rows are read as the plain ones that they stand for, and nothing of a row is dropped in silence."""

import json
from datetime import date
from itertools import count

import pyarrow.json
import pyarrow.parquet
import pytest

from jaxrl.config.data import DataConfig, Source
from jaxrl.data.sources.columns import Columns
from jaxrl.data.sources.mixing import open_rows
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError
from tests import tiny
from tests.data.real_templates import chat, read, shown

FUNCTION = {"name": "f", "description": "Does.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "f", "arguments": {"city": "Köln", "days": 2}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
QUESTION, RESULT, ANSWER = (
    {"role": r, "content": x} for r, x in (("user", "Hi"), ("tool", '{"c": 7}'), ("assistant", "Yo"))
)
OTHER = ANSWER | {"content": "No"}


def turn(role, content=None, **keys):
    return {"role": role, "content": content, **keys}


def agent(call, result=RESULT, **columns):
    return {"messages": [QUESTION, *call, result, ANSWER], **(columns or {"tools": TOOLS})}


def calling(*functions, content=""):
    return turn("assistant", content, tool_calls=[{"type": "function", "function": x} for x in functions])


def part(kind, value):
    return {"type": kind, "value": value}


ONE_CALL, TWO_CALLS = agent([calling(CALL)]), agent([calling(CALL, CALL, content="Wait.")])
PAIR = {"prompt": "Hi", "chosen": "Yo", "rejected": "No"}
TWO_ROUNDS = chat("A", "B", "Hi", "Yo", system="Be brief.")
ONLY_THE_LAST = {"prompt": chat("A", "B", "Hi")["messages"], "completion": "Yo"}
ALIKE = {
    "OpenAI's arguments as text": (agent([calling(AS_TEXT, content=None)]), ONE_CALL),
    "OpenAI's older functions": (
        agent([turn("assistant", function_call=AS_TEXT)], RESULT | {"role": "function"}, functions=[FUNCTION]),
        ONE_CALL,
    ),
    "OpenAI's refusal": (chat("Hi", turn("assistant", refusal="Yo")), chat("Hi", "Yo")),
    "OpenAI's pair": (
        {
            "input": {"messages": [QUESTION], "tools": TOOLS},
            "preferred_output": [ANSWER],
            "non_preferred_output": [OTHER],
        },
        PAIR | {"tools": TOOLS},
    ),
    "calls and tools as text": (
        agent([turn("assistant", "", tool_calls=json.dumps([AS_TEXT]))], tools=[json.dumps(TOOLS[0])]),
        ONE_CALL,
    ),
    "a result as an object": (agent([calling(CALL)], turn("tool", {"c": 7})), ONE_CALL),
    "a result as a list of texts": (
        agent([calling(CALL)], turn("tool", ["a", {"title": "b", "text": "c"}])),
        agent([calling(CALL)], turn("tool", '["a", {"title": "b", "text": "c"}]')),
    ),
    "LangChain's calls": (
        agent([turn("assistant", "", tool_calls=[{"name": "f", "args": CALL["arguments"], "type": "tool_call"}])]),
        ONE_CALL,
    ),
    "Anthropic's tools": (
        agent([calling(CALL)], tools=[{"name": "f", "description": "Does.", "input_schema": FUNCTION["parameters"]}]),
        ONE_CALL,
    ),
    "a pair as text": ({"chosen": json.dumps([QUESTION, ANSWER]), "rejected": str([QUESTION, OTHER])}, PAIR),
    "a prompt as text": ({"prompt": json.dumps([QUESTION]), "completion": json.dumps([ANSWER])}, chat("Hi", "Yo")),
    "a weight of 1": (chat("Hi", "Yo", weight=1.0, kto_tag="True", rejected_messages=[]), chat("Hi", "Yo")),
    "no calls": (chat("Hi", ANSWER | {"tool_calls": []}), chat("Hi", "Yo")),
    "messages as text": ({"messages": json.dumps([QUESTION, ANSWER])}, chat("Hi", "Yo")),
    "ms-swift's agent": (
        agent(
            [turn("assistant", "Wait."), *[turn("tool_call", json.dumps(CALL))] * 2],
            RESULT | {"role": "tool_response"},
            tools=json.dumps(TOOLS),
        ),
        TWO_CALLS,
    ),
    "ms-swift's rounds": (
        {"system": "Be brief.", "conversation": [{"human": "A", "assistant": "B"}, {"human": "Hi", "assistant": "Yo"}]},
        TWO_ROUNDS,
    ),
    "ms-swift's history": (
        {"system_prompt": "Be brief.", "query": "Hi", "response": "Yo", "history": [["A", "B"]]},
        TWO_ROUNDS,
    ),
    "ms-swift's target": ({"prompt": "Hi", "target": "Yo"}, chat("Hi", "Yo")),
    "ms-swift's text": ({"messages": [ANSWER]}, {"text": "Yo"}),
    "ms-swift's rejected response": (chat("Hi", "Yo", rejected_response="No"), PAIR),
    "ms-swift's rejected messages": (chat("Hi", "Yo", rejected_messages=[QUESTION, OTHER]), PAIR),
    "ms-swift's rejected trajectory": (
        ONE_CALL | {"rejected_response": [OTHER]},
        {"prompt": "Hi", "chosen": ONE_CALL["messages"][1:], "rejected": "No", "tools": TOOLS},
    ),
    "LLaMA-Factory's call with a thought": (
        agent([{"from": "function_call", "value": f"<think>\nhm\n</think>\n\n{json.dumps(AS_TEXT)}"}]),
        agent([calling(CALL) | {"reasoning_content": "hm"}]),
    ),
    "LLaMA-Factory's parts": (
        agent([turn("assistant", [part("reasoning", "hm"), part("tool_call", json.dumps(CALL))], loss_weight=1.0)]),
        agent([calling(CALL) | {"reasoning_content": "hm"}]),
    ),
    "LLaMA-Factory's pair": (
        {
            f"{x}_messages": chat([part("text", "Hi")], [part("text", PAIR[x])])["messages"]
            for x in ("chosen", "rejected")
        },
        PAIR,
    ),
    "Anthropic's blocks": (
        agent(
            [turn("assistant", [{"type": "tool_use", "name": "f", "input": CALL["arguments"]}])],
            turn("user", [{"type": "tool_result", "content": RESULT["content"]}]),
        ),
        ONE_CALL,
    ),
    **{
        f"{key}: {value}": (chat("A", turn("assistant", "B", **{key: value}), "Hi", "Yo"), ONLY_THE_LAST)
        for key, value in {
            "loss": False,
            "loss_weight": 0.0,
            "loss_scale": 0,
            "train": False,
            "loss_mask": 0,
            "masked": True,
        }.items()
    },
}


@pytest.mark.torch
@pytest.mark.parametrize("name", ALIKE)
def test_another_tools_row_gives_the_tokens_of_the_plain_one(encoder_with, capsys, name):
    encoder, (theirs, plain) = encoder_with("qwen3_5_think"), ALIKE[name]
    rows = "pairs" if "chosen" in plain else "demonstrations"
    assert shown(encoder, theirs, rows) == shown(encoder, plain, rows)
    assert not capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("Hi", ANSWER | {"weight": 0.5}), "`weight` that is neither 0 nor 1"),
        (chat("Hi", ANSWER | {"train_detail": [{"begin_offset": 0, "train": False}]}), "`train_detail`"),
        (chat("Hi", ANSWER | {"weight": 1, "loss": False}), "disagree"),
        (chat(QUESTION | {"loss": True}, "Yo"), "`loss` asks to train on a `user` turn"),
        (chat("Hi", [{"type": "text", "text": "Yo", "train": False}]), "a part of a message has `train`"),
        (agent([turn("assistant", "Wait.", loss=False), turn("tool_call", json.dumps(CALL))]), "differ in `loss`"),
        (chat("Hi", "Yo", kto_tag=False), "`kto_tag` marks this one as bad"),
        (chat("Hi", "Yo", kto_tag="0"), "`kto_tag` marks this one as bad"),
        (chat("Hi", "Yo", KTO_TAG="bad"), "`kto_tag` marks this one as bad"),
        (chat("Hi", "Yo", label="False"), "`label` marks this one as bad"),
        (chat("Hi", ANSWER | {"mask": True}), "a message has `mask`"),
        (agent([calling({"name": "f", "kwargs": {"a": 1}})]), "has `kwargs`, and no `arguments`"),
        (agent([calling(CALL | {"weight": 0})]), "has `weight`"),
        (agent([calling(CALL | {"arguments": {"day": date(2024, 1, 2)}})]), "a value that JSON has no form for"),
        (chat("Hi", ANSWER | {"reasoning_content": "x\ud83d"}), "half of a surrogate pair"),
        ({"prompt": "Hi", "completion": [calling({"arguments": {}})]}, "a tool call should have a `name`"),
        (chat("Hi", "Yo", sample_weight=2), "`sample_weight` is 2"),
        (chat("Hi", "Yo", completion_mask=[0, 1]), "`completion_mask`"),
        (agent([calling(CALL | {"arguments": "{city"})]), "`arguments` in a tool call is not valid JSON"),
        (agent([calling(CALL | {"arguments": '{"a":' * 100 + "1" + "}" * 100})]), "nested over 64 levels"),
        (agent([calling(CALL | {"arguments": {"a": "b" * 10**6}})]), "characters is far above"),
        (chat("Hi", ANSWER | {"reasoning_content": "b" * 10**6}), "characters is far above"),
        (chat(*["a"] * 10_002), "10,002 messages"),
        (chat("<ref-object>", "<bbox>", objects={"ref": ["a"], "bbox": [[1, 2]]}), "`objects`"),
    ],
    ids=count(),
)
def test_what_cannot_be_honoured_or_is_past_a_limit_refuses_its_row(encoder_with, row, reason):
    with pytest.raises(InputError, match=reason):
        read(encoder_with("qwen3"), row)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("row", "rows", "named"),
    [
        (
            {"instruction": "Hi", "context": "Facts.", "response": "Yo", "tags": []},
            "demonstrations",
            "hold: `context`.",
        ),
        ({"prompt": "Hi", "input": "7", "completion": "Yo", "id": 0}, "demonstrations", "hold: `input`, `id`."),
        ({"prompt": "Hi", "completion": "Yo", "answer": "Yo"}, "demonstrations", "hold: `answer`."),
        (chat({"role": "system", "content": "A"}, QUESTION, ANSWER, system="B"), "demonstrations", "hold: `system`."),
        (PAIR, "demonstrations", "hold: `rejected`."),
        (PAIR | {"margin": 2}, "pairs", "hold: `margin`."),
        ({"question": "Hi", "answer": "Yo"}, "prompts", "hold: the completion in `answer`."),
        (chat("Hi", "Yo"), "prompts", "hold: the assistant's last turn in `messages`."),
        (chat([{"type": "text", "text": "Hi", "lang": "en"}], "Yo"), "demonstrations", "the key `lang`"),
        (
            chat(QUESTION | {"name": "Ann"}, "Yo"),
            "demonstrations",
            "does not read `name` in a message of the role `user`",
        ),
        ({"conversations": [{"from": "human", "value": "Hi", "mood": 1}]}, "prompts", "does not read `mood`"),
        ({"prompt": "Hi", "history": [[1, 2], ["e4", None]]}, "prompts", "hold: `history`."),
        ({"prompt": "Hi", "functions": [{"name": "add", "tests": []}]}, "prompts", "hold: `functions`."),
        ({"text": "Hi", "conversation": "id-17"}, "demonstrations", "hold: `conversation`."),
        (
            {"prompt": "Hi", "completion": "Yo", "chosen_response": "A", "rejected_response": "B"},
            "demonstrations",
            "hold: `chosen_response`, `rejected_response`.",
        ),
        (agent([calling(CALL | {"cost": 1})]), "demonstrations", "the key `cost`"),
        ({"text": "Hi", "system": "A"}, "demonstrations", "hold: `system`."),
        ({"messages": [ANSWER | {"name": "Ann"}]}, "demonstrations", "so `name` is not read"),
        (chat("Hi", ANSWER | {"reasoning": {"effort": 1}}), "demonstrations", "does not read `reasoning`"),
        ({"messages": [ANSWER, QUESTION, ANSWER]}, "demonstrations", "opens with the assistant's turn"),
    ],
    ids=count(),
)
def test_what_is_not_used_is_named(encoder_with, capsys, row, rows, named):
    read(encoder_with("qwen3"), row, rows)
    assert named in (said := capsys.readouterr().err) and said.count("warning") == 1


@pytest.mark.torch
def test_declared_columns_are_named_as_their_file_names_them(encoder_with, capsys):
    columns = Columns(Source(path="rows", columns={"prompt": "q", "response": "a", "kto_tag": "vote", "system": None}))
    row = {"q": "Hi", "a": "Yo", "vote": True, "system": "Be brief.", "note": "x"}
    assert shown(encoder_with("qwen3_instruct_2507"), columns.read(Row("rows", 1, row))) == "user:Hi|assistant:⟦Yo|⟧"
    assert "hold: `system`, `note`." in capsys.readouterr().err
    with pytest.raises(InputError, match="`kto_tag` marks this one as bad"):
        read(encoder_with("qwen3"), columns.read(Row("rows", 1, row | {"vote": False})))


@pytest.mark.torch
def test_the_columns_that_a_warning_advises_keep_the_completion(encoder_with):
    columns = Columns(Source(path="rows", columns={"prompt": "question", "query": "context"}))
    row = columns.read(Row("rows", 1, {"question": "Hi", "context": "Facts.", "answer": "Yo", "weight": 72.5}))
    assert shown(encoder_with("qwen3_instruct_2507"), row) == "user:Hi\nFacts.|assistant:⟦Yo|⟧"


@pytest.mark.torch
def test_a_reward_gets_a_calls_arguments_as_the_row_has_them(encoder_with):
    prompt = [QUESTION, calling(AS_TEXT), RESULT]
    assert read(encoder_with("qwen3"), {"prompt": prompt}, "prompts").prompt == prompt


@pytest.mark.torch
def test_a_date_that_arrow_made_a_timestamp_is_trained_as_it_was_written(encoder_with, tmp_path):
    row = chat("Hi", calling(CALL | {"arguments": {"day": "2024-01-02"}}))
    table = pyarrow.json.read_json(tiny.write_rows(tmp_path / "rows.jsonl", [row]))
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    (stored,) = open_rows("data.train", DataConfig(train=str(tmp_path / "rows.parquet")))
    assert shown(encoder_with("qwen3"), stored) == shown(encoder_with("qwen3"), row)


def test_a_column_is_named_once_unless_a_reward_takes_it_even_if_it_comes_late(configure, tmp_path, capsys):
    rows = [{"prompt": "a", "answer": "b", "level": 1}] * 1100 + [{"prompt": "a", "answer": "b", "late": 1}] * 2
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    settings = (f"data.train={tmp_path / 'rows.jsonl'}", "data.streaming=true", "rewards=[{builtin: exact_match}]")
    job = configure.job(*settings)
    assert "hold: `level`." in capsys.readouterr().err
    assert [job.train[place].row.number for place in (1099, 1100, 1101)] == [1100, 1101, 1102]
    assert (said := capsys.readouterr().err).count("warning") == 1 and "hold: `late`." in said
