"""LoRA adapter folders that PEFT loads."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError, log
from jaxrl.formats.files import read_json_if_present, read_json_object, write_json
from jaxrl.formats.names import component_of, for_file, from_file, is_lora, is_score, module_of, target_of
from jaxrl.formats.peft_config import PeftConfig
from jaxrl.formats.peft_experts import for_peft, from_peft
from jaxrl.formats.tensors import Stored, held, open_pickles, open_tensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
MODULES_FILE = "lora_modules.json"  # in a checkpoint: the rank and the scale of each module that its start had
PREFIX = "base_model.model."
MATRIX_LORA, EMBEDDING_LORA = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
MAGNITUDE = "lora_magnitude_vector"  # DoRA's
# PEFT's wrappers show in some names. Beside a whole module, it may save the frozen one that it was copied from.
WRAPPERS = re.compile(rf"\.(base_layer|modules_to_save)(?=\.)|(?<={MAGNITUDE})\.weight")
ORIGINAL = ".original_module."
# Each of these changes what the adapter computes.
UNSUPPORTED: tuple[str, ...] = ("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "lora_bias")
UNSUPPORTED += ("use_qalora", "use_bdlora", "arrow_config", "kasa_config")
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
ADVICE = "Merge it into its base with PEFT, and give the result as model.path."


@dataclass(frozen=True)
class Lora:
    """The form in which the engines hold an adapter: each of the `targets` has one rank, in every layer.

    An adapter that lacks a module, or has a lower rank in one, is padded with zeros. A row of A and its column of B
    that are both zero get no gradient, so the padding stays zero, and is cut off again when a checkpoint is read.
    """

    rank: int
    alpha: float
    targets: tuple[str, ...]
    scales: tuple[tuple[str, float], ...] = ()  # by path, for the modules whose scale is not alpha / rank
    config: PeftConfig | None = field(default=None, compare=False)  # of the folder that it was read from

    def scale(self, path: str) -> float:
        return dict(self.scales).get(path, self.alpha / self.rank)

    def for_base(self, base: dict[str, Any], names: Iterable[str]) -> "Lora":
        """The same under our names, which its tensors' `names` are already. `base` is the config of its base."""
        return replace(self, targets=targets_among(names), scales=tuple(from_file(base, dict(self.scales)).items()))


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which turns a weight W into W + (alpha / rank) * B @ A.

    Its tensors are named like `model.layers.0.mlp.up_proj.lora_A.weight`. It may also hold a whole vision encoder or
    projector, in place of its base's. Where modules differ, `rank` and `alpha` are the largest. One that holds anything
    else, as DoRA does, can only be merged.
    """

    rank: int
    alpha: float
    tensors: Mapping[str, NDArray[Any]]
    scales: tuple[tuple[str, float], ...] = ()
    config: PeftConfig | None = None

    @cached_property
    def lora(self) -> Lora:
        return Lora(self.rank, self.alpha, targets_among(self.tensors), self.scales, self.config)

    @property
    def whole_components(self) -> set[str]:
        return {component_of(name) for name in self.tensors if not is_lora(name) and not is_score(name)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256((repr(self.alpha / self.rank) + "".join(map(repr, self.scales))).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode() + tensor.tobytes())
        return digest.hexdigest()


def targets_among(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({target_of(module_of(name)) for name in names if is_lora(name)}))


def ranks_among(tensors: Mapping[str, Any]) -> dict[str, int]:
    """The rank of each module that these tensors adapt, by its path."""
    return {
        module_of(name): tensor.shape[axis]
        for side, axis in ((1, -1), (0, -2))
        for name, tensor in tensors.items()
        if name.endswith((MATRIX_LORA[side], EMBEDDING_LORA[side])) and len(tensor.shape) in (2, 3)
    }


def module_pattern(names: Iterable[str]) -> str:
    """PEFT's regex for just the modules that these tensors adapt. A vision encoder's end as a decoder's do."""
    paths = (re.escape(module_of(name)) for name in names if is_lora(name))
    return "|".join(sorted({re.sub(r"(?<=layers\\\.|blocks\\\.)\d+", r"\\d+", path) for path in paths}))


def open_adapter(folder: Path) -> tuple[dict[str, Stored], Lora]:
    """An adapter's tensors, under the paths of transformers' modules, and its settings."""
    config = read_json_object(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
        raise InputError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
    for option in UNSUPPORTED:
        if config.get(option):
            raise InputError(f"{folder / CONFIG_FILE} sets {option}, which is not supported. {ADVICE}")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise InputError(f"{folder / CONFIG_FILE} sets init_lora_weights to {start}, which changes the base. {ADVICE}")
    settings = PeftConfig.of(folder / CONFIG_FILE, config)
    is_pickled = (folder / PICKLED_FILE).exists() and not (folder / WEIGHTS_FILE).exists()
    stored = open_pickles(folder / PICKLED_FILE) if is_pickled else open_tensors(folder / WEIGHTS_FILE)
    stored = from_peft(folder, {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}, settings)
    unwrapped = {WRAPPERS.sub("", name): tensor for name, tensor in stored.items() if ORIGINAL not in name}
    tensors = _covered(folder, settings, unwrapped)
    ranks = ranks_among(tensors)
    for path, rank in ranks.items():
        if rank != settings.rank(path):
            raise InputError(f"{folder}: {path} has rank {rank}, where {CONFIG_FILE} calls for {settings.rank(path)}.")
    rank, alpha = max(ranks.values(), default=settings.r), max(map(settings.alpha, ranks), default=settings.lora_alpha)
    scales = {path: settings.alpha(path) / ranks[path] for path in ranks}
    return tensors, Lora(rank, alpha, targets_among(tensors), _unlike(alpha / rank, scales), settings)


def _covered(folder: Path, settings: PeftConfig, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The tensors without the LoRA matrices of the modules that the config leaves out, which PEFT does not load."""
    paths = ranks_among(tensors).keys()
    if spare := {path for path in paths if not settings.covers(path)}:
        if spare == paths:
            raise InputError(f"{folder / CONFIG_FILE} targets none of the adapter's modules, such as {min(spare)}.")
        log.warning(
            f"{folder / CONFIG_FILE} leaves out {len(spare)} of the adapter's modules, such as {min(spare)}. "
            "As in PEFT, they are not loaded."
        )
    return {name: tensor for name, tensor in tensors.items() if module_of(name) not in spare}


def _unlike(usual: float, scales: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    return tuple(sorted((path, scale) for path, scale in scales.items() if scale != usual))


def write_modules(folder: Path, start: Adapter) -> None:
    """Records in a checkpoint what `unpadded` needs to know of the adapter that the run started from."""
    lora, ranks = start.lora, ranks_among(start.tensors)
    write_json(folder / MODULES_FILE, {path: {"rank": rank, "scale": lora.scale(path)} for path, rank in ranks.items()})


def unpadded(folder: Path, tensors: Mapping[str, Stored], rank: int, alpha: float) -> tuple[dict[str, Stored], Lora]:
    """A checkpoint's adapter, with the modules, ranks and scales of the one that it started from, if any."""
    modules, own = read_json_if_present(folder / MODULES_FILE), {}
    padded = set(map(target_of, modules))
    for name, tensor in tensors.items():
        if not is_lora(name) or target_of(path := module_of(name)) not in padded:
            own[name] = tensor
        elif path in modules:
            kept = slice(modules[path]["rank"])
            cut = (..., kept, slice(None)) if ".lora_A." in name else (..., kept)
            own[name] = tensor if kept.stop == rank else held(tensor.whole()[cut])
    scales = {path: module["scale"] for path, module in modules.items()}
    covers_all = None if modules else PeftConfig(rank, alpha)
    return own, Lora(rank, alpha, targets_among(own), _unlike(alpha / rank, scales), covers_all)


def read_adapter(stored: Mapping[str, Stored], lora: Lora, base: dict[str, Any]) -> Adapter:
    """Reads all but a score head, under our tensor names, which depend on the config of its `base`."""
    tensors = {name: tensor for name, tensor in from_file(base, stored).items() if is_lora(name) or not is_score(name)}
    arrays = {name: tensor.whole().astype(np.float32) for name, tensor in tensors.items()}
    return Adapter(lora.rank, lora.alpha, arrays, lora.for_base(base, arrays).scales, lora.config)


def write_adapter(
    folder: Path,
    adapter: Adapter,
    name: str,
    revision: str | None,
    base: dict[str, Any],
    transposed: bool = False,
    linears: Iterable[str] = (),
    has_experts: bool = False,
) -> None:
    """Writes an adapter for the model of that `name` and `revision`, whose config is `base`.

    If it adapts a target in only some of the model's `linears`, its config lists its modules by their whole paths. So
    it does in a model that `has_experts`, where PEFT would take a bare `gate_proj` for theirs.
    """
    tensors = for_file(base, adapter.tensors, is_adapter=True)
    write_tensors(folder / WEIGHTS_FILE, {PREFIX + name: array for name, array in for_peft(tensors).items()})
    lora, ranks = adapter.lora, ranks_among(adapter.tensors)
    paths = for_file(base, {path: path for path in sorted(ranks)}, is_adapter=True)  # from the file's to ours
    alphas = {key: lora.scale(path) * ranks[path] for key, path in paths.items()}
    targets = module_pattern(tensors) if "vision_config" in base else targets_among(tensors)
    is_partial = any(target_of(path) in lora.targets and path not in ranks for path in linears)
    parameters = [key for key in paths if tensors[f"{key}.{MATRIX_LORA[0]}"].ndim == 3]
    whole = {module_of(name) for name in tensors if not is_lora(name)}
    within = tuple(f"{path}." for path in whole)  # PEFT cannot save one module within another
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if any(map(is_score, tensors)) else "CAUSAL_LM",
        "modules_to_save": sorted(path for path in whole if not path.startswith(within)) or None,
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": [key for key in paths if key not in parameters] if is_partial or has_experts else targets,
        **({"target_parameters": parameters} if parameters else {}),
        "rank_pattern": {key: ranks[path] for key, path in paths.items() if ranks[path] != lora.rank},
        "alpha_pattern": {key: alpha for key, alpha in alphas.items() if not math.isclose(alpha, lora.alpha)},
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config)
