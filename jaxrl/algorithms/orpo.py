"""ORPO (Hong et al. 2024): SFT on the chosen completion, and a term on its odds against the rejected one's."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.algorithms.losses import PAIR_METRICS, pair_metrics, softplus
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.roles import POLICY, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.sequences import Batch, TokenSequence

HIGHEST_LOGPROB = -1e-7  # float32 rounds a sure token's to 0, where the odds are infinite


class OrpoConfig(AlgorithmConfig):
    name: Literal["orpo"] = "orpo"
    beta: PositiveFloat = 0.1
    """The weight of the odds ratio's term beside the SFT loss, above 0."""
    train_on_prompt: bool = True
    """Which SFT loss ORPO has. `true` is TRL's, a mean over all tokens of the chosen sequences with their prompts.
    `false` is LLaMA-Factory's, a mean within each chosen completion and then over pairs."""

    rows, couples_groups = "pairs", True
    preference_metric = "preference_loss"
    eval_metrics = (*PAIR_METRICS, "sft_loss", "preference_loss")

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {POLICY: RoleConfig(is_trained=True)}

    @property
    def trains_prompts(self) -> bool:
        return self.train_on_prompt


def log_odds(xp: Namespace, logprob: Array) -> Array:
    return logprob - xp.log(-xp.expm1(xp.clip(logprob, max=HIGHEST_LOGPROB)))


def orpo_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    chosen, rejected = segments.pairs(segments.sum(targets["completion_weight"] * out.logprobs))
    terms = {
        "sft_loss": segments.pairs(-segments.sum(out.logprobs) * targets["sft_weight"])[0],
        "preference_loss": softplus(xp, log_odds(xp, rejected) - log_odds(xp, chosen)),
    }
    means, beta = {name: segments.pair_mean(term) for name, term in terms.items()}, targets["beta"]
    loss = means["sft_loss"] + beta * means["preference_loss"]
    return loss, means | pair_metrics(xp, segments, beta * chosen, beta * rejected)


@register(OrpoConfig)
class Orpo(Algorithm):
    settings: OrpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        batch = completions = self.batch_of(examples)
        sft_weight = 1 / batch.loss_lengths
        if self.settings.train_on_prompt:
            pairs = (example.sequences for example in examples)
            batch = Batch.of(((self._with_prompt(chosen), rejected) for chosen, rejected in pairs), coupled=True)
            sft_weight = np.full(len(batch), 1 / batch.loss_lengths[::2].mean())
        weight = completions.loss_mask[batch.loss_mask] / batch.broadcast(completions.loss_lengths)
        targets = {"completion_weight": weight}, {"sft_weight": sft_weight}, {"beta": self.settings.beta}
        return Experience([Objective(batch, orpo_loss, *targets)])

    def _with_prompt(self, sequence: TokenSequence) -> TokenSequence:
        """Adds the prompt to the loss mask, from after its last image and any two-way prefix."""
        processor = self.worker.encoder.processor
        images = np.flatnonzero(np.isin(sequence.ids, processor.vision.token_ids if processor else ()))
        start = max(images.max(initial=0) + 1, sequence.prompt_images.prefix)
        return sequence._replace(loss_mask=sequence.loss_mask | (np.arange(len(sequence.ids)) >= start))
