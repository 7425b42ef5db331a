"""Between the ways in which files store experts, and one tensor of [experts, outputs, inputs] for each projection."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Index, Shape, Stored, shapes_of
from jaxrl.formats.views import transposed, view

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)\.weight")
EXPERT = re.compile(r".*\.experts\.\d+\.")  # starts the name of one expert's tensor
# By model_type, how its makers store experts. Other families have one tensor for each projection, as we do.
SEPARATE, TRANSPOSED = ("qwen3_moe",), ("qwen3_vl_moe",)


def fused_experts(tensors: Mapping[str, Stored], expected: Mapping[str, Shape]) -> dict[str, Stored]:
    """The tensors, with the experts of each layer under the name and in the shape that is `expected`."""
    fused, stored = dict(tensors), {f"{name}.weight": tensor.shape for name, tensor in tensors.items()}
    for found in filter(None, map(FUSED.fullmatch, expected)):
        name, shape = found[0], expected[found[0]]
        names = [[f"{found[1]}.{n}.{part}.weight" for part in PARTS[found[2]]] for n in range(shape[0])]
        if whole := fused.pop(name.removesuffix(".weight"), None):
            fused[name] = transposed(whole) if lies_transposed(name, stored) else whole
        elif all(part in fused for parts in names for part in parts):
            fused[name] = _joined([[fused.pop(part) for part in parts] for parts in names])
    return fused


def separate_experts(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors, with a matrix for each projection of each expert."""
    separate = dict(tensors)
    for found in filter(None, map(FUSED.fullmatch, tensors)):
        whole, parts = separate.pop(found[0]), PARTS[found[2]]
        shape = whole.shape[1] // len(parts), whole.shape[2]
        for expert, place in np.ndindex(whole.shape[0], len(parts)):
            within = slice(expert, expert + 1), slice(place * shape[0], (place + 1) * shape[0])
            read = partial(_read_part, whole, within)
            separate[f"{found[1]}.{expert}.{parts[place]}.weight"] = Stored(shape, whole.dtype, read)
    return separate


def experts_for_file(config: HfConfig, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors, with the experts as their family's makers store them."""
    if config.get("model_type") in SEPARATE:
        return separate_experts(tensors)
    experts = {name: tensors[name] for name in filter(FUSED.fullmatch, tensors)}
    # transformers tells each tensor's orientation by its own shape, and takes a square one as it lies.
    if config.get("model_type") in TRANSPOSED and all(x != y for _, x, y in shapes_of(experts).values()):
        experts = {name: transposed(tensor) for name, tensor in experts.items()}
    others = {name: tensor for name, tensor in tensors.items() if name not in experts}
    return others | {name.removesuffix(".weight"): tensor for name, tensor in experts.items()}


def lies_transposed(name: str, shapes: Mapping[str, Shape]) -> bool:
    """Whether `name` holds experts as [experts, inputs, outputs]. A layer's two tensors tell, even if one is square."""
    if not (found := FUSED.fullmatch(name)):
        return False
    gate_up, down = (shapes.get(f"{found[1]}.{projection}.weight", ()) for projection in PARTS)
    return len(gate_up) == len(down) == 3 and gate_up[2] == 2 * down[1]


def _read_part(experts: Stored, within: Index, index: Index) -> NDArray[Any]:
    return experts.read(within)[0][index]


def _joined(experts: Sequence[Sequence[Stored]]) -> Stored:
    (outputs, inputs), count = experts[0][0].shape, len(experts[0])

    def read(index: Index) -> NDArray[Any]:
        """Reads only that slice of each part, which may have to be dequantised."""
        chosen, rows, columns = index
        own = [slice(*np.clip(np.array([rows.start, rows.stop]) - n * outputs, 0, outputs)) for n in range(count)]
        slices = ([part.read((x, columns)) for part, x in zip(parts, own, strict=True)] for parts in experts[chosen])
        return np.stack(list(map(np.concatenate, slices)))

    return view((len(experts), count * outputs, inputs), experts[0][0].dtype, read)
