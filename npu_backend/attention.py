"""Attention over packed sequences, a KV cache or an image's patches, as a plug-in for transformers' models.

Each is SDPA with no mask or a boolean one, which is what reaches the fused kernel on Ascend. Gemma 2's cap on the
scores has no such kernel.
"""

from collections.abc import Callable
from functools import cache as remembered
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from jaxrl.engine.footprint import QUERIES_AT_ONCE
from jaxrl.engine.packing import Packed

IMPLEMENTATION = "jaxrl"
MASKED = -1e30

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
Cache = dict[int, tuple[Tensor, Tensor]]  # keys and values by layer, each [rows, key-value heads, slots, head dim]


def _dispatch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: None, scaling: float, attend: Attend, **others: Any
) -> tuple[Tensor, None]:
    layer = Layer(getattr(module, "layer_idx", 0), scaling, others.get("sliding_window"), others.get("softcap"))
    return attend(layer, q, k, v), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attend_packed(packed: Packed, has_prefix: bool, cache: Cache | None = None, room: int = 0) -> Attend:
    """Unpacks the tokens into sequences and attends. Padding is on the right, so the causal mask alone hides it.

    A `cache` receives their keys and values, with `room` empty slots after them.
    """
    _, rows, length = packed.sequences.shape

    def unpack(x: Tensor) -> Tensor:
        tokens = x.transpose(1, 2).squeeze(0)
        return tokens.index_select(0, packed.sequences.flatten()).unflatten(0, (rows, length)).transpose(1, 2)

    def read(layer: Layer, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        places = torch.arange(length, device=q.device)
        queries = places[start : start + q.shape[2], None]
        visible = (queries >= places) & (queries - places < (layer.window or length))
        if has_prefix:
            visible = visible | (torch.maximum(queries, places) < packed.prefixes.view(rows, 1, 1, 1))
        return _mix(layer, q, k, v, visible)

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = unpack(q), unpack(k), unpack(v)
        if cache is not None:
            cache[layer.number] = pad(k, (0, 0, 0, room)).contiguous(), pad(v, (0, 0, 0, room)).contiguous()
        is_causal = not (has_prefix or (layer.window or length) < length or layer.cap)
        # In float32, CUDA's fused kernel takes no grouped heads, and the plain one would hold every score.
        if not is_causal or (q.is_cuda and q.dtype == torch.float32):
            k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        if is_causal:
            is_grouped = k.shape[1] < q.shape[1]
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=is_grouped)
        else:  # one block's mask and scores are alive at a time, in either direction
            blocks = zip(q.split(QUERIES_AT_ONCE, dim=2), range(0, length, QUERIES_AT_ONCE), strict=True)
            mixed = torch.cat([recomputed(read, layer, block, k, v, start) for block, start in blocks], dim=2)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, packed.places[0])[None]

    return attend


def attend_cached(cache: Cache, slot: Tensor, ages: Tensor) -> Attend:
    """Writes each row's new token to `slot`. `ages` [rows, slots] is how far back each entry lies, or below 0."""

    @remembered
    def visible(window: int | None) -> Tensor:
        return ((ages >= 0) & (ages < window) if window else ages >= 0)[:, None, None]

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (held.index_copy_(2, slot, new) for held, new in zip(cache[layer.number], (k, v), strict=True))
        # The heads that read one key-value head act as that many queries, so the cache is not repeated for them.
        grouped = q.reshape(*keys.shape[:2], -1, q.shape[-1])
        mixed = _mix(layer, grouped, keys, values, visible(layer.window))
        return torch.reshape(mixed, (len(q), 1, q.shape[1], -1))

    return attend


def attend_within(span: int, is_real: Tensor) -> Attend:
    """Attends in both directions, within each run of `span` patches."""

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, heads, _, head_dim = q.shape
        q, k, v = (x.transpose(1, 2).reshape(-1, span, heads, head_dim).transpose(1, 2) for x in (q, k, v))
        is_key = is_real.view(-1, 1, 1, span)
        visible = is_key | ~is_key.any(-1, keepdim=True)  # no key at all would give NaN
        return _mix(layer, q, k, v, visible).transpose(1, 2).reshape(rows, -1, heads, head_dim)

    return attend


def _mix(layer: Layer, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    if q.device.type == "npu":  # its kernel wants a row for each query. Elsewhere they would all be stored
        visible = visible.expand(*visible.shape[:-2], q.shape[2], -1)
    if not layer.cap:
        return scaled_dot_product_attention(q, k, v, visible, scale=layer.scale)
    scores = layer.cap * torch.tanh((q @ k.mT).float() * (layer.scale / layer.cap))
    return torch.where(visible, scores, MASKED).softmax(-1).to(v.dtype) @ v
