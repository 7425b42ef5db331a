"""From the words after a command to a config: a native file or recipe, or a job of LLaMA-Factory or TRL."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from converters.migration import llama_factory, trl
from converters.migration.translator import FlagTranslator
from jaxrl.config import Config
from jaxrl.config.loading import build_config, find_config, parse_override, read_config
from jaxrl.config.yaml_text import read_yaml
from jaxrl.engine.machine import visible_devices
from jaxrl.errors import InputError
from jaxrl.formats.stores import is_url
from jaxrl.run.reading import read_run_config

FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=.*", re.DOTALL)
# Settings that are translated for the tool's own job, and the overrides after which they may no longer suit it.
DEPENDS_ON = {
    "algorithm.reference": r"algorithm\.beta",
    "eval.metric": r"rewards(\.\d+(\.function)?)?|data(\.eval|\.eval_size)?|algorithm(\.name)?",
    "eval.samples": r"rollout(\.temperature)?",
}
EPISODES = re.compile(r"rollout\.(tools|environment)(\..+)?")  # TRL has no flags for these
TRL_DATA = {"dataset_name", "datasets"}

Overrides = Sequence[str] | Mapping[str, object]


def read_command_line(words: Sequence[str], devices: int | None = None) -> tuple[Config, str]:
    """Returns the config, and an explanation of what became of another tool's flags, if there were any.

    That tool's batch size depends on the number of `devices`.
    """
    if not words:
        raise InputError("Give a config file, a recipe such as demo, or another tool's flags. See --help.")
    first, devices = words[0], devices or visible_devices(is_alone="cluster.processes=1" in words)
    if first.startswith("--"):
        flags, overrides = parse_flags(words)
        if flags.keys() & TRL_DATA:
            raise InputError(f"These are TRL's flags. Put the algorithm before them: {', '.join(trl.LEARNING_RATES)}.")
        return _build(llama_factory.translate(flags, devices), overrides)
    flags, overrides = parse_flags(words[1:])
    if first in trl.LACKING and flags:
        raise InputError(f"jaxrl does not have {trl.LACKING[first]}. It has {', '.join(trl.LEARNING_RATES)}.")
    if first in trl.ALGORITHMS and flags:
        in_file = read_yaml(Path(str(flags.pop("config")))) if "config" in flags else {}
        return _build(trl.translate(first, in_file | flags, devices), overrides)
    return read_file(first, overrides, flags, devices)


def read_file(
    name: str,
    overrides: Overrides,
    flags: Mapping[str, Any] = {},
    devices: int | None = None,
    may_be_partial: bool = False,
) -> tuple[Config, str]:
    """Reads a recipe or a YAML file, ours or LLaMA-Factory's. It returns what `read_command_line` does."""
    raw = {} if is_url(name) else read_yaml(find_config(name))
    if "model_name_or_path" not in raw:
        if flags:
            raise InputError(f"--{next(iter(flags))} does not go with {name}. A setting looks like train.steps=10.")
        return (read_run_config if is_url(name) else read_config)(name, overrides, may_be_partial), ""
    if raw.keys() & TRL_DATA:
        raise InputError(f"{name} is TRL's. Put the algorithm first, as in: xpo --config {name}")
    # LLaMA-Factory's own overrides look like ours, with no section.
    pairs = dict(overrides) if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    ours = {key: pairs[key] for key in pairs if key.partition(".")[0] in Config.model_fields and key not in raw}
    theirs = {key: x if isinstance(x, list | None) else str(x) for key, x in pairs.items() if key not in ours}
    devices = devices or visible_devices(is_alone=ours.get("cluster.processes") == 1)
    return _build(llama_factory.translate(raw | dict(flags) | theirs, devices), ours)


def parse_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Splits `words` into the other tool's flags and our overrides.

    A bare flag is true, several values are a list, and a repeated flag takes its last.
    """
    flags, overrides = dict[str, list[str]](), []
    values: list[str] | None = None
    for word in words:
        if flag := FLAG.fullmatch(word):
            values = flags[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        # A flag's first value may hold an equals sign too, but no section of ours stands before it.
        elif OVERRIDE.fullmatch(word) and (values != [] or re.split("[.=]", word)[0] in Config.model_fields):
            overrides.append(word)
            values = None
        elif values is None:
            raise InputError("A value on the command line follows no flag. Write --flag value, or key.sub=value.")
        else:
            values.append(word)
    return {name: given[0] if len(given) == 1 else given or "true" for name, given in flags.items()}, overrides


def _build(translator: FlagTranslator, overrides: Overrides) -> tuple[Config, str]:
    overridden = overrides if isinstance(overrides, Mapping) else dict(map(parse_override, overrides))
    for key, pattern in DEPENDS_ON.items():
        if key in translator.settings and (causes := [x for x in overridden if re.fullmatch(pattern, x)]):
            translator.withdraw(key)
            translator.differ(f"{key} is not taken from the flags, since you override {causes[0]}.")
    if "rollout.max_turns" in translator.settings and not any(map(EPISODES.fullmatch, overridden)):
        translator.withdraw("rollout.max_turns")
        translator.differ("max_tool_calling_iterations has no effect without rollout.tools or rollout.environment.")
    raw: dict[str, Any] = {}
    for key, value in translator.settings.items():
        *sections, name = key.split(".")
        reduce(lambda node, section: node.setdefault(section, {}), sections, raw)[name] = value
    config = build_config(f"As translated from {translator.tool}", raw, overrides)
    whole, brief = (config.model_dump(mode="json", exclude_defaults=is_brief) for is_brief in (False, True))

    def show(key: str) -> str:
        full, short = (reduce(lambda node, name: node.get(name, {}), key.split("."), dump) for dump in (whole, brief))
        value = short if isinstance(full, list) and short else full
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")

    return config, translator.explain(show)
