"""What an adapter_config.json says about each module: whether it is adapted, and with which rank and alpha."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt, TypeAdapter, ValidationError

from jaxrl.errors import InputError

ALL_LINEAR = "all-linear"


def _compiles(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except re.error as error:
        raise ValueError(f"{pattern} is not a regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]


@dataclass(frozen=True)
class PeftConfig:
    """The keys of PEFT's LoraConfig that can differ between modules. Its methods take a path as PEFT names it."""

    r: PositiveInt
    lora_alpha: float
    use_rslora: bool | None = None
    rank_pattern: dict[Pattern, PositiveInt] | None = None
    alpha_pattern: dict[Pattern, float] | None = None
    target_modules: list[str] | str | None = None  # the ends of paths, or a regex for whole ones
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[Pattern] | Pattern | None = None

    @classmethod
    def of(cls, file: Path, settings: Mapping[str, Any]) -> "PeftConfig":
        try:
            config = TypeAdapter(cls).validate_python(settings)
            for regex in (config.target_modules, config.exclude_modules):
                re.compile(regex if isinstance(regex, str) else "")
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{file} does not describe a LoRA adapter: {first['loc'][0]}: {first['msg']}.") from None
        except re.error as error:
            raise InputError(f"{file}: {error.pattern!r} is not a regular expression ({error}).") from None
        return config

    def covers(self, path: str) -> bool:
        """Whether PEFT adapts this linear module. `layers_to_transform` does not narrow a regex or a whole path."""
        targets = self.target_modules if self.target_modules not in (None, ALL_LINEAR) else [path.rpartition(".")[2]]
        if _is_named(self.exclude_modules, path) or not _is_named(targets, path):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers or not isinstance(targets, list) or path in targets:
            return True
        stacks = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        found = (re.search(rf"(?:^|\.){stack}\.(?P<n>\d+)\.", path) for stack in filter(None, stacks or ()))
        layer = next(filter(None, found), None) if any(stacks or ()) else re.search(r"\.[^.]*\.(?P<n>\d+)\.", path)
        return layer is not None and int(layer["n"]) in layers

    def rank(self, path: str) -> int:
        return int(_first_match(self.rank_pattern, path, self.r))

    def alpha(self, path: str) -> float:
        """The alpha that gives the module's scale when it is divided by the rank, under rsLoRA too."""
        alpha = _first_match(self.alpha_pattern, path, self.lora_alpha)
        return alpha * (self.rank(path) ** 0.5 if self.use_rslora else 1)


def _is_named(names: list[str] | str | None, path: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names or ())


def _first_match(values: Mapping[str, float] | None, path: str, default: float) -> float:
    matching = (value for pattern, value in (values or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    return next(matching, default)
