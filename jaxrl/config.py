"""The one schema of a job. docs/config.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Ramp(Section):
    """A straight line from the first step to the last."""

    start: NonNegativeFloat
    end: NonNegativeFloat


# A list holds a value for each epoch; its last one repeats.
Schedule = NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | Ramp


class PpoConfig(Section):
    name: Literal["ppo"] = "ppo"
    beta: NonNegativeFloat = 0.05
    target_kl: PositiveFloat | None = None
    kl_horizon: PositiveInt = 10_000
    epochs: PositiveInt = 2
    minibatches: PositiveInt = 1
    critic: Literal["shared", "separate"] = "shared"
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    clip_range: PositiveFloat = 0.2
    value_clip_range: PositiveFloat = 0.2
    value_weight: NonNegativeFloat = 0.1
    normalize_scores: bool = False
    whiten_rewards: bool = False

    @model_validator(mode="after")
    def _adaptive_beta_can_move(self) -> Self:
        if self.target_kl and not self.beta:
            raise ValueError("target_kl scales beta, so beta must be above 0")
        return self


class XpoConfig(Section):
    name: Literal["xpo"] = "xpo"
    beta: Schedule = 0.1
    alpha: Schedule = 1e-5
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    labels: Literal["hard", "bradley_terry"] = "bradley_terry"
    replay_updates: NonNegativeInt = 0

    @field_validator("beta")
    @classmethod
    def _beta_is_positive(cls, beta: Schedule) -> Schedule:
        values = [beta.start, beta.end] if isinstance(beta, Ramp) else beta if isinstance(beta, list) else [beta]
        if min(values) == 0:
            raise ValueError("should stay above 0: at 0 the preferences teach nothing")
        return beta


def _default_to_ppo(algorithm: Any) -> Any:
    return {"name": "ppo", **algorithm} if isinstance(algorithm, dict) else algorithm


AlgorithmConfig = Annotated[PpoConfig | XpoConfig, Field(discriminator="name"), BeforeValidator(_default_to_ppo)]


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    targets: Literal["all"] | Annotated[Texts, Field(min_length=1)] = "all"


class ModelConfig(Section):
    path: Text
    revision: Text | None = None
    adapter: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantization: None = None
    lora: LoraConfig | None = LoraConfig()

    @model_validator(mode="after")
    def _adapter_goes_on_as_lora(self) -> Self:
        if self.adapter and not self.lora:
            raise ValueError("an adapter goes on training as LoRA. Drop `lora: null`, or merge the adapter first")
        return self


class DataConfig(Section):
    train: Annotated[Texts, Field(min_length=1)]
    eval: Texts | None = None
    chat_template: Text = "auto"
    max_prompt_tokens: PositiveInt = 512
    on_bad_row: Literal["skip", "error"] = "skip"


class FunctionReward(Section):
    function: Text
    weight: float = 1.0

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        source, _, name = function.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError("should look like my_rewards.py:my_function or my_package.module:my_function")
        return function


class ModelReward(Section):
    model: Text
    revision: Text | None = None
    weight: float = 1.0


def _reward_kind(reward: Any) -> str | None:
    keys = dict(reward) if isinstance(reward, dict | Section) else {}
    kinds = [kind for kind in ("function", "model") if kind in keys]
    return f"{kinds[0]} reward" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionReward, Tag("function reward")] | Annotated[ModelReward, Tag("model reward")],
    Discriminator(
        _reward_kind,
        custom_error_type="reward_kind",
        custom_error_message="should be either {function: file.py:name} or {model: id or folder}",
    ),
]


class RolloutConfig(Section):
    max_new_tokens: PositiveInt = 64
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop_ids: list[NonNegativeInt] = []
    missing_eos_penalty: NonNegativeFloat = 0.0


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat = 1.0
    batch_size: PositiveInt = 16
    micro_batch_size: PositiveInt | Auto = "auto"
    remat: bool | Auto = "auto"
    learning_rate: NonNegativeFloat = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    adam_eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    seed: NonNegativeInt = 0
    save_every: PositiveInt = 50
    eval_every: PositiveInt = 50


class MeshConfig(Section):
    data: PositiveInt | Auto = "auto"
    fsdp: PositiveInt | Auto = "auto"
    tensor: PositiveInt | Auto = "auto"


class Config(Section):
    algorithm: AlgorithmConfig = PpoConfig()
    backend: Literal["auto", "jax", "torch"] = "auto"
    device: Literal["auto", "cpu", "gpu", "tpu", "npu"] = "auto"
    model: ModelConfig
    data: DataConfig
    rewards: Annotated[list[RewardConfig], Field(min_length=1)]
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    output_dir: Text

    @model_validator(mode="after")
    def _ppo_fits_the_batch(self) -> Self:
        ppo, batch_size = self.algorithm, self.train.batch_size
        if isinstance(ppo, PpoConfig) and ppo.minibatches > batch_size:
            raise ValueError(f"algorithm.minibatches ({ppo.minibatches}) is above train.batch_size ({batch_size})")
        if isinstance(ppo, PpoConfig) and ppo.target_kl and ppo.kl_horizon < batch_size:
            raise ValueError(f"algorithm.kl_horizon ({ppo.kl_horizon}) is below train.batch_size ({batch_size})")
        return self
