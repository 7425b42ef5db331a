"""The architecture of a model that only transformers knows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from jaxrl.formats.tensors import Shape, Stored, require_shapes
from jaxrl.models.architecture import Architecture, Shapes


@dataclass(frozen=True)
class ListedArchitecture(Architecture):
    """A causal LM that only transformers knows, which has listed its tensors. Its dimensions serve estimates alone."""

    body: tuple[tuple[str, Shape], ...] = ()
    token_head: tuple[tuple[str, Shape], ...] = ()
    adaptable: tuple[tuple[str, tuple[int, int]], ...] = ()  # its `linears`
    longest: int | None = None  # the positions that it has

    @cached_property
    def linears(self) -> Shapes:
        return dict(self.adaptable)

    def require_fit(self, model: object, tensors: Mapping[str, Stored], heads: tuple[str, ...]) -> None:
        expected = self.tensor_shapes(heads)
        require_shapes(model, {name: tensors[name].shape for name in expected if name in tensors}, expected)

    def _body_shapes(self, writes_text: bool) -> Shapes:
        return dict(self.body + self.token_head * writes_text)
