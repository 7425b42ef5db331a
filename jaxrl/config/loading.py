"""From a YAML file and overrides to a checked Config, with messages that name the key and the fix."""

import difflib
import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxrl.config import Config
from jaxrl.config.algorithm import ALGORITHM_CONFIGS, DEFAULT_ALGORITHM
from jaxrl.config.data import is_template_file
from jaxrl.config.user_code import FROM_PYTHON
from jaxrl.config.yaml_text import MOST_LEVELS, NULL, SCALAR, dump_yaml, parse_yaml, read_yaml
from jaxrl.errors import InputError, log

RECIPES = Path(str(resources.files("jaxrl.recipes")))
MOST_ERRORS = 20  # that one message lists
TRL_NAMES = {"environment_factory": "environment", "max_tool_calling_iterations": "max_turns"}

Overrides = Sequence[str] | Mapping[str, object]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_config(name: str, overrides: Overrides, may_be_partial: bool = False) -> Config:
    path = find_config(name)
    raw = read_yaml(path)
    raw.setdefault("output_dir", f"runs/{path.stem}")
    _anchor_paths(raw, path.parent)
    _follow_moved_run(raw, path.parent.resolve())
    return build_config(name, raw, overrides, may_be_partial)


def build_config(origin: str, raw: dict[str, Any], overrides: Overrides, may_be_partial: bool = False) -> Config:
    """With `may_be_partial`, the data, rewards, tools and environment may be left to a Python call's arguments."""
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides):
        if key == "train.epochs":
            _assign(raw, "train.steps", None)  # the file's would win otherwise
        _assign(raw, key, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if may_be_partial:
        _leave_to_python(raw)
    _anchor_paths(raw, Path.cwd())
    try:
        return Config.model_validate(raw, context={"may_be_partial": may_be_partial})
    except ValidationError as error:
        raise InputError(f"{origin}: " + "\n  ".join(islice(_explain(error, raw), MOST_ERRORS))) from None


def config_to_yaml(config: Config, leave_defaults: bool = False) -> str:
    settings = config.model_dump(mode="json", exclude_defaults=leave_defaults)
    # A preset such as GRPO's `variant` changes the defaults, so a value that equals the schema's may still be needed.
    implied = type(config.algorithm).model_validate(settings["algorithm"]).model_dump(mode="json")
    needed = {key: value for key, value in config.algorithm.model_dump(mode="json").items() if value != implied[key]}
    settings["algorithm"] = {"name": config.algorithm.name} | settings["algorithm"] | needed
    return dump_yaml(settings)


def find_config(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if name in recipe_names() and not path.is_file():
        return RECIPES / f"{name}.yaml"
    if os.path.isfile(path / "run.json"):  # noqa: PTH113
        raise InputError(f"{name} is a run folder. Its config is {path / 'config.yaml'}.")
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{name} is a folder, and not a config. A model's folder goes in a config's model.path.")
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name} is neither a file nor a shipped recipe ({', '.join(recipe_names())}).")
    return path


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override}: a setting on the command line looks like train.steps=10.")
    is_yaml = value.startswith(("[", "{", '"', "'")) or NULL.match(value)
    try:
        return key, parse_yaml(value, key) if is_yaml or SCALAR.match(value) else value
    except InputError as error:
        raise InputError(f"{error} If it is meant as text, put it in quotes: \"{key}='...'\".") from None


def _assign(raw: dict[str, Any], key: str, value: object) -> None:
    node: Any = raw
    parts = key.split(".")
    if len(parts) > MOST_LEVELS:
        raise InputError(f"The key {parts[0]}... is nested too deeply: the limit is {MOST_LEVELS} levels.")
    for depth, part in enumerate(parts, 1):
        slot: str | int = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            slot = int(part)
        elif not isinstance(node, dict):
            raise InputError(f"{key}: {'.'.join(parts[: depth - 1])} has no entry {part}.")
        if depth == len(parts):
            node[slot] = value
        elif isinstance(node, dict) and not isinstance(node.get(slot), dict | list):
            node[slot] = {}
        node = node[slot]


def _leave_to_python(raw: dict[str, Any]) -> None:
    """Marks each set that has no path as a run folder marks those that came from Python."""
    if isinstance(data := raw.get("data"), dict):
        for key, argument in (("train", "data"), ("eval", "eval_data")):
            if isinstance(data.get(key), dict):
                data[key].setdefault("path", f"{FROM_PYTHON}:{argument}")


def _follow_moved_run(raw: dict[str, Any], folder: Path) -> None:
    """Makes a run's own config name the folder that it lies in, unless its output_dir has been edited."""
    if raw["output_dir"] != (recorded := _recorded_output_dir(folder)) or not recorded:
        return
    raw["output_dir"] = str(folder)

    def follow(value: str) -> str:
        """An input that is gone may have moved with the run."""
        if not (Path(value).is_absolute() and Path(recorded).is_absolute()) or os.path.exists(value):  # noqa: PTH110
            return value
        if not os.path.exists(moved := os.path.normpath(folder / os.path.relpath(value, recorded))):  # noqa: PTH110
            return value
        log.info(f"{value} is gone, and has moved with the run to {moved}.")
        return moved

    _map_paths(raw, follow)


def _recorded_output_dir(folder: Path) -> str | None:
    """Where the run in `folder` was when it last trained, or None if that is no run folder."""
    for file in (folder / "run.json", *folder.glob("checkpoints/*/manifest.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(file.read_bytes())
            return str((record if file.parent == folder else record["job"])["config"]["output_dir"])
    return None


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    """Makes absolute each input path or glob that exists under `folder`. The rest may be hub ids or module names."""

    def anchor(value: str) -> str:
        path = folder / os.path.expanduser(value)  # noqa: PTH111  (Path.expanduser raises on an unknown ~name)
        if os.path.exists(path):  # noqa: PTH110  (Path.exists can raise too)
            return str(path.resolve())
        is_glob = value.isprintable() and glob.escape(value) != value
        has_matches = is_glob and any(glob.iglob(str(path), recursive=True))  # noqa: PTH207
        return os.path.abspath(path) if has_matches else value  # noqa: PTH100

    _map_paths(raw, anchor)


def _map_paths(raw: dict[str, Any], change: Callable[[str], str]) -> None:
    """Applies `change` to each setting that may be the path of an input."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": changed(value["path"])}
        if not isinstance(value, str) or not value:
            return value
        if ".py:" in value:
            file, _, function = value.rpartition(":")
            return f"{changed(file)}:{function}"
        return change(value)

    rewards = raw["rewards"] if isinstance(raw.get("rewards"), list) else []
    has_names = isinstance(raw.get("data"), dict) and raw["data"].get("dataset_info")  # which are not paths
    data_keys = ("dataset_info", "image_dir", *(() if has_names else ("train", "eval")))
    if isinstance(raw.get("data"), dict) and is_template_file(str(raw["data"].get("chat_template"))):
        data_keys += ("chat_template",)
    model_keys = ("path", "adapter", "reference", "reference_adapter")
    sections: list[tuple[Any, Sequence[str]]] = [(raw.get("model"), model_keys), (raw.get("data"), data_keys)]
    sections += [(reward, ("model", "base", "adapter", "function")) for reward in rewards]
    sections += [(reward.get("judge"), ("prompt",)) for reward in rewards if isinstance(reward, dict)]
    sections += [(raw.get("algorithm"), algorithm.model_settings) for algorithm in ALGORITHM_CONFIGS.values()]
    if isinstance(algorithm := raw.get("algorithm"), dict):  # a user's functions
        sections.append((algorithm, [key for key, value in algorithm.items() if ".py:" in str(value)]))
    if isinstance(rollout := raw.get("rollout"), dict):
        several = rollout.get("environment")
        sections += [
            (rollout, ["tools"]),
            (several, [*several]) if isinstance(several, dict) else (rollout, ["environment"]),
        ]
    for section, keys in sections:
        if isinstance(section, dict):
            section.update({key: changed(section[key]) for key in keys if key in section})


def _explain(error: ValidationError, raw: dict[str, Any]) -> Iterator[str]:
    """A line for each key at fault. pydantic reports a key once for each type that it might have had."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_key_of(detail, raw), []).append(detail)
    for key, details in by_key.items():
        first = details[0]
        if first["type"] == "extra_forbidden":
            yield f"{key} is not a known key.{_suggestion(key, raw)}"
        elif first["type"] == "missing":
            yield f"{key} is required."
        elif first["type"] == "algorithm_name":
            yield f"{key}.name {first['msg']}."
        elif not any(other.startswith(f"{key}.") for other in by_key) or first["type"] == "value_error":
            may_be_secret = key.startswith("rewards") and not key.endswith(("weight", "function", "builtin", "pattern"))
            found = "" if may_be_secret or isinstance(first["input"], dict) else f" (found {first['input']!r:.200})"
            complaints = " or ".join(dict.fromkeys(map(_complaint, details))).replace(" or should be ", " or ")
            yield f"{key}: {complaints}{found}." if key else f"{complaints}."


def _complaint(detail: ErrorDetails) -> str:
    if detail["type"] in ("model_type", "model_attributes_type"):
        return "should be a set of `key: value` settings"
    return re.sub(r"^(Input |Value error, )|, unable to (parse|interpret) .*", "", detail["msg"])


def _key_of(detail: ErrorDetails, raw: dict[str, Any]) -> str:
    """The dotted key of an error, without the names of union members that pydantic puts in its path."""
    node: Any = raw
    parts = []
    part: Any
    for part in detail["loc"]:
        if (isinstance(node, dict) and part in node) or (isinstance(node, list) and isinstance(part, int)):
            node = node[part]
            parts.append(part)
    if detail["type"] == "missing":
        parts.append(detail["loc"][-1])
    return ".".join(map(str, parts))


def _suggestion(key: str, raw: dict[str, Any]) -> str:
    section, _, name = key.rpartition(".")
    known = known_keys()
    if key in known:
        owner = raw[section].get("name", DEFAULT_ALGORITHM) if section == "algorithm" else "this entry"
        return f" It does not apply to {owner}."
    elsewhere = sorted(other for other in known if other.rpartition(".")[2] == TRL_NAMES.get(name, name))
    close = elsewhere or difflib.get_close_matches(re.sub(r"\.\d+", ".0", key), known, n=1, cutoff=0.75)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def _keys_of(kind: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys within a type. A list's entries go by the index 0."""
    for name, field in getattr(kind, "model_fields", {}).items():
        yield prefix + name
        yield from _keys_of(field.annotation, f"{prefix}{name}.")
    for member in get_args(kind):
        yield from _keys_of(member, f"{prefix}0." if get_origin(kind) is list else prefix)


def known_keys() -> set[str]:
    return set(_keys_of(Config)).union(*(_keys_of(section, "algorithm.") for section in ALGORITHM_CONFIGS.values()))
