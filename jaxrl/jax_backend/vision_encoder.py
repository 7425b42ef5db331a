"""The programs of a vision tower: features for a batch of tiles, and the way back for their gradients."""

from functools import partial

import jax
from jax import Array

from jaxrl.engine.tiles import Tiles
from jaxrl.formats.names import VISION_ENCODER, component_of
from jaxrl.jax_backend.modules.network import Role, Trained
from jaxrl.jax_backend.sharding import Layout


@partial(jax.jit, static_argnames="layout")
def encode(role: Role, trained: Trained, tiles: Tiles, layout: Layout) -> Array:
    tower = role.bind(trained).tower
    assert tower
    return tower(tiles, role.network.dtype, layout)


def add_encoder_gradients(
    total: Trained, trained: Trained, role: Role, tiles: Tiles, gradients: Array, layout: Layout
) -> Trained:
    owner = role.trains[0]
    own = {name: weight for name, weight in trained[owner].items() if component_of(name) == VISION_ENCODER}
    _, pull_back = jax.vjp(lambda own: encode(role, trained | {owner: trained[owner] | own}, tiles, layout), own)
    (found,) = pull_back(gradients.astype(role.network.dtype))
    return total | {owner: total[owner] | {name: total[owner][name] + x for name, x in found.items()}}
