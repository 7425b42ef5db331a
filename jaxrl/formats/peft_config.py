"""What an adapter_config.json says about each module: whether it is adapted, and with which rank and alpha."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt, TypeAdapter, ValidationError

from jaxrl.errors import InputError
from jaxrl.formats.experts import FUSED
from jaxrl.formats.names import HEAD, module_of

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
    """The keys of PEFT's LoraConfig that say what becomes of a module. Its methods take a path as PEFT names it."""

    r: PositiveInt
    lora_alpha: float
    use_rslora: bool | None = None
    rank_pattern: dict[Pattern, PositiveInt] | None = None
    alpha_pattern: dict[Pattern, float] | None = None
    target_modules: list[str] | str | None = None  # the ends of paths, or a regex for whole ones
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[Pattern] | Pattern | None = None
    target_parameters: list[str] | None = None  # the ends of the names of tensors, such as experts and routers
    modules_to_save: list[str] | None = None
    use_dora: bool | None = None
    ensure_weight_tying: bool | None = None  # a tied head then has the embedding's adapter, without being a target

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
        if self._parameter(path) or (self.ensure_weight_tying and path == module_of(HEAD)):
            return True
        if FUSED.fullmatch(f"{path}.weight"):  # it is a tensor, and no module
            return False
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

    def names(self, path: str) -> bool:
        """Whether it lists a module by name, to be adapted or saved whole."""
        targets = self.target_modules if isinstance(self.target_modules, list) else []
        return bool(self._parameter(path)) or _is_named(targets + (self.modules_to_save or []), path)

    def rank(self, path: str) -> int:
        return int(_first_match(self.rank_pattern, self._parameter(path) or path, self.r))

    def alpha(self, path: str) -> float:
        """The alpha that gives the module's scale when it is divided by the rank, under rsLoRA too."""
        alpha = _first_match(self.alpha_pattern, self._parameter(path) or path, self.lora_alpha)
        return alpha * (self.rank(path) ** 0.5 if self.use_rslora else 1)

    def _parameter(self, path: str) -> str | None:
        """The name of the module's tensor, if that is among `target_parameters`."""
        return next((name for name in (path, f"{path}.weight") if _is_named(self.target_parameters, name)), None)


def _is_named(names: list[str] | str | None, path: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names or ())


def _first_match(values: Mapping[str, float] | None, path: str, default: float) -> float:
    matching = (value for pattern, value in (values or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    return next(matching, default)
