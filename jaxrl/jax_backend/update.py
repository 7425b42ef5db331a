"""The optimiser step: gradients summed over micro-batches, clipped for each role apart, then AdamW."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Sharding

from jaxrl.engine.arrays import LossNamespace
from jaxrl.engine.micro_batches import LossTokens
from jaxrl.engine.objective import Loss, LossAndMetrics, Segments, Targets, TokenOutputs
from jaxrl.engine.packing import Packed
from jaxrl.engine.roles import decays, norm_metric
from jaxrl.jax_backend.forward import PassSettings, token_outputs
from jaxrl.jax_backend.modules.network import Role, Trained
from jaxrl.jax_backend.offloading import DEVICE, HOST, copied_to, moved_to, shardings_in

XP = LossNamespace(jnp, jax.lax.stop_gradient)


class TrainState(NamedTuple):
    """A checkpoint stores these fields under these names."""

    weights: Trained
    adam_mu: Trained
    adam_nu: Trained
    adam_count: Array


@dataclass(frozen=True)
class OptimiserSettings:
    adam_eps: float
    weight_decay: float
    max_grad_norm: float | None
    is_offloaded: bool = False  # whether the moments live on the host


def zeros_like(tree: Any, memory: str = DEVICE) -> Any:
    def zeros(x: Array) -> Array:
        on_device = jnp.zeros(x.shape, x.dtype, device=shardings_in(DEVICE, x))  # it fails to make them on the host
        return on_device if memory == DEVICE else moved_to(memory, on_device)

    return jax.tree.map(zeros, tree)


def add_gradients(
    total: Trained,
    trained: Trained,
    roles: Sequence[Role],
    packed: Packed,
    loss_tokens: LossTokens,
    features: Sequence[Array | None],
    targets: Targets,
    segments: Segments,
    scalars: Mapping[str, Array],
    loss: Loss,
    settings: PassSettings,
) -> tuple[Trained, dict[str, Array], dict[int, Array]]:
    """Adds a micro-batch's gradients to `total`.

    It also returns the metrics, and the gradients for the vision features of each role that trains its encoder.
    """

    def shard_loss(outputs: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
        return loss(XP, outputs, {**targets, **scalars}, segments)

    def whole_loss(trained: Trained, live: dict[int, Array]) -> LossAndMetrics:
        vision = [live.get(index, constant) for index, constant in enumerate(features)]
        outputs = token_outputs(roles, trained, packed, loss_tokens, vision, settings)
        return jax.tree.map(jnp.sum, jax.vmap(shard_loss)(outputs, targets, segments))

    live = {index: x for index, x in enumerate(features) if x is not None and roles[index].trains_vision_encoder}
    (value, metrics), (gradients, for_features) = jax.value_and_grad(whole_loss, (0, 1), has_aux=True)(trained, live)
    return jax.tree.map(jnp.add, total, gradients), {"loss": value, **metrics}, for_features


def apply_gradients(
    state: TrainState, gradients: Trained, learning_rate: float, settings: OptimiserSettings
) -> tuple[TrainState, dict[str, Array]]:
    """Takes a step in place, a tensor at a time. Returns the new state and each role's norm.

    So offloaded moments are never all on the device. Others go the same way, since XLA would round otherwise in one
    program for all tensors.
    """
    (norms, is_finite), rate = gradient_norms(gradients), np.float32(learning_rate)
    weights, mu, nu, count = state
    for owner, name in [(role, name) for role, tensors in weights.items() for name in tensors]:
        weight, moments = weights[owner][name], (mu[owner][name], nu[owner][name])
        moments = copied_to(DEVICE, moments) if settings.is_offloaded else moments
        inputs = gradients[owner][name], state.adam_count, norms[owner], is_finite, rate, decays(name), settings
        weights[owner][name], moments, count = compiled_adamw(weight.sharding, count.sharding)(weight, moments, *inputs)
        mu[owner][name], nu[owner][name] = moved_to(HOST, moments) if settings.is_offloaded else moments
    return state._replace(adam_count=count), {norm_metric(owner): norm for owner, norm in norms.items()}


@jax.jit
def gradient_norms(gradients: Trained) -> tuple[dict[str, Array], Array]:
    """Each role's norm, and whether all are finite. Clipped together, a large critic gradient would shrink the rest."""
    norms = {owner: optax.tree.norm(tree) for owner, tree in gradients.items()}
    return norms, jnp.isfinite(sum(norms.values()))


@cache
def compiled_adamw(of_weight: Sharding, of_count: Sharding) -> Callable[..., Any]:
    """What comes out is sharded like what went in, so each buffer is donated to its successor."""
    static, donated = ("is_decayed", "settings"), ("weight", "moments")
    return jax.jit(
        adamw, static_argnames=static, donate_argnames=donated, out_shardings=(of_weight, of_weight, of_count)
    )


def adamw(
    weight: Array,
    moments: tuple[Array, Array],
    gradient: Array,
    count: Array,
    norm: Array,
    is_finite: Array,
    learning_rate: Array,
    is_decayed: bool,
    settings: OptimiserSettings,
) -> tuple[Array, tuple[Array, Array], Array]:
    """One tensor's new weight, moments and count. Gradients that are not finite leave them as they were."""
    if most := settings.max_grad_norm:
        gradient = jnp.where(norm < most, gradient, gradient / norm * most)
    update, adam = optax.scale_by_adam(eps=settings.adam_eps).update(gradient, optax.ScaleByAdamState(count, *moments))
    stepped = weight - learning_rate * (update + settings.weight_decay * weight if is_decayed else update)
    return optax.tree.where(is_finite, (stepped, (adam.mu, adam.nu), adam.count), (weight, moments, count))
