"""A request while it is being served: its tokens so far, its pages, and whether it has ended."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from jaxrl.engine.arrays import Floats, Indices, Ints
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.requests import Request, Sample, StopReason
from jaxrl.models.architecture import Architecture
from jaxrl.rollout.pages import Span

Detokenize = Callable[[Sequence[int]], str]
BROKEN = "\ufffd"  # what a tokenizer makes of part of a character, and with byte fallback of the bytes around it too


class RequestState:
    def __init__(self, number: int, request: Request, arch: Architecture) -> None:
        self.number, self.request, self._arch = number, request, arch
        self.ids: Ints = np.asarray(request.prompt, np.int32)  # the prompt's, and then the completion's
        self.logprobs: Floats = np.zeros(0, np.float32)
        self.spans: list[Span] = []  # empty while it waits
        self.row = 0  # of its recurrent state, while it runs on a model with delta layers
        self.stop_reason: StopReason | None = None
        self.prompt = ImageLayout(arch, [request.prompt_images]).decoder_input(self.ids, request.prompt_images)
        # A page depends on the whole of a two-way run. An image's hash stands for all of it, and this for a prefix.
        self.root: Hashable = request.role, self._prompt_content[: self.prompt.prefix].tobytes()

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.logprobs)

    @property
    def computed(self) -> int:
        """The tokens that the cache holds before a burst, which starts from the last. A two-way run is whole."""
        return self.prompt.run_across(len(self.ids) - 1).stop

    @property
    def content(self) -> Indices:
        """Those tokens as the prefix cache knows them."""
        return np.concatenate([self._prompt_content, self.ids[len(self.request.prompt) :]])[: self.computed]

    @cached_property
    def _prompt_content(self) -> Indices:
        """The prompt, with an image's hash for each of its placeholders. So no page depends on a later image."""
        ids, images = np.array(self.request.prompt, np.int64), self.request.prompt_images.images
        if images and self._arch.vision:
            hashes = np.repeat([hash(image) | -(2**63) for image in images], [image.tokens for image in images])
            places = np.flatnonzero(ids == self._arch.vision.token_ids[0])[: len(hashes)]
            ids[places] = hashes[: len(places)]  # they are negative, as no id is
        return ids

    @property
    def prompt_spans(self) -> list[Span]:
        """The pages that the other members of its group may share."""
        end = self.prompt.run_across(len(self.request.prompt) - 1).stop
        return [span for span in self.spans if span.end <= end]

    @cached_property
    def position_shift(self) -> int:
        """How far the completion's positions lie from its indices, which under M-RoPE images change."""
        return int(self.prompt.positions.max()) + 1 - len(self.request.prompt)

    def extend(self, ids: Ints, logprobs: Floats, detokenize: Detokenize) -> int:
        """Adds a burst's tokens, up to the one that ends the completion. Returns how many that is."""
        new = ids[: self.remaining].tolist()
        stop = next((n + 1 for n, token in enumerate(new) if token in self.request.stop_ids), None)
        stop = self._end_of_stop_string(new[:stop], detokenize) or stop
        count = stop or len(new)
        self.ids = np.concatenate([self.ids, ids[:count]], dtype=np.int32)
        self.logprobs = np.concatenate([self.logprobs, logprobs[:count]])
        self.stop_reason = "stop" if stop else None if self.remaining else "length"
        return count

    def sample(self, weights_version: int) -> Sample:
        assert self.stop_reason
        return Sample(self.ids[len(self.request.prompt) :], self.logprobs, self.stop_reason, weights_version)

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
