"""Sampling: one pass over the prompts, then a token at a time over a KV cache until every row has stopped."""

from collections.abc import Callable, Sequence
from functools import partial

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from jaxrl.config import RolloutConfig
from jaxrl.engine.requests import Decoded, Round
from jaxrl.engine.sampling import pick_tokens
from jaxrl.formats.names import LANGUAGE
from npu_backend.attention import Cache, Layer, attend_cached, attend_packed
from npu_backend.devices import to_device, to_host
from npu_backend.roles import Role

IsFinished = Callable[[bool], bool]  # asked before each step, with whether every row here has stopped


class DecodeState:
    """The buffers of one shard's round. Every step has the same shapes and works in place, so a GPU can replay it."""

    def __init__(self, prompts: Round, rollout: RolloutConfig, stop_ids: Sequence[int], device: torch.device) -> None:
        put, (rows, self.limit, _) = partial(to_device, device=device), prompts.uniforms.shape
        self.prompts, self.rollout, self.put = prompts, rollout, put
        self._uniforms, self._stop_ids = put(prompts.uniforms), put(np.array([-1, *stop_ids]))
        self.newest = put(np.array([-1]))  # the place of the last token picked
        self.tokens, self._logprobs = put(np.zeros((rows, self.limit), int)), put(np.zeros((rows, self.limit)))
        self._lengths, self.stopped = put(np.zeros(rows, int)), put(prompts.lengths == 0)

    def pick(self, logprobs: Tensor) -> Tensor:
        place, running = self.newest.add_(1), ~self.stopped[:, None]
        uniforms = self._uniforms.index_select(1, place)[:, 0]
        tokens = pick_tokens(xp, logprobs, uniforms, self.rollout.top_k, self.rollout.top_p)[:, None]
        self.tokens.index_copy_(1, place, torch.where(running, tokens, 0))
        self._logprobs.index_copy_(1, place, torch.where(running, logprobs.gather(1, tokens), 0.0))
        self._lengths += running[:, 0].long()
        self.stopped |= (tokens == self._stop_ids).any(-1)
        return tokens

    def decoded(self) -> Decoded:
        return Decoded(*map(to_host, (self.tokens, self._logprobs, self._lengths, self.stopped)))


def decode(role: Role, state: DecodeState, features: Tensor | None, is_finished: IsFinished, replay: bool) -> None:
    """Decodes until all rows stop. Prompts fill the cache from its start, and completions from a common slot."""
    prompts, put, cache = state.prompts, state.put, Cache()
    (_, rows, first_slot), axes = prompts.paths.shape, prompts.packed.positions.shape[-1]
    slots, lengths = np.arange(first_slot + state.limit), prompts.lengths[:, None]
    # Each slot's place from the start of the completion. An empty one lies after every token.
    places = put(
        np.where(slots < first_slot, np.where(slots < lengths, slots - lengths, len(slots)), slots - first_slot)
    )
    packed, starts = prompts.packed, put(prompts.next_positions[:, None, None].repeat(axes, axis=-1))
    ends = put(prompts.paths[0, np.arange(rows), np.maximum(prompts.lengths - 1, 0)])

    def read(hidden: Tensor) -> Tensor:
        return role.decoder.logprobs(state.rollout.temperature)(hidden)

    def take_step() -> None:
        attend = attend_cached(cache, first_slot + state.newest, state.newest - places)
        ids = state.tokens.index_select(1, state.newest)
        state.pick(role.run(LANGUAGE, ids, starts + state.newest, None, attend, lambda x: read(x[:, 0])))

    within, paths = attend_packed(packed.tree.take(0), state.tokens.device), put(prompts.paths[0])

    def prefill(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_row = (x.squeeze(0).index_select(1, paths.flatten()).unflatten(1, paths.shape) for x in (k, v))
        keys, values = (pad(x.transpose(0, 1), (0, 0, 0, state.limit)).contiguous() for x in by_row)
        cache[layer.number] = keys, values
        return within(layer, q, k, v)

    inputs = put(packed.ids), put(packed.positions), role.images(features), prefill
    state.pick(role.run(LANGUAGE, *inputs, lambda hidden: read(hidden[0].index_select(0, ends))))
    step: Callable[[], None] = take_step
    for done in range(1, state.limit):
        if is_finished(bool(state.stopped.all())):
            break
        if replay and done == 2:  # the step before has loaded its kernels
            step = _as_cuda_graph(take_step)
        step()


def decode_unpacked(role: Role, state: DecodeState, is_finished: IsFinished) -> None:
    """Decodes with a family that keeps its own cache, and wants its padding on the left."""
    packed, lengths = state.prompts.packed, np.maximum(state.prompts.lengths, 1)
    places = np.arange(lengths.max()) - (lengths.max() - lengths[:, None])
    ids = packed.ids[0][np.take_along_axis(state.prompts.paths[0], np.maximum(places, 0), axis=1)]

    def pick(logits: Tensor) -> Tensor:
        return state.pick(torch.log_softmax(logits.float() / state.rollout.temperature, dim=-1))

    inputs = state.put(ids), state.put((places >= 0).astype(int)), state.limit
    role.run(LANGUAGE, lambda: role.decoder.write(*inputs, pick, lambda: is_finished(bool(state.stopped.all()))))


def _as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Captures a step, since launching its kernels from Python takes several times as long as running them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
