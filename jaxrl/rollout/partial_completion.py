"""A completion while it is being sampled: its tokens so far, and whether they end it."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.engine.arrays import Floats, Ints
from jaxrl.engine.requests import Request, Sample, StopReason

Detokenize = Callable[[Sequence[int]], str]
BROKEN = "\ufffd"  # what a tokenizer makes of part of a character, and with byte fallback of the bytes around it too


class PartialCompletion:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.ids: Ints = np.asarray(request.prompt, np.int32)  # the prompt's, and then the completion's
        self.logprobs: Floats = np.zeros(0, np.float32)
        self.stop_reason: StopReason | None = None

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    def extend(self, ids: Ints, logprobs: Floats, detokenize: Detokenize) -> int:
        """Adds tokens, up to the one that ends the completion. Returns how many that is."""
        new = ids[: self.remaining].tolist()
        stop = next((n + 1 for n, token in enumerate(new) if token in self.request.stop_ids), None)
        stop = self._end_of_stop_string(new[:stop], detokenize) or stop
        count = stop or len(new)
        self.ids = np.concatenate([self.ids, ids[:count]], dtype=np.int32)
        self.logprobs = np.concatenate([self.logprobs, logprobs[:count]])
        self.stop_reason = "stop" if stop else None if self.remaining else "length"
        return count

    def sample(self, versions: Ints | int) -> Sample:
        assert self.stop_reason
        return Sample(self.ids[len(self.request.prompt) :], self.logprobs, self.stop_reason, versions)

    def _end_of_stop_string(self, new: list[int], detokenize: Detokenize) -> int | None:
        """How many of the new tokens it takes to complete a stop string."""
        if not (strings := self.request.stop):
            return None
        # A token has a byte or more, and a tokenizer may drop the space before the first.
        context = max(len(string.encode()) for string in strings) + 1
        ids = self.ids[len(self.request.prompt) :][-context - 3 :].tolist() + new
        old = len(ids) - len(new)

        def has_stopped(count: int) -> bool:
            for back in range(4):  # to the start of a character
                text = detokenize(ids[max(old + count - context - back, 0) : old + count])
                if (found := any(string in text for string in strings)) or BROKEN not in text:
                    break
            return found

        whole = detokenize(ids[max(old - context, 0) :])
        may_have_stopped = any(string in whole for string in (*strings, BROKEN))
        return next(filter(has_stopped, range(1, len(new) + 1)), None) if may_have_stopped else None
