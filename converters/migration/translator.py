"""A translation that accounts for every flag: it is mapped, or has no effect here, or is refused."""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxrl.errors import InputError

NOTHING = ("none", "null", "")
OFF = object()
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Fixed(NamedTuple):
    """A flag that we can honour at these values only. Any other would change the result."""

    values: tuple[str, ...]
    advice: str


def off(advice: str = "jaxrl does not have it") -> Fixed:
    return Fixed(("false", "0", *NOTHING), advice)


def each(names: str, meaning: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), meaning)


@dataclass(frozen=True)
class Vocabulary:
    """The flags of a tool. The docs' tables are written from these."""

    mapped: Mapping[str, str] = field(default_factory=dict)  # what each becomes
    idle: Mapping[str, str] = field(default_factory=dict)  # why each has no effect
    fixed: Mapping[str, Fixed] = field(default_factory=dict)

    def __or__(self, other: "Vocabulary") -> "Vocabulary":
        return Vocabulary({**self.mapped, **other.mapped}, {**self.idle, **other.idle}, {**self.fixed, **other.fixed})


class FlagTranslator:
    def __init__(self, tool: str, vocabulary: Vocabulary, given: Mapping[str, Any], devices: int) -> None:
        self.tool, self.devices, self._vocabulary = tool, devices, vocabulary
        given = dict(map(_negated, given.items()))
        self.settings: dict[str, Any] = {}  # by dotted key
        self.departures: list[str] = []
        self._lines, self._unread, self._sources = list[str](), dict(given), list[str]()
        self._given = dict(given)
        self._require_known()

    def text(self, flag: str, default: Any = None) -> Any:
        """The next setting is put down to the flags that were read for it."""
        assert flag in self._vocabulary.mapped, flag
        self._unread.pop(flag, None)
        self._sources += [flag] * (flag in self._given)
        if self.is_none(flag) or flag not in self._given:
            return default
        if not isinstance(self._given[flag], str):
            raise InputError(f"{flag} takes one value.")
        return self._given[flag]

    def is_empty(self, flag: str) -> bool:
        return self._given.get(flag) == ""

    def is_none(self, flag: str) -> bool:
        return self._given.get(flag, True) in (None, "None", "null", "")

    def texts(self, flag: str) -> list[str]:
        """Given with commas, as several words, or as a list."""
        if isinstance(value := self._given.get(flag), list):
            self._given[flag] = ",".join(map(str, value))
        return [item.strip() for item in self.text(flag, "").split(",") if item.strip()]

    def number(self, flag: str, default: Any = None) -> Any:
        return self._parsed(flag, default, "a number", _number)

    def count(self, flag: str, default: Any = None) -> Any:
        return self._parsed(flag, default, "a whole number above 0", _count)

    def switch(self, flag: str, default: bool = False) -> bool:
        return self._parsed(flag, default, "true or false", lambda text: TRUTH[text.lower()])

    def choice(self, flag: str, meanings: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.text(flag, default)
        if value is not None and value not in meanings:
            raise InputError(f"{flag} is {value}, and jaxrl has {', '.join(meanings)}.")
        return meanings.get(value)

    def required(self, flag: str) -> str:
        if (value := self.text(flag)) is None:
            raise InputError(f"{flag} is required.")
        return value

    def put(self, key: str, value: Any, how: str = "") -> None:
        """None leaves our own default, and OFF is null."""
        sources, self._sources = ", ".join(dict.fromkeys(self._sources)), []
        if value is not None:
            self.settings[key] = None if value is OFF else value
            self._lines.append(f"  {key}  <-  {sources or 'its default'}{f' ({how})' * bool(how)}")
        elif sources:
            self._lines.append(f"  {key} keeps its own default  <-  {sources}{f' ({how})' * bool(how)}")

    def note(self, text: str) -> None:
        """For flags that were read, and set nothing."""
        sources, self._sources = ", ".join(dict.fromkeys(self._sources)), []
        self._lines += [f"  {sources}: {text}"] if sources else []

    def account(self, show: Callable[[str], str]) -> str:
        """`show` gives a key's value in the finished config, which our own overrides may have changed."""
        lines = [f"From {self.tool}'s flags:"]
        for line in self._lines:
            key = line.split()[0]
            lines.append(line.replace(key, f"{key}={show(key)}", 1) if key in self.settings else line)
        reasons: dict[str, list[str]] = {}
        for flag in self._unread:
            why = "that is how jaxrl works already" if flag in self._vocabulary.fixed else "this job makes no use of it"
            reasons.setdefault(self._vocabulary.idle.get(flag, why), []).append(flag)
        lines += ["No effect here:"] * bool(reasons) + [
            f"  {', '.join(flags)}: {why}" for why, flags in reasons.items()
        ]
        return "\n".join([*lines, f"Unlike {self.tool}, on purpose:", *(f"  {text}" for text in self.departures)])

    def _parsed(self, flag: str, default: Any, kind: str, parse: Callable[[str], Any]) -> Any:
        text = self.text(flag)
        try:
            return default if text is None else parse(text)
        except (ValueError, KeyError):
            raise InputError(f"{flag} should be {kind}, not {text!r}.") from None

    def _require_known(self) -> None:
        words, problems = self._vocabulary, []
        known = [*words.mapped, *words.idle, *words.fixed]
        for flag, value in self._unread.items():
            if flag not in known:
                close = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(flag, known, n=1, cutoff=0.8))
                problems.append(f"{flag} is not known here, and ignoring it could change the result. Remove it.{close}")
            elif (fixed := words.fixed.get(flag)) and _plain(value) not in map(_plain, fixed.values):
                problems.append(f"{flag} would change the result: {fixed.advice}. Remove it.")
        if problems:
            raise InputError(f"Of {self.tool}'s flags, " + "\n  ".join(problems))


def _negated(pair: tuple[str, Any]) -> tuple[str, Any]:
    """transformers' parser switches a flag off as `--no_flag`."""
    flag, value = pair
    return (flag.removeprefix("no_"), "false") if flag.startswith("no_") and value == "true" else pair


def _plain(value: object) -> object:
    try:
        return float(str(value))
    except ValueError:
        return str(value).lower()


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return int(number) if number.is_integer() else number


def _count(text: str) -> int:
    if not isinstance(number := _number(text), int) or number < 1:
        raise ValueError
    return number
