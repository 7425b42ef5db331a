"""The work that every side of the benchmark does. It imports nothing that any side lacks."""

import argparse
import json
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MAX_PROMPT_TOKENS = MAX_COMPLETION_TOKENS = 128
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5
PPO_EPOCHS = 2
GROUP_SIZE, GRPO_BETA = 8, 0.04
REWARDED_LENGTH = 100  # tokens, where the reward is a function of the length
ENGINES = ("jax", "torch")
OLD = "old-"  # before an engine's name, it names the older checkout's side
JAXRL_SIDES = ("old-jax", "jax", "old-torch", "torch")
SAMPLERS = ("generate", "generate_batch")  # of transformers
LOW_LIMIT, HIGH_LIMIT, MORE_PROMPTS = 128, 4096, 10  # what scaling.py varies

# The peer's work that each is held against. A shared critic is less work than TRL's.
WORKS = {"ppo": "ppo", "ppo-shared": "ppo"} | {name: name for name in ("xpo", "grpo", "dpo", "sft", "decoding")}
LONG_WORKS = ("long", *SAMPLERS)


@dataclass(frozen=True)
class Workload:
    """The defaults are the reference workload."""

    steps: int
    device: str = "cpu"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts_per_step: int = 16
    new_tokens: int = 64
    trl_micro_batch: int = 8
    trl_sampler: str = "generate"
    ends_early: bool = False  # whether a random model writes completions of mixed lengths
    repeats: int = 3  # of each of scaling.py's smaller rollouts

    @property
    def dtype(self) -> str:
        return "float32" if self.device == "cpu" else "bfloat16"

    @property
    def groups(self) -> int:
        """GRPO samples as many completions as XPO does."""
        return max(2 * self.prompts_per_step // GROUP_SIZE, 1)

    def save(self, folder: Path) -> None:
        (folder / "workload.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Workload":
        return cls(**json.loads((folder / "workload.json").read_text()))


def write_rows(folder: Path, work: Workload, prompts: list[str], demonstrations: list[tuple[str, str]]) -> None:
    """SFT, DPO and GRPO get one batch, over and over, so that every side has the same rows in every step."""

    if len(prompts) < work.prompts_per_step * work.steps or len(demonstrations) < work.prompts_per_step:
        sys.exit(f"The data has too few short rows for {work.steps} steps of {work.prompts_per_step} prompts.")

    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    asked = [{"prompt": turn("user", prompt)} for prompt, _ in demonstrations[: work.prompts_per_step]]
    completions = [turn("assistant", completion) for _, completion in demonstrations]
    files = {
        "prompts": [{"prompt": turn("user", prompt)} for prompt in prompts[: work.prompts_per_step * work.steps]],
        "grpo": [{"prompt": turn("user", prompt)} for prompt in prompts[: work.groups]],
        "sft": [row | {"completion": completions[n]} for n, row in enumerate(asked)],
        "dpo": [row | {"chosen": completions[n], "rejected": completions[-n - 1]} for n, row in enumerate(asked)],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_file(folder: Path, name: str) -> Path:
    name = "grpo" if name in LONG_WORKS else name
    return folder / f"{name if name in ('sft', 'dpo', 'grpo') else 'prompts'}.jsonl"


def side_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("side", choices=["peer", *JAXRL_SIDES])
    parser.add_argument("work", choices=[*WORKS, *LONG_WORKS, "scaling", "limits"])
    parser.add_argument("folder", type=Path, help="holds the workload, its rows and reward/, and takes the result")
    return parser.parse_args()


def peak_gib(side: str, device: str) -> float:
    """Of the process on a CPU. On an accelerator, of the tensors that the framework has had there at once."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if side.endswith("jax"):
        import jax

        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30
    import torch

    return torch.accelerator.max_memory_allocated() / 2**30


def report(arguments: argparse.Namespace, version: str, **figures: Any) -> None:
    """Writes a side's result. Each of its `steps` has `seconds` and `tokens`, and may have jaxrl's other metrics.

    The tokens are those sampled, or else those in the step's rows, without padding.
    """
    peak = peak_gib(arguments.side, Workload.load(arguments.folder).device)
    result = {"version": version, "peak_gib": peak, **figures}
    (arguments.folder / f"{arguments.side}-{arguments.work}.json").write_text(json.dumps(result))
