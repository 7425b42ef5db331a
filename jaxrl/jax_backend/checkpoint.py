"""The training state in Orbax's format."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from numpy.typing import NDArray

from jaxrl.engine.machine import exit_now
from jaxrl.engine.pools import writer
from jaxrl.errors import log
from jaxrl.formats.orbax import Shards, array_names, open_orbax, write_orbax_part
from jaxrl.formats.stacks import is_stacked, unstacked
from jaxrl.formats.stores import HostPath
from jaxrl.formats.tensors import Index, Stored
from jaxrl.formats.training_state import JAX
from jaxrl.jax_backend.update import TrainState

DAY = 24 * 3600


def save_state(folder: PathLike[str], state: TrainState) -> Future[None]:
    """Starts to write the state, and returns once the host has a copy."""
    checkpoint = Path(folder)
    if isinstance(folder, HostPath):  # the processes share no disk, and their files meet on an object store
        arrays = {_name(path): _own_shards(array) for path, array in jax.tree.leaves_with_path(state._asdict())}
        return writer.submit(_write_part, checkpoint / JAX, arrays)
    tree, checkpointer = state._asdict(), ocp.StandardCheckpointer(async_options=ocp.AsyncOptions(timeout_secs=DAY))

    def finish() -> None:
        with checkpointer, _fatal_among_processes():
            checkpointer.wait_until_finished()  # a failed write is raised here, and nowhere else

    with _fatal_among_processes():
        checkpointer.save(checkpoint.absolute() / JAX, tree, save_args=jax.tree.map_with_path(_chunking, tree))
    return writer.submit(finish)


def _own_shards(array: jax.Array) -> Shards:
    own = [(shard.index, np.array(shard.data)) for shard in array.addressable_shards if not shard.replica_id]
    return Shards(array.shape, array.sharding.shard_shape(array.shape), array.dtype, own)


def _write_part(folder: Path, arrays: Mapping[str, Shards]) -> None:
    with _fatal_among_processes():
        write_orbax_part(folder / f"rank-{jax.process_index():05}", arrays, is_first=not jax.process_index())


def restore_state(folder: PathLike[str], like: TrainState) -> TrainState:
    """Reads a state into the shardings of `like`, whatever mesh saved it. `like` is freed first, to make room."""
    checkpoint = Path(folder)
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like._asdict())
    for array in jax.tree.leaves(like):
        array.delete()
    if {_name(path) for path, _ in jax.tree.leaves_with_path(target)} != set(array_names(checkpoint / JAX)):
        # The converter knows only the trained tensors, and may stack layers of several kinds otherwise than we do.
        return TrainState(**jax.tree.map_with_path(partial(_restacked, open_orbax(checkpoint / JAX)), target))
    with ocp.StandardCheckpointer() as checkpointer:
        return TrainState(**checkpointer.restore(checkpoint.absolute() / JAX, target))


def _restacked(tensors: Mapping[str, Stored], path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
    name = _name(path)

    def read(index: Index | None) -> NDArray[Any]:
        if not index or not is_stacked(name):
            return tensors[name].read(index or ())
        return np.stack([tensors[layer].read(index[1:]) for layer in unstacked(name, like.shape[0])[index[0]]])

    return jax.make_array_from_callback(like.shape, like.sharding, read, like.dtype)


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(entry.key for entry in path)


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
