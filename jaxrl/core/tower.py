"""The programs of a vision tower: features for a batch of tiles, and the way back for their gradients."""

from functools import partial

import jax
from jax import Array

from converters.names import TOWER, component_of
from jaxrl.core.models.network import Role, Trained
from jaxrl.core.sharding import Layout
from jaxrl.planning.tiles import Tiles


@partial(jax.jit, static_argnames="layout")
def encode(role: Role, trained: Trained, tiles: Tiles, layout: Layout) -> Array:
    tower = role.bind(trained).tower
    assert tower
    return tower(tiles, role.network.dtype, layout)


def add_tower_gradients(
    total: Trained, trained: Trained, role: Role, tiles: Tiles, gradients: Array, layout: Layout
) -> Trained:
    owner = role.trains[0]
    own = {name: weight for name, weight in trained[owner].items() if component_of(name) == TOWER}
    _, pull_back = jax.vjp(lambda own: encode(role, trained | {owner: trained[owner] | own}, tiles, layout), own)
    (found,) = pull_back(gradients.astype(role.network.dtype))
    return total | {owner: total[owner] | {name: total[owner][name] + x for name, x in found.items()}}
