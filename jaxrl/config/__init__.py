"""The one schema of a job. docs/config.md is written from it."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from jaxrl.config.algorithms import AlgorithmConfig, Clipped, Offline, PpoConfig, XpoConfig
from jaxrl.config.data import DataConfig
from jaxrl.config.fields import Auto, Every, OneOrMany, Quantization, Section, Share, Text, Texts
from jaxrl.config.rewards import RewardConfig

Training = Literal["auto", "frozen", "lora", "full"]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """Of each adapter matrix."""
    alpha: PositiveFloat = 32.0
    """The adapter's output is scaled by alpha / rank."""
    targets: Literal["all"] | Annotated[Texts, Field(min_length=1)] = "all"
    """Or a list from `q_proj`, `k_proj`, `v_proj`, `o_proj`, `gate_proj`, `up_proj`, `down_proj`, or the family's own,
    such as GLM's `gate_up_proj`."""


class ModelConfig(Section):
    path: Text
    """The hub id or folder of a model of a [known family](families.md). It may also be an adapter, or a run's `final/`
    or checkpoint."""
    revision: Text | None = None
    """A hub branch, tag or commit. The run records the commit."""
    adapter: Text | None = None
    """A PEFT LoRA adapter to go on from. It is part of the reference, and its own rank, alpha and targets replace
    `model.lora`. With `model.lora: null` it is merged in first."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`, for activations and frozen weights. `auto` is float32 on CPUs and on chips without
    bfloat16. Trained weights are always float32."""
    quantization: Quantization | None = None
    """`nf4` or `int8` for the frozen layers, under LoRA; see [large models](large-models.md#quantisation)."""
    lora: LoraConfig | None = LoraConfig()
    """`null` trains every weight."""
    vision_tower: Training = "auto"
    """`frozen`, `lora` or `full`; see [images](vision.md#what-is-trained)."""
    projector: Training = "auto"
    """The same."""
    fused_attention: bool = True
    """`false` keeps the JAX engine from cuDNN's and the TPU's [kernels](hardware.md#attention)."""

    @model_validator(mode="after")
    def _adapters_need_a_rank(self) -> Self:
        if not self.lora and "lora" in (self.vision_tower, self.projector):
            raise ValueError("vision_tower and projector can be `lora` only where model.lora is on")
        if not self.lora and self.quantization:
            raise ValueError("quantised weights cannot be trained, so quantization needs model.lora")
        return self


class RolloutConfig(Section):
    max_new_tokens: PositiveInt = 64
    """The most in an answer, its stop token included."""
    temperature: PositiveFloat = 1.0
    """For sampling and for every log-prob, the reference's too."""
    top_k: NonNegativeInt = 0
    """0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """1 is off. Both narrow what is sampled and not the log-probs, so they bias the KL estimate. The run warns of
    that."""
    stop_ids: list[NonNegativeInt] = []
    """Ids that end an answer, beside every EOS id of the tokenizer, `config.json` and `generation_config.json`."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """Taken from the score of an answer that the length limit cut."""
    batch_size: PositiveInt | Auto = "auto"
    """Answers per device at one time. It does not change what is sampled."""


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Batches. If set, it replaces `train.epochs`."""
    epochs: PositiveFloat = 1.0
    """Passes over the data, rounded up to whole steps. As an override, it replaces the file's `train.steps`."""
    batch_size: PositiveInt = 16
    """Rows per step, over all devices."""
    micro_batch_size: PositiveInt | Auto = "auto"
    """Rows per device in one forward and backward pass. It does not change the update."""
    remat: bool | Auto = "auto"
    """`true` recomputes each layer in the backward pass. `false` keeps activations, which is faster."""
    learning_rate: NonNegativeFloat = 1e-5
    """For AdamW with betas 0.9 and 0.999. The critic has the same rate."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """Or `linear` or `constant`. It advances once per step."""
    warmup_steps: NonNegativeInt | Share = 0
    """A straight rise from a rate of zero. Below 1, it is a share of the steps."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Biases and norms are exempt."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The policy and the critic are clipped apart. `null` is off."""
    seed: NonNegativeInt = 0
    """Of the data's order, new adapters and every sample."""
    save_every: Every = 50
    """Steps, a share of them below 1, or `epoch`. The last step is saved too."""
    eval_every: Every = 50
    """The same. There is also an evaluation before the first step and after the last."""
    keep_checkpoints: PositiveInt | Literal["all"] = 3
    """The newest so many are kept, and the [best](runs.md#checkpoints). Or `all`."""
    rehearse: bool = True
    """`false` skips the [rehearsal](runs.md#the-rehearsal)."""


class MeshConfig(Section):
    data: PositiveInt | Auto = "auto"
    """Replicas. The three sizes multiply to the number of devices; see [hardware](hardware.md)."""
    fsdp: PositiveInt | Auto = "auto"
    """Shards of the weights and the optimiser state."""
    tensor: PositiveInt | Auto = "auto"
    """Shards of each matmul. JAX only."""


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    """`host:port` of the first JAX process. Under Slurm and on a TPU pod it is found; see [clusters](clusters.md)."""
    processes: PositiveInt | Auto = "auto"
    """The number of JAX processes. `1` keeps a process by itself under a launcher."""
    process: NonNegativeInt | Auto = "auto"
    """This one's number, from 0."""
    timeout: PositiveFloat = 1800.0
    """With several processes of either engine, the seconds that one rollout, pass or update may take."""

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        if self.process != "auto" and self.processes != "auto" and self.process >= self.processes:
            raise ValueError(f"process counts from 0, so it must be below processes ({self.processes})")
        return self


class Config(Section):
    algorithm: AlgorithmConfig = PpoConfig()
    backend: Literal["auto", "jax", "torch"] = "auto"
    """`jax` or `torch`. `auto` is torch for an Ascend NPU, and otherwise JAX."""
    device: Literal["auto", "cpu", "gpu", "tpu", "npu"] = "auto"
    """`cpu`, `gpu`, `tpu` (JAX) or `npu` (torch). Beside an accelerator that the engine cannot use, `auto` stops and
    says what to install."""
    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = []
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    output_dir: Text
    """The [run folder](runs.md)."""
    overwrite: bool = False
    """Moves what is in `output_dir` to `<output_dir>.old-N`, and starts anew. Nothing is deleted. An unfinished run of
    the very same job is resumed instead."""
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMany] = []
    """`tensorboard`, `wandb` or both; see [the report](report.md#trackers)."""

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
        if self.data.streaming and isinstance(self.algorithm, XpoConfig) and self.algorithm.replay_updates:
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
