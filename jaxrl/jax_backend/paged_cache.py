"""The paged KV cache in JAX: one array for all layers, of which each device reads and writes its own part."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.engine.decoding import Tokens
from jaxrl.engine.paged_attention import PagedAttention, Pages
from jaxrl.engine.roles import Network
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.jax_backend.operations import OPERATIONS
from jaxrl.jax_backend.sharding import DATA, FSDP, TENSOR, Layout
from jaxrl.models.architecture import Architecture

ROWS = PartitionSpec(DATA + FSDP)


class Cache(NamedTuple):
    """What goes from layer to layer."""

    pages: Pages  # the first axis is the shard, the layer and the page
    layer: Array  # the attention layers so far
    recurrent: Any  # what delta layers write: the states in a prefill, and what a burst notes
    delta_layer: Array  # the delta layers so far


def empty_pages(network: Network, sizes: RolloutSizes, layout: Layout) -> Pages:
    arch, sharding = network.arch, NamedSharding(layout.mesh, _rows_and_heads(network.arch, layout))
    shape = layout.shards("rows") * arch.attention_layers * sizes.pages, arch.kv_heads, sizes.page_size, arch.head_dim
    return Pages(*(jnp.zeros(shape, network.dtype, device=sharding) for _ in Pages._fields))


# Under jit, so that the layers of an unrolled decoder are traced once.
@partial(jax.jit, static_argnums=(0, 1))
def attend_paged(
    arch: Architecture,
    layout: Layout,
    tokens: Tokens,
    step: Array,
    q: Array,
    k: Array,
    v: Array,
    window: Array | None,
    cache: Cache,
) -> tuple[Array, Cache]:
    """Writes and attends. The queries, keys and values have one axis for their shards and tokens."""

    def attend(tokens: Tokens, scalars: Any, q: Array, k: Array, v: Array, pages: Pages) -> tuple[Array, Pages]:
        (step, window, layer), (count, _, page_size, _) = scalars, pages.keys.shape
        attention = PagedAttention(OPERATIONS, jax.tree.map(lambda x: x[0], tokens), step, page_size, arch.score_cap)
        with jax.default_matmul_precision("highest"):  # or float32 would be rounded. It costs bfloat16 nothing
            return attention(q, k, v, window, pages, layer * (count // arch.attention_layers))

    heads = _rows_and_heads(arch, layout)
    sharded = layout.on_each_shard(attend, (ROWS, PartitionSpec(), *[heads] * 4), heads)
    mixed, pages = sharded(tokens, (step, window, cache.layer), q, k, v, cache.pages)
    return mixed, cache._replace(pages=pages, layer=cache.layer + 1)


def _rows_and_heads(arch: Architecture, layout: Layout) -> PartitionSpec:
    return PartitionSpec(DATA + FSDP, None if arch.kv_heads % layout.mesh.shape["tensor"] else TENSOR)
