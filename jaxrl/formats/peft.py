"""LoRA adapter folders that PEFT loads."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object, write_json
from jaxrl.formats.names import LANGUAGE, component_of, for_file, from_file, is_lora, is_score, module_of, target_of
from jaxrl.formats.tensors import Stored, open_pickles, open_tensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
PREFIX = "base_model.model."
# Each of these changes what the adapter computes.
UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
ADVICE = "Merge it into its base with PEFT, and give the result as model.path."


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which turns a weight W into W + (alpha / rank) * B @ A.

    Its tensors are named like `model.layers.0.mlp.up_proj.lora_A.weight`. It may also hold a whole vision encoder or
    projector, in place of its base's.
    """

    rank: int
    alpha: float
    tensors: Mapping[str, NDArray[Any]]

    @property
    def lora(self) -> Lora:
        return Lora(self.rank, self.alpha, targets_among(self.tensors))

    @property
    def whole_components(self) -> set[str]:
        return {component_of(name) for name in self.tensors if not is_lora(name) and not is_score(name)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.alpha / self.rank).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode() + tensor.tobytes())
        return digest.hexdigest()


def targets_among(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({target_of(module_of(name)) for name in names if is_lora(name)}))


def module_pattern(names: Iterable[str]) -> str:
    """PEFT's regex for just the modules that these tensors adapt. A vision encoder's end as a decoder's do."""
    paths = (re.escape(module_of(name)) for name in names if is_lora(name))
    return "|".join(sorted({re.sub(r"(?<=layers\\\.|blocks\\\.)\d+", r"\\d+", path) for path in paths}))


def open_adapter(folder: Path) -> tuple[dict[str, Stored], Lora]:
    """An adapter's tensors, under the names in its file, and its settings."""
    config = read_json_object(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
        raise InputError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
    for option in UNSUPPORTED:
        if config.get(option):
            raise InputError(f"{folder / CONFIG_FILE} sets {option}, which is not supported. {ADVICE}")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise InputError(f"{folder / CONFIG_FILE} sets init_lora_weights to {start}, which changes the base. {ADVICE}")
    alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    is_pickled = (folder / PICKLED_FILE).exists() and not (folder / WEIGHTS_FILE).exists()
    stored = open_pickles(folder / PICKLED_FILE) if is_pickled else open_tensors(folder / WEIGHTS_FILE)
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    return tensors, Lora(config["r"], alpha, targets_among(tensors))


def read_adapter(owner: object, stored: Mapping[str, Stored], lora: Lora, base: dict[str, Any]) -> Adapter:
    """Reads all but a score head, under our tensor names, which depend on the config of its `base`."""
    tensors = {name: tensor for name, tensor in from_file(base, stored).items() if not is_score(name)}
    for name in tensors:
        if not name.endswith((".lora_A.weight", ".lora_B.weight")) and component_of(name) == LANGUAGE:
            raise InputError(f"{owner} holds {name}, which is not a LoRA matrix. {ADVICE}")
    return Adapter(lora.rank, lora.alpha, {name: tensor.whole().astype(np.float32) for name, tensor in tensors.items()})


def write_adapter(
    folder: Path, adapter: Adapter, name: str, revision: str | None, base: dict[str, Any], transposed: bool = False
) -> None:
    """Writes an adapter for the model of that `name` and `revision`, whose config is `base`."""
    tensors = for_file(base, adapter.tensors, is_adapter=True)
    write_tensors(folder / WEIGHTS_FILE, {PREFIX + name: array for name, array in tensors.items()})
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if any(map(is_score, tensors)) else "CAUSAL_LM",
        "modules_to_save": sorted({module_of(name) for name in tensors if not is_lora(name)}) or None,
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": module_pattern(tensors) if "vision_config" in base else targets_among(tensors),
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config)
