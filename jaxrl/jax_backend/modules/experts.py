"""A mixture of experts. Each device keeps some experts, and the tokens of its replica come to them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec
from jax.tree_util import Partial

from jaxrl.formats.names import is_expert, target_of
from jaxrl.formats.peft import Lora
from jaxrl.formats.tensors import Shape
from jaxrl.jax_backend.modules.grouped import Step, in_blocks, sum_over_blocks
from jaxrl.jax_backend.modules.layers import ACTIVATIONS, Group, Linear, Matrix, Quantised, declare, dequantised
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture

AXES = ("experts", None, None)
Stacked = dict[str, tuple[Array, Array]]  # for each weight, its stack of layers and the layer to read


def in_stack(stack: Array, layer: Array | int) -> Any:
    """Stands for `stack[layer]`, where that holds experts and needs no gradient. Slicing it would copy them all.

    Its only leaf is `layer`, so a scan over all layers gives each its own.
    """
    return Partial(lambda layer: (stack, layer), layer)


class MixtureOfExperts(Group):
    def __init__(self, arch: Architecture, lora: Lora | None, quantization: str | None) -> None:
        assert arch.experts
        members: dict[str, object] = {}
        for path, shape in arch.experts.projections(arch.hidden_size).items():
            if is_expert(path):
                members[path] = _routed_linear(path, shape, lora, quantization)
            else:
                members[path] = Linear(path, shape, False, lora, quantization)
        for name, (outputs, inputs) in arch.experts.other_tensors(arch.hidden_size).items():
            members[name.removesuffix(".weight")] = Matrix((None, outputs), ("embed", inputs))
        super().__init__({path.removeprefix("mlp."): member for path, member in members.items()})
        self.sizes, self.activation = arch.experts, arch.activation
        self.lora_scale = lora.alpha / lora.rank if lora else 0

    def __call__(self, x: Array, layout: Layout, gates: Array | None) -> Array:
        tokens = x.reshape(-1, x.shape[-1])
        probabilities = jax.nn.softmax(self["gate"](tokens.astype(jnp.float32), layout))
        weights, chosen = jax.lax.top_k(probabilities, self.sizes.active)
        weights = weights / weights.sum(-1, keepdims=True) if self.sizes.normalises else weights
        y = self._routed(tokens, chosen, weights, gates, layout).reshape(x.shape)
        if self.sizes.shared_size:
            gate, up = (self[f"shared_expert.{name}_proj"](x, layout, gates) for name in ("gate", "up"))
            shared = self["shared_expert.down_proj"](ACTIVATIONS[self.activation](gate) * up, layout, gates)
            y += shared * jax.nn.sigmoid(self["shared_expert_gate"](x, layout))
        return y

    def _routed(self, x: Array, chosen: Array, weights: Array, gates: Array | None, layout: Layout) -> Array:
        """Every device computes what its own experts add to its replica's tokens, and those parts are summed."""
        state = nnx.to_flat_state(nnx.state(self["experts"]))
        values = {".".join(map(str, path)): variable.get_value() for path, variable in state}
        frozen = {name: value() for name, value in values.items() if isinstance(value, Partial)}
        trained = {name: value for name, value in values.items() if name not in frozen}
        count, (over,) = self.sizes.count, layout.sharding((self.sizes.count,), ("experts",)).spec
        held = count // layout.shards("experts") if over else count
        (by_token,) = layout.sharding(x.shape, ("routed" if over else "tokens",)).spec

        def on_device(tokens: tuple[Any, ...], frozen: Stacked, trained: dict[str, Array]) -> Array:
            x, chosen, weights, gates = tokens
            first = jax.lax.axis_index(over) * held if held < count else 0
            blocks, weights = in_blocks(chosen - first, weights, held, count, layout)
            return sum_over_blocks(partial(self._block, layout), blocks, (frozen, gates), x, weights, trained)[None]

        stacks = dict.fromkeys(frozen, (PartitionSpec(None, over), PartitionSpec()))
        specs = (PartitionSpec(by_token), stacks, PartitionSpec(over)), PartitionSpec(over, by_token)
        parts = layout.on_each_shard(on_device, *specs)((x, chosen, weights, gates), frozen, trained)
        return layout.constrain_tokens(parts.sum(axis=0), "embed")

    def _block(
        self,
        layout: Layout,
        step: Step,
        fixed: tuple[Stacked, Array | None],
        x: Array,
        weights: Array,
        trained: Mapping[str, Array],
    ) -> Array:
        """The weighted outputs of one step's experts for their rows."""
        frozen, gates = fixed
        own = {**trained, **{name: stack[layer, step.experts] for name, (stack, layer) in frozen.items()}}

        def times(x: Array, name: str) -> Array:
            pieces = {key.rpartition(".")[2]: piece for key, piece in own.items() if key.startswith(f"{name}.")}
            matrices = dequantised(pieces, layout, x.dtype) if pieces else own[name].astype(x.dtype)
            return step.project(x, matrices, layout)

        def linear(x: Array, path: str) -> Array:
            y = times(x, f"{path}.weight")
            if f"{path}.lora_A.weight" not in own:
                return y
            low_rank = times(x, f"{path}.lora_A.weight") * self.lora_scale
            return y + times(low_rank if gates is None else low_rank * step.rows(gates), f"{path}.lora_B.weight")

        gate, up = jnp.split(linear(x, "gate_up_proj"), 2, axis=-1)
        # Weighted before the last matmul, so that the backward pass has no need of that one's result.
        return linear((ACTIVATIONS[self.activation](gate) * up * weights[..., None]).astype(x.dtype), "down_proj")


def _routed_linear(path: str, shape: Shape, lora: Lora | None, quantization: str | None) -> Group:
    """One projection of all the routed experts, with any adapter."""
    (count, outputs, inputs), shapes = shape, {"weight": shape}
    if lora and target_of(path) in lora.targets:
        shapes |= {"lora_A.weight": (count, lora.rank, inputs), "lora_B.weight": (count, outputs, lora.rank)}
    members = {name: declare(*zip(AXES, sizes, strict=True)) for name, sizes in shapes.items()}
    return Group({**members, **({"weight": Quantised(quantization, shape, AXES)} if quantization else {})})
