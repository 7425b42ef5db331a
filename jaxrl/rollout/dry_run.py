"""The sampler of a dry run, which gives the largest shapes without the time that decoding them would take."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from jaxrl.engine.arrays import Metrics
from jaxrl.engine.requests import Request, Sample
from jaxrl.rollout.sampler import Sampler, Session

DECODED_TOKENS = 8


@dataclass(frozen=True)
class DryRunSampler:
    """Decodes a few tokens of each request. That tries the whole cache, which is allocated at the start.

    The first completions are then made up to their limit, until they have `tokens` in all. A model that keeps its own
    cache allocates it as it goes, so that many `long_prompts` are made as long as their sequences could get.
    """

    sampler: Sampler
    tokens: int
    long_prompts: int = 0

    @contextmanager
    def session(self, roles: Collection[str] = ()) -> Iterator["DryRunSession"]:
        with self.sampler.session(roles) as session:
            yield DryRunSession(session, self.tokens, self.long_prompts)

    def take_metrics(self) -> Metrics:
        return self.sampler.take_metrics()


@dataclass
class DryRunSession:
    session: Session
    tokens: int
    long_prompts: int
    lengths: dict[int, int] = field(default_factory=dict)  # that the completions are to have

    @property
    def unfinished(self) -> int:
        return self.session.unfinished

    def submit(self, request: Request) -> int:
        short = request._replace(max_tokens=min(request.max_tokens, DECODED_TOKENS), stop_ids=(), stop=())
        if len(self.lengths) < self.long_prompts:
            longest = len(request.prompt) + request.max_tokens - short.max_tokens
            # Zeros fill it, since a repeat would hold placeholders that have no image.
            short = short._replace(prompt=np.pad(request.prompt, (0, longest - len(request.prompt))))
        number = self.session.submit(short)
        self.lengths[number] = request.max_tokens if self.tokens > 0 else short.max_tokens
        self.tokens -= request.max_tokens
        return number

    def step(self) -> list[tuple[int, Sample]]:
        return [(number, self._lengthened(number, sample)) for number, sample in self.session.step()]

    def _lengthened(self, number: int, sample: Sample) -> Sample:
        # At random, or completions that began alike would share all their tokens in a pass.
        count, length = len(sample.ids), self.lengths[number]
        picks = np.concatenate([np.arange(count), np.random.default_rng(number).integers(count, size=length - count)])
        return Sample(sample.ids[picks], sample.logprobs[picks], sample.stop_reason, int(np.max(sample.versions)))
