"""The checks of `jaxrl doctor`, and the jobs and random models that they run."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model
from jaxrl.config import ClusterConfig, Config
from jaxrl.engine.footprint import attention_block
from jaxrl.engine.randomness import generator
from jaxrl.formats.names import HfConfig

STEPS = 2
SYSTEM_TOKENS = 70  # that all prompts begin with, which is more than a page of the KV cache
MOST_ROWS = 16  # of long prompts, since one CPU has to follow

MODEL: HfConfig = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 300,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_QWEN3 = MODEL | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
MODELS = {
    "dense": MODEL,
    "wide-heads": _QWEN3 | {"num_attention_heads": 4, "head_dim": 128},
    "experts": MODEL
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    | {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "delta": MODEL
    | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"head_dim": 256, "num_attention_heads": 2, "rms_norm_eps": 1e-2},  # a smaller epsilon magnifies rounding
    "large": _QWEN3  # the shape of Qwen3-0.6B
    | {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True},
}


class Job(NamedTuple):
    model: str
    algorithm: dict[str, Any]
    training: dict[str, Any]  # of the config's `model`
    has_long_prompts: bool = False
    slack: float = 1  # on the limits in bfloat16


_GRPO, _LORA, _EVERY_WEIGHT = {"name": "grpo", "group_size": 2, "beta": 0}, {"lora": {"rank": 8}}, {"lora": None}
JOBS = {
    "ppo": Job("dense", {"name": "ppo", "critic": "separate"}, _LORA),
    "xpo": Job("dense", {"name": "xpo", "alpha": 0.01}, _EVERY_WEIGHT),
    "attention": Job("wide-heads", _GRPO, _EVERY_WEIGHT, has_long_prompts=True),
    "experts": Job("experts", _GRPO, _EVERY_WEIGHT, slack=2),  # rounding sends some tokens to another expert
    "delta": Job("delta", _GRPO, _EVERY_WEIGHT),
    "nf4": Job("dense", _GRPO, _LORA | {"quantization": "nf4"}),
}
LARGEST_AXES = {"fsdp": MODEL["hidden_size"], "tensor": 2, "sequence": 4}  # that split those models evenly


@dataclass(frozen=True)
class Check:
    description: str
    job: str = ""  # that is compared with the CPU's run
    axis: str = "data"  # of the mesh, which gets as many of the devices as it can take
    dtypes: tuple[str, ...] = ("float32", "bfloat16")  # `auto` is the device's own
    train: dict[str, Any] = field(default_factory=dict)
    restores: bool = False


_OFFLOADED = ["optimizer", "policy", "reference"]
CHECKS = {
    "kernels": Check("the tests that a run makes of fused kernels", dtypes=("auto",)),
    "ppo": Check("PPO under LoRA", "ppo"),
    "xpo": Check("XPO on every weight", "xpo", "fsdp"),
    "attention": Check("GRPO on long prompts, with heads of 128", "attention"),
    "experts": Check("GRPO on a mixture of experts", "experts", "fsdp"),
    "delta": Check("GRPO on delta layers, and heads of 256", "delta"),
    "nf4": Check("GRPO under LoRA on 4-bit weights", "nf4"),
    "tensor": Check("XPO with tensor parallelism", "xpo", "tensor", ("float32",)),
    "sequence": Check("GRPO on long prompts, each over several devices", "attention", "sequence"),
    "checkpoint": Check("XPO with a save and a restore", "xpo", "fsdp", ("float32",), restores=True),
    "offload": Check("XPO with what is idle on the host", "xpo", "fsdp", ("float32",), {"offload": _OFFLOADED}),
    "speed": Check("GRPO under LoRA", dtypes=("auto",)),
}


class Request(NamedTuple):
    """What the user asked for."""

    backend: str
    device: str
    cluster: ClusterConfig

    def config(self, model: dict[str, Any], **sections: Any) -> Config:
        """Its paths are relative, since each host has the models in a folder of its own."""
        settings = {"backend": self.backend, "device": self.device, "cluster": self.cluster, "model": model}
        settings |= {"rewards": [{"function": f"{__name__}:share_of_even_words"}], "output_dir": "run"}
        return Config.model_validate(settings | {"data": {"train": "prompts.json"}} | sections)


class Devices(NamedTuple):
    """What the engine found."""

    platform: str
    number: int
    dtype: str  # what `auto` stands for
    is_launched: bool = False  # whether they belong to several processes that a launcher started

    def mesh(self, axis: str) -> dict[str, int]:
        size = math.gcd(self.number, LARGEST_AXES.get(axis, 1))
        return {"fsdp": 1, "sequence": 1, axis: size} | {"data": self.number // size}


def share_of_even_words(completion_ids: list[list[int]]) -> list[float]:
    return [float(np.mean(np.array(ids) % 2 == 0)) for ids in completion_ids]


def write_models(folder: Path, with_large: bool = False) -> None:
    for name, config in MODELS.items():
        if name != "large" or with_large:
            write_random_model(folder / name, config, dtype="bfloat16" if name == "large" else "float32")


def write_prompts(file: str, lengths: list[int]) -> dict[str, Any]:
    """Writes prompts with that many words of their own, and returns the config's `data`."""
    system, *own = (
        generator(0, "prompts", n).integers(len(CONTROLS), 300, x) for n, x in enumerate([SYSTEM_TOKENS, *lengths])
    )
    Path(file).write_text(json.dumps([{"prompt": " ".join(map(str, [*system, *words]))} for words in own]))
    return {"train": file, "max_prompt_tokens": SYSTEM_TOKENS + max(lengths) + len(CONTROLS), "eval_size": 0}


def job_config(request: Request, devices: Devices, name: str, dtype: str, check: Check | None = None) -> Config:
    """A job as a check runs it, or with no check as the CPU does. Every device gets rows."""
    job, block = JOBS[name], attention_block(devices.platform)
    rows = min(max(devices.number, 2), MOST_ROWS) if job.has_long_prompts else max(devices.number, 8)
    # A kernel gathers up to 4 blocks of keys in one way, and more in another.
    lengths = [4 * block // (1 + row % 3) if job.has_long_prompts else 1 + 7 * row % 40 for row in range(STEPS * rows)]
    # With a small epsilon, Adam turns the rounding of a gradient near zero into a whole step.
    train = {"steps": STEPS, "batch_size": rows, "learning_rate": 1e-3, "adam_eps": 1e-3}
    return request.config(
        {"path": job.model, "dtype": dtype, **job.training},
        algorithm=job.algorithm,
        data=write_prompts(f"{name}.json", lengths),
        # Completions end at different times, some after a burst or two, and others wait for their slots.
        rollout={"max_new_tokens": 40, "stop_ids": list(range(4, 16)), "batch_size": 4 if check else "auto"},
        train=train | ({"micro_batch_size": 4, "remat": True, **check.train} if check else {}),
        mesh=devices.mesh(check.axis) if check else {},
    )
