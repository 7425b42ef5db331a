"""From a YAML file and overrides to a checked Config, with messages that name the key and the fix."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxrl.config import Config
from jaxrl.config.algorithm import ALGORITHM_CONFIGS, DEFAULT_ALGORITHM
from jaxrl.errors import InputError, as_input_error

RECIPES = Path(str(resources.files("jaxrl.recipes")))
NULL = re.compile(r"^(~|null|Null|NULL|None|)$")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to parse. YAML's own guesses turn 1e-5 into text and 010 into 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that _TextLoader would read as null."""


for _side in (_TextLoader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:null", NULL, ["~", "n", "N", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_config(name: str, overrides: Sequence[str] | Mapping[str, object]) -> Config:
    path = find_config(name)
    raw = read_yaml(path)
    raw.setdefault("output_dir", f"runs/{path.stem}")
    _anchor_paths(raw, path.parent)
    return build_config(name, raw, overrides)


def build_config(origin: str, raw: dict[str, Any], overrides: Sequence[str] | Mapping[str, object]) -> Config:
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides):
        if key == "train.epochs":
            _assign(raw, "train.steps", None)  # the file's would win otherwise
        _assign(raw, key, os.fspath(value) if isinstance(value, os.PathLike) else value)
    _anchor_paths(raw, Path.cwd())
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{origin}: " + "\n  ".join(_explain(error, raw))) from None


def config_to_yaml(config: Config, leave_defaults: bool = False) -> str:
    settings = config.model_dump(mode="json", exclude_defaults=leave_defaults)
    settings["algorithm"] = {"name": config.algorithm.name} | settings["algorithm"]
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    with as_input_error(f"{path} cannot be read", OSError):
        raw = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path} should hold `key: value` settings, such as model, data and rewards.")
    return raw


def find_config(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if name in recipe_names() and not path.is_file():
        return RECIPES / f"{name}.yaml"
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name} is neither a file nor a shipped recipe ({', '.join(recipe_names())}).")
    return path


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Use spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: {error.problem}.{advice}") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override}: a setting on the command line looks like train.steps=10.")
    is_yaml = value.startswith(("[", "{", '"', "'")) or NULL.match(value)
    try:
        return key, _parse_yaml(value, override) if is_yaml else value
    except InputError as error:
        raise InputError(f"{error} If it is meant as text, put it in quotes: \"{key}='...'\".") from None


def _assign(raw: dict[str, Any], key: str, value: object) -> None:
    node: Any = raw
    parts = key.split(".")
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


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    """Makes absolute each input path that exists under `folder`. The rest may be hub ids or module names."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": anchor(value["path"])}
        if not isinstance(value, str) or not value:
            return value
        if ".py:" in value:
            file, _, function = value.rpartition(":")
            return f"{anchor(file)}:{function}"
        path = folder / os.path.expanduser(value)  # noqa: PTH111  (Path.expanduser raises on an unknown ~name)
        return str(path.resolve()) if os.path.exists(path) else value  # noqa: PTH110  (Path.exists can raise too)

    rewards = raw["rewards"] if isinstance(raw.get("rewards"), list) else []
    has_names = isinstance(raw.get("data"), dict) and raw["data"].get("dataset_info")  # which are not paths
    data_keys = ("dataset_info", "image_dir", *(() if has_names else ("train", "eval")))
    sections: list[tuple[Any, Sequence[str]]] = [(raw.get("model"), ("path", "adapter")), (raw.get("data"), data_keys)]
    sections += [(reward, ("model", "base", "adapter", "function")) for reward in rewards]
    sections += [(raw.get("algorithm"), algorithm.model_settings) for algorithm in ALGORITHM_CONFIGS.values()]
    for section, keys in sections:
        if isinstance(section, dict):
            section.update({key: anchor(section[key]) for key in keys if key in section})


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
            found = "" if may_be_secret or isinstance(first["input"], dict) else f" (found {first['input']!r})"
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
    elsewhere = sorted(other for other in known if other.rpartition(".")[2] == name)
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
