"""The weights of the roles that are being sampled, in the form that decodes fastest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.engine.roles import Network
from jaxrl.formats.names import LANGUAGE, component_of, is_expert, is_lora
from jaxrl.jax_backend.modules.decoder import Decoder, Layer
from jaxrl.jax_backend.modules.layers import einsum
from jaxrl.jax_backend.modules.network import Role, Trained, Weights, bind, experts_in_stacks, parameters
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.experts import ROUTER


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DecodeWeights:
    network: Network = field(metadata={"static": True})
    weights: Weights
    unrolled: list[Weights]  # each layer's but for its experts, unless `weights` has them stacked
    # For each rank of the adapter, the index of the role that it belongs to. It is empty for a single role.
    owners: tuple[int, ...] = field(default=(), metadata={"static": True})

    def bind(self) -> tuple[Decoder, list[Layer]]:
        """The decoder and any unrolled layers, with no weight wider than the type that they compute in."""
        size = self.network.dtype.itemsize
        weights = {name: _cast(name, x, self.network) if x.itemsize > size else x for name, x in self.weights.items()}
        weights |= experts_in_stacks(self.weights)
        weights |= {name: x for layer in self.unrolled for name, x in layer.items()}  # binding needs one of each kind
        places = {n: index for stack in self.network.arch.stacks.values() for index, n in enumerate(stack)}
        layers = [
            bind(self.network, weights | layer | experts_in_stacks(self.weights, places[number])).model.layer(number)
            for number, layer in enumerate(self.unrolled)
        ]
        return bind(self.network, weights), layers


def decode_weights(roles: Sequence[Role], trained: Trained, layout: Layout) -> DecodeWeights:
    """Joins roles that share a base, and unless decoding is in place, copies the layers out of their stack.

    A scan would do that for every token. The copy has a single role's LoRA merged in. Experts are neither
    copied nor merged, since a token reads few of them.
    """
    model = _joined(roles, trained)
    if layout.phase != "decoding":
        return model
    network = model.network if model.owners or model.network.quantization else _merged(model.network)
    stacked = {name: x for name, x in model.weights.items() if name.startswith("model.layers.") and not is_expert(name)}
    layers: dict[int, Weights] = {}
    for label, stack in network.arch.stacks.items():
        own = {name: x for name, x in stacked.items() if name.startswith(f"model.layers.{label}.")}
        layers |= {number: _layer(own, index, model.network, network, layout) for index, number in enumerate(stack)}
    others = {name: (model.weights[name], axes) for name, _, axes in parameters(network) if name not in stacked}
    placed = {
        name: _placed(x, axes, network.dtype, layout) if component_of(name) == LANGUAGE and not is_expert(name) else x
        for name, (x, axes) in others.items()
    }
    return DecodeWeights(network, placed, [layers[number] for number in sorted(layers)], model.owners)


def _merged(network: Network) -> Network:
    """The network without the adapters that a copy takes in."""
    left = tuple(filter(is_expert, network.lora.targets)) if network.lora else ()
    return replace(network, lora=replace(network.lora, targets=left) if network.lora and left else None)


def _joined(roles: Sequence[Role], trained: Trained) -> DecodeWeights:
    """The base, with the roles' adapters side by side as one of a larger rank."""
    adapted = {index: role.weights(trained) for index, role in enumerate(roles) if role.network.lora}
    first = roles[min(adapted, default=0)]
    network, weights, owners = replace(first.network, heads=("tokens",)), first.weights(trained), tuple[int, ...]()
    if (lora := network.lora) and len(roles) > 1:
        network = replace(network, lora=replace(lora, rank=lora.rank * len(adapted), alpha=lora.alpha * len(adapted)))
        owners = tuple(index for index in adapted for _ in range(lora.rank))
        for name in filter(is_lora, weights):
            weights[name] = jnp.concatenate([x[name] for x in adapted.values()], axis=-2 if "lora_A" in name else -1)
    return DecodeWeights(network, {name: weights[name] for name, *_ in parameters(network)}, [], owners)


@partial(jax.jit, static_argnames=("source", "target", "layout"))
def _layer(stacked: Weights, index: Array, source: Network, target: Network, layout: Layout) -> Weights:
    layer = {}
    for parameter in (parameter for parameter in parameters(target) if parameter.name in stacked):
        name, weight = parameter.name, stacked[parameter.name][index]
        a, b = (stacked.get(f"{name.removesuffix('.weight')}.lora_{side}.weight") for side in "AB")
        if source.lora and source.lora != target.lora and a is not None and b is not None:
            weight += einsum("or,ri->oi", b[index], a[index]) * (source.lora.alpha / source.lora.rank)
        layer[name] = layout.constrain(_cast(name, weight, target), parameter.axes[1:])
    return layer


def _cast(name: str, weight: Array, network: Network) -> Array:
    """The weight in the network's type. Experts are cast as they are read, and routers and quantised pieces never."""
    is_kept = is_expert(name) or name.endswith(ROUTER) or ".weight." in name
    return weight if is_kept else weight.astype(network.dtype)


def _placed(weight: Array, axes: Sequence[str | None], dtype: jnp.dtype, layout: Layout) -> Array:
    return jax.device_put(weight.astype(dtype), layout.sharding(weight.shape, axes))
