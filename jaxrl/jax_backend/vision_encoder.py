"""The programs of a vision encoder: features for a batch of tiles, and the way back for their gradients."""

from functools import partial

import jax
from jax import Array

from jaxrl.engine.tiles import Tiles
from jaxrl.formats.names import VISION_ENCODER, component_of
from jaxrl.jax_backend.modules.network import Role, Trained
from jaxrl.jax_backend.sharding import Layout


@partial(jax.jit, static_argnames="layout")
def encode(role: Role, trained: Trained, tiles: Tiles, layout: Layout) -> Array:
    encoder = role.bind(trained).tower
    assert encoder
    return encoder(tiles, role.network.dtype, layout)


def add_encoder_gradients(
    total: Trained, trained: Trained, role: Role, tiles: Tiles, gradients: Array, layout: Layout
) -> Trained:
    owner = role.trains[0]
    weights = {name: weight for name, weight in trained[owner].items() if component_of(name) == VISION_ENCODER}
    _, pull_back = jax.vjp(lambda new: encode(role, trained | {owner: trained[owner] | new}, tiles, layout), weights)
    (found,) = pull_back(gradients.astype(role.network.dtype))
    return total | {owner: total[owner] | {name: total[owner][name] + added for name, added in found.items()}}
