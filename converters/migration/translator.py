"""Translates another tool's flags into settings. Every flag is mapped, reported as having no effect, or refused."""

import difflib
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jaxrl.errors import InputError, as_input_error

NOTHING = ("none", "null", "")
OFF = object()  # a setting's null
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Fixed(NamedTuple):
    """A flag that we can honour at these values only. Any other would change the result."""

    values: Collection[str]
    advice: str
    note: str = "that is how jaxrl works already"  # said of a value that is accepted


def off(advice: str) -> Fixed:
    """Describes a flag that must be off or unset."""
    return Fixed(("false", "0", "[]", "{}", *NOTHING), advice)


def lacks(feature: str, *values: str) -> Fixed:
    """Describes a flag that asks for a `feature` that jaxrl lacks, unless it is off or has one of these `values`."""
    advice = f"jaxrl does not have {feature}"
    return Fixed((*values, *NOTHING), advice) if values else off(advice)


class FlagTable:
    """All the flags of a tool that jaxrl knows, from which the docs' tables are written.

    `mapped` says what a flag becomes, `ignored` why it has no effect, and `fixed` which values it may have. A key may
    list several flags, separated by spaces.
    """

    def __init__(
        self, mapped: Mapping[str, str] = {}, ignored: Mapping[str, str] = {}, fixed: Mapping[str, Fixed] = {}
    ) -> None:
        self.mapped = {flag: setting for flags, setting in mapped.items() for flag in flags.split()}
        self.ignored = {flag: reason for flags, reason in ignored.items() for flag in flags.split()}
        self.fixed = {flag: allowed for flags, allowed in fixed.items() for flag in flags.split()}

    def __or__(self, other: "FlagTable") -> "FlagTable":
        return FlagTable(self.mapped | other.mapped, self.ignored | other.ignored, self.fixed | other.fixed)


class FlagTranslator:
    """Reads a tool's flags, collects the settings that they become, and records which flags led to each.

    `flags.put("train.seed", flags.number("seed", 42))` is explained to the user as `train.seed=42  <-  seed`.
    """

    def __init__(self, tool: str, table: FlagTable, given: Mapping[str, Any], devices: int) -> None:
        self.tool, self.devices, self._table = tool, devices, table
        self.settings: dict[str, Any] = {}  # by dotted key
        self._differences: list[str] = []
        self.given: dict[str, Any] = {}
        for flag, value in given.items():  # transformers' parser reads `--no_flag` as `--flag false`
            is_negated = flag.startswith("no_") and value == "true"
            self.given |= {flag.removeprefix("no_"): "false"} if is_negated else {flag: value}
        self._unread = dict(self.given)
        self._sources: list[str] = []  # the flags that were read since the last `put` or `note`
        self._lines: list[str] = []
        self._require_known()

    def text(self, flag: str, default: Any = None) -> Any:
        """Returns a flag's value, and counts the flag as a source of the next setting."""
        assert flag in self._table.mapped, flag
        self._unread.pop(flag, None)
        self._sources += [flag] * (flag in self.given)
        if self.is_none(flag) or flag not in self.given:
            return default
        if not isinstance(self.given[flag], str):
            raise InputError(f"{flag} takes one value.")
        return self.given[flag]

    def is_none(self, flag: str) -> bool:
        return self.given.get(flag, True) in (None, "None", "null", "")

    def texts(self, flag: str) -> list[str]:
        """Returns a flag's values, which may be given with commas, as several words, or as a list."""
        if isinstance(value := self.given.get(flag), list):
            self.given[flag] = ",".join(map(str, value))
        return [item.strip() for item in self.text(flag, "").split(",") if item.strip()]

    def structure(self, flag: str, kind: type[dict[str, Any] | list[Any]]) -> Any:
        """Returns a flag's mapping or list, which a command line gives as JSON. It is empty if the flag is unset."""
        value = self.given.get(flag)
        if isinstance(value, dict | list):
            self._unread.pop(flag, None)
            self._sources.append(flag)
        elif (text := self.text(flag)) is None:
            return kind()
        else:
            with as_input_error(f"{flag} is not JSON", ValueError, RecursionError):
                value = json.loads(text)
        if not isinstance(value, kind):
            raise InputError(f"{flag} should be a {'list' if kind is list else 'mapping of names to values'}.")
        return value

    def number(self, flag: str, default: Any = None) -> Any:
        if (text := self.text(flag)) is None:
            return default
        if not isinstance(number := _plain(text), float) or not math.isfinite(number):
            raise InputError(f"{flag} should be a number, not {text!r}.")
        return int(number) if number.is_integer() else number

    def count(self, flag: str, default: Any = None) -> Any:
        if (number := self.number(flag)) is not None and (number % 1 or number < 1):
            raise InputError(f"{flag} should be a whole number above 0, not {self.given[flag]!r}.")
        return number or default

    def switch(self, flag: str, default: bool = False) -> bool:
        if (text := self.text(flag, str(default))).lower() not in TRUTH:
            raise InputError(f"{flag} should be true or false, not {text!r}.")
        return TRUTH[text.lower()]

    def choice(self, flag: str, choices: Collection[str], default: str | None = None) -> Any:
        """Returns a flag's value, which must be among `choices`. If they are a mapping, returns what it maps to."""
        value = self.text(flag, default)
        if value is not None and value not in choices:
            raise InputError(f"{flag} is {value}, and jaxrl has {', '.join(choices)}.")
        return choices.get(value) if isinstance(choices, Mapping) else value

    def required(self, flag: str) -> str:
        if (value := self.text(flag)) is None:
            raise InputError(f"{flag} is required.")
        return value

    def put(self, key: str, value: Any, how: str = "") -> None:
        """Sets `key`, with `how` as a remark. None leaves our own default, and OFF is null."""
        sources, remark = ", ".join(dict.fromkeys(self._sources)), f" ({how})" if how else ""
        self._sources.clear()
        if value is not None:
            self.settings[key] = None if value is OFF else value
            self._lines.append(f"  {key}  <-  {sources or 'its default'}{remark}")
        elif sources:
            self._lines.append(f"  {key} keeps its own default  <-  {sources}{remark}")

    def withdraw(self, key: str) -> None:
        """Undoes any `put` of `key`."""
        self.settings.pop(key, None)
        self._lines = [line for line in self._lines if line.split()[0] != key]

    def note(self, text: str) -> None:
        """Says why the flags that were just read set nothing."""
        if self._sources:
            self._lines.append(f"  {', '.join(dict.fromkeys(self._sources))}: {text}")
        self._sources.clear()

    def differ(self, *texts: str) -> None:
        """Says where jaxrl differs from the tool on purpose."""
        self._differences += texts

    def explain(self, show: Callable[[str], str]) -> str:
        """Says what became of each flag. `show` gives a key's final value, which our overrides may have changed."""
        lines = [f"From {self.tool}'s flags:"]
        for line in self._lines:
            key = line.split()[0]
            lines.append(line.replace(key, f"{key}={show(key)}", 1) if key in self.settings else line)
        reasons: dict[str, list[str]] = {}
        for flag in self._unread:
            why = self._table.fixed[flag].note if flag in self._table.fixed else "this job makes no use of it"
            reasons.setdefault(self._table.ignored.get(flag, why), []).append(flag)
        if reasons:
            lines += ["No effect here:", *(f"  {', '.join(flags)}: {why}" for why, flags in reasons.items())]
        return "\n".join([*lines, f"Unlike {self.tool}, on purpose:", *(f"  {text}" for text in self._differences)])

    def _require_known(self) -> None:
        table, problems = self._table, []
        known = [*table.mapped, *table.ignored, *table.fixed]
        for flag, value in self._unread.items():
            if flag not in known:
                close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
                hint = f" Did you mean {close[0]}?" if close else ""
                problems.append(f"{flag} is not known here, and ignoring it could change the result. Remove it.{hint}")
            elif (fixed := table.fixed.get(flag)) and _plain(_single(value)) not in map(_plain, fixed.values):
                problems.append(f"{flag} would change the result: {fixed.advice}. Remove it.")
        if problems:
            raise InputError(f"Of {self.tool}'s flags, " + "\n  ".join(problems))


def _single(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _plain(value: object) -> object:
    try:
        return float(str(value))
    except ValueError:
        return str(value).lower()
