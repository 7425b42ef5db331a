"""A config's size and nesting have limits, and a file past them is refused before it takes memory."""

import tracemalloc

import pytest

from jaxrl import load_config
from jaxrl.cli import main
from jaxrl.config.yaml_text import MOST_BYTES, MOST_LEVELS, parse_yaml

JOB = "model: {path: some/model}\ndata: {train: prompts.jsonl}\nrewards: [{function: 'r.py:f'}]\n"


def growing(first, later, count):
    """Anchors of which each is made of the one before it, which `later` calls `*`."""
    return f"[&a0 {first}, " + ", ".join(f"&a{n + 1} {later.replace('*', f'*a{n}')}" for n in range(count)) + "]"


TOO_MUCH = {
    "lists of aliases": (growing("[x]", "[*, *, *, *, *, *, *, *, *]", 12), "50,000 keys and values"),
    "merges": (growing("{k: x}", "{<<: [*, *, *, *, *, *, *, *, *]}", 12), "50,000 keys and values"),
    "a long text many times": (growing("x" * 2000, "[*, *, *, *, *, *, *, *, *]", 4), "1,048,576 characters"),
    "nesting": ("[" * 60 + "]" * 60, "50 levels"),
    "nesting through aliases": (growing("x", "[[[[*]]]]", 20), "50 levels"),
    "a cycle": ("[&a [*a]]", "lies within its own"),
}


@pytest.fixture
def refusal(capsys):
    """The message with which a command is refused, in under 4 MiB of memory."""

    def refusal(*words):
        tracemalloc.start()
        try:
            assert main(["train", *map(str, words)]) == 2
            assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
        finally:
            tracemalloc.stop()
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_every_reader_of_yaml_refuses_what_expands_too_far(refusal, tmp_path, kind):
    (value, limit), file = TOO_MUCH[kind], tmp_path / "job.yaml"
    file.write_text(f"{JOB}report_to: {value}")
    assert limit in refusal(file) and limit in refusal("demo", f"report_to={value}")
    file.write_text(f"model_name_or_path: some/model\nreport_to: {value}")
    assert limit in refusal(file) and limit in refusal("sft", "--config", file)


def test_a_huge_file_is_not_read_and_a_key_cannot_nest_without_end(refusal, tmp_path):
    with (tmp_path / "job.yaml").open("wb") as file:
        file.truncate(2**30)
    assert f"{MOST_BYTES:,} bytes" in refusal(tmp_path / "job.yaml")
    assert "50 levels" in refusal("demo", "a." * 5000 + "b=1")


def test_large_configs_and_ordinary_aliases_are_read(tmp_path):
    files = [f"shards/part-{number:05}.parquet" for number in range(2000)]
    rewards = "rewards: [&r {builtin: length, tokens: 9}, *r, {<<: *r, tokens: 5}]"
    (tmp_path / "job.yaml").write_text(f"model: {{path: m}}\ndata: {{train: {files}}}\n{rewards}")
    config = load_config(tmp_path / "job.yaml", ["rewards.0.weight=2"])
    assert config.data.train == files
    assert [(reward.weight, reward.tokens) for reward in config.rewards] == [(2, 9), (1, 9), (1, 5)]
    assert parse_yaml("[" * MOST_LEVELS + "]" * MOST_LEVELS, "deep")


@pytest.mark.parametrize("value", ["!!int many", "!!bool perhaps", "!!timestamp soon", r'"\UFFFFFFFF"'])
def test_a_value_that_yaml_cannot_build_is_one_message(refusal, tmp_path, value):
    (tmp_path / "job.yaml").write_text(f"{JOB}output_dir: {value}")
    assert "job.yaml has a value that does not fit" in refusal(tmp_path / "job.yaml")
