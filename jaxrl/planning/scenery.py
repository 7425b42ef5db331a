"""What a batch's scenes do to its sequences: which feature each picture token reads, and where each token stands."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from converters.architecture import Architecture
from jaxrl.engine import Ints, Scene


class Line(NamedTuple):
    """One sequence."""

    ids: Ints  # a picture's token is -1 - its row among the features, so only equal pictures count as a shared prefix
    positions: Ints  # [tokens, axes]
    prefix: int = 0

    @classmethod
    def of_text(cls, ids: Ints, axes: int = 1, prefix: int = 0) -> "Line":
        return cls(ids, np.arange(len(ids), dtype=np.int32)[:, None].repeat(axes, axis=1), prefix)


class Scenery:
    def __init__(self, arch: Architecture | None = None, scenes: Sequence[Scene] = ()) -> None:
        self._scenes, self.axes = scenes, 3 if arch and arch.rope.axes else 1
        self._placeholder = arch.vision.token_ids[0] if arch and arch.vision else None
        # The features are those of these pictures, one after another.
        self.pictures = list(dict.fromkeys(picture for scene in scenes for picture in scene.pictures))
        self._starts = dict(zip(self.pictures, accumulate((x.tokens for x in self.pictures), initial=0), strict=False))

    def line(self, row: int, ids: Ints) -> Line:
        """`ids` may end before the last of the row's pictures."""
        scene = self._scenes[row] if self._scenes and len(ids) else Scene()
        line = Line.of_text(ids.copy(), self.axes, scene.prefix)
        places = np.flatnonzero(ids == self._placeholder) if scene.pictures else np.zeros(0, int)
        for picture in scene.pictures:
            own, places = places[: picture.tokens], places[picture.tokens :]
            line.ids[own] = -1 - self._starts[picture] - np.arange(len(own))
            if self.axes > 1 and len(own):
                # Qwen-VL: a picture takes one moment, and the text goes on after its longer side.
                (grid,), start = picture.grids, line.positions[own[0], 0]
                line.positions[own] = start + np.indices((1, *grid)).reshape(3, -1).T
                line.positions[own[-1] + 1 :] -= picture.tokens - max(grid)
        return line
