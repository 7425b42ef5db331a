"""The workload in jaxrl, with its defaults. Training goes through the public interface."""

import json
import time
from importlib.metadata import version
from pathlib import Path

import workload
from meter import Meter

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.engine.machine import keep_freed_memory
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.trainer.job import prepare

PPO = {"name": "ppo", "epochs": workload.PPO_EPOCHS}
ALGORITHMS = {
    "ppo": PPO | {"critic": "separate"},
    "ppo-shared": PPO,
    "xpo": {"name": "xpo", "labels": "hard"},
    "grpo": {"name": "grpo", "group_size": workload.GROUP_SIZE, "beta": workload.GRPO_BETA},
    "dpo": {"name": "dpo"},
    "sft": {"name": "sft"},
    "decoding": PPO,
}


def config_of(folder: Path, side: str, name: str) -> Config:
    work = workload.Workload.load(folder)
    job = {
        "algorithm": ALGORITHMS[name],
        "backend": side,
        "device": work.device,
        "model": {"path": work.model, "lora": {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}},
        "data": {"train": workload.rows_file(folder, name).name},
        "train": {
            "steps": work.steps,
            "batch_size": work.groups if name == "grpo" else work.prompts_per_step,
            "learning_rate": workload.LEARNING_RATE,
            "rehearse": False,
        },
    }
    if name not in ("sft", "dpo"):
        reward = {"builtin": "length", "tokens": 1} if name == "decoding" else {"model": "reward"}
        job |= {"rewards": [reward], "rollout": {"max_new_tokens": work.new_tokens}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return jaxrl.load_config(folder / "job.yaml", {"output_dir": folder / f"{side}-{name}"})


def decode(config: Config, metrics: Path) -> None:
    """Every completion runs to its full length."""
    job = run_on_backend(config, prepare)
    job.engine.load()
    metrics.parent.mkdir()
    with metrics.open("w", buffering=1) as file:
        for step in range(1, job.steps + 1):
            started, limit = time.perf_counter(), config.rollout.max_new_tokens
            requests = [
                Request(POLICY, example.ids, RandomKey(config.train.seed, "", step, row), limit, stop_ids=(-1,))
                for row, example in enumerate(job.examples(step))
            ]
            tokens = sum(len(sample.ids) for sample in job.worker.sampler.sample(requests))
            print(json.dumps({"seconds": time.perf_counter() - started, "tokens": tokens}), file=file)


def main() -> None:
    arguments = workload.side_arguments()
    config = config_of(arguments.folder, arguments.side, arguments.work)
    metrics = Path(config.output_dir, "metrics.jsonl")
    keep_freed_memory(config.device)  # as a run does, before the meter imports the engine
    meter = Meter(arguments.side, lambda: len(metrics.read_text().splitlines()) if metrics.exists() else 0)
    decode(config, metrics) if arguments.work == "decoding" else jaxrl.train(config)
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    workload.report(
        arguments,
        f"jaxrl, {arguments.side} {version(arguments.side)}",
        [step["seconds"] - meter.compiling(number) for number, step in enumerate(steps)],
        [step["tokens"] for step in steps],
        compiling=sum(map(meter.compiling, range(len(steps)))),
        phases=meter.phases,
    )


if __name__ == "__main__":
    main()
