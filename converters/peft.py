"""LoRA adapter folders that PEFT loads."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.architecture import Lora, is_score
from converters.errors import InputError
from converters.files import read_json_object, write_json
from converters.pickled import open_pickles
from converters.tensors import Stored, open_tensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
PREFIX = "base_model.model."
# Each of these changes what the adapter computes.
UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """W + (alpha / rank) * B @ A. Tensors are named like `model.layers.0.mlp.up_proj.lora_A.weight`."""

    rank: int
    alpha: float
    tensors: Mapping[str, NDArray[Any]]

    @property
    def lora(self) -> Lora:
        """Its targets are the last names of the adapted modules, such as `up_proj`."""
        targets = {name.split(".")[-3] for name in self.tensors if not is_score(name)}
        return Lora(self.rank, self.alpha, tuple(sorted(targets)))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.alpha / self.rank).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode() + tensor.tobytes())
        return digest.hexdigest()


def read_adapter(folder: Path) -> Adapter:
    """Its LoRA matrices. A classifier's head is among `open_adapter_tensors`."""
    config = read_json_object(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= config.keys():
        raise InputError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
    advice = "Merge it into its base with PEFT, and give the result as model.path."
    for option in UNSUPPORTED:
        if config.get(option):
            raise InputError(f"{folder / CONFIG_FILE} sets {option}, which is not supported. {advice}")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_STARTS:
        raise InputError(f"{folder / CONFIG_FILE} sets init_lora_weights to {start}, which changes the base. {advice}")
    stored = {name: tensor for name, tensor in open_adapter_tensors(folder).items() if not is_score(name)}
    for name in stored:
        if not name.endswith((".lora_A.weight", ".lora_B.weight")):
            raise InputError(f"{folder} holds {name}, which is not a LoRA matrix. {advice}")
    rank = config["r"]
    alpha = config["lora_alpha"] * (rank**0.5 if config.get("use_rslora") else 1)
    return Adapter(rank, alpha, {name: tensor.whole().astype(np.float32) for name, tensor in stored.items()})


def open_adapter_tensors(folder: Path) -> dict[str, Stored]:
    is_pickled = (folder / PICKLED_FILE).exists() and not (folder / WEIGHTS_FILE).exists()
    tensors = open_pickles(folder / PICKLED_FILE) if is_pickled else open_tensors(folder / WEIGHTS_FILE)
    return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


def write_adapter(folder: Path, adapter: Adapter, base: str, revision: str | None) -> None:
    write_tensors(folder / WEIGHTS_FILE, {PREFIX + name: array for name, array in adapter.tensors.items()})
    is_classifier = any(map(is_score, adapter.tensors))
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if is_classifier else "CAUSAL_LM",
        "modules_to_save": ["score"] if is_classifier else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        "lora_dropout": 0.0,
        "target_modules": adapter.lora.targets,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG_FILE, config)
