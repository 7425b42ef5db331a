"""Every batch so far with its targets, as named arrays that go into a checkpoint as they are."""

from typing import Any

import numpy as np

from jaxrl.engine import AlgorithmState, Batch


def remember(memory: AlgorithmState, batch: Batch, targets: Any) -> AlgorithmState:
    new = {
        "prompt_ids": np.concatenate(batch.prompts),
        "prompt_lengths": np.array([len(prompt) for prompt in batch.prompts]),
        "responses": batch.responses,
        "lengths": batch.lengths,
        **targets._asdict(),
    }
    return {name: np.concatenate([memory[name], array]) if memory else array for name, array in new.items()}


def draw_from(memory: AlgorithmState, count: int, draws: np.random.Generator, targets_type: Any) -> tuple[Batch, Any]:
    """`count` different rows, each as likely as any other."""
    ends = np.cumsum(memory["prompt_lengths"])
    rows = draws.choice(len(ends), count, replace=False)
    prompts = [memory["prompt_ids"][ends[row] - memory["prompt_lengths"][row] : ends[row]] for row in rows]
    batch = Batch(prompts, memory["responses"][rows], memory["lengths"][rows])
    return batch, targets_type(*(memory[name][rows] for name in targets_type._fields))
