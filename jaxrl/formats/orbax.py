"""Orbax checkpoints, a layer at a time.

Orbax itself moves whole trees, so the arrays go through TensorStore, which it stores them with. Reading needs no JAX.
A name is a path in the tree, joined by `/`. A tensor that several layers have is stored in stacks.
"""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object
from jaxrl.formats.names import LAYER
from jaxrl.formats.stacks import is_stacked, stack_name, stages_of, unstacked
from jaxrl.formats.tensors import Index, Stored

METADATA_FILE = "_METADATA"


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
