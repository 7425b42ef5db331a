"""The sampler that decodes on the training engine."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.phases import phase
from jaxrl.engine.protocol import Engine
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.sequences import PromptImages
from jaxrl.rollout.partial_completion import Detokenize
from jaxrl.rollout.request_state import RequestState
from jaxrl.rollout.scheduler import Scheduler
from jaxrl.run.progress import RolloutProgress

PATIENCE, PAUSE = 0.25, 0.002  # seconds that an idle cache waits for episodes' next turns: in all, and in one step


@dataclass(frozen=True)
class EngineSampler:
    engine: Engine
    detokenize: Detokenize  # for stop strings
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, engine: Engine, encoder: PolicyEncoder) -> "EngineSampler":
        return cls(engine, partial(encoder.tokenizer.decode, controls=True))

    @contextmanager
    def session(self, roles: Collection[str] = ()) -> Iterator["EngineSession"]:
        progress = RolloutProgress(" turns" * self.engine.budget.config.rollout.has_episodes)
        with closing(progress), closing(EngineSession(self, roles, progress)) as session:
            yield session

    def take_metrics(self) -> Metrics:
        counts = self.counts.copy()
        self.counts.clear()
        metrics: Metrics = (
            {f"rollout/{name}": counts[name] for name in ("preemptions", "prefill_tokens")} if counts else {}
        )
        for when in ("", "_while_waiting"):
            if counts[f"decoded{when}"]:
                metrics[f"rollout/live_share{when}"] = counts[f"live{when}"] / counts[f"decoded{when}"]
        return metrics


class EngineSession:
    """Hands requests to a scheduler. Those that it cannot take, such as another base's, wait for the next one."""

    def __init__(self, sampler: EngineSampler, roles: Collection[str], progress: RolloutProgress) -> None:
        self._sampler, self._engine, self._roles, self._progress = sampler, sampler.engine, roles, progress
        self._specs = self._engine.budget.footprint.specs
        self._scheduler: Scheduler | None = None
        self._pending: list[RequestState] = []
        self._roles_with_new_images: list[str] = []
        self._episode_images: dict[PromptImages, None] = {}  # an episode that waits for a tool will read its own again
        self._idle_since: float | None = None
        self._submitted = self.unfinished = 0

    def submit(self, request: Request) -> int:
        self._pending.append(RequestState(self._submitted, request, self._specs.roles[request.role].network.arch))
        if request.prompt_images.images and request.role not in self._roles_with_new_images:
            self._roles_with_new_images.append(request.role)
        if self._engine.budget.config.rollout.has_episodes:
            self._episode_images[request.prompt_images] = None
        self._submitted, self.unfinished = self._submitted + 1, self.unfinished + 1
        return self._submitted - 1

    @phase("rollout")
    def step(self) -> list[tuple[int, Sample]]:
        if not self.unfinished:
            return []
        if self._roles_with_new_images:
            self._encode_images()
        if not self._scheduler or (self._scheduler.is_idle and not any(map(self._is_served, self._pending))):
            if self._awaits_turns():
                time.sleep(PAUSE)
                return []
            self.close()
            self._scheduler = self._scheduler_for(self._pending[0].request)
        self._idle_since = None
        self._hand_over(self._scheduler)
        sampled = self._sampler.counts["live"]
        finished = self._scheduler.step()
        self.unfinished -= len(finished)
        self._progress.show(self._submitted - self.unfinished, self._submitted, self._sampler.counts["live"] - sampled)
        return finished

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.close()
            self._scheduler = None

    def _awaits_turns(self) -> bool:
        """Whether to keep an idle cache from other requests a little longer, since a quick tool will soon answer."""
        self._idle_since = self._idle_since or time.monotonic()
        is_early = time.monotonic() - self._idle_since < PATIENCE
        return bool(self._scheduler and self._scheduler.sizes.episodes and is_early)

    def _scheduler_for(self, first: Request) -> Scheduler:
        requests = [state.request for state in self._pending]
        longest = max(len(request.prompt) + request.max_tokens for request in requests)
        sizes = RolloutSizes.of(self._engine.budget, self._specs.roles[first.role].network, longest)
        asked = {*self._roles, *(request.role for request in requests)}
        together = self._specs.batched_with(first.role) if sizes.is_paged else [first.role]
        roles, sampler = [role for role in together if role in asked], self._sampler
        return Scheduler(self._engine, roles, sizes, self._sampling_of(first), sampler.detokenize, sampler.counts)

    def _sampling_of(self, request: Request) -> Sampling:
        return Sampling.of(self._engine.budget.config.rollout, request.temperature)

    def _is_served(self, state: RequestState) -> bool:
        scheduler, request = self._scheduler, state.request
        assert scheduler
        is_alike = request.role in scheduler.roles and self._sampling_of(request) == scheduler.sampling
        return is_alike and scheduler.sizes.holds(len(request.prompt) + request.max_tokens)

    def _hand_over(self, scheduler: Scheduler) -> None:
        for state in filter(self._is_served, self._pending):
            scheduler.add(state)
        self._pending = [state for state in self._pending if not self._is_served(state)]

    def _encode_images(self) -> None:
        """Encodes the new images at once, before any cache is made. The step's other passes find the features too."""
        states = self._pending + (self._scheduler.unfinished if self._scheduler else [])
        images = list(self._episode_images) or [state.request.prompt_images for state in states]
        for role in self._roles_with_new_images:
            self._engine.encode_images(role, images)
        self._roles_with_new_images.clear()
