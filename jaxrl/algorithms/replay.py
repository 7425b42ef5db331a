"""XPO's replay buffer: every pair of the run so far, as flat arrays that a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example, await_images, prefetch_images
from jaxrl.engine.arrays import AlgorithmState, Indices
from jaxrl.engine.objective import Objective
from jaxrl.engine.sequences import Batch, TokenSequence, offsets_of, spans


def remember(
    buffer: AlgorithmState, examples: Sequence[Example], objective: Objective, are_episodes: bool
) -> AlgorithmState:
    """Adds a step's pairs to the replay buffer. A prompt is kept as its place in the training data.

    An episode is kept whole, since its environment may have added to the prompt.
    """
    batch, buffer = objective.batch, _from_format_1(buffer) if "responses" in buffer else buffer
    new = {
        "places": np.array([example.place for example in examples]),
        **(_whole(batch) if are_episodes else {"completions": batch.ids[batch.loss_mask]}),
        "lengths": batch.loss_lengths,
        **objective.per_token,
        **objective.per_sequence,
    }
    return {name: np.concatenate([buffer[name], array]) if buffer else array for name, array in new.items()}


def replay(buffer: AlgorithmState, data: Dataset, like: Objective, draws: np.random.Generator) -> Objective:
    """The same objective on as many different pairs from the buffer, each as likely as any other."""
    pairs = draws.choice(len(buffer["places"]), len(like.batch.members), replace=False)
    sequences, offsets = np.stack([2 * pairs, 2 * pairs + 1], axis=1), offsets_of(buffer["lengths"])
    groups = _episodes(buffer, sequences) if "ids" in buffer else _completions(buffer, sequences, data)
    return replace(
        like,
        batch=Batch.of(groups, coupled=True),
        per_token={name: buffer[name][spans(offsets, sequences.ravel())] for name in like.per_token},
        per_sequence={name: buffer[name][sequences.ravel()] for name in like.per_sequence},
    )


def _completions(buffer: AlgorithmState, pairs: Indices, data: Dataset) -> list[list[TokenSequence]]:
    # The images are read now, so that a missing one fails before the step's first update.
    examples = await_images(prefetch_images([data[place] for place in buffer["places"][pairs[:, 0] // 2].tolist()]))
    offsets = offsets_of(buffer["lengths"])
    return [
        [TokenSequence.of(example.ids, buffer["completions"][spans(offsets, [n])], example.prompt_images) for n in pair]
        for example, pair in zip(examples, pairs, strict=True)
    ]


def _whole(batch: Batch) -> AlgorithmState:
    is_restart = np.concatenate([np.isin(np.arange(len(x.ids)), x.restarts) for x in batch])
    return {"ids": batch.ids, "loss_mask": batch.loss_mask, "is_restart": is_restart, "sizes": np.diff(batch.offsets)}


def _episodes(buffer: AlgorithmState, pairs: Indices) -> list[list[TokenSequence]]:
    offsets = offsets_of(buffer["sizes"])

    def episode(number: int) -> TokenSequence:
        ids, loss_mask, is_restart = (buffer[x][spans(offsets, [number])] for x in ("ids", "loss_mask", "is_restart"))
        return TokenSequence(ids, loss_mask, restarts=tuple(np.flatnonzero(is_restart).tolist()))

    return [list(map(episode, pair)) for pair in pairs]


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
