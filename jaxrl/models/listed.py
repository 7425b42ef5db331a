"""The architecture of a model that only transformers knows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from jaxrl.formats.tensors import Shape, Stored, require_shapes
from jaxrl.models.architecture import Architecture, Shapes
from jaxrl.models.vision import Vision

ImageInputs = dict[str, NDArray[Any]]  # what a model's processor gives for one image, by the model's arguments
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # those of them that mark an image's tokens with 1


@dataclass(frozen=True)
class ListedArchitecture(Architecture):
    """A model that only transformers knows, which has listed its tensors. Its dimensions serve estimates alone."""

    body: tuple[tuple[str, Shape], ...] = ()
    token_head: tuple[tuple[str, Shape], ...] = ()
    frozen: tuple[tuple[str, Shape], ...] = ()  # routers and encoders. They come with the body, and are in no part
    adaptable: tuple[tuple[str, tuple[int, int]], ...] = ()  # its `linears`
    longest: int | None = None  # the positions that it has
    own_vision: Vision | None = None  # in place of `vision`, since transformers runs it within the decoder's call
    has_classifier: bool = False  # whether transformers has a sequence classifier of its family

    @cached_property
    def banned_ids(self) -> list[range]:
        placeholders = self.own_vision.token_ids if self.own_vision else ()
        return super().banned_ids + [range(number, number + 1) for number in placeholders]

    @cached_property
    def linears(self) -> Shapes:
        return dict(self.adaptable)

    def require_fit(self, model: object, tensors: Mapping[str, Stored], heads: tuple[str, ...]) -> None:
        expected = self.tensor_shapes(heads)
        require_shapes(model, {name: tensors[name].shape for name in expected if name in tensors}, expected)

    def _body_shapes(self, writes_text: bool) -> Shapes:
        return dict(self.body + self.token_head * writes_text)


def vision_of(arch: Architecture) -> Vision | None:
    """A model's vision encoder, whether the engines run it or transformers does."""
    return arch.own_vision if isinstance(arch, ListedArchitecture) else arch.vision
