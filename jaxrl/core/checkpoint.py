"""The training state in Orbax's format."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp

from jaxrl.core.update import TrainState

FOLDER = "jax"


def save_state(checkpoint: Path, state: TrainState) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint.absolute() / FOLDER, state._asdict())
        checkpointer.wait_until_finished()  # a failed write is raised here, and nowhere else


def restore_state(checkpoint: Path, like: TrainState) -> TrainState:
    """Straight into the shardings of `like`, whatever mesh saved it. `like` is freed first, to make room."""
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like._asdict())
    for array in jax.tree.leaves(like):
        array.delete()
    with ocp.StandardCheckpointer() as checkpointer:
        return TrainState(**checkpointer.restore(checkpoint.absolute() / FOLDER, target))
