"""The checks of a run that does learn, but may be going astray."""

from jaxrl.config import Config, RolloutConfig
from jaxrl.config.roles import REFERENCE
from jaxrl.formats.files import Record
from jaxrl.run.health.diagnosis import Diagnosis
from jaxrl.run.health.history import FEWEST_STEPS, History


def high_kl(config: Config, history: History) -> Diagnosis | None:
    start = history.start("kl") if config.model.reference else 0

    def is_high(row: Record) -> bool:
        highest = min(2 * row["length"], max(50, 10 * config.algorithm.expected_kl, row["length"] / 5))
        return row["kl"] - start > highest

    if not history.shows(FEWEST_STEPS, is_high):
        return None
    return Diagnosis(
        "high kl",
        "The KL from the reference is running away, which often means that the reward is being gamed. "
        "Raise algorithm.beta, or lower train.learning_rate.",
    )


def low_entropy(config: Config, history: History, has_converged: bool) -> Diagnosis | None:
    if not history.shows(5, lambda row: row["entropy"] < history.start("entropy") / 10):
        return None
    # A policy that learns a task with one right answer loses its entropy too.
    start, spread = history.start("reward"), history.start("reward_std")
    if has_converged or history.shows(5, lambda row: row["reward"] > start + spread / 2):
        return Diagnosis(
            "converged",
            f"The reward has risen from {start:.3g}, and the entropy is under a tenth of its start, so the policy "
            "has settled on its completions. Read a few in samples.jsonl, to see that they are what the reward was "
            "meant for.",
            is_fault=False,
        )
    with_reference = "" if REFERENCE in config.algorithm.roles else " with algorithm.reference=true"
    return Diagnosis(
        "low entropy",
        "The entropy has collapsed to under a tenth of its start, so the policy no longer explores. "
        f"Raise algorithm.beta{with_reference}, or lower train.learning_rate.",
    )


def sampler_gap(rollout: RolloutConfig, history: History) -> Diagnosis | None:
    if not history.shows(FEWEST_STEPS, lambda row: row["sampler_gap"] > 0.1):
        return None
    gap = "The sampler and the trainer disagree on the log-probs by over 0.1 a token"
    if rollout.server and (rollout.top_k or rollout.top_p < 1):
        return Diagnosis(
            "sampler gap",
            f"{gap}. A server's log-probs are renormalised after rollout.top_k and rollout.top_p, so the gap includes "
            "what those cut off. Remove them to see whether any of it is staleness or a fault.",
            is_fault=False,
        )
    if _is_stale(history):
        is_corrected = "importance_weight" in history.latest  # `truncated_weights` tells if that is not enough
        effect = "The importance weights correct for that" if is_corrected else "Nothing corrects for that"
        return Diagnosis(
            "sampler gap",
            f"{gap}, which includes how far the policy has moved since it sampled. {effect}. To narrow the gap, lower "
            "rollout.max_staleness or train.learning_rate. What is left with no staleness is the server's own.",
            is_fault=not is_corrected,
        )
    return Diagnosis("sampler gap", f"{gap}, so the updates are off-policy. {_mismatch_advice(rollout)}")


def truncated_weights(config: Config, history: History) -> Diagnosis | None:
    if not history.shows(FEWEST_STEPS, lambda row: row["importance_truncated"] > 0.05):
        return None
    advice = "Lower rollout.max_staleness or train.learning_rate."
    advice = advice if _is_stale(history) else _mismatch_advice(config.rollout)
    if hasattr(config.algorithm, "importance_cap"):
        advice += " A higher algorithm.importance_cap has less bias and more noise."
    return Diagnosis(
        "truncated weights",
        "Over 5% of the importance weights are truncated, so the updates are biased towards the sampler's "
        f"distribution. {advice}",
    )


def _is_stale(history: History) -> bool:
    return any(history.values(FEWEST_STEPS, "staleness"))


def _mismatch_advice(rollout: RolloutConfig) -> str:
    if rollout.server:
        return "Check that the server has the trainer's dtype and quantisation, and that no other job sends it weights."
    return "Run `jaxrl doctor`, and try model.fused_attention=false or model.dtype=float32."
