"""The paged KV cache in torch: a pair of arrays for each layer, on each rank."""

from torch import Tensor

from jaxrl.engine.decoding import Tokens
from jaxrl.engine.paged_attention import PagedAttention, Pages
from jaxrl.engine.rollout_sizes import RolloutSizes
from npu_backend.attention import Attend, Layer
from npu_backend.block_tables import BlockTables, attend_by_table
from npu_backend.operations import OPERATIONS


class PagedCache:
    def __init__(self, sizes: RolloutSizes, cap: float | None) -> None:
        self._sizes, self._cap, self._layers = sizes, cap, dict[int, Pages]()

    def attend(self, tokens: Tokens, step: Tensor) -> Attend:
        """The attention of these tokens, which the model gets as one row."""
        attention = PagedAttention(OPERATIONS, tokens, step, self._sizes.page_size, self._cap)
        by_table = attend_by_table(tokens, step, self._sizes) if isinstance(tokens.reads, BlockTables) else None

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer.number not in self._layers:
                shape = self._sizes.pages, k.shape[1], self._sizes.page_size, k.shape[-1]
                self._layers[layer.number] = Pages(v.new_zeros(shape), v.new_zeros(shape))
            pages, (q, k, v) = self._layers[layer.number], (x[0].transpose(0, 1) for x in (q, k, v))
            if by_table:
                return by_table(layer, q, attention.write(k, v, pages))[None]
            return attention(q * layer.scale, k, v, layer.window, pages)[0][None]

        return attend
