"""The training state in Orbax's format."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxrl.engine.machine import exit_now
from jaxrl.engine.pools import writer
from jaxrl.errors import log
from jaxrl.formats.stacks import is_stacked
from jaxrl.formats.training_state import JAX
from jaxrl.jax_backend.update import TrainState

DAY = 24 * 3600


def save_state(checkpoint: Path, state: TrainState) -> Future[None]:
    """Starts to write the state, and returns once the host has a copy."""
    tree, checkpointer = state._asdict(), ocp.StandardCheckpointer(async_options=ocp.AsyncOptions(timeout_secs=DAY))

    def finish() -> None:
        with checkpointer, _fatal_among_processes():
            checkpointer.wait_until_finished()  # a failed write is raised here, and nowhere else

    with _fatal_among_processes():
        checkpointer.save(checkpoint.absolute() / JAX, tree, save_args=jax.tree.map_with_path(_chunking, tree))
    return writer.submit(finish)


def restore_state(checkpoint: Path, like: TrainState) -> TrainState:
    """Reads a state into the shardings of `like`, whatever mesh saved it. `like` is freed first, to make room."""
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like._asdict())
    for array in jax.tree.leaves(like):
        array.delete()
    with ocp.StandardCheckpointer() as checkpointer:
        return TrainState(**checkpointer.restore(checkpoint.absolute() / JAX, target))


@contextmanager
def _fatal_among_processes() -> Iterator[None]:
    """Exits on a failure if there are other processes, which would wait at Orbax's next barrier for ever."""
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1:
            raise
        log.error(f"rank {jax.process_index()} cannot write its part of a checkpoint ({error!r}).")
        log.info("If the disk is full, make room there. The same command then resumes.")
        exit_now(1)


def _chunking(path: tuple[Any, ...], _: jax.Array) -> ocp.SaveArgs:
    """Stores each layer apart, so that the converter can read one without the others."""
    return ocp.SaveArgs(shard_axes=(0,) if is_stacked(path[-1].key) else ())
