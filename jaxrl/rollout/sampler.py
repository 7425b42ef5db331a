"""The seam between rollouts and whatever decodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from jaxrl.engine.protocol import Engine
from jaxrl.engine.requests import Request, Sample


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        """Serves any mix of requests, and returns their results in order. No request changes another's tokens."""


@dataclass(frozen=True)
class EngineSampler:
    """Samples on the training engine, in a static batch for each role and set of limits."""

    engine: Engine

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        batches, samples = defaultdict(list), dict[int, Sample]()
        for index, request in enumerate(requests):
            batches[request.role, request.max_tokens, request.stop_ids].append(index)
        for indices in batches.values():
            samples.update(zip(indices, self.engine.decode([requests[index] for index in indices]), strict=True))
        return [samples[index] for index in range(len(requests))]


def as_completed(sampler: Sampler, requests: Sequence[Request]) -> Iterator[tuple[int, Sample]]:
    """Serves the requests, and yields each one's index and result when it finishes."""
    yield from enumerate(sampler.sample(requests))
