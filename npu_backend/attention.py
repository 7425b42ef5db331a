"""Attention over packed sequences, and from one new token over a KV cache, as a plug-in for transformers' models.

Both are SDPA with no mask or a boolean one, which is what reaches the fused kernel on Ascend.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from jaxrl.planning.packing import Packed

IMPLEMENTATION = "jaxrl"

# (layer, queries, keys, values, scale) -> mixed values.
# The inputs are [rows, heads, tokens, width], and the result is [rows, tokens, heads, width].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
Cache = dict[int, tuple[Tensor, Tensor]]  # keys and values by layer, each [rows, key-value heads, slots, width]


def _dispatch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, *, scaling: float, attend: Attend, **__: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, q, k, v, scaling), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attend_packed(packed: Packed, cache: Cache | None = None, room: int = 0) -> Attend:
    """Sequences are filled up on the right, so the causal mask alone keeps real tokens from seeing filler.

    A `cache` receives their keys and values, with `room` empty slots after them.
    """
    _, rows, length = packed.sequences.shape

    def unpack(x: Tensor) -> Tensor:
        tokens = x.transpose(1, 2).squeeze(0)
        return tokens.index_select(0, packed.sequences.flatten()).unflatten(0, (rows, length)).transpose(1, 2)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = unpack(q), unpack(k), unpack(v)
        if cache is not None:
            cache[layer] = pad(k, (0, 0, 0, room)).contiguous(), pad(v, (0, 0, 0, room)).contiguous()
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, packed.places[0])[None]

    return attend


def attend_cached(cache: Cache, slot: Tensor, filled: Tensor) -> Attend:
    """Writes each row's new token to `slot`. `filled` [rows, slots] marks the real entries, that one included."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        keys, values = (held.index_copy_(2, slot, new) for held, new in zip(cache[layer], (k, v), strict=True))
        # The heads that read one key-value head act as that many queries, so the cache is not repeated for them.
        grouped = q.reshape(*keys.shape[:2], -1, q.shape[-1])
        mask = filled[:, None, None].expand(-1, 1, grouped.shape[2], -1)
        mixed = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return torch.reshape(mixed, (len(q), 1, q.shape[1], -1))

    return attend
