"""Continuous batching: between short bursts, finished requests leave their slots and waiting ones take them."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxrl.engine.chunks import Chunk
from jaxrl.engine.protocol import Engine
from jaxrl.engine.requests import Sample
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import Sampling
from jaxrl.rollout.pages import PageAllocator, Span
from jaxrl.rollout.partial_completion import Detokenize
from jaxrl.rollout.request_state import RequestState
from jaxrl.rollout.states import StateAllocator
from jaxrl.rollout.work import Piece, burst_end_of, burst_of, prefills_of

LIVE_SHARE = 0.9  # while requests wait, a burst ends once fewer of its requests are live
STEPS_BETWEEN_CHECKS = 8  # for stop strings, which the device cannot see


@dataclass
class Shard:
    pages: PageAllocator
    states: StateAllocator | None  # for a model with delta layers
    running: list[RequestState] = field(default_factory=list)  # the oldest first
    returning: deque[RequestState] = field(default_factory=deque)  # later turns, which wait for this shard alone
    paused: Counter[Span] = field(default_factory=Counter)  # the last page of each turn that none has followed yet

    @property
    def load(self) -> int:
        return len(self.running) + len(self.returning) + self.paused.total()


class Scheduler:
    """Serves the requests of roles that share a base, first come, first served. It holds the engine until `close`.

    An episode's later turn goes back to the shard that has its pages.
    """

    def __init__(
        self,
        engine: Engine,
        roles: Sequence[str],
        sizes: RolloutSizes,
        sampling: Sampling,
        detokenize: Detokenize,
        counts: Counter[str],
    ) -> None:
        self.roles, self.sizes, self.sampling, self._waiting = roles, sizes, sampling, deque[RequestState]()
        self._engine, self._detokenize, self._counts = engine, detokenize, counts
        self._arch = engine.budget.footprint.specs.roles[roles[0]].network.arch
        self._shards = [
            Shard(PageAllocator(sizes.pages, sizes.page_size), StateAllocator(sizes.states) if sizes.states else None)
            for _ in range(engine.budget.row_shards)
        ]
        self._versions = engine.start_decoding(roles, sizes, sampling)

    @property
    def unfinished(self) -> list[RequestState]:
        return [*(state for shard in self._shards for state in (*shard.running, *shard.returning)), *self._waiting]

    @property
    def is_idle(self) -> bool:
        return not (self._has_waiting or any(shard.running for shard in self._shards))

    def add(self, state: RequestState) -> None:
        """Queues a request, for any shard unless it goes on from a turn that one of them has finished."""
        turns = [
            (span, shard)
            for shard in self._shards
            if shard.paused
            for span in shard.pages.find(state.root, state.content)
            if shard.paused[span]
        ]
        if turns:
            span, shard = max(turns, key=lambda turn: turn[0].end)
            shard.paused[span] -= 1
            shard.returning.append(state)
        else:
            self._waiting.append(state)

    def step(self) -> list[tuple[int, Sample]]:
        """Refills the slots and runs one burst. Returns the number and result of each request that it finished."""
        for shard in self._shards:
            self._grow(shard)
        admitted = self._refill()
        for role in self.roles if self.sizes.is_paged else ():
            for tokens, images in prefills_of(role, admitted, self._arch, self.sizes):
                self._engine.prefill(role, tokens, images)
        for states in (shard.states for shard in self._shards if shard.states):
            states.end_prefill()
        self._decode()
        finished = []
        for shard in self._shards:
            for state in [state for state in shard.running if state.stop_reason]:
                self._release(shard, state)
                if self.sizes.episodes:
                    shard.paused.update(shard.pages.find(state.root, state.content)[-1:])
                finished.append((state.number, state.sample(self._versions[state.request.role])))
        return finished

    def close(self) -> None:
        self._engine.stop_decoding()

    @property
    def _has_waiting(self) -> bool:
        return bool(self._waiting) or any(shard.returning for shard in self._shards)

    def _grow(self, shard: Shard) -> None:
        """Gives each running request the pages for its next burst, and preempts the youngest where they run out."""
        for state in list(shard.running):
            while state.spans and self._pages_for_burst(state, state.spans[-1].end) > shard.pages.available():
                self._waiting.appendleft(youngest := shard.running[-1])
                self._release(shard, youngest)
                self._counts["preemptions"] += 1
            if state.spans:
                self._reserve(shard, state, state.spans[-1].end)

    def _refill(self) -> list[list[Piece]]:
        """Gives the free slots to waiting requests, and returns what each shard has to prefill."""
        admitted = [(shard, list[Piece]()) for shard in self._shards]
        even_share = (len(self._waiting) + sum(shard.load for shard in self._shards)) / len(self._shards)

        def has_room(shard: Shard) -> bool:
            """Once a cache is full of episodes, their turns go first, or new ones would take their pages."""
            reserved = len(shard.returning) if shard.load >= self.sizes.episodes else 0
            return len(shard.running) + reserved < self.sizes.slots

        while self._waiting and self._admit(self._waiting[0], [x for x in admitted if has_room(x[0])], even_share):
            self._waiting.popleft()
        for shard, newcomers in admitted:
            while shard.returning and self._admit(shard.returning[0], [(shard, newcomers)], even_share):
                shard.returning.popleft()
        return [newcomers for _, newcomers in admitted]

    def _admit(self, state: RequestState, shards: list[tuple[Shard, list[Piece]]], even_share: float) -> bool:
        """Gives a request a slot, if it can, on that one of these shards whose cache has most of it already.

        A shard with its even share comes last, or a common system prompt would draw every request to one.
        """
        ids, page_size = state.content, self.sizes.page_size
        candidates = [
            (shard.pages.find(state.root, ids), shard, newcomers)
            for shard, newcomers in shards
            if len(shard.running) < self.sizes.slots and (not shard.states or shard.states.can_admit)
        ]
        candidates.sort(key=lambda x: (x[1].load >= even_share, -x[0][-1].end if x[0] else 0, x[1].load))
        for spans, shard, newcomers in candidates:
            cached = spans[-1].end if spans else 0
            needed = math.ceil((len(ids) - cached) / page_size) + self._pages_for_burst(state, len(ids))
            # Pages are left for the running requests to grow into, or this one would be preempted at once.
            if needed + len(shard.running) // 2 > shard.pages.available(spans):
                if shard.running:
                    continue
                shard.pages.forget()  # alone it fits, unless cached pages are part full
                spans, cached = [], 0
            shard.pages.share(spans)
            state.spans = spans + shard.pages.allocate(cached, len(ids))
            shard.pages.remember(state.root, ids, state.spans)
            self._reserve(shard, state, len(ids))
            shard.running.append(state)
            pieces = [Piece(state, cached, cached, len(ids))]
            if shard.states:
                state.row, legs = shard.states.admit(shard.pages.marks(state.root, ids), cached)
                pieces = [Piece(state, cached, *leg) for leg in legs]
            newcomers += pieces
            self._counts["prefill_tokens"] += sum(x.end - x.start for x in pieces) * self.sizes.is_paged
            return True
        return False

    def _pages_for_burst(self, state: RequestState, held: int) -> int:
        end = len(state.ids) - 1 + min(self.sizes.burst, state.remaining)
        return max(math.ceil((end - held) / self.sizes.page_size), 0)

    def _reserve(self, shard: Shard, state: RequestState, held: int) -> None:
        state.spans += shard.pages.allocate(held, held + self._pages_for_burst(state, held) * self.sizes.page_size)

    def _release(self, shard: Shard, state: RequestState) -> None:
        shard.pages.remember(state.root, state.content, state.spans)
        if shard.states:
            marks = shard.pages.marks(state.root, state.content) if self._keeps_state(state) else []
            mark = next((mark for mark in marks if mark.tokens == state.computed), None)
            shard.states.release(state.row, mark, is_awaited=bool(self.sizes.episodes))
        shard.pages.release(state.spans)
        shard.running.remove(state)
        state.spans = []

    def _keeps_state(self, state: RequestState) -> bool:
        """Whether anything is likely to go on from a request's newest recurrent state."""
        return not state.stop_reason or bool(self.sizes.episodes)

    def _decode(self) -> None:
        running, sizes = [shard.running for shard in self._shards], self.sizes
        # A model that keeps its own cache would read every sequence again after an early end.
        fewest_live = math.ceil(LIVE_SHARE * sum(map(len, running))) if self._has_waiting and sizes.is_paged else 1
        has_strings = any(state.request.stop for states in running for state in states)
        steps = min(STEPS_BETWEEN_CHECKS, sizes.burst) if has_strings and sizes.is_paged else sizes.burst
        decoded = self._engine.decode(*burst_of(running, self.roles, steps, fewest_live, self._arch, sizes))
        counts = [
            [state.extend(ids, logprobs, self._detokenize) for state, ids, logprobs in zip(*by_slot, strict=False)]
            for by_slot in zip(running, decoded.ids, decoded.logprobs, strict=True)
        ]
        if sizes.states:
            self._engine.end_burst(burst_end_of(list(map(self._advance_states, self._shards, counts)), sizes))
        live = sum(map(sum, counts))
        self._counts.update(live=live, decoded=decoded.ids.size)
        if self._has_waiting:
            self._counts.update(live_while_waiting=live, decoded_while_waiting=decoded.ids.size)

    def _advance_states(self, shard: Shard, counts: Sequence[int]) -> list[Chunk]:
        """Finds a row for each running request's state after that many steps of a burst."""
        assert shard.states
        changes = []
        for slot, (state, count) in enumerate(zip(shard.running, counts, strict=True)):
            if self._keeps_state(state):
                source, state.row = state.row, shard.states.advance(state.row)
                changes.append(Chunk(count, slot, source, state.row))
        return changes
