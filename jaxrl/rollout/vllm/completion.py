"""A request while servers work on it. It may take several replies, from different weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.engine.arrays import Ints
from jaxrl.engine.randomness import generator
from jaxrl.engine.requests import Request, Sample
from jaxrl.rollout.partial_completion import Detokenize, PartialCompletion
from jaxrl.rollout.vllm.client import Reply, ServerError

MOST_BIASED = 1024  # ids that vLLM takes in `logit_bias`
RULED_OUT = -100  # the lowest bias that it takes
MOST_REDRAWS = 20  # of one token, after which another try will not help
PIECE = 64  # tokens that are searched for a stop string at a time


class ServedCompletion(PartialCompletion):
    def __init__(
        self,
        request: Request,
        sampling: Mapping[str, Any],  # in vLLM's words
        banned_ids: Ints,
        detokenize: Detokenize,
        priority: tuple[int, int],  # the lowest goes first
        deliver: Callable[[Sample], None],
    ) -> None:
        super().__init__(request)
        self.priority, self.failures = priority, 0
        self._sampling, self._banned_ids, self._detokenize, self._deliver = sampling, banned_ids, detokenize, deliver
        self._versions, self._replies, self._redraws = list[int](), 0, 0

    def __lt__(self, other: "ServedCompletion") -> bool:
        return self.priority < other.priority

    @property
    def rest(self) -> Request:
        """The request for the tokens that are still to come."""
        return self.request._replace(prompt=self.ids, max_tokens=self.remaining)

    @property
    def sampling(self) -> dict[str, Any]:
        """Each reply has a seed of its own, or a completion that goes on would meet its first random numbers again."""
        seed = int(generator(*self.request.key, self._replies).integers(2**62))
        bias = dict.fromkeys(map(str, self._banned_ids[:MOST_BIASED].tolist()), RULED_OUT)
        return {"seed": seed, **({"logit_bias": bias} if bias else {}), **self._sampling}

    def add(self, reply: Reply, version: int) -> None:
        """Takes a reply's tokens, and delivers the sample if they end it.

        It takes none from a banned id on, which is thus drawn again.
        """
        count = min(np.flatnonzero(np.isin(reply.ids, self._banned_ids)), default=len(reply.ids))
        self._replies += bool(len(reply.ids))
        self._redraws = 0 if count else self._redraws + bool(len(reply.ids))
        if self._redraws == MOST_REDRAWS:
            raise ServerError(f"keeps drawing id {reply.ids[0]}, which the trainer rules out")
        for start in range(0, count, PIECE):
            piece = slice(start, min(start + PIECE, count))
            self._versions += [version] * self.extend(reply.ids[piece], reply.logprobs[piece], self._detokenize)
            self.failures = 0
            if self.stop_reason:
                self._deliver(self.sample(np.array(self._versions)))
                return
