"""Orbax checkpoints, a layer at a time.

Orbax itself moves whole trees, so the arrays go through TensorStore, which it stores them with. Reading needs no JAX.
A name is a path in the tree, joined by `/`. A tensor that several layers have is stored in stacks.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object, write_json
from jaxrl.formats.names import LAYER
from jaxrl.formats.stacks import is_stacked, stack_name, stages_of, unstacked
from jaxrl.formats.tensors import Index, Stored

METADATA_FILE = "_METADATA"
COMMIT_FILE = "commit_success.txt"


class Shards(NamedTuple):
    """The blocks of an array that one process writes."""

    shape: tuple[int, ...]
    block: tuple[int, ...]  # the shape of each
    dtype: np.dtype[Any]
    own: Sequence[tuple[Index, NDArray[Any]]]


def array_names(folder: Path) -> list[str]:
    metadata = read_json_object(folder / METADATA_FILE)
    if "tree_metadata" not in metadata:
        raise InputError(f"{folder / METADATA_FILE} does not describe an Orbax checkpoint.")
    return ["/".join(key["key"] for key in leaf["key_metadata"]) for leaf in metadata["tree_metadata"].values()]


def open_orbax(folder: Path) -> dict[str, Stored]:
    metadata, tensors = read_json_object(folder / METADATA_FILE), {}
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    for name in array_names(folder):
        store = _store(folder, name, metadata.get("use_ocdbt", False))
        try:
            # By default, a chunk whose file is lost would read as zeros.
            array = _open({"driver": driver, "kvstore": store, "fill_missing_data_reads": False})
        except ValueError as error:
            raise InputError(f"{folder}: the tensor {name} is missing or damaged.") from error
        layers = {x: array[n] for n, x in enumerate(unstacked(name, array.shape[0]))} if is_stacked(name) else None
        for key, view in (layers or {name: array}).items():
            tensors[key] = Stored(view.shape, view.dtype.numpy_dtype, partial(_read, folder, key, view))
    return tensors


def write_orbax(folder: Path, tensors: Mapping[str, Stored]) -> None:
    """Writes a checkpoint. Orbax saves the tree with placeholders, which are then replaced a layer at a time."""
    import orbax.checkpoint as ocp

    stacks = _stacked(tensors)
    for name, layers in stacks.items():
        if len({tensor.dtype for tensor in layers}) > 1:
            raise InputError(f"The layers of {name} differ in dtype, and cannot be stacked. Choose one with --dtype.")
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns that a file per array leaves it nothing to merge
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(folder.absolute(), ocp.tree.from_flat_dict({name: np.zeros(1) for name in stacks}, sep="/"))

    for name, layers in stacks.items():
        first, axis = layers[0], (len(layers),) if is_stacked(name) else ()
        spec = {
            "driver": "zarr",
            "kvstore": _store(folder, name, use_ocdbt=False),
            "metadata": {"shape": axis + first.shape, "chunks": (1,) * len(axis) + first.shape, "compressor": None},
            "store_data_equal_to_fill_value": True,
        }
        array = _open(spec, dtype=first.dtype, create=True, delete_existing=True)
        for number, tensor in enumerate(layers):
            (array[number] if axis else array).write(tensor.whole()).result()


def write_orbax_part(folder: Path, arrays: Mapping[str, Shards], is_first: bool) -> None:
    """Writes one process's files of a checkpoint, which is whole once those of all are put together.

    Orbax's own writer needs a folder that all can read. Here each block is a file, and the first process adds the rest.
    """
    for name, array in arrays.items():
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if is_stacked(name):  # so that a layer can be read without the others
            layer = {"chunk_shape": (1, *array.block[1:]), "codecs": codecs}
            codecs = [{"name": "sharding_indexed", "configuration": layer}]
        grid = {"name": "regular", "configuration": {"chunk_shape": array.block}}
        spec = {
            "driver": "zarr3",
            "kvstore": _store(folder, name, use_ocdbt=False),
            "metadata": {"shape": array.shape, "chunk_grid": grid, "codecs": codecs},
            "store_data_equal_to_fill_value": True,
        }
        stored = _open(spec, dtype=array.dtype, open=True, create=True, assume_metadata=not is_first)
        for write in [stored[index].write(block) for index, block in array.own]:
            write.result()
    if is_first:
        keys = {tuple(name.split("/")) for name in arrays}
        value = {"value_type": "jax.Array", "skip_deserialize": False}
        tree = {
            str(path): {"key_metadata": [{"key": key, "key_type": 2} for key in path], "value_metadata": value}
            for path in sorted(keys)
        }
        write_json(folder / METADATA_FILE, {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": True})
        (folder / COMMIT_FILE).touch()


def _stacked(tensors: Mapping[str, Stored]) -> dict[str, list[Stored]]:
    """The tensors of each array. One that only some layers have, or in several shapes, may need several stacks."""
    alike: dict[str, dict[int, Stored]] = {}
    for name, tensor in tensors.items():
        layer = LAYER.search(name)
        alike.setdefault(LAYER.sub("*", name, 1), {})[int(layer[0]) if layer else 0] = tensor
    return {
        name.replace("*", stack_name(stack)): [layers[n] for n in stack]
        for name, layers in alike.items()
        for stage in stages_of([layers[n].shape if n in layers else None for n in range(max(layers) + 1)])
        for stack in stage
        if stack.start in layers
    }


def _open(spec: dict[str, Any], **options: Any) -> Any:
    import tensorstore  # here, since it is slow to load

    return tensorstore.open(spec, **options).result()


def _store(folder: Path, name: str, use_ocdbt: bool) -> dict[str, Any]:
    files, key = {"driver": "file", "path": f"{folder.resolve()}/"}, name.replace("/", ".")
    return {"driver": "ocdbt", "base": files, "path": key} if use_ocdbt else files | {"path": files["path"] + key}


def _read(folder: Path, name: str, array: Any, index: Index) -> NDArray[Any]:
    try:
        return array[index].read().result()
    except ValueError as error:
        raise InputError(f"{folder}: the tensor {name} is missing or damaged.") from error
