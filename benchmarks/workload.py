"""The work that every side of the benchmark does. It imports nothing that any side lacks."""

import argparse
import json
import resource
from dataclasses import asdict, dataclass
from pathlib import Path

MAX_PROMPT_TOKENS = 128
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5
PPO_EPOCHS = 2


@dataclass(frozen=True)
class Workload:
    """The defaults are the reference workload."""

    steps: int
    device: str = "cpu"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts_per_step: int = 16
    new_tokens: int = 64
    trl_micro_batch: int = 8

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "bfloat16"

    def save(self, folder: Path) -> None:
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))


def side_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("side", choices=["trl", "jax", "torch"])
    parser.add_argument("algorithm", choices=["ppo", "xpo"])
    parser.add_argument("folder", type=Path, help="holds the workload, prompts.jsonl and reward/, and takes the result")
    return parser.parse_args()


def peak_gib(side: str, device: str) -> float:
    """Of the process on a CPU. On an accelerator, of the tensors that the framework has had there at once."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if side == "jax":
        import jax

        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30
    import torch

    return torch.accelerator.max_memory_allocated() / 2**30


def report(arguments: argparse.Namespace, seconds: list[float], tokens: list[int], compiling: float = 0) -> None:
    """`tokens` are those sampled in each step, without padding."""
    peak = peak_gib(arguments.side, Workload.load(arguments.folder).device)
    result = {"seconds": seconds, "tokens": tokens, "peak_gib": peak, "compiling": compiling}
    (arguments.folder / f"{arguments.side}-{arguments.algorithm}.json").write_text(json.dumps(result))
