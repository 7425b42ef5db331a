"""The paged KV cache in torch: a pair of arrays for each layer, on each rank."""

from collections.abc import Callable
from functools import cache
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from jaxrl.engine.decoding import Tokens
from jaxrl.engine.operations import Operations
from jaxrl.engine.paged_attention import PagedAttention, Pages
from jaxrl.engine.rollout_sizes import RolloutSizes
from npu_backend.attention import Attend, Layer


def _over_chunks(table: Tensor, step: Callable[[Any, Any], Any], state: Any) -> Any:
    for number in range(len(table)):
        state = step(number, state)
    return state


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.is_cuda and queries.dtype != torch.float32:  # only there can a matmul give its sums unrounded
        return torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, torch.float32).unflatten(0, keys.shape[:2])
    return queries.float() @ keys.float().mT


OPERATIONS = Operations(
    xp=xp,
    take=lambda x, indices: x.index_select(0, indices),
    write=lambda x, indices, rows: x.index_copy_(0, indices, rows),
    scores=_scores,
    largest=lambda x, count: x.topk(count).values,
    either=lambda predicate, shortcut, general: shortcut() if predicate else general(),
    over_chunks=_over_chunks,
    remember=cache,
)


class PagedCache:
    def __init__(self, sizes: RolloutSizes, cap: float | None) -> None:
        self._sizes, self._cap, self._layers = sizes, cap, dict[int, Pages]()

    def attend(self, tokens: Tokens, step: Tensor) -> Attend:
        """The attention of these tokens, which the model gets as one row."""
        attention = PagedAttention(OPERATIONS, tokens, step, self._sizes.page_size, self._cap)

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer.number not in self._layers:
                shape = self._sizes.pages, k.shape[1], self._sizes.page_size, k.shape[-1]
                self._layers[layer.number] = Pages(v.new_zeros(shape), v.new_zeros(shape))
            q, k, v = (x[0].transpose(0, 1) for x in (q * layer.scale, k, v))
            return attention(q, k, v, layer.window, self._layers[layer.number])[0][None]

        return attend
