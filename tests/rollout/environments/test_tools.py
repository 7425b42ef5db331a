import asyncio
import enum
import functools
import signal
import sys
from typing import Any, Literal

import pytest
from PIL import Image

from jaxrl.config.rollout import RolloutConfig
from jaxrl.errors import InputError
from jaxrl.rollout.environments.base import EnvironmentFault, Observation
from jaxrl.rollout.environments.loading import load_environments

RED = Image.new("RGB", (3, 2), "red")


class Colour(enum.Enum):
    RED = "red"


def divide(a: int, b: int = 1) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def giving(result):
    def give():
        """Gives a result."""
        return result() if callable(result) else result

    return give


def taking(hint, description="A value."):
    def take(x):
        return "taken"

    take.__annotations__, take.__doc__ = {"x": hint}, f"Takes.\n\nArgs:\n    x: {description}"
    return take


def raising(error):
    def fail():
        """Fails."""
        raise error

    return fail


def test_a_job_with_neither_tools_nor_an_environment_has_none():
    assert load_environments(RolloutConfig(), takes_images=False) is None


def test_results_and_errors_are_worded_as_in_trl_and_come_in_order(either_job):
    async def wait():
        """Waits."""
        await asyncio.sleep(0)
        return {"a": None}

    given = [("wait", {}), ("divide", {"a": 1, "b": 0}), ("nothing", {}), ("divide", {"a": 3, "b": 2})]
    calls = [{"type": "function", "function": {"name": name, "arguments": values}} for name, values in given]
    assert either_job(tools=[divide, wait]).start().call(calls).result(20) == [
        Observation("{'a': None}"),
        Observation("{'error': 'division by zero'}", is_error=True),
        Observation("{'error': 'Tool nothing not found.'}", is_error=True),
        Observation("1.5"),
    ]


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), asyncio.CancelledError(), TimeoutError("slow")])
def test_any_exception_is_an_error_for_the_model(either_job, error):
    async def fail_later():
        """Fails."""
        raise error

    job = either_job(tools=[raising(error), fail_later])
    for result in job.call("fail"), job.call("fail_later"):
        assert result.is_error and "timed out" not in result.text


def test_the_first_failure_of_each_kind_is_a_warning_with_its_line(job, capsys):
    job = job(tools=[divide, giving(lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL))])
    for a, b in (1, 0), (2, 0), (10**400, 1), ("x", 1):
        job.call("divide", a=a, b=b)
    job.call("give")
    zero, overflow, thread = capsys.readouterr().err.splitlines()
    assert "divide raised ZeroDivisionError" in zero and f"({__file__}, line " in zero and "rows.jsonl, row 3" in zero
    assert "OverflowError" in overflow and "tool_concurrency" not in overflow
    assert "rollout.tool_concurrency=1" in thread


@pytest.mark.parametrize(
    ("tool", "valid", "invalid"),
    [
        (taking(float), [1, 1.5], ["1", True, None]),
        (taking(Any), [None, [], "a"], []),
        (taking(int | str | None), [1, "a", None], [1.5]),
        (taking(Literal["a", 1] | None), ["a", 1, None], ["b"]),
        (taking(Colour), ["red"], ["RED"]),
        (taking(list[int | None] | str), [[1, None], "a"], [["a"], None]),
        (taking(tuple[int, str | None]), [[1, None]], [[1], [1, "a", 2], ["a", "a"]]),
        (taking(dict[str, int | None]), [{"type": None, "nullable": 1}], [{"a": "b"}]),
        (taking(str | None, 'A drink. (choices: ["tea"])'), ["tea", None], ["ale"]),
        (taking(list[str], 'Drinks. (choices: ["tea"])'), [["tea"], []], [["ale"]]),
        (taking(Image.Image), ["a.png"], []),
    ],
)
def test_arguments_are_checked_against_the_hints(job, tool, valid, invalid):
    job = job(tools=[tool])
    assert [job.call("take", x=x).text for x in valid] == ["taken"] * len(valid)
    assert all("Invalid arguments for take: x" in job.call("take", x=x).text for x in invalid)


def test_missing_and_unknown_arguments_are_named_and_kwargs_takes_any(job):
    def loose(*args: int, items: list = None, **kwargs: str):  # noqa: RUF013
        """Takes anything.

        Args:
            args: Numbers.
            items: A list.
            kwargs: The rest.
        """
        (items or []).clear()
        return kwargs

    job, items = job(tools=[divide, loose]), [1]
    assert "'a' is a required property" in job.call("divide").text
    assert "'c' was unexpected" in job.call("divide", a=1, c=2).text
    assert job.call("loose", items=None).text == "{}"
    assert job.call("loose", items=items, self="a").text == "{'self': 'a'}"
    assert items == [1]  # the transcript keeps what the model wrote


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "None"),
        ([], "[]"),
        (["a", "b"], "['a', 'b']"),
        ([{"type": "image"}], "[{'type': 'image'}]"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ("a\udc80\ud800 <image>", "a\ufffd\ufffd <image>"),
        ("a" * 21, "a" * 21),
        ("a" * 50 + "b" * 50, "a" * 11 + "\n[79 characters left out]\n" + "b" * 10),
    ],
)
def test_a_result_becomes_text(job, result, text):
    assert job(tools=[giving(result)], max_tool_output=21).call("give") == Observation(text)


def test_images_keep_their_places_and_a_mark_in_text_takes_none(job, tmp_path):
    Image.new("RGB", (5, 5)).save(file := tmp_path / "screen.png")
    parts = ["<ima", {"type": "text", "text": "ge>"}, RED, "x" * 99, {"type": "image", "image": str(file)}, "y" * 99]
    result = job(tools=[giving(parts)], takes_images=True, max_tool_output=40).call("give")
    file.unlink()
    before, between, after = result.text.split("<image>")
    assert before.startswith("<image") and "left out" in between and after == "y" * 20
    assert [image.open().size for image in result.images] == [(3, 2), (5, 5)]


@pytest.mark.parametrize(
    ("result", "takes_images", "problem"),
    [(RED, False, "the model reads none"), ([{"type": "image", "image": b"no"}], True, "cannot be used")],
)
def test_an_image_that_cannot_be_shown_is_a_fault(job, result, takes_images, problem):
    with pytest.raises(EnvironmentFault, match=rf"The tool give \(.*, line \d+\), for rows.jsonl, row 3, .*{problem}"):
        job(tools=[giving(result)], takes_images=takes_images).call("give")


def positional(x: int, /):
    """Takes.

    Args:
        x: A value.
    """


def unhinted(x):
    """Takes."""


def undescribed(x: int):
    """Takes."""


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([divide, lambda: 1], r"rollout.tools.1: lambda \(.*, line \d+\) cannot be a tool .*no docstring"),
        ([unhinted], "x is missing a type hint"),
        ([undescribed], "no description for the argument 'x'"),
        ([positional], "Remove the `/`"),
        ([functools.partial(divide, 1)], "Wrap it in a function"),
        ([Colour], "give it as rollout.environment"),
        ([divide, divide], "Two tools are named divide, in rollout.tools.0 .* and rollout.tools.1"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_at_load(job, tools, problem):
    with pytest.raises(InputError, match=problem):
        job(tools=tools)


def test_a_tool_from_a_file_has_a_fingerprint_that_follows_edits(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    fingerprints = []
    for result in 1, 22:
        (tmp_path / "tools.py").write_text(f"def give():\n    'Gives.'\n    return {result}\n")
        loaded = job(tools=[f"{tmp_path}/tools.py:give"])
        assert loaded.call("give").text == str(result)
        fingerprints.append(loaded.environments.fingerprints()["rollout.tools.0"])
    assert fingerprints[0] != fingerprints[1]
