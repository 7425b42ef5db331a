"""An engine's part of a checkpoint: the trained weights and Adam's state. Each format reads without its framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object, write_json
from jaxrl.formats.orbax import open_orbax, write_orbax
from jaxrl.formats.tensors import Index, Stored, held, open_tensors, write_shards

JAX, TORCH = "jax", "torch"  # each engine's folder in a checkpoint
KINDS = ("weights", "adam_mu", "adam_nu")
COUNT = "adam_count"
COUNT_FILE = "adam.json"


@dataclass(frozen=True)
class TrainingState:
    tensors: Mapping[str, Stored]  # by `<kind>/<role>/<Hugging Face name>`
    adam_count: int


def backend_of(checkpoint: Path) -> str:
    return JAX if (checkpoint / JAX).is_dir() else TORCH


def open_state(folder: PathLike[str]) -> TrainingState:
    if backend_of(checkpoint := Path(folder)) == JAX:
        tensors = open_orbax(checkpoint / JAX)
        if COUNT not in tensors:
            raise InputError(f"{checkpoint} lacks the tensor {COUNT}.")
        return TrainingState(tensors, int(tensors.pop(COUNT).whole()))

    pieces: dict[str, list[Stored]] = {}
    for file in sorted((checkpoint / TORCH).glob("*.safetensors")):
        for name, piece in open_tensors(file).items():
            pieces.setdefault(name, []).append(piece)
    tensors = {name: _joined(rows) for name, rows in pieces.items()}
    return TrainingState(tensors, read_json_object(checkpoint / TORCH / COUNT_FILE)[COUNT])


def write_state(folder: PathLike[str], backend: str, state: TrainingState, rank: int = 0) -> None:
    """Writes the state. Under torch each rank writes its rows, and a whole tensor is those of every file, by name."""
    checkpoint = Path(folder)
    if backend == JAX:
        write_orbax(checkpoint / JAX, {**state.tensors, COUNT: held(np.array(state.adam_count, np.int32))})
        return
    present = {name: rows for name, rows in state.tensors.items() if rows.size}
    (checkpoint / TORCH).mkdir(parents=True, exist_ok=True)
    write_shards(checkpoint / TORCH, f"rank-{rank:05}", present)
    if rank == 0:
        write_json(checkpoint / TORCH / COUNT_FILE, {COUNT: state.adam_count})


def _joined(pieces: Sequence[Stored]) -> Stored:
    """The pieces as one tensor, along their first axis."""
    length = sum(piece.shape[0] for piece in pieces)

    def read(index: Index) -> NDArray[Any]:
        start, stop, _ = (index or (slice(None),))[0].indices(length)
        parts = []
        for piece in pieces:
            rows = slice(max(start, 0), min(stop, piece.shape[0]))
            if rows.start < rows.stop:
                parts.append(piece.read((rows, *index[1:])))
            start, stop = start - piece.shape[0], stop - piece.shape[0]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Stored((length, *pieces[0].shape[1:]), pieces[0].dtype, read)
