"""Sampling: one pass over the prompts, then a token at a time over a KV cache until every row has stopped."""

from collections.abc import Callable, Sequence
from functools import partial

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor

from jaxrl.algorithms.sampling import pick_tokens
from jaxrl.config import RolloutConfig
from jaxrl.engine import Samples
from jaxrl.planning.packing import Packed, Round
from npu_backend.attention import Cache, attend_cached, attend_packed
from npu_backend.devices import to_device, to_host
from npu_backend.forward import tempered_logprobs
from npu_backend.tower import Role


class Decoding:
    """The answers to one shard's prompts. Prompts fill the cache from its start, and answers from a common slot.

    Every step has the same shapes and changes its state in place, so that a GPU can replay it.
    """

    def __init__(
        self, role: Role, prompts: Round, rollout: RolloutConfig, stop_ids: Sequence[int], device: torch.device
    ) -> None:
        """Picks the first token."""
        put, (rows, self.limit, _) = partial(to_device, device=device), prompts.uniforms.shape
        self._role, self._rollout, self._first_slot = role, rollout, prompts.packed.sequences.shape[-1]
        self._uniforms, self._prompt_lengths = put(prompts.uniforms), put(prompts.lengths)
        self._stop_ids = put(np.array([-1, *stop_ids]))
        self._filled = put(np.arange(self._first_slot + self.limit) < prompts.lengths[:, None])
        self._newest = put(np.array([-1]))  # the place of the last token picked
        self._tokens, self._logprobs = put(np.zeros((rows, self.limit), int)), put(np.zeros((rows, self.limit)))
        self._lengths, self.stopped = put(np.zeros(rows, int)), put(prompts.lengths == 0)
        self._cache: Cache = {}

        packed = Packed(*map(put, prompts.packed))
        ends = put(prompts.packed.sequences[0, np.arange(rows), np.maximum(prompts.lengths - 1, 0)])
        attend = attend_packed(packed, self._cache, room=self.limit)
        self._pick(role(packed.ids, packed.positions, attend, lambda x: self._read(x[0].index_select(0, ends))))

    def step(self) -> None:
        slot = self._first_slot + self._newest
        attend = attend_cached(self._cache, slot, self._filled.index_fill_(1, slot, True))
        ids, positions = self._tokens.index_select(1, self._newest), (self._prompt_lengths + self._newest)[:, None]
        self._pick(self._role(ids, positions, attend, lambda hidden: self._read(hidden[:, 0])))

    def samples(self) -> Samples:
        tokens, lengths = (to_host(x).astype(np.int32) for x in (self._tokens, self._lengths))
        return Samples(tokens, lengths, to_host(self.stopped), to_host(self._logprobs))

    def _read(self, hidden: Tensor) -> Tensor:
        return tempered_logprobs(hidden, self._role.tower.token_head, self._rollout.temperature)

    def _pick(self, logprobs: Tensor) -> None:
        place, running = self._newest.add_(1), ~self.stopped[:, None]
        uniforms = self._uniforms.index_select(1, place)[:, 0]
        tokens = pick_tokens(xp, logprobs, uniforms, self._rollout.top_k, self._rollout.top_p)[:, None]
        self._tokens.index_copy_(1, place, torch.where(running, tokens, 0))
        self._logprobs.index_copy_(1, place, torch.where(running, logprobs.gather(1, tokens), 0.0))
        self._lengths += running[:, 0].long()
        self.stopped |= (tokens == self._stop_ids).any(-1)


def decode(decoding: Decoding, is_finished: Callable[[bool], bool], replay: bool) -> Samples:
    """`is_finished` is asked before each step, with whether every row here has stopped."""
    step = decoding.step
    for done in range(1, decoding.limit):
        if is_finished(bool(decoding.stopped.all())):
            break
        if replay and done == 2:  # the step before has loaded its kernels
            step = _as_cuda_graph(decoding.step)
        step()
    return decoding.samples()


def _as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Launching a step's kernels from Python takes several times as long as running them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
