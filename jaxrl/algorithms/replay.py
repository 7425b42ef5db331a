"""Every batch so far with its targets, as named arrays that go into a checkpoint as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.sequences import Batch


def remember(memory: AlgorithmState, examples: Sequence[Example], batch: Batch, targets: Any) -> AlgorithmState:
    """A prompt, with its images, is kept as its place in the training data."""
    places = np.array([example.place for example in examples])
    new = {"places": places, "responses": batch.responses, "lengths": batch.lengths, **targets._asdict()}
    return {name: np.concatenate([memory[name], array]) if memory else array for name, array in new.items()}


def draw_from(
    memory: AlgorithmState, data: Dataset, count: int, draws: np.random.Generator, targets_type: Any
) -> tuple[Batch, Any]:
    """`count` different rows, each as likely as any other."""
    rows = draws.choice(len(memory["places"]), count, replace=False)
    prompts, prompt_images = zip(
        *((x.ids, x.prompt_images) for x in map(data.__getitem__, memory["places"][rows].tolist())), strict=True
    )
    batch = Batch(prompts, memory["responses"][rows], memory["lengths"][rows], prompt_images=prompt_images)
    return batch, targets_type(*(memory[name][rows] for name in targets_type._fields))
