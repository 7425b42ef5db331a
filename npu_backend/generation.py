"""Sampling on each rank's own shard: a prefill, and a burst of decoding steps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import count
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jaxrl.engine.arrays import Array
from jaxrl.engine.decoding import Burst, Decoded, Tokens
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import BurstState, Sampling
from jaxrl.errors import log
from jaxrl.formats.names import LANGUAGE
from npu_backend.block_tables import block_tables
from npu_backend.devices import to_device, to_host
from npu_backend.graphs import Graph, tensors_of
from npu_backend.operations import OPERATIONS
from npu_backend.paged_cache import PagedCache
from npu_backend.ranks import Ranks
from npu_backend.roles import Role
from npu_backend.state_cache import StateCache

Shapes = tuple[torch.Size, ...]
MOST_SORTED = 2**24  # log-probs in a step. Up to here, top-p sorts them all rather than wait to learn if a few will do


class TorchGenerator:
    """What both kinds of model have in common. `copy` is entered for the whole rollout."""

    @torch.no_grad()
    def __init__(
        self,
        roles: Mapping[str, Role],
        copy: AbstractContextManager[None],
        sizes: RolloutSizes,
        sampling: Sampling,
        ranks: Ranks,
    ) -> None:
        self._roles, self._sizes, self._sampling, self._ranks = roles, sizes, sampling, ranks
        self._decoder = next(iter(roles.values())).decoder
        self._cache = PagedCache(sizes, self._decoder.arch.score_cap)
        delta = self._decoder.arch.delta
        self._states = StateCache(delta, sizes, ranks.device) if delta else None
        self._graphs: dict[Shapes, Graph] = {}
        self._steps_between_waits = sizes.burst
        if sizes.is_static and sizes.slots * self._decoder.arch.vocabulary <= MOST_SORTED:
            self._sampling = sampling._replace(may_branch=False)
        self._held = ExitStack()
        self._held.enter_context(copy)

    @torch.no_grad()
    def prefill(self, role: str, tokens: Tokens, features: Any) -> None:
        own, features = self._own((tokens, features))
        images = self._roles[role].images(None if features is None else features[None])
        attend = self._cache.attend(own, own.ids.new_zeros(()))
        recur = None
        if self._states and tokens.chunks:
            recur = self._states.in_prefill(tokens.chunks.table[0], own.chunks.offsets)
        self._roles[role].run(LANGUAGE, own.ids[None], own.positions[None], images, attend, lambda _: None, recur)

    def end_burst(self, table: Any) -> None:
        assert self._states
        self._states.end_burst(table[0])

    def close(self) -> None:
        self._held.close()
        del self._cache, self._states, self._graphs

    def _own(self, tree: Any) -> Any:
        """This rank's shard of each array, on its device. A value that all shards have keeps an axis."""
        return tree_map_only(np.ndarray, lambda x: to_device(np.atleast_1d(x[0]), self._ranks.device), tree)

    def _advance(self, burst: Burst, state: BurstState, logprobs: Tensor) -> None:
        new = state.after(OPERATIONS, burst, logprobs, self._sampling)
        for name in ("steps", "newest", "is_live"):  # in place, for a graph, as the others were written
            getattr(state, name).copy_(getattr(new, name))

    def _goes_on(self, burst: Burst, state: BurstState) -> bool:
        """Every rank takes the same steps, since FSDP2 may gather the weights in each."""
        steps, live = to_host(torch.stack([state.steps, state.is_live.sum()]))[:, None]
        self._ranks.sum_in_place(live)
        return bool(steps < burst.most_steps[0] and live >= burst.fewest_live[0])

    def _decoded(self, ids: Array, logprobs: Array) -> Decoded:
        return Decoded(ids[None], logprobs[None])


class PagedGenerator(TorchGenerator):
    @torch.no_grad()
    def decode(self, burst: Burst, features: Sequence[Any]) -> Decoded:
        tokens: Any = burst.tokens._replace(reads=block_tables(burst.tokens, self._sizes) or burst.tokens.reads)
        own, features = self._own((burst._replace(tokens=tokens), features))
        state, images = BurstState.start(xp, own), None
        for index, (role, its) in enumerate(zip(self._roles.values(), features, strict=False)):
            projected: Any = role.images(its[None])
            images = projected if images is None else torch.where(own.roles[:, None] == index, projected, images)
        if self._states:
            self._states.start_burst(own.state_rows)
        shapes, taken = tuple(x.shape for x in tensors_of(own)), 0
        logprobs: Callable[[], Tensor] = partial(self._logprobs, own, state, None)
        if images is not None or shapes not in self._graphs:
            self._advance(own, state, self._logprobs(own, state, images))  # which also loads the kernels for a graph
            taken = 1
        if not self._sizes.is_static:
            while self._goes_on(burst, state):
                self._advance(own, state, logprobs())
            return self._decoded(*sampled(state))
        if graph := self._graph_for(shapes, logprobs, (own, state)):
            logprobs, (_, state) = graph.replay, graph.load((own, state))
        # Sampling stays outside the graph, since top-p may branch. Its ops are launched while the graph runs.
        return self._run_ahead(burst, state, lambda: self._advance(own, state, logprobs()), taken)

    def _run_ahead(self, burst: Burst, state: BurstState, step: Callable[[], None], taken: int) -> Decoded:
        """Ends a burst, and waits for the device only where the last one would have ended. Spare steps do no harm."""
        needed = limit = self._steps_needed(burst, np.zeros((burst.roles.shape[1], 0)))
        for due in count(self._steps_between_waits, self._steps_between_waits):
            while taken < min(due, needed):
                step()
                taken += 1
            ids, logprobs = sampled(state)
            if taken >= (needed := self._steps_needed(burst, ids)):
                break
        self._steps_between_waits = needed if needed < limit else self._sizes.burst
        return self._decoded(ids, logprobs)

    def _steps_needed(self, burst: Burst, ids: Array) -> int:
        """The steps of the burst, if no slot stops but at these `ids` [slots, steps]. All ranks find the same."""
        remaining, stop_ids = burst.remaining[0], burst.stop_ids[0]
        is_stop, steps = (ids[..., None] == stop_ids[:, None]).any(-1), np.arange(1, burst.most_steps[0] + 1)
        lengths = np.column_stack([remaining, np.where(is_stop, steps[: ids.shape[1]], steps[-1])]).min(1)
        live = (lengths[:, None] > steps).sum(0)
        self._ranks.sum_in_place(live)
        return 1 + int((live[:-1] >= burst.fewest_live[0]).sum())

    def _graph_for(self, shapes: Shapes, step: Callable[[], Tensor], inputs: Any) -> Graph | None:
        """Captures `step` if its shapes are new. Once that has failed on any rank, none tries again in this run."""
        if self._decoder.may_be_captured:
            rank, has_failed = self._ranks.rank, np.zeros(self._ranks.size, int)
            try:
                if shapes not in self._graphs:
                    self._graphs[shapes] = Graph(step, inputs, next(iter(self._graphs.values()), None))
            except RuntimeError as error:
                has_failed[rank], problem = 1, str(error).strip().partition("\n")[0]
            self._ranks.sum_in_place(has_failed)
            self._decoder.may_be_captured = not has_failed.any()
            if has_failed[rank] and rank == has_failed.argmax():
                log.warning(f"decoding could not be captured as a graph, so it runs op by op, more slowly: {problem}")
        return self._graphs.get(shapes)

    def _logprobs(self, burst: Burst, state: BurstState, images: Tensor | None) -> Tensor:
        roles, gates = list(self._roles.values()), dict[str, Tensor]()
        for index, role in enumerate(roles if len(roles) > 1 else ()):
            gates |= dict.fromkeys(role.parts, burst.roles[:, None] == index)

        def read(hidden: Tensor) -> Tensor:
            return self._decoder.logprobs(self._sampling.temperature)(hidden[0])

        inputs = state.newest[None], burst.tokens.positions[None] + state.steps, images
        with self._decoder.gated(gates):
            attend = self._cache.attend(burst.tokens, state.steps)
            recur = self._states.in_burst(burst.state_rows, state.steps) if self._states else None
            return self._decoder(list(gates) or roles[0].parts, False, *inputs, attend, read, recur)


def sampled(state: BurstState) -> tuple[Array, Array]:
    """The ids and log-probs so far, [slots, steps], in one copy to the host. float32 holds any id exactly."""
    steps = state.steps.expand_as(state.ids)
    steps, ids, logprobs = to_host(torch.stack([steps.float(), state.ids.float(), state.logprobs]))
    return ids[: int(steps[0, 0])].T.astype(int), logprobs[: int(steps[0, 0])].T
