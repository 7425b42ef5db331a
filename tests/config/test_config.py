import re
from pathlib import Path

import pytest

from jaxrl import load_config
from jaxrl.config.data import Source
from jaxrl.config.loading import config_to_yaml, known_keys, recipe_names
from jaxrl.data.sources.file_rows import read_rows
from jaxrl.errors import InputError

JOB = "model: {path: some/model}\ndata: {train: prompts.jsonl}\nrewards: [{function: 'r.py:f'}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_text(JOB + text, encoding=encoding)
        return load_config(tmp_path / "job.yaml", overrides)

    return load


@pytest.mark.parametrize("recipe", recipe_names())
def test_shipped_recipes_load_and_find_their_files_from_anywhere(recipe, tmp_path, monkeypatch):
    def fingerprint(row):
        return row.content["prompt"], "image" in row.content and row.content["image"].tobytes()

    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    if recipe == "calculator" or recipe.startswith(("demo", "quickstart", "sentiment")):  # they ship both sets
        train, held_out = (
            {fingerprint(row) for row in read_rows(Path(path), Source(path=path), config.data, (), {})}
            for path in config.data.train + config.data.eval
        )
        assert len(held_out) >= 16 and not held_out & train
    if recipe.startswith(("demo", "quickstart")):
        assert Path(config.rewards[0].function.rpartition(":")[0]).is_file()
    assert config.output_dir == f"runs/{recipe}"


def test_the_reference_page_lists_exactly_the_keys_of_the_schema():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text().partition("## Job")[2]
    keys = {key.replace(".0.", ".N.") for key in known_keys() if not re.search(r"\.(start|end)$|^data\.eval\.", key)}
    sections = {"algorithm", "model", "data", "rewards", "rollout", "train", "eval", "mesh", "cluster"}
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) == keys - sections


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_by_the_type_of_their_key(load, encoding):
    config = load("train: {learning_rate: 1e-5, seed: 010, remat: off, steps: None}\noutput_dir: no", encoding=encoding)
    assert (config.train.learning_rate, config.train.seed, config.train.remat) == (1e-5, 10, False)
    assert (config.train.steps, config.output_dir) == (None, "no")


def test_overrides_reach_sections_lists_and_nulls(load, tmp_path):
    overrides = [
        "rewards.0.weight=2",
        "model.lora=null",
        "mesh.fsdp=4",
        "rollout.stop_ids=[3, 4]",
        "output_dir=a: #b=c",
    ]
    config = load("", *overrides)
    assert (config.rewards[0].weight, config.model.lora, config.mesh.fsdp) == (2, None, 4)
    assert (config.rollout.stop_ids, config.output_dir) == ([3, 4], "a: #b=c")
    assert load_config(tmp_path / "job.yaml", {"train.steps": 3, "output_dir": tmp_path}).train.steps == 3


def test_paths_are_found_beside_the_file_and_those_of_overrides_in_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    for folder in (tmp_path, tmp_path / "elsewhere"):
        (folder / "prompts.jsonl").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    data = load("", "data.eval=prompts.jsonl").data
    assert (data.train, data.eval) == ([f"{tmp_path}/prompts.jsonl"], [f"{tmp_path}/elsewhere/prompts.jsonl"])


def test_a_written_config_reads_back_the_same(load, tmp_path):
    config = load("algorithm: {name: xpo, alpha: {start: 1e-5, end: 0}, beta: [0.1, 0.2]}", "output_dir='None'")
    (tmp_path / "again.yaml").write_text(config_to_yaml(config))
    assert load_config(tmp_path / "again.yaml") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lerning_rate: 1}", "train.lerning_rate is not a known key. Did you mean train.learning_rate?"),
        ("temperature: 1", "Did you mean eval.temperature or rollout.temperature?"),
        ("algorithm: {name: xpo, critic: shared}", "algorithm.critic is not a known key. It does not apply to xpo."),
        ("algorithm: {name: bco}", "algorithm.name should be one of 'distill', 'dpo', 'grpo', 'kto'"),
        ("algorithm: xpo", "algorithm: should be a set of `key: value` settings"),
        ("algorithm: {name: xpo, alpha: {start: 1}}", "algorithm.alpha.end is required"),
        ("algorithm: {name: xpo, beta: [0.1, 0]}", "algorithm.beta: should stay above 0"),
        ("algorithm: {minibatches: 99}", "algorithm.minibatches (99) is above train.batch_size (16)"),
        ("train: {micro_batch_size: big}", "train.micro_batch_size: should be a valid integer or 'auto' (found 'big')"),
        ("rollout: {temperature: -1}", "rollout.temperature: should be greater than or equal to 0"),
        ("train: {learning_rate: nan}", "train.learning_rate: should be a finite number"),
        ("train: {steps: 1, steps: 2}", "line 4: the key steps appears twice"),
        ("train:\n\tsteps: 1", "Use spaces, not tabs."),
        ("train:\n  steps:\xa01\n  seed: 1", "non-breaking space"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_key_and_the_fix(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "looks like train.steps=10"),
        ("rewards.3.weight=1", "rewards has no entry 3"),
        ("rewards.0.wieght=1", "Did you mean rewards.0.weight?"),
        ("rewards.0.model=also/this", "rewards.0: should have one of the keys"),
        ("rewards.0.function=r.py", "should look like my_file.py:name"),
        ("model={}", "model.path is required"),
        ("algorithm.critic_from=x", "critic_from needs `critic: separate`"),
        ("algorithm={name: grpo, group_size: 1}", "algorithm.group_size: should be greater than or equal to 2"),
        ("rewards=[{builtin: regex}]", "regex needs `pattern`"),
        ("rewards=[{builtin: exact_match, timeout: 9}]", "exact_match takes no `timeout`"),
        ("rewards=[{builtin: regex, pattern: '('}]", "rewards.0.pattern: is not a regular expression"),
    ],
)
def test_a_bad_override_gets_a_message_with_the_key_and_the_fix(load, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load("", override)


def test_a_glob_starts_from_the_file_and_a_url_is_left_alone(tmp_path):
    (tmp_path / "part-1.jsonl").touch()
    (job := tmp_path / "glob.yaml").write_text(
        "{algorithm: {name: sft}, model: {path: 'stand-in://b/m'}, data: {train: 'part-*.jsonl'}}"
    )
    config = load_config(job)
    assert config.data.train == [str(tmp_path / "part-*.jsonl")] and config.model.path == "stand-in://b/m"
