"""The one schema of a job. docs/config.md explains each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxrl.config.algorithms import AlgorithmConfig, Clipped, Offline, PpoConfig
from jaxrl.config.data import DataConfig
from jaxrl.config.fields import Auto, OneOrMany, Quantization, Section, Share, Text, Texts
from jaxrl.config.rewards import RewardConfig

Training = Literal["auto", "frozen", "lora", "full"]


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    targets: Literal["all"] | Annotated[Texts, Field(min_length=1)] = "all"


class ModelConfig(Section):
    path: Text
    revision: Text | None = None
    adapter: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantization: Quantization | None = None
    lora: LoraConfig | None = LoraConfig()
    vision_tower: Training = "auto"
    projector: Training = "auto"
    fused_attention: bool = True

    @model_validator(mode="after")
    def _adapters_need_a_rank(self) -> Self:
        if not self.lora and "lora" in (self.vision_tower, self.projector):
            raise ValueError("vision_tower and projector can be `lora` only where model.lora is on")
        if not self.lora and self.quantization:
            raise ValueError("quantised weights cannot be trained, so quantization needs model.lora")
        return self


class RolloutConfig(Section):
    max_new_tokens: PositiveInt = 64
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop_ids: list[NonNegativeInt] = []
    missing_eos_penalty: NonNegativeFloat = 0.0
    batch_size: PositiveInt | Auto = "auto"


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat = 1.0
    batch_size: PositiveInt = 16
    micro_batch_size: PositiveInt | Auto = "auto"
    remat: bool | Auto = "auto"
    learning_rate: NonNegativeFloat = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: NonNegativeInt | Share = 0
    adam_eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    seed: NonNegativeInt = 0
    save_every: PositiveInt = 50
    eval_every: PositiveInt = 50
    keep_checkpoints: PositiveInt | Literal["all"] = 3
    rehearse: bool = True


class MeshConfig(Section):
    data: PositiveInt | Auto = "auto"
    fsdp: PositiveInt | Auto = "auto"
    tensor: PositiveInt | Auto = "auto"


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    processes: PositiveInt | Auto = "auto"
    process: NonNegativeInt | Auto = "auto"
    timeout: PositiveFloat = 1800.0

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        if self.process != "auto" and self.processes != "auto" and self.process >= self.processes:
            raise ValueError(f"process counts from 0, so it must be below processes ({self.processes})")
        return self


class Config(Section):
    algorithm: AlgorithmConfig = PpoConfig()
    backend: Literal["auto", "jax", "torch"] = "auto"
    device: Literal["auto", "cpu", "gpu", "tpu", "npu"] = "auto"
    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = []
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    output_dir: Text
    overwrite: bool = False
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMany] = []

    @property
    def is_online(self) -> bool:
        return not isinstance(self.algorithm, Offline)

    @model_validator(mode="after")
    def _algorithm_fits_the_batch(self) -> Self:
        settings, batch_size = self.algorithm, self.train.batch_size
        if isinstance(settings, Clipped) and settings.minibatches > batch_size:
            raise ValueError(f"algorithm.minibatches ({settings.minibatches}) is above train.batch_size ({batch_size})")
        if isinstance(settings, PpoConfig) and settings.target_kl and settings.kl_horizon < batch_size:
            raise ValueError(f"algorithm.kl_horizon ({settings.kl_horizon}) is below train.batch_size ({batch_size})")
        return self

    @model_validator(mode="after")
    def _a_stream_only_goes_forward(self) -> Self:
        if self.data.streaming and not self.train.steps:
            raise ValueError("data.streaming needs train.steps, since the length of a stream is not known")
        if self.data.streaming and getattr(self.algorithm, "replay_updates", 0):
            raise ValueError("algorithm.replay_updates goes back to earlier rows, which data.streaming does not keep")
        return self

    @model_validator(mode="after")
    def _only_online_algorithms_sample(self) -> Self:
        name = self.algorithm.name
        if self.is_online and not self.rewards:
            raise ValueError(f"rewards is required for {name}")
        unused = ["rewards"] if self.rewards else []
        unused += [f"rollout.{key}" for key in self.rollout.model_dump(exclude={"stop_ids"}, exclude_defaults=True)]
        if not self.is_online and unused:
            raise ValueError(f"{unused[0]} does not apply to {name}, which learns from the answers in the data")
        return self
