"""The `algorithm` section: a class for each name."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from jaxrl.config.fields import Fraction, Ramp, Schedule, Section, Text

GroupSize = Annotated[int, Field(ge=2)]


def _stays_positive(beta: Schedule) -> Schedule:
    values = [beta.start, beta.end] if isinstance(beta, Ramp) else beta if isinstance(beta, list) else [beta]
    if min(values) == 0:
        raise ValueError("should stay above 0: at 0 the preferences teach nothing")
    return beta


PreferenceBeta = Annotated[Schedule, AfterValidator(_stays_positive)]


class Offline(Section):
    """Learns from the answers in the data. The others sample their own, and need rewards."""


class Clipped(Section):
    """Makes several updates on each rollout."""

    name: str
    epochs: PositiveInt = 1
    """Passes over each rollout."""
    minibatches: PositiveInt = 1
    """Updates in each pass."""
    clip_range: PositiveFloat = 0.2
    """Of the ratio to the policy that sampled."""


class SftConfig(Offline):
    name: Literal["sft"] = "sft"


class RewardModellingConfig(Offline):
    name: Literal["reward"] = "reward"
    margin: NonNegativeFloat = 0.0
    """By which the chosen answer should win. A row's own `margin` replaces it."""
    centering: NonNegativeFloat = 0.01
    """The weight of the term that keeps scores near zero."""


class DpoConfig(Offline):
    name: Literal["dpo"] = "dpo"
    beta: PreferenceBeta = 0.1
    """The KL weight. In DPO, online DPO and XPO it may be a [schedule](xpo.md#schedules)."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """Or `ipo`, and in DPO `hinge`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of labels that are taken to be wrong."""


class OnlinePairs(Section):
    name: str
    beta: PreferenceBeta = 0.1
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    labels: Literal["hard", "bradley_terry"] = "bradley_terry"
    """Or `hard`."""


class OnlineDpoConfig(OnlinePairs):
    name: Literal["online_dpo"] = "online_dpo"


class XpoConfig(OnlinePairs):
    name: Literal["xpo"] = "xpo"
    alpha: Schedule = 1e-5
    """The weight of optimism, or a schedule."""
    replay_updates: NonNegativeInt = 0
    """Further updates in each step, on pairs drawn from the whole run."""


class PpoConfig(Clipped):
    name: Literal["ppo"] = "ppo"
    epochs: PositiveInt = 2
    beta: NonNegativeFloat = 0.05
    target_kl: PositiveFloat | None = None
    """If set, beta adapts towards this KL per answer."""
    kl_horizon: PositiveInt = 10_000
    """The number of answers over which it adapts."""
    critic: Literal["shared", "separate"] = "shared"
    """A head on the policy, or `separate`: a head on an adapter of its own, or without LoRA on a copy of the model."""
    critic_from: Text | None = None
    """A reward model for a separate critic to start from."""
    gamma: Fraction = 1.0
    """The discount."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda."""
    value_clip_range: PositiveFloat = 0.2
    """In units of the reward."""
    value_weight: NonNegativeFloat = 0.1
    """Of the value loss."""
    normalize_scores: bool = False
    """By the mean and deviation of all scores so far. In effect it multiplies beta by that deviation."""
    whiten_rewards: bool = False
    """Scales per-token rewards to unit variance and keeps their mean. It acts as a length bonus or penalty."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.target_kl and not self.beta:
            raise ValueError("target_kl scales beta, so beta must be above 0")
        if self.critic_from and self.critic != "separate":
            raise ValueError("critic_from needs `critic: separate`")
        return self


GRPO_VARIANTS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"beta": 0, "scale_advantages": False, "average": "constant"},
    "dapo": {"beta": 0, "average": "token", "clip_range_high": 0.28, "skip_truncated": True, "skip_tied_groups": True},
    "gspo": {"beta": 0, "ratio": "sequence", "clip_range": 3e-4, "clip_range_high": 4e-4},
}


class GrpoConfig(Clipped):
    name: Literal["grpo"] = "grpo"
    variant: Literal["grpo", "dr_grpo", "dapo", "gspo"] = "grpo"
    """`dr_grpo`, `dapo` or `gspo` set other defaults."""
    group_size: GroupSize = 8
    """Answers to each prompt."""
    beta: NonNegativeFloat = 0.04
    kl_correction: bool = True
    """Makes the KL term's gradient that of KL(policy, reference)."""
    scale_advantages: bool = True
    """Divides by the group's deviation."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """Or `token` or `constant`."""
    ratio: Literal["token", "sequence"] = "token"
    """Or `sequence`."""
    clip_range_high: PositiveFloat | None = None
    """Above 1. `null` is `clip_range`."""
    skip_truncated: bool = False
    """Leaves out answers that the length limit cut."""
    skip_tied_groups: bool = False
    """Leaves out prompts whose answers all have one score."""

    @model_validator(mode="before")
    @classmethod
    def _variant_sets_the_defaults(cls, given: Any) -> Any:
        return GRPO_VARIANTS.get(str(given.get("variant")), {}) | given if isinstance(given, dict) else given


class RlooConfig(Clipped):
    name: Literal["rloo"] = "rloo"
    group_size: GroupSize = 4
    beta: NonNegativeFloat = 0.05


def _default_to_ppo(algorithm: Any) -> Any:
    return {"name": "ppo", **algorithm} if isinstance(algorithm, dict) else algorithm


AlgorithmConfig = Annotated[
    SftConfig | RewardModellingConfig | DpoConfig | OnlineDpoConfig | XpoConfig | PpoConfig | GrpoConfig | RlooConfig,
    Field(discriminator="name"),
    BeforeValidator(_default_to_ppo),
]
