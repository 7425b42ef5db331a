"""A mixture of experts."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.modules.layers import ACTIVATIONS, Group, Linear, Matrix, declare, einsum
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture


class MixtureOfExperts(Group):
    def __init__(self, arch: Architecture, lora: Lora | None, quantization: str | None) -> None:
        assert arch.experts
        members: dict[str, object] = {}
        for path, shape in arch.experts.projections(arch.hidden_size).items():
            if len(shape) == 3:
                members[f"{path}.weight"] = declare(*((None, size) for size in shape))
            else:
                members[path] = Linear(path, shape, False, lora, quantization)
        for name, (outputs, inputs) in arch.experts.other_tensors(arch.hidden_size).items():
            members[name.removesuffix(".weight")] = Matrix((None, outputs), ("embed", inputs))
        super().__init__({path.removeprefix("mlp."): member for path, member in members.items()})
        self.sizes, self.activation = arch.experts, arch.activation

    def __call__(self, x: Array, layout: Layout, gates: Array | None) -> Array:
        activation = ACTIVATIONS[self.activation]
        weights, chosen = jax.lax.top_k(jax.nn.softmax(self["gate"](x.astype(jnp.float32), layout)), self.sizes.active)
        weights = weights / weights.sum(-1, keepdims=True) if self.sizes.normalises else weights
        shares = (jax.nn.one_hot(chosen, self.sizes.count) * weights[..., None]).sum(-2).astype(x.dtype)
        gate_up, down = (self[f"experts.{name}_proj.weight"][...].astype(x.dtype) for name in ("gate_up", "down"))
        gate, up = jnp.split(einsum("...d,efd->...ef", x, gate_up), 2, axis=-1)
        y = einsum("...ef,edf->...d", activation(gate) * up * shares[..., None], down)
        if self.sizes.shared_size:
            gate, up = (self[f"shared_expert.{name}_proj"](x, layout, gates) for name in ("gate", "up"))
            shared = self["shared_expert.down_proj"](activation(gate) * up, layout, gates)
            y += shared * jax.nn.sigmoid(self["shared_expert_gate"](x, layout))
        return y
