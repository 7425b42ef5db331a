"""On-policy distillation beside SFT on the teacher's samples, in the same time.

SFT's time includes the teacher's sampling, as distillation's includes the teacher's passes. Neither includes starting
a command or evaluating.
"""

import json
import subprocess
import time
from pathlib import Path

from experiments import (
    JAXRL,
    change,
    command,
    evaluated,
    evaluations,
    parse_arguments,
    read_rows,
    rows_of,
    write_rows,
)

import jaxrl
from jaxrl.formats.files import Record

RECIPE = "quickstart-distill"
CONFIG = jaxrl.load_config(RECIPE)
GROUP = CONFIG.algorithm.group_size
BATCH = CONFIG.train.batch_size * GROUP  # the completions in a step, for SFT too


def sampling_by_teacher(prompts: Path, shared: list[str]) -> list[str]:
    limits = f"rollout.max_new_tokens={CONFIG.rollout.max_new_tokens}", f"rollout.batch_size={2 * BATCH}"
    return ["generate", CONFIG.algorithm.teacher, str(prompts), f"data.system={CONFIG.data.system}", *limits, *shared]


def as_demonstrations(sampled: list[Record]) -> list[Record]:
    """Leaves out the completions that the limit cut, since SFT would teach the model to stop where they end."""
    return [{key: row[key] for key in ("prompt", "completion")} for row in sampled if row["eos"]]


def sample_within(steps: list[Record], folder: Path, shared: list[str]) -> Record:
    """Has the teacher sample until SFT on its samples would use up the time that distillation's `steps` took."""
    budget, per_step = sum(x["seconds"] for x in steps), sum(x["seconds/update"] for x in steps) / len(steps)
    prompts = [row for row in rows_of(CONFIG.data.train) for _ in range(GROUP)]
    started = time.monotonic()
    one_token = *sampling_by_teacher(write_rows(folder / "one.jsonl", prompts[:1]), shared), "rollout.max_new_tokens=1"
    subprocess.run([*JAXRL, *one_token], check=True, stdout=subprocess.DEVNULL)
    start_up, started, rows = time.monotonic() - started, time.monotonic(), []
    line = [*JAXRL, *sampling_by_teacher(write_rows(folder / "prompts.jsonl", prompts), shared)]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as teacher:
        for text in teacher.stdout:
            rows += as_demonstrations([json.loads(text)])
            seconds = time.monotonic() - started - start_up
            if not len(rows) % BATCH and seconds + per_step * len(rows) / BATCH >= budget:
                break
        else:
            raise SystemExit("The teacher stopped sampling before its time was up.")
        teacher.kill()
    write_rows(folder / "teacher-samples.jsonl", rows)
    return {"seconds": seconds}


def sft_job(folder: Path, shared: list[str]) -> Path:
    """A job with the recipe's model and optimiser, which holds out the teacher's samples for the held-out prompts."""
    prompts = write_rows(folder / "held-out-prompts.jsonl", rows_of(CONFIG.data.eval))
    command(*sampling_by_teacher(prompts, shared), output=(sampled := folder / "held-out-samples.jsonl"))
    held_out = write_rows(folder / "held-out.jsonl", as_demonstrations(read_rows(sampled)))
    train = CONFIG.train.model_dump(include={"learning_rate", "schedule", "rehearse"}) | {"batch_size": BATCH}
    data = {"train": "teacher-samples.jsonl", "eval": held_out.name}
    job = {"algorithm": {"name": "sft"}, "model": {"path": CONFIG.model.path}, "data": data, "train": train}
    return write_rows(folder / "sft.yaml", [job])


def main() -> None:
    folder, shared = parse_arguments(__doc__, "runs/distillation")
    distilled, tuned, clock = folder / "distill", folder / "sft", folder / "sampling-time.jsonl"
    command("train", RECIPE, *shared, f"output_dir={distilled}")
    steps = read_rows(distilled / "metrics.jsonl")
    if not clock.exists():
        write_rows(clock, [sample_within(steps, folder, shared)])
    command("train", job := sft_job(folder, shared), *shared, f"output_dir={tuned}")

    # Each is also judged by the other's measure.
    logged = (evaluations(run / "eval_samples.jsonl") for run in (distilled, tuned))
    on_policy, on_teacher = ([first, last] for first, *_, last in logged)
    on_policy.append(evaluated(folder / "sft-on-policy.jsonl", RECIPE, f"model.path={tuned / 'final'}", *shared))
    on_teacher.insert(1, evaluated(folder / "distill-on-teacher.jsonl", job, f"model.path={distilled}/final", *shared))
    spent = read_rows(clock) + read_rows(tuned / "metrics.jsonl")
    seconds = [sum(row["seconds"] for row in rows) for rows in (steps, spent)]
    print(f"\nDistillation took {seconds[0]:.0f} seconds for {len(steps) * BATCH} completions.")
    print(f"SFT took {seconds[1]:.0f} for {(len(spent) - 1) * BATCH}, of which {spent[0]['seconds']:.0f} to sample.")
    for field, (before, ours, sft) in {
        "teacher_kl": on_policy,
        "rewards/accuracy": on_policy,
        "loss": on_teacher,
    }.items():
        print(f"Held-out {field}\n  distillation: {change(before, ours, field)}\n  SFT: {change(before, sft, field)}")
        print(f"  from SFT to distillation: {change(sft, ours, field)}")


if __name__ == "__main__":
    main()
