"""What an algorithm hands an engine to minimise, and what its loss is given there."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from jaxrl.engine.arrays import NUMPY, Array, Indices, Metrics, Namespace
from jaxrl.engine.sequences import Batch, spans


class TokenOutputs(NamedTuple):
    """A role's float32 outputs for each loss token, or None where it has no such head.

    Each is read at the position before its token. Log-probs are those of the tempered, untruncated distribution.
    """

    logprobs: Array = None
    entropy: Array = None
    values: Array = None


class Segments(NamedTuple):
    """Tells a loss which sequence each of its tokens belongs to, and averages over the whole objective.

    A loss sees one device's part of one micro-batch, with padding. The means leave the padding out and divide by the
    objective's own counts, so that the parts add up to the same loss however the batch was split.
    """

    segment_ids: Array  # [tokens]: the row of each token's sequence, and -1 for padding
    rows: Array  # [sequences]: 0, 1, 2 and so on
    token_weight: Array  # [tokens]
    sequence_weight: Array  # [sequences]

    def sum(self, per_token: Array) -> Array:
        """Each sequence's sum. It is a masked sum, since a GPU's scatter adds in no fixed order."""
        return ((self.rows[:, None] == self.segment_ids) * per_token).sum(-1)

    def broadcast(self, per_sequence: Array) -> Array:
        """Gives each token its sequence's value."""
        return ((self.rows == self.segment_ids[:, None]) * per_sequence).sum(-1)

    def token_mean(self, per_token: Array) -> Array:
        return (self.token_weight * per_token).sum()

    def sequence_mean(self, per_sequence: Array) -> Array:
        return (self.sequence_weight * per_sequence).sum()

    def pairs(self, per_sequence: Array) -> tuple[Array, Array]:
        """The first and the second of each pair. The algorithm must declare that it couples its groups."""
        return per_sequence[::2], per_sequence[1::2]

    def pair_mean(self, per_pair: Array) -> Array:
        return (2 * self.sequence_weight[::2] * per_pair).sum()


Targets = Mapping[str, Array]  # an objective's per-token arrays, per-sequence arrays and scalars. Padding is zero
LossAndMetrics = tuple[Array, dict[str, Array]]
Loss = Callable[[Namespace, TokenOutputs, Targets, Segments], LossAndMetrics]


@dataclass(frozen=True)
class LossVariant:
    """A loss whose first argument picks a variant. Unlike a `partial`, equal ones share their compiled program."""

    loss: Callable[..., LossAndMetrics]
    variant: Hashable

    def __call__(self, *inputs: Any) -> LossAndMetrics:
        return self.loss(self.variant, *inputs)


@dataclass(frozen=True)
class Objective:
    """What one optimiser step minimises."""

    batch: Batch
    loss: Loss  # a module's function or a LossVariant, so that it is compiled once and can be sent to other ranks
    per_token: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    per_sequence: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    scalars: Mapping[str, float] = field(default_factory=dict)
    trains_entropy: bool = False  # whether the entropy has a gradient, which costs time and memory in the head
    whole: tuple[int, int] | None = None  # in a rank's share, the loss tokens and sequences of the whole objective

    def take(self, groups: Iterable[int]) -> Self:
        """The same objective on these groups alone."""
        batch = self.batch
        members = [batch.members[group] for group in groups]
        sequences = np.concatenate(members)
        tokens = spans(batch.loss_offsets, sequences)
        return replace(
            self,
            batch=Batch.of((map(batch.__getitem__, group) for group in members), batch.coupled),
            per_token={name: array[tokens] for name, array in self.per_token.items()},
            per_sequence={name: array[sequences] for name, array in self.per_sequence.items()},
        )

    def share(self, sequences: Indices, batch: Batch) -> Self:
        """What these sequences, which are `batch`, add to the objective. Its means divide by the whole's counts."""
        tokens = spans(self.batch.loss_offsets, sequences)
        return replace(
            self,
            batch=batch,
            per_token={name: array[tokens].astype(np.float32) for name, array in self.per_token.items()},
            per_sequence={name: array[sequences].astype(np.float32) for name, array in self.per_sequence.items()},
            whole=self._counts,
        )

    @property
    def _counts(self) -> tuple[int, int]:
        return self.whole or (int(self.batch.loss_offsets[-1]), len(self.batch))

    def loss_inputs(self, sequences: Indices, tokens: Indices, segment_ids: Indices) -> tuple[Targets, Segments]:
        """The targets, less the scalars, and the segments of these sequences and loss tokens. -1 is padding."""
        targets = {
            name: np.where(indices >= 0, array[indices] if len(array) else 0, 0).astype(np.float32)
            for arrays, indices in ((self.per_token, tokens), (self.per_sequence, sequences))
            for name, array in arrays.items()
        }
        weights = ((x >= 0) / max(count, 1) for x, count in zip((tokens, sequences), self._counts, strict=True))
        rows = np.indices(sequences.shape, np.int32)[-1]
        return targets, Segments(segment_ids, rows, *(weight.astype(np.float32) for weight in weights))

    def evaluate(self, outputs: TokenOutputs) -> Metrics:
        """The loss and its metrics in NumPy, from the outputs for the whole batch."""
        sequences = np.arange(len(self.batch))
        segment_ids = self.batch.broadcast(sequences)
        targets, segments = self.loss_inputs(sequences, np.arange(len(segment_ids)), segment_ids)
        loss, metrics = self.loss(NUMPY, outputs, {**targets, **self.scalars}, segments)
        return {name: float(value) for name, value in {"loss": loss, **metrics}.items()}
