"""KTO (Ethayarajh et al. 2024) on single completions, each labelled as desirable or not."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.algorithms.losses import softplus, wins
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Bools, Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.errors import log

MOST_IMBALANCE = 2  # between the total weights of the two labels


class KtoConfig(AlgorithmConfig):
    name: Literal["kto"] = "kto"
    beta: PositiveFloat = 0.1
    """The factor from a completion's log-ratio against the reference to its score, above 0. With a higher one, the loss
    levels off nearer to the reference."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of each desirable completion in the loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of each undesirable completion in the loss."""

    rows = "labelled"
    preference_metric = "preference_loss"
    eval_metrics = ("accuracy", "preference_loss", "score")

    @property
    def loss_at_chance(self) -> float:
        return 0.5

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        if batch_size < 2:
            raise ValueError("kto needs a train.batch_size of 2 or more: its baseline takes another row's completion")


def kto_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    log_ratio = segments.sum(out.logprobs - targets["reference_logprobs"])
    margin = targets["sign"] * targets["beta"] * (log_ratio - targets["baseline"])
    loss = xp.exp(-softplus(xp, margin))  # 1 - sigmoid(margin)
    terms = {"accuracy": wins(xp, margin), "preference_loss": loss, "score": targets["beta"] * log_ratio}
    means = {name: segments.sequence_mean(term) for name, term in terms.items()}
    return segments.sequence_mean(targets["weight"] * loss), means


@register(KtoConfig)
class Kto(Algorithm):
    settings: KtoConfig

    def check(self, batch_size: int) -> None:
        labels, settings = labels_of(self.data.examples), self.settings
        good, bad = labels.sum(), np.sum(~labels)
        lighter, heavier = sorted((good * settings.desirable_weight, bad * settings.undesirable_weight))
        if not (good and bad):
            log.warning(f"every row that was checked is {'' if good else 'un'}desirable, and KTO needs both kinds.")
        elif heavier > MOST_IMBALANCE * lighter:
            log.warning(
                f"{good:,} of the completions that were checked are desirable and {bad:,} are not, so one kind "
                f"outweighs the other. To balance them, make algorithm.desirable_weight {bad / good:.3g} times "
                "algorithm.undesirable_weight."
            )

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, batch, labels = self.settings, self.batch_of(examples), labels_of(examples)
        weights, baseline = np.where(labels, settings.desirable_weight, settings.undesirable_weight), self._kl(examples)
        objective = Objective(
            batch,
            kto_loss,
            per_token={"reference_logprobs": self.engine.forward(REFERENCE, batch).logprobs},
            per_sequence={"sign": np.where(labels, 1, -1), "weight": weights},
            scalars={"beta": settings.beta, "baseline": baseline},
        )
        return Experience([objective], {"baseline": baseline})

    def eval_weight(self, batch: Batch) -> int:
        return len(batch)

    def _kl(self, examples: Sequence[Example]) -> float:
        """KTO's estimate of the KL: the mean log-ratio where each prompt gets another prompt's completions."""
        groups = [self._mismatched(example, other) for example, other in _with_earlier_prompts(examples)]
        if not any(groups):
            return 0.0
        batch = Batch.of(filter(None, groups))
        policy, reference = (self.engine.forward(role, batch).logprobs for role in (POLICY, REFERENCE))
        return max(float(batch.sum(policy - reference).mean()), 0.0)

    def _mismatched(self, example: Example, other: Example) -> list[TokenSequence]:
        """The other row's completions after this one's prompt, cut to the longest that a sequence may be."""
        prompt, sequences = example.ids, []
        tail = slice(len(other.ids), len(other.ids) + max(self.max_tokens, example.tokens) - len(prompt))
        for ids, loss_mask, *_ in other.sequences:
            mask = np.pad(loss_mask[tail], (len(prompt), 0))
            sequences.append(TokenSequence(np.concatenate([prompt, ids[tail]]), mask, example.prompt_images))
        return [sequence for sequence in sequences if sequence.loss_mask.any()]


def _with_earlier_prompts(examples: Sequence[Example]) -> Iterator[tuple[Example, Example]]:
    """Each example with the nearest before it that has another prompt. Held-out rows of one prompt lie side by side."""
    prompts = [(example.ids.tobytes(), example.prompt_images) for example in examples]
    for row, example in enumerate(examples):
        earlier = (examples[n] for n in range(row - 1, row - len(examples), -1) if prompts[n] != prompts[row])
        if other := next(earlier, None):
            yield example, other


def labels_of(examples: Sequence[Example]) -> Bools:
    """Whether each of the examples' sequences is desirable."""
    return np.array([label for example in examples for label in example.dialogue.labels], bool)
