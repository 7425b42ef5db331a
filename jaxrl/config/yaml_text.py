"""YAML as text values, within limits on its size. Every file and override that jaxrl reads comes through here."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from jaxrl.errors import InputError, as_input_error

# An alias counts as all that it stands for.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 2**20, 50_000, 50
NULL = re.compile(r"^(~|null|Null|NULL|None|)$")
SCALAR = re.compile(r"^(true|True|false|False|[-+]?((0|[1-9]\d{0,99})(\.\d*)?|\.\d+)([eE][-+]?\d+)?)$")


class Unquoted(str):
    """A number or a boolean written without quotes. It is text, unless a setting has no type to parse it by."""

    def value(self) -> bool | int | float:
        if self.isalpha():
            return self.lower() == "true"
        return int(self) if self.lstrip("-+").isdigit() else float(self)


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
    """Quotes the text that _TextLoader would read as null, or as `Unquoted`."""


for _side in (_TextLoader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:null", NULL, ["~", "n", "N", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])
_TextLoader.add_implicit_resolver("!unquoted", SCALAR, None)
_TextLoader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))
_Dumper.add_implicit_resolver("!unquoted", SCALAR, None)
_Dumper.add_representer(Unquoted, lambda dumper, text: dumper.represent_str(str(text)))


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    with as_input_error(f"{path} cannot be read", OSError), path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    raw = parse_yaml(content, str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path} should hold `key: value` settings, such as model, data and rewards.")
    return raw


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MOST_BYTES:
        raise InputError(f"{origin} is too large for a config: the limit is {MOST_BYTES:,} bytes.")
    try:
        _require_within_limits(text)
        return _unshared(yaml.load(text, _TextLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Use spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        if ":\xa0" in ((error.problem_mark and error.problem_mark.buffer) or ""):  # as in text copied from a web page
            advice += " A colon there has a non-breaking space after it. Use a plain one."
        raise InputError(f"{origin}{line}: {error.problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError):  # PyYAML lets these out
        raise InputError(f"{origin} has a value that does not fit its `!!` tag, or a bad escape.") from None


@dataclass
class _Size:
    """The size of a YAML node, with its aliases expanded."""

    anchor: str | None = None
    values: int = 1
    characters: int = 0
    levels: int = 0


def _require_within_limits(text: str | bytes) -> None:
    """Measures the parser's events, and so stops before anything large is built."""
    total, enclosing, anchors = _Size(), [_Size()], dict[str | None, _Size]()
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            size = enclosing.pop()
        elif isinstance(event, yaml.NodeEvent):
            size = _size_of(event, anchors)
            total.values += size.values
            total.characters += size.characters
            if excess := _excess(total, len(enclosing) - 1 + size.levels):
                raise _error_at(event, excess)
            if isinstance(event, yaml.CollectionStartEvent):
                enclosing.append(size)
                continue
        else:
            continue
        anchors[size.anchor], parent = size, enclosing[-1]
        parent.values += size.values
        parent.characters += size.characters
        parent.levels = max(parent.levels, size.levels + 1)


def _size_of(event: Any, anchors: dict[str | None, _Size]) -> _Size:
    if isinstance(event, yaml.ScalarEvent):
        return _Size(event.anchor, characters=len(event.value))
    if isinstance(event, yaml.CollectionStartEvent):
        return _Size(event.anchor, levels=1)
    if event.anchor not in anchors:
        raise _error_at(event, f"the alias *{event.anchor} has no anchor before it, or lies within its own")
    return anchors[event.anchor]


def _error_at(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _excess(total: _Size, levels: int) -> str:
    if levels > MOST_LEVELS:
        return f"it is nested too deeply: the limit is {MOST_LEVELS} levels"
    if total.values > MOST_VALUES or total.characters > MOST_BYTES:
        limits = f"{MOST_VALUES:,} keys and values and {MOST_BYTES:,} characters"
        return f"it is too large for a config: the limits are {limits}, with each alias expanded"
    return ""


def _unshared(value: Any) -> Any:
    """A copy in which each alias has a value of its own, so that an override changes one place only."""
    if isinstance(value, dict):
        return {key: _unshared(child) for key, child in value.items()}
    return [_unshared(child) for child in value] if isinstance(value, list) else value
