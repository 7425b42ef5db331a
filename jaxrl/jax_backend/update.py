"""The optimiser step: gradients summed over micro-batches, clipped for each role apart, then AdamW."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.engine.objective import Loss
from jaxrl.engine.packing import Packed, Responses
from jaxrl.engine.roles import decays, norm_metric
from jaxrl.jax_backend.forward import PassSettings, token_outputs
from jaxrl.jax_backend.modules.network import Role, Trained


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


def zeros_like(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), tree)


def add_gradients(
    total: Trained,
    trained: Trained,
    roles: Sequence[Role],
    packed: Packed,
    responses: Responses,
    features: Sequence[Array | None],
    targets: Any,
    scalars: Mapping[str, Array],
    loss: Loss,
    settings: PassSettings,
) -> tuple[Trained, dict[str, Array], dict[int, Array]]:
    """Also returns the gradients for the features of each role that trains its tower, by the role's index."""

    def objective(trained: Trained, seen: dict[int, Array]) -> tuple[Array, dict[str, Array]]:
        every = [seen.get(index, own) for index, own in enumerate(features)]
        outputs = token_outputs(roles, trained, packed, responses, every, settings)
        return loss(jnp, outputs._replace(constant_logprobs=jax.lax.stop_gradient(outputs.logprobs)), targets, scalars)

    seen = {index: own for index, own in enumerate(features) if own is not None and roles[index].trains_vision_encoder}
    (value, metrics), (gradients, for_seen) = jax.value_and_grad(objective, (0, 1), has_aux=True)(trained, seen)
    return jax.tree.map(jnp.add, total, gradients), {"loss": value, **metrics}, for_seen


def apply_gradients(
    state: TrainState, gradients: Trained, learning_rate: Array, settings: OptimiserSettings
) -> tuple[TrainState, dict[str, Array]]:
    norms = {owner: optax.tree.norm(own) for owner, own in gradients.items()}
    if settings.max_grad_norm:
        # Clipped together, a large critic gradient would shrink the policy's.
        clip = optax.clip_by_global_norm(settings.max_grad_norm)
        gradients = {owner: clip.update(own, optax.EmptyState())[0] for owner, own in gradients.items()}

    adam = optax.ScaleByAdamState(state.adam_count, state.adam_mu, state.adam_nu)
    updates, adam = optax.scale_by_adam(eps=settings.adam_eps).update(gradients, adam)
    decay = optax.add_decayed_weights(settings.weight_decay, partial(jax.tree.map_with_path, _decays))
    updates, _ = decay.update(updates, decay.init(state.weights), state.weights)
    weights = optax.tree.add_scale(state.weights, -learning_rate, updates)
    # A gradient that is not finite leaves the state as it was.
    stepped = TrainState(weights, adam.mu, adam.nu, adam.count)
    state = optax.tree.where(jnp.isfinite(sum(norms.values())), stepped, state)
    return state, {norm_metric(owner): norm for owner, norm in norms.items()}


def _decays(path: tuple[Any, ...], _: Array) -> bool:
    return decays(path[-1].key)
