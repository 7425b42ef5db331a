"""The settings, data and code that Python hands over as arguments, and how they join a config."""

import os
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.config.data import MemorySource, Source
from jaxrl.config.fields import Section
from jaxrl.config.loading import RECIPES, Overrides, build_config, parse_override
from jaxrl.config.user_code import FROM_PYTHON
from jaxrl.errors import InputError, log

ARGUMENTS = {"data.train": "data", "data.eval": "eval_data"}
LAYOUT = {"layout", "columns", "tags"}
OUTPUT_DIR = "runs/python"  # of a mapping, which has no file name to go by
EPISODES = 100  # that are evaluated where a job has no data and holds out none


def config_of(settings: Config | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """Reads nested settings as a YAML file's. A dotted key, such as `train.steps`, works as an override does."""
    raw = {"output_dir": OUTPUT_DIR} | as_settings(_given(settings) if isinstance(settings, Config) else settings)
    dotted = {key: raw.pop(key) for key in list(raw) if "." in str(key)}
    later = as_settings(overrides) if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    changes = {key: value for key, value in dotted.items() if key not in later} | later
    return build_config("config", raw, changes, may_be_partial=True)


def as_settings(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of settings or overrides as YAML would give them, with each bare reward in an entry."""
    raw = _as_in_yaml(mapping)
    for key, argument in ARGUMENTS.items():
        section = raw.get("data", {})
        if _holds_rows(raw.get(key, section.get(key.removeprefix("data.")) if isinstance(section, dict) else section)):
            raise InputError(f"config: {key} names files and hub sets. Give rows as the argument `{argument}`.")
    return raw | {"rewards": _reward_entries(raw["rewards"])} if raw.get("rewards") else raw


def with_episodes(config: Config, tools: Any, environment: Any) -> Config:
    """`config` with the tools and the environment that are not None. It may still lack its data and rewards."""
    given = {"tools": tools, "environment": environment}
    if not (changes := {key: _as_in_yaml(value) for key, value in given.items() if value is not None}):
        return config
    return build_config("config", dict(config) | {"rollout": dict(config.rollout) | changes}, (), may_be_partial=True)


def with_arguments(config: Config, data: Any, eval_data: Any, rewards: Any) -> Config:
    """`config` with each argument that is not None in place of its setting."""
    train, held_out = _sources(config.data.train), _sources(config.data.eval)
    changes: dict[str, Any] = {}
    if data is not None:
        if held_out and eval_data is None and _has_files(train):
            changes["eval"] = config.data.eval if _outlives_training_rows(held_out) else None
        changes["train"] = [_source("data", data, _left_to_python(train))]
    if eval_data is not None:
        train_layout = _layout(train) if data is None or not _has_files(train) else {}
        settings = _left_to_python(held_out) or _layout(held_out) or train_layout
        changes |= {"eval": [_source("eval_data", eval_data, settings)], "eval_size": 0}
    return _rebuilt(config, changes, rewards)


def with_evaluated_data(config: Config, data: Any = None, rewards: Any = None) -> Config:
    """`config` for an evaluation of all of `data`, or else of its own rows. It needs no training rows from Python."""
    train, held_out = _sources(config.data.train), _sources(config.data.eval)
    if data is not None:
        held_out = [_source("data", data, _layout(held_out) or _layout(train))]
    elif config.rollout.environment and not train and not held_out:
        if not config.data.eval_size:
            log.info(f"The job has no data, so {EPISODES} episodes are evaluated. data.eval_size sets their number.")
        return _rebuilt(config, {"eval_size": config.data.eval_size or EPISODES}, rewards)
    elif not (rows := held_out or train) or any(source.is_from_python for source in rows):
        raise InputError(
            "data is required: this config leaves the rows to Python. Give them as the argument `data` of "
            "jaxrl.evaluate, or save them and add 'data.eval=FILE' to the command."
        )
    elif _has_files(train):
        return _rebuilt(config, {}, rewards)
    # An evaluation does not read data.train again where it is data.eval.
    changes = {"train": f"{FROM_PYTHON}:data", "eval": held_out, "eval_size": 0, "streaming": False}
    config = _rebuilt(config, changes, rewards)
    return config.model_copy(update={"data": config.data.model_copy(update={"train": config.data.eval})})


def _rebuilt(config: Config, data_changes: dict[str, Any], rewards: Any) -> Config:
    """The whole job. An environment may give its prompts and its rewards."""
    if not config.rollout.environment:
        if rewards is None and config.algorithm.needs_rewards and not config.rewards:
            name = config.algorithm.name
            raise InputError(f"rewards is required for {name}. Give it as an argument, or in the config.")
        if not data_changes.get("train", config.data.train):
            raise InputError("data.train is required. Give rows as the argument `data`, or name them in the config.")
    changes: dict[str, Any] = {"data": dict(config.data) | data_changes} if data_changes else {}
    changes |= {} if rewards is None else {"rewards": _reward_entries(rewards)}
    return build_config("config", dict(config) | changes, ())


def _given(config: Config) -> dict[str, Any]:
    """A config's settings without what its algorithm's preset has filled in, since an override may name another."""
    raw = {"algorithm": {}} | _as_in_yaml(config)
    for key in list(raw["algorithm"]):
        without = {name: value for name, value in raw["algorithm"].items() if name != key}
        with suppress(ValueError):
            if type(config.algorithm).model_validate(without) == config.algorithm:
                raw["algorithm"] = without
    return raw | {"algorithm": raw["algorithm"] | {"name": config.algorithm.name}}


def _holds_rows(sets: object) -> bool:
    if isinstance(sets, list):
        return any(isinstance(entry, dict) and "path" not in entry for entry in sets)
    return not isinstance(sets, str | dict | Set | Iterator | MappingView | None)  # the schema takes these as lists


def _sources(entries: Sequence[str | Source] | None) -> list[Source]:
    return [Source(path=entry) if isinstance(entry, str) else entry for entry in entries or ()]


def _has_files(sources: list[Source]) -> bool:
    return bool(sources) and not sources[0].is_from_python


def _left_to_python(sources: list[Source]) -> dict[str, Any]:
    """The settings of a set that has no path. A file's, such as its `split`, say nothing about other rows."""
    is_left = len(sources) == 1 and sources[0].is_from_python
    return sources[0].model_dump(exclude={"path"}, exclude_defaults=True) if is_left else {}


def _layout(sources: list[Source]) -> dict[str, Any]:
    return sources[0].model_dump(include=LAYOUT, exclude_defaults=True) if len(sources) == 1 else {}


def _source(name: str, rows: Any, settings: dict[str, Any]) -> Any:
    if isinstance(rows, str | os.PathLike):
        return settings | {"path": os.fspath(rows)}
    return MemorySource.model_validate(settings | {"path": f"{FROM_PYTHON}:{name}", "rows": rows})


def _outlives_training_rows(held_out: list[Source]) -> bool:
    """A user's own held-out set stays, as under an override of data.train. A recipe's belongs to the recipe's task."""
    paths = [source.path for source in held_out]
    if all(Path(path).is_relative_to(RECIPES.resolve()) for path in paths):
        log.info("`data` replaces the recipe's rows, its held-out ones too. Give `eval_data` to evaluate the run.")
        return False
    log.info(f"`data` replaces data.train. The held-out rows are still {', '.join(paths)}; `eval_data` replaces those.")
    return True


def _reward_entries(rewards: Any) -> Any:
    entries = _as_in_yaml([rewards] if callable(rewards) or isinstance(rewards, str | Mapping) else rewards)
    return list(map(_reward_entry, entries)) if isinstance(entries, list) else entries  # the schema refuses the rest


def _reward_entry(reward: Any) -> Any:
    if hasattr(type(reward), "save_pretrained"):  # a model or a pipeline of transformers, or PEFT's
        way_on = "Save it, and give {'model': FOLDER}, or call it from a function of `completions`"
        raise InputError(f"rewards: a {type(reward).__name__} is not a reward function. {way_on}.")
    if isinstance(reward, str) and ":" not in reward:
        way_on = "Give a reward model as {'model': ID_OR_FOLDER}, and a built-in as {'builtin': NAME}"
        raise InputError(f"rewards: a string names a function, as in my_rewards.py:my_function. {way_on}.")
    return {"function": reward} if callable(reward) or isinstance(reward, str) else reward


def _as_in_yaml(value: Any) -> Any:
    """A copy in dicts, lists and strings. Any other object, such as a callable, stays the user's own."""
    if isinstance(value, Section):
        return {key: _as_in_yaml(item) for key, item in value if key in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: _as_in_yaml(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_as_in_yaml, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
