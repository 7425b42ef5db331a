"""XPO's replay buffer: every pair so far, as flat arrays that go into a checkpoint as they are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.objective import Objective
from jaxrl.engine.sequences import Batch, TokenSequence, offsets_of, spans


def remember(buffer: AlgorithmState, examples: Sequence[Example], objective: Objective) -> AlgorithmState:
    """Adds a step's pairs. A prompt, with its images, is kept as its place in the training data."""
    batch, buffer = objective.batch, _from_format_1(buffer) if "responses" in buffer else buffer
    new = {
        "places": np.array([example.place for example in examples]),
        "completions": batch.ids[batch.loss_mask],
        "lengths": batch.loss_lengths,
        **objective.per_token,
        **objective.per_sequence,
    }
    return {name: np.concatenate([buffer[name], array]) if buffer else array for name, array in new.items()}


def replay(buffer: AlgorithmState, data: Dataset, like: Objective, draws: np.random.Generator) -> Objective:
    """The same objective on as many different pairs from the buffer, each as likely as any other."""
    pairs = draws.choice(len(buffer["places"]), len(like.batch.members), replace=False)
    sequences, offsets = np.stack([2 * pairs, 2 * pairs + 1], axis=1), offsets_of(buffer["lengths"])
    groups = [
        [TokenSequence.of(example.ids, buffer["completions"][spans(offsets, [n])], example.prompt_images) for n in pair]
        for example, pair in zip(map(data.__getitem__, buffer["places"][pairs].tolist()), sequences, strict=True)
    ]
    return replace(
        like,
        batch=Batch.of(groups, coupled=True),
        per_token={name: buffer[name][spans(offsets, sequences.ravel())] for name in like.per_token},
        per_sequence={name: buffer[name][sequences.ravel()] for name in like.per_sequence},
    )


def _from_format_1(buffer: AlgorithmState) -> AlgorithmState:
    """Checkpoints of format 1 hold [pairs, 2, tokens] arrays, padded to the length limit."""
    is_real = np.arange(buffer["responses"].shape[-1]) < buffer["lengths"][..., None]
    return {
        "places": buffer["places"],
        "completions": buffer["responses"][is_real],
        "lengths": buffer["lengths"].ravel(),
        "reference_logprobs": buffer["reference_logprobs"][is_real],
        "wins": np.stack([buffer["first_wins"], 1 - buffer["first_wins"]], axis=1).ravel(),
    }
