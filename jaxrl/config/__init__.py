"""The one schema of a job. docs/config.md is written from it."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from jaxrl.config.algorithm import AnyAlgorithm
from jaxrl.config.data import DataConfig
from jaxrl.config.evaluation import EvalConfig
from jaxrl.config.fields import Auto, Every, OneOrMany, Quantization, Section, Share, Text, Texts
from jaxrl.config.rewards import RewardConfig
from jaxrl.config.roles import REFERENCE
from jaxrl.config.rollout import RolloutConfig as RolloutConfig

Training = Literal["auto", "frozen", "lora", "full"]
Offloadable = Literal["optimizer", "policy", "critic", "reference", "teacher", "rewards"]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each LoRA adapter."""
    alpha: PositiveFloat = 32.0
    """LoRA's alpha. Each adapter's output is scaled by alpha / rank."""
    targets: Literal["all"] | Annotated[Texts, Field(min_length=1)] = "all"
    """The projections that get an adapter: `all`, or a list from `q_proj`, `k_proj`, `v_proj`, `o_proj`, `gate_proj`,
    `up_proj`, `down_proj` and the family's own, such as GLM's `gate_up_proj`. `all` leaves out routed experts."""
    experts: bool = False
    """Whether each routed [expert](experts.md#what-is-trained) gets adapters too, beside `model.lora.targets`."""


class ModelConfig(Section):
    path: Text
    """The hub id or folder of a model of a [known family](families.md). It may also be an adapter, or a run's `final/`
    or checkpoint."""
    revision: Text | None = None
    """The hub branch, tag or commit of `model.path`. `null` is the default branch. The run records the commit."""
    adapter: Text | None = None
    """A PEFT LoRA adapter to go on from. Its own rank, alpha and targets replace `model.lora`, and with
    `model.lora: null` it is merged in first. It is part of the reference, unless `model.reference` names another."""
    reference: Text | None = None
    """The [reference](reference-model.md), in any form that `model.path` takes and with the same vocabulary. `null` is
    the policy as the run finds it."""
    reference_revision: Text | None = None
    """The hub branch, tag or commit of `model.reference`. `null` is the default branch. The run records the commit."""
    reference_adapter: Text | None = None
    """A PEFT LoRA adapter to put on `model.reference`, in place of the base that the adapter names."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of activations and frozen weights: `float32` or `bfloat16`. `auto` is float32 on CPUs and on chips
    without bfloat16. Trained weights are always float32."""
    quantization: Quantization | None = None
    """The format in which the policy's frozen layers are stored: `nf4` or `int8`, which both need LoRA. `null` keeps
    them in `model.dtype`. See [large models](large-models.md#quantisation)."""
    lora: LoraConfig | None = LoraConfig()
    """The LoRA adapter's settings. `null` trains every weight."""
    vision_tower: Training = "auto"
    """How the vision encoder is trained: `frozen`, `lora` or `full`. `auto` is frozen, unless `model.adapter` trained
    it. See [images](vision.md#what-is-trained)."""
    projector: Training = "auto"
    """How the projector from the vision encoder to the decoder is trained: `frozen`, `lora` or `full`. `auto` is
    frozen, unless `model.adapter` trained it."""
    fused_attention: bool = True
    """Whether the JAX engine uses cuDNN's or the TPU's [attention kernel](hardware.md#attention). `false` uses plain
    attention."""

    @model_validator(mode="after")
    def _adapters_need_a_rank(self) -> Self:
        if not self.lora and "lora" in (self.vision_tower, self.projector):
            raise ValueError("vision_tower and projector can be `lora` only where model.lora is on")
        if not self.lora and self.quantization:
            raise ValueError("quantised weights cannot be trained, so quantization needs model.lora")
        if not self.reference and (self.reference_revision or self.reference_adapter):
            raise ValueError("reference_revision and reference_adapter need model.reference, the model they apply to")
        return self


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """The number of steps, each on one batch. With `null`, `train.epochs` sets the length of the run."""
    epochs: PositiveFloat = 1.0
    """The number of passes over the data, rounded up to whole steps. As an override, it replaces the file's
    `train.steps`."""
    batch_size: PositiveInt = 16
    """The rows of the data in each step, over all devices."""
    micro_batch_size: PositiveInt | Auto = "auto"
    """The most rows that a device takes in one forward and backward pass, each counted with all its completions. `auto`
    goes by `train.micro_batch_tokens` alone. It does not change the update."""
    micro_batch_tokens: PositiveInt | Auto = "auto"
    """The token budget of a device in one forward and backward pass. A shared prompt counts once, a group may span
    several passes, and a longer sequence or pair goes alone. `auto` fits it to the memory. It does not change the
    update."""
    remat: bool | Auto = "auto"
    """`true` recomputes each layer in the backward pass, which saves memory. `false` keeps the activations, which is
    faster. `auto` keeps them where they fit."""
    offload: Auto | Annotated[list[Offloadable], OneOrMany] = "auto"
    """What [waits in the host's memory](large-models.md#offloading) while it is idle: a list from `optimizer`,
    `policy`, `critic`, `reference`, `teacher` and `rewards`. `auto` is the least that makes the job fit, and `[]` is
    nothing."""
    learning_rate: NonNegativeFloat = 1e-5
    """The peak learning rate of AdamW, whose betas are 0.9 and 0.999. The critic has the same rate."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate changes after the warm-up. `cosine` and `linear` take it down to zero, and `constant` keeps
    it. The schedule advances once per step."""
    warmup_steps: NonNegativeInt | Share = 0
    """The steps over which the learning rate rises from zero. Below 1, it is a share of all steps."""
    adam_eps: PositiveFloat = 1e-8
    """The epsilon in AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. Biases and norms are exempt."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The norm to which gradients are clipped, separately for the policy and the critic. `null` turns clipping off."""
    seed: NonNegativeInt = 0
    """The seed of the data's order, of new adapters and of every sample."""
    save_every: Every = 50
    """How often a checkpoint is saved: a number of steps, a share of all steps below 1, or `epoch`. The last step is
    saved too."""
    eval_every: Every = 50
    """How often the held-out rows are evaluated: a number of steps, a share of all steps below 1, or `epoch`. They are
    also evaluated before the first step and after the last."""
    keep_checkpoints: PositiveInt | Literal["all"] = 3
    """How many of the newest checkpoints are kept, beside the [best](runs.md#checkpoints) one. `all` keeps every
    one."""
    rehearse: bool = True
    """Whether a [dry run](runs.md#the-dry-run) tries the longest rows before step 1. `false` skips it."""


class MeshConfig(Section):
    data: PositiveInt | Auto = "auto"
    """The number of replicas of the model. The mesh's four sizes multiply to the number of
    [devices](hardware.md#the-mesh), and `auto` takes those that the others leave."""
    fsdp: PositiveInt | Auto = "auto"
    """The number of devices over which the weights and the optimiser state are sharded. `auto` takes the fewest that
    hold them and the job's activations."""
    sequence: PositiveInt | Auto = "auto"
    """The number of devices over which [each sequence](long-context.md) is sharded. They shard the weights too. `auto`
    is 1, unless the longest sequence that the config allows would not fit."""
    tensor: PositiveInt | Auto = "auto"
    """The number of devices over which each matmul is sharded, in JAX only. `auto` is 1, unless `mesh.data` and
    `mesh.fsdp` are both given and leave devices over."""


class ClusterConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    """The `host:port` of the job's first process. With `null`, the [launcher](clusters.md) gives it."""
    processes: PositiveInt | Auto = "auto"
    """The number of processes that are started for the job. `auto` asks the launcher. `1` runs this process alone, on
    a TPU host and under any launcher but torchrun."""
    process: NonNegativeInt | Auto = "auto"
    """The number of this process, from 0. `auto` asks the launcher."""
    timeout: PositiveFloat = 1800.0
    """The time limit, in seconds, on one pass, one update or a few tokens of a rollout, where a job has several
    processes of either engine. A rollout that goes on sampling may take any time."""

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        if self.process != "auto" and self.processes != "auto" and self.process >= self.processes:
            raise ValueError(f"process counts from 0, so it must be below processes ({self.processes})")
        return self


class Config(Section):
    algorithm: AnyAlgorithm
    backend: Literal["auto", "jax", "torch"] = "auto"
    """The engine: `jax` or `torch`. `auto` is torch for an Ascend NPU or a model that JAX lacks, and otherwise
    JAX."""
    device: Literal["auto", "cpu", "gpu", "tpu", "npu"] = "auto"
    """The kind of device: `cpu`, `gpu`, `tpu` (JAX) or `npu` (torch). `auto` takes the machine's accelerator. If the
    engine cannot use that, it stops and says what to install."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    output_dir: Text
    """The [run folder](runs.md), which gets the logs, the checkpoints and the trained model. It is a path, or a URL
    [on an object store](stored-runs.md) such as `gs://bucket/run`."""
    overwrite: bool = False
    """Whether to start anew where `output_dir` holds a run. `true` moves that run to `<output_dir>.old-N`, and deletes
    nothing. An unfinished run of the very same job is resumed instead."""
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMany] = []
    """The [trackers](report.md#trackers) that get the metrics: `tensorboard`, `wandb` or both."""

    @model_validator(mode="after")
    def _sections_agree(self, info: ValidationInfo) -> Self:
        name, is_online = self.algorithm.name, self.algorithm.is_online
        if self.data.streaming and not self.train.steps:
            raise ValueError("data.streaming needs train.steps, since the length of a stream is not known")
        self.algorithm.check_job(self.train.batch_size, self.data.streaming)
        if self.model.reference and REFERENCE not in self.algorithm.roles:
            why = "algorithm.reference is false" if hasattr(self.algorithm, "reference") else f"{name} has no reference"
            raise ValueError(f"model.reference would not be used, since {why}. Remove it")
        unused = ["rewards"] if self.rewards else []
        unused += [f"rollout.{key}" for key in self.rollout.model_dump(exclude={"stop_ids"}, exclude_defaults=True)]
        unused += [f"eval.{key}" for key in self.eval.changed_settings]
        if not is_online and unused:
            raise ValueError(f"{unused[0]} does not apply to {name}, which learns from the completions in the data")
        if self.eval.samples > 1 and not self.held_out_rollout.temperature:
            raise ValueError(
                f"eval.samples is {self.eval.samples}, but at a temperature of 0 a prompt always gets the same "
                "completion. Set eval.samples=1, or a positive eval.temperature"
            )
        if self.rollout.tools and self.data.chat_template == "none" and self.rollout.tool_call_parser == "auto":
            raise ValueError(
                "rollout.tools needs a chat template to show the tools, and data.chat_template is none. If the prompts "
                "describe them, set rollout.tool_call_parser to the format that they ask for"
            )
        if not (info.context or {}).get("may_be_partial"):
            self._require_whole()
        return self

    def _require_whole(self) -> None:
        """Checks the settings that go with what the arguments of `jaxrl.train` may give."""
        data, environment = self.data, self.rollout.environment
        if not data.train and not environment:
            raise ValueError("data.train is required")
        if self.algorithm.needs_rewards and not self.rewards and not environment:
            raise ValueError(f"rewards is required for {self.algorithm.name}")
        self.rollout.check_episodes()
        if not data.train and isinstance(environment, dict):
            raise ValueError("data.train is required, since a row's `environment` column picks its environment")
        if not data.train and data.streaming:
            raise ValueError("data.streaming needs data.train")
        if not data.train and 0 < data.eval_size < 1:
            raise ValueError("data.eval_size must be a number of episodes, since there is no data.train")

    @property
    def held_out_rollout(self) -> RolloutConfig:
        """The rollout's settings as an evaluation has them."""
        changes = self.eval.model_dump(include={"temperature", "max_new_tokens"}, exclude_none=True)
        return self.rollout.model_copy(update=changes)
