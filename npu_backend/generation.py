"""Sampling on each rank's own shard: a prefill, and a burst of decoding steps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxrl.engine.decoding import Burst, Decoded, Tokens
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import BurstState, Sampling
from jaxrl.formats.names import LANGUAGE
from npu_backend.devices import to_device, to_host
from npu_backend.operations import OPERATIONS
from npu_backend.paged_cache import PagedCache
from npu_backend.ranks import Ranks
from npu_backend.roles import Role
from npu_backend.state_cache import StateCache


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
        self._graphs: dict[tuple[torch.Size, ...], Graph] = {}
        self._held = ExitStack()
        self._held.enter_context(copy)

    @torch.no_grad()
    def prefill(self, role: str, tokens: Tokens, features: Any) -> None:
        own, features = self._own((tokens, features))
        images = self._roles[role].images(None if features is None else features[None])
        attend = self._cache.attend(own, own.ids.new_zeros(()))
        recur = None
        if self._states and tokens.chunks:
            recur = self._states.in_prefill(tokens.chunks.table[self._ranks.rank], own.chunks.offsets)
        self._roles[role].run(LANGUAGE, own.ids[None], own.positions[None], images, attend, lambda _: None, recur)

    def end_burst(self, table: Any) -> None:
        assert self._states
        self._states.end_burst(table[self._ranks.rank])

    def close(self) -> None:
        self._held.close()
        del self._cache, self._states, self._graphs

    def _own(self, tree: Any) -> Any:
        """This rank's shard of each array, on its device. A value that all shards have keeps an axis."""
        return tree_map_only(
            np.ndarray, lambda x: to_device(np.atleast_1d(x[self._ranks.rank]), self._ranks.device), tree
        )

    def _advance(self, burst: Burst, state: BurstState, logprobs: Tensor) -> None:
        new = state.after(OPERATIONS, burst, logprobs, self._sampling)
        for name in ("steps", "newest", "is_live"):  # in place, for a graph, as the others were written
            getattr(state, name).copy_(getattr(new, name))

    def _goes_on(self, burst: Burst, state: BurstState) -> bool:
        """Every rank takes the same steps, since FSDP2 may gather the weights in each."""
        steps, live = to_host(torch.stack([state.steps, state.is_live.sum()]))[:, None]
        self._ranks.sum_in_place(live)
        return bool(steps < burst.most_steps[0] and live >= burst.fewest_live[0])

    def _decoded(self, state: BurstState) -> Decoded:
        own = [to_host(x)[: int(state.steps)].T for x in (state.ids, state.logprobs)]
        return Decoded(*map(np.stack, zip(*self._ranks.gather(own), strict=True)))


class PagedGenerator(TorchGenerator):
    @torch.no_grad()
    def decode(self, burst: Burst, features: Sequence[Any]) -> Decoded:
        own, features = self._own((burst, features))
        state, images = BurstState.start(xp, own), None
        for index, (role, its) in enumerate(zip(self._roles.values(), features, strict=False)):
            projected: Any = role.images(its[None])
            images = projected if images is None else torch.where(own.roles[:, None] == index, projected, images)
        if self._states:
            self._states.start_burst(own.state_rows)
        self._advance(own, state, self._logprobs(own, state, images))  # which also loads the kernels for a graph
        logprobs: Callable[[], Tensor] = partial(self._logprobs, own, state, None)
        if self._sizes.is_static:
            shapes = tuple(x.shape for x in _tensors(own))
            if shapes not in self._graphs:
                self._graphs[shapes] = Graph(logprobs, (own, state), next(iter(self._graphs.values()), None))
            graph = self._graphs[shapes]
            logprobs, (_, state) = graph.replay, graph.load((own, state))
        while self._goes_on(burst, state):
            self._advance(own, state, logprobs())  # outside the graph, since top-p branches
        return self._decoded(state)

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


class Graph:
    """A captured step, since launching its kernels from Python takes several times as long as running them."""

    def __init__(self, step: Callable[[], Tensor], inputs: Any, other: "Graph | None") -> None:
        """`step` reads the tensors of `inputs`. It shares its scratch memory with the `other` graph."""
        self._graph, self._inputs = torch.cuda.CUDAGraph(), inputs
        with torch.cuda.graph(self._graph, other._graph.pool() if other else None, capture_error_mode="thread_local"):
            self._output = step()

    def load(self, inputs: Any) -> Any:
        """Copies new inputs into its own, and returns those."""
        for held, new in zip(_tensors(self._inputs), _tensors(inputs), strict=True):
            held.copy_(new)
        return self._inputs

    def replay(self) -> Tensor:
        """The result holds until any graph is replayed again."""
        self._graph.replay()
        return self._output


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if x is not None]
