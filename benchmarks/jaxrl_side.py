"""A work in jaxrl, with its defaults. Training goes through the public interface."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import checkout
import workload
from workload import Workload, read_rows

import jaxrl
from jaxrl.config import Config

PPO = {"name": "ppo", "epochs": workload.PPO_EPOCHS}
ALGORITHMS = {
    "ppo": PPO | {"critic": "separate"},
    "xpo": {"name": "xpo", "labels": "hard"},
    "grpo": {"name": "grpo", "group_size": workload.GROUP_SIZE, "beta": workload.GRPO_BETA},
    "dpo": {"name": "dpo"},
    "sft": {"name": "sft"},
    "decoding": PPO,
}


def write_job(side: str, folder: Path, work: Workload) -> Path:
    """Writes the config, whose run folder is then empty."""
    job: dict[str, Any] = {
        "algorithm": ALGORITHMS[work.algorithm],
        "backend": workload.engine_of(side),
        "device": work.device,
        "model": {"path": work.model, "lora": {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}},
        "data": {"train": workload.ROWS} | ({"max_image_pixels": workload.IMAGE_SIDE**2} if work.has_images else {}),
        "train": {"steps": work.steps, "batch_size": work.prompts, "learning_rate": workload.LEARNING_RATE},
        "output_dir": str(folder / "run"),
    }
    if work.algorithm not in ("sft", "dpo"):
        length = {"builtin": "length", "tokens": workload.REWARDED_LENGTH}
        job["rewards"] = [{"model": "reward"} if work.has_reward_model else length]
        job["rollout"] = {"max_new_tokens": work.new_tokens}
    if work.has_tools:
        job["rollout"] |= {"tools": f"{workload.CALCULATOR / 'arithmetic.py'}:calculator", "max_turns": 2}
    shutil.rmtree(folder / "run", ignore_errors=True)
    (file := folder / "job.yaml").write_text(json.dumps(job))
    return file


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
    return read_rows(path) if path.exists() else []


def main() -> None:
    side, folder, work = workload.side_arguments()
    config = jaxrl.load_config(write_job(side, folder, work), {"train.rehearse": False})
    clock, metrics, meter = checkout.start_clock(config), Path(config.output_dir, "metrics.jsonl"), None
    if side in workload.ENGINES:
        from meter import Meter  # it knows the internals of this checkout only

        meter = Meter(config.backend, lambda: len(read_log(metrics)))

    decode(config, metrics, meter) if work.algorithm == "decoding" else jaxrl.train(config)
    workload.report(
        side,
        folder,
        checkout.describe(config),
        steps=read_log(metrics),
        completions=[row["completion"] for row in read_log(metrics.with_name("samples.jsonl"))],
        compiling=clock.compiling,
        phases=meter and meter.phases,
    )


if __name__ == "__main__":
    main()
