"""The training state in Orbax's format."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from converters.names import is_stacked
from converters.training_state import JAX
from jaxrl.core.update import TrainState


def save_state(checkpoint: Path, state: TrainState) -> None:
    tree = state._asdict()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint.absolute() / JAX, tree, save_args=jax.tree.map_with_path(_chunking, tree))
        checkpointer.wait_until_finished()  # a failed write is raised here, and nowhere else


def restore_state(checkpoint: Path, like: TrainState) -> TrainState:
    """Straight into the shardings of `like`, whatever mesh saved it. `like` is freed first, to make room."""
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like._asdict())
    for array in jax.tree.leaves(like):
        array.delete()
    with ocp.StandardCheckpointer() as checkpointer:
        return TrainState(**checkpointer.restore(checkpoint.absolute() / JAX, target))


def _chunking(path: tuple[Any, ...], _: jax.Array) -> ocp.SaveArgs:
    """Each layer apart, so that the converter can read one without the others."""
    return ocp.SaveArgs(shard_axes=(0,) if is_stacked(path[-1].key) else ())
