"""Between Hugging Face tensors on the host and sharded, stacked weights on the devices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from converters.errors import InputError
from converters.tensors import require_shapes
from jaxrl.core.models.network import STACKED, Network, Parameter, Weights, tensor_shapes
from jaxrl.core.roles import Part
from jaxrl.core.sharding import Layout
from jaxrl.hub import ModelFiles

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def check_files(model: ModelFiles, network: Network) -> None:
    reader, expected = model.weights, tensor_shapes(network.parameters)
    # Old checkpoints store the RoPE frequencies, and some a head that is tied or that a classifier has no use for.
    found = {name: shape for name, shape in reader.shapes.items() if not name.endswith("rotary_emb.inv_freq")}
    has_spare_head = HEAD in found and HEAD not in expected
    require_shapes(model, found, expected | ({HEAD: found[HEAD]} if has_spare_head else {}))
    if has_spare_head and "tokens" in network.heads:
        head, embedding = (reader.read(name, (slice(0, 1),)) for name in (HEAD, EMBEDDING))
        if not np.array_equal(head, embedding):
            raise InputError(f"{model} has an {HEAD} of its own. Set tie_word_embeddings to false in its config.json.")


def load_part(part: Part, layout: Layout) -> Weights:
    """Each device's shard is read by itself, so that the host never holds a whole sharded weight."""
    return {
        each.name: jax.make_array_from_callback(
            each.shape, layout.sharding(each.shape, each.axes), partial(_read_shard, part, each)
        )
        for each in part.parameters
    }


def _read_shard(part: Part, parameter: Parameter, index: tuple[slice, ...]) -> NDArray[Any]:
    is_stacked = parameter.name.startswith(STACKED)
    within = index[1:] if is_stacked else index
    tensors = [part.read(name, shape, within) for name, shape in parameter.tensors().items()]
    return np.stack(tensors, dtype=part.dtype, casting="unsafe") if is_stacked else tensors[0].astype(part.dtype)


def named_tensors(part: Part, weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    """The way back, one weight at a time. Copies, because a view would keep the buffer from being donated."""
    for parameter in part.parameters:
        weight = np.array(weights[parameter.name])
        yield from zip(parameter.tensors(), weight if parameter.name.startswith(STACKED) else [weight], strict=True)
