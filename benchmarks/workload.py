"""The works of the benchmark, which every side does alike. It imports nothing that any side lacks."""

import argparse
import json
import resource
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

MAX_PROMPT_TOKENS = MAX_COMPLETION_TOKENS = 128
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5
PPO_EPOCHS = 2
GROUP_SIZE, GRPO_BETA = 8, 0.04
REWARDED_LENGTH = 100  # tokens, where the reward is a function of the length
IMAGE_SIDE = 512  # pixels, which is one of SmolVLM's tiles
CALCULATOR = Path(__file__).resolve().parents[1] / "configs" / "calculator"
ENGINES = ("jax", "torch")
OLD = "old-"  # before an engine's name, it names the side of an older checkout
JAXRL_SIDES = ("jax", "jax-0.10", "torch", "old-jax", "old-torch")
PEERS = ("trl", "trl-1.12", "transformers", "tunix")
SAMPLERS = ("generate", "generate_batch")  # of transformers
LOW_LIMIT, HIGH_LIMIT, MORE_PROMPTS = 128, 4096, 10  # what scaling.py varies
ROWS, ALL_ROWS, RESULT = "rows.jsonl", "all-rows.jsonl", "result.json"  # in a work's folder

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    algorithm: str  # or `decoding`, which trains nothing
    peers: tuple[str, ...] = ("trl",)
    steps: int = 2  # the first of several is a warm-up
    prompts: int = 16  # in a step
    new_tokens: int = 64
    has_reward_model: bool = False  # without one, the reward is a function of the length
    has_images: bool = False
    has_tools: bool = False
    ends_early: bool = False  # whether a random model writes completions of mixed lengths
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: str = "cpu"
    # The peers' options that were fastest on a CPU.
    trl_micro_batch: int = 8
    trl_sampler: str = "generate"
    tunix_packing: int = 0  # the tokens in a micro-batch. With 0 it holds one group, padded

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "bfloat16"

    @property
    def rows_per_step(self) -> int:
        """As TRL counts a batch."""
        return self.prompts * (GROUP_SIZE if self.algorithm == "grpo" else 1)

    def save(self, folder: Path) -> None:
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))


GRPO = Workload("grpo", prompts=4)
LONG = replace(GRPO, peers=("trl", "tunix"), steps=1, new_tokens=512)
WORKS = {
    "ppo": Workload("ppo", ("trl-1.12",), has_reward_model=True),
    "xpo": Workload("xpo", ("trl-1.12",), has_reward_model=True, trl_micro_batch=16),
    "grpo": replace(GRPO, peers=("trl", "tunix"), has_reward_model=True),
    "long": replace(LONG, trl_micro_batch=2, trl_sampler="generate_batch", tunix_packing=640),
    "images": replace(GRPO, steps=1, has_images=True, trl_micro_batch=4, model="HuggingFaceTB/SmolVLM-256M-Instruct"),
    "tools": replace(GRPO, new_tokens=72, has_tools=True),
    "dpo": Workload("dpo", trl_micro_batch=4),
    "sft": Workload("sft", trl_micro_batch=2),
    "decoding": Workload("decoding", ("transformers",)),
}


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def rows_of(work: Workload, texts: list[tuple[str, str]]) -> list[Row]:
    """Lays out prompts, and their completions where the algorithm reads any. DPO rejects that of the row before."""
    rows = []
    for n, (prompt, completion) in enumerate(texts):
        chosen, rejected = turn("assistant", completion), turn("assistant", texts[n - 1][1])
        columns = {"sft": {"completion": chosen}, "dpo": {"chosen": chosen, "rejected": rejected}}
        rows.append({"prompt": turn("user", prompt)} | columns.get(work.algorithm, {}))
    return rows


def read_rows(file: Path) -> list[Row]:
    return list(map(json.loads, file.read_bytes().splitlines()))


def write_rows(file: Path, rows: list[Row]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def length_reward(tokens: int) -> float:
    return -abs(tokens - REWARDED_LENGTH) / REWARDED_LENGTH


def engine_of(side: str) -> str:
    return "jax" if "jax" in side or side == "tunix" else "torch"


def side_arguments() -> tuple[str, Path, Workload]:
    parser = argparse.ArgumentParser()
    parser.add_argument("side", choices=[*PEERS, *JAXRL_SIDES])
    parser.add_argument("folder", type=Path, help="holds the workload and its inputs, and takes the result")
    arguments = parser.parse_args()
    return arguments.side, arguments.folder, Workload.load(arguments.folder)


def peak_gib(side: str, device: str) -> float:
    """Of the process on a CPU. On an accelerator, of the tensors that the framework has had there at once."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if engine_of(side) == "jax":
        import jax

        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30
    import torch

    return torch.accelerator.max_memory_allocated() / 2**30


def report(side: str, folder: Path, version: str, **figures: Any) -> None:
    """Writes a side's result. Each of its `steps` has `seconds` and `tokens`, and may have jaxrl's other metrics.

    The tokens are those sampled, or else those in the step's rows, without padding.
    """
    result = {"version": version, "peak_gib": peak_gib(side, Workload.load(folder).device), **figures}
    (folder / RESULT).write_text(json.dumps(result))
