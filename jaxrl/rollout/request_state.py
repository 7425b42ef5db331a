"""A request while the engine serves it: its pages, and what the prefix cache knows it by."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from jaxrl.engine.arrays import Indices
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.requests import Request
from jaxrl.models.architecture import Architecture
from jaxrl.rollout.pages import Span
from jaxrl.rollout.partial_completion import PartialCompletion


class RequestState(PartialCompletion):
    def __init__(self, number: int, request: Request, arch: Architecture) -> None:
        super().__init__(request)
        self.number, self._arch = number, arch
        self.spans: list[Span] = []  # empty while it waits
        self.row = 0  # of its recurrent state, while it runs on a model with delta layers
        self.prompt = ImageLayout(arch, [request.prompt_images]).decoder_input(self.ids, request.prompt_images)
        # A page depends on the whole of a two-way run. An image's hash stands for all of it, and this for a prefix.
        self.root: Hashable = request.role, self._prompt_content[: self.prompt.prefix].tobytes()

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
