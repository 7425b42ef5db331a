"""LoRA on experts that are stored as one tensor, between PEFT's layout and ours.

We hold `experts.down_proj.lora_A.weight` as [experts, rank, inputs], and B as [experts, outputs, rank]. PEFT has
matrices: A is [experts x rank, inputs], and B is [outputs, rank x experts]. Its names do not say which projection they
adapt. It wraps the experts' module once for each, so with both, the first lies under `experts.base_layer`.
"""

import re
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.peft_config import PeftConfig
from jaxrl.formats.tensors import Stored, held

OUTERMOST_FIRST = ("down_proj", "gate_up_proj")
WRAPPER = ".base_layer"
THEIRS = re.compile(r"(?P<experts>.*\.experts)(?P<wrappers>(\.base_layer)*)\.lora_(?P<side>[AB])\.weight")
OURS = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)\.lora_(?P<side>[AB])\.weight")


def from_peft(owner: object, tensors: Mapping[str, Stored], config: PeftConfig) -> dict[str, Stored]:
    ours = dict(tensors)
    for found in filter(None, map(THEIRS.fullmatch, tensors)):
        paths = [path for name in OUTERMOST_FIRST if config.covers(path := f"{found['experts']}.{name}")]
        if (depth := found["wrappers"].count(WRAPPER)) >= len(paths):
            raise InputError(f"{owner} holds {found[0]}, which adapts none of its config's target_parameters.")
        matrix, rank, is_a = ours.pop(found[0]).whole(), config.rank(paths[depth]), found["side"] == "A"
        if matrix.ndim != 2 or matrix.shape[0 if is_a else 1] % rank:
            raise InputError(f"{owner}: {found[0]} has shape {matrix.shape}, which does not fit a rank of {rank}.")
        ours[f"{paths[depth]}.lora_{found['side']}.weight"] = held(
            matrix.reshape(-1, rank, matrix.shape[1])
            if is_a
            else matrix.reshape(len(matrix), rank, -1).transpose(2, 0, 1)
        )
    return ours


def for_peft(tensors: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    theirs = dict(tensors)
    for found in filter(None, map(OURS.fullmatch, tensors)):
        experts, ending, stack = found["experts"], f"lora_{found['side']}.weight", theirs.pop(found[0])
        adapted = [name for name in OUTERMOST_FIRST if f"{experts}.{name}.{ending}" in tensors]
        theirs[f"{experts}{WRAPPER * adapted.index(found['projection'])}.{ending}"] = (
            stack.reshape(-1, stack.shape[2])
            if found["side"] == "A"
            else stack.transpose(1, 2, 0).reshape(stack.shape[1], -1)
        )
    return theirs
