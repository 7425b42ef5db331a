"""The workload in jaxrl, with its defaults. Training goes through the public interface."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import checkout
import workload

import jaxrl
from jaxrl.config import Config

GRPO = {"name": "grpo", "group_size": workload.GROUP_SIZE, "beta": workload.GRPO_BETA}
PPO = {"name": "ppo", "epochs": workload.PPO_EPOCHS}
ALGORITHMS = {
    "ppo": PPO | {"critic": "separate"},
    "ppo-shared": PPO,
    "xpo": {"name": "xpo", "labels": "hard"},
    "grpo": GRPO,
    "long": GRPO,
    "dpo": {"name": "dpo"},
    "sft": {"name": "sft"},
    "decoding": PPO,
    "scaling": PPO,
}


def config_of(arguments: argparse.Namespace, overrides: dict[str, object] | None = None) -> Config:
    folder, side, name = arguments.folder, arguments.side, arguments.work
    work = workload.Workload.load(folder)
    job = {
        "algorithm": ALGORITHMS[name],
        "backend": side.removeprefix(workload.OLD),
        "device": work.device,
        "model": {"path": work.model, "lora": {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}},
        "data": {"train": workload.rows_file(folder, name).name},
        "train": {
            "steps": work.steps,
            "batch_size": work.groups if ALGORITHMS[name] is GRPO else work.prompts_per_step,
            "learning_rate": workload.LEARNING_RATE,
            "rehearse": False,
        },
    }
    if name not in ("sft", "dpo"):
        length = {"builtin": "length", "tokens": workload.REWARDED_LENGTH}
        reward = length if name in ("decoding", "long", "scaling") else {"model": "reward"}
        job |= {"rewards": [reward], "rollout": {"max_new_tokens": work.new_tokens}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return jaxrl.load_config(folder / "job.yaml", {"output_dir": folder / f"{side}-{name}"} | (overrides or {}))


def decode(config: Config, metrics: Path, meter: Any) -> None:
    """Samples each step's prompts to the length limit, and logs the steps as a run does."""
    job = checkout.load_job(config)
    metrics.parent.mkdir()
    with metrics.open("w", buffering=1) as file:
        for step in range(1, job.steps + 1):
            started, prompts = time.perf_counter(), [example.ids for example in job.examples(step)]
            lengths = [len(ids) for ids in checkout.sample(job, prompts, step)]
            seconds = time.perf_counter() - started
            if meter:
                meter.count_rollout(prompts, lengths)
            print(json.dumps({"seconds": seconds, "seconds/rollout": seconds, "tokens": sum(lengths)}), file=file)


def read_log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    arguments = workload.side_arguments()
    config = config_of(arguments)
    clock, metrics, meter = checkout.start_clock(config), Path(config.output_dir, "metrics.jsonl"), None
    if arguments.side in workload.ENGINES and arguments.work in workload.WORKS:
        from meter import Meter  # it knows the internals of this checkout only

        meter = Meter(config.backend, lambda: len(read_log(metrics)))

    decode(config, metrics, meter) if arguments.work == "decoding" else jaxrl.train(config)
    workload.report(
        arguments,
        checkout.describe(config),
        steps=read_log(metrics),
        completions=[row["completion"] for row in read_log(metrics.with_name("samples.jsonl"))],
        compiling=clock.compiling,
        phases=meter and meter.phases,
    )


if __name__ == "__main__":
    main()
