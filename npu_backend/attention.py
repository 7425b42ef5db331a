"""Attention over packed sequences or an image's patches, as a plug-in for transformers' models.

Each is SDPA with no mask or a boolean one, which is what reaches the fused kernel on Ascend. Gemma 2's cap on the
scores has no such kernel.
"""

from collections.abc import Callable, Iterator
from functools import cache as remembered
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.footprint import attention_block
from jaxrl.engine.layer_footprint import KEPT_KEYS
from jaxrl.engine.packing import Tree
from jaxrl.engine.sequence_sharding import SequenceShards
from npu_backend.devices import to_device

IMPLEMENTATION = "jaxrl"

recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Layer(NamedTuple):
    """What transformers says of the layer that is calling."""

    number: int
    scale: float
    window: int | None
    cap: float | None


# (layer, queries, keys, values) -> mixed values.
# The inputs are [rows, heads, tokens, head dim], and the result is [rows, tokens, heads, head dim].
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


def _dispatch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: None, scaling: float, attend: Attend, **others: Any
) -> tuple[Tensor, None]:
    layer = Layer(getattr(module, "layer_idx", 0), scaling, others.get("sliding_window"), others.get("softcap"))
    return attend(layer, q, k, v), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


class Piece(NamedTuple):
    """A run of packed tokens that attends in one call."""

    queries: range
    keys: Any  # the tokens that it sees
    is_causal: bool  # whether the keys are one sequence that ends with the queries, so that it needs no mask


def pieces(tree: Tree, window: int | None, block: int, may_be_causal: bool) -> Iterator[Piece]:
    """Cuts the real tokens into pieces. A long sequence goes whole, and the rest in blocks, each with a mask."""

    def blocks(start: int, stop: int) -> Iterator[Piece]:
        for first in range(start, stop, block):
            queries = np.arange(first, min(first + block, stop))
            yield Piece(range(first, queries[-1] + 1), np.flatnonzero(tree.keys_of(np, queries, window)), False)

    done = 0
    for branch in tree.branches():
        start, stop, length = branch[0], branch[-1] + 1, tree.depths[branch[-1]] + 1
        # The causal kernel needs a query for each key, so a shared prefix is worth it only if it is the shorter part.
        is_worth_it = max(block, length / 2) <= len(branch) and length <= (window or length)
        if may_be_causal and is_worth_it and (tree.starts[branch] == branch).all():
            yield from blocks(done, start)
            yield Piece(range(start, stop), np.flatnonzero(tree.keys_of(np, branch, None)), True)
            done = stop
    yield from blocks(done, stop)


def attend_packed(tree: Tree, device: torch.device) -> Attend:
    """Attends within one shard's tokens, a piece at a time. Padding gets zeros."""
    put = partial(to_device, device=device)
    on_device = Tree(*map(put, tree))

    @remembered
    def plan(window: int | None, may_be_causal: bool) -> list[Piece]:
        found = pieces(tree, window, attention_block(device.type), may_be_causal)
        return [piece._replace(keys=put(piece.keys)) for piece in found]

    def read(layer: Layer, piece: Piece, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.index_select(2, piece.keys) for x in (k, v))
        # Only a CPU's fused kernel takes grouped heads with a mask, or in float32. A plain one would hold every score.
        if layer.cap or not (q.is_cpu or (piece.is_causal and not (q.is_cuda and q.dtype == torch.float32))):
            k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        if not piece.is_causal:
            queries = torch.arange(piece.queries.start, piece.queries.stop, device=device)
            return mix(layer, q, k, v, on_device.visible(queries, piece.keys, layer.window)[None, None])
        shared, is_grouped = k.shape[2] - q.shape[2], k.shape[1] < q.shape[1]
        q = pad(q, (0, 0, shared, 0))
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=is_grouped)
        return mixed[:, :, shared:]

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        planned = plan(layer.window, not layer.cap)
        *runs, padding = q.split([*(len(x.queries) for x in planned), q.shape[2] - planned[-1].queries.stop], dim=2)
        # Where they are large, one block's mask and copies of its keys are alive at a time, in either direction.
        is_small = q.is_cpu and not layer.cap and sum(len(x.keys) for x in planned) <= KEPT_KEYS * q.shape[2]
        lean = partial(recomputed, read) if torch.is_grad_enabled() and planned[1:] and not is_small else read
        mixed = [(read if x.is_causal else lean)(layer, x, run, k, v) for x, run in zip(planned, runs, strict=True)]
        return torch.cat([x.transpose(1, 2) for x in (*mixed, torch.zeros_like(padding))], dim=1)

    return attend


def across(shards: SequenceShards, attend: Attend) -> Attend:
    """`attend` for a rank that may have only a slice of the tokens."""

    def over_tokens(layer: Layer, *qkv: Tensor) -> Tensor:
        return attend(layer, *(x.transpose(0, 1)[None] for x in qkv)).squeeze(0)

    def on_rank(layer: Layer, *qkv: Tensor) -> Tensor:
        return shards.attend(partial(over_tokens, layer), *(x.squeeze(0).transpose(0, 1) for x in qkv))[None]

    return on_rank if shards.count > 1 else attend


def attend_within(span: int, is_real: Tensor) -> Attend:
    """Attends in both directions, within each run of `span` patches."""

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, _, head_dim = q.shape
        q, k, v = (x.transpose(1, 2).reshape(-1, span, heads, head_dim).transpose(1, 2) for x in (q, k, v))
        is_key = is_real.view(-1, 1, 1, span)
        visible = is_key | ~is_key.any(-1, keepdim=True)  # no key at all would give NaN
        return mix(layer, q, k, v, visible).transpose(1, 2).reshape(rows, -1, heads, head_dim)

    return attend


def mix(layer: Layer, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention with a mask, on [rows, heads, tokens, head dim]."""
    if q.device.type == "npu":  # its kernel wants a row for each query. Elsewhere they would all be stored
        visible = visible.expand(*visible.shape[:-2], q.shape[2], -1)
    if not layer.cap:
        return scaled_dot_product_attention(q, k, v, visible, scale=layer.scale, enable_gqa=k.shape[1] < q.shape[1])
    scores = layer.cap * torch.tanh((q @ k.mT).float() * (layer.scale / layer.cap))
    return torch.where(visible, scores, MASKED).softmax(-1).to(v.dtype) @ v
