"""Disturbs and wears a small run.

`kills` kills it at random moments, every other time during a save, and compares its end with an undisturbed run's.
`endurance` watches its memory and its compiling over many steps.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import jaxrl
from jaxrl.cli.doctor.checks import MODEL
from jaxrl.cli.doctor.random_model import write_random_model

ENGINES = {"jax": "jaxrl.jax_backend.engine", "torch": "npu_backend.engine"}
WARM_SHARE = 0.2  # of the steps
MOST_GROWTH = 0.03

memory: list[int] = []


def reward(completion_ids: list[list[int]]) -> list[float]:
    memory.append(psutil.Process().memory_info().rss)
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def write_job(folder: Path, backend: str, steps: int, save_every: int) -> Path:
    write_random_model(folder / "model", MODEL | {"hidden_size": 48, "intermediate_size": 64})
    rows = [{"prompt": " ".join(str(4 + row + word) for word in range(1 + row % 11))} for row in range(40)]
    (folder / "prompts.json").write_text(json.dumps(rows))
    job = {
        "algorithm": {"name": "ppo", "target_kl": 1, "kl_horizon": 100, "normalize_scores": True},
        "backend": backend,
        "model": {"path": "model", "lora": {"rank": 4}},
        "data": {"train": "prompts.json", "eval_size": 8},
        "rewards": [{"function": "__main__:reward"}],
        "rollout": {"max_new_tokens": 8, "stop_ids": list(range(4, 24))},
        "train": {
            "steps": steps,
            "batch_size": 8,
            "learning_rate": 1e-3,
            "save_every": save_every,
            "eval_every": 2 * save_every + 1,
        },
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def train(job: Path, name: str) -> None:
    sys.stdout = sys.stderr = (job.parent / "output.txt").open("a", buffering=1)
    jaxrl.train(jaxrl.load_config(job, {"output_dir": job.parent / name}))


def result_of(run: Path) -> list[Any]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    files = (run / "samples.jsonl", run / "eval_samples.jsonl", run / "final" / "adapter_model.safetensors")
    return [
        [{name: x for name, x in row.items() if "second" not in name} for row in rows],
        *map(Path.read_bytes, files),
    ]


def kills(folder: Path, backend: str, count: int) -> bool:
    context, draws, run = multiprocessing.get_context("forkserver"), random.Random(0), folder / "killed"
    context.set_forkserver_preload([ENGINES[backend], "jaxrl.trainer.loop"])
    job, in_saves = write_job(folder, backend, steps=8 * count, save_every=2), 0

    def start(name: str) -> Any:
        (process := context.Process(target=train, args=(job, name))).start()
        return process

    def wait_until(has_happened: Callable[[], object]) -> None:
        while not has_happened():
            assert process.is_alive(), (folder / "output.txt").read_text()[-2000:]
            time.sleep(0.002)

    def steps_shown() -> int:
        return (folder / "output.txt").read_text().count("tokens/s")

    start("undisturbed").join()
    step_seconds = sorted(json.loads(line)["seconds"] for line in (folder / "undisturbed/metrics.jsonl").open())[count]
    start_seconds = 1.0
    for number in range(count):
        started, shown, process = time.monotonic(), steps_shown(), start("killed")
        if number % 4 == 2:  # while it loads, makes its dry run, restores or cuts its logs
            time.sleep(draws.uniform(0, start_seconds / 1.5))
        else:
            target = shown + draws.randint(1, 5)
            wait_until(lambda target=target: steps_shown() >= target)
            start_seconds = time.monotonic() - started
            if number % 2:
                wait_until(lambda: any(run.glob("checkpoints/.*.partial")))
            time.sleep(draws.uniform(0, step_seconds))
        assert process.is_alive(), "The run ended before its last kill."
        process.kill()
        process.join()
        in_saves += number % 4 != 2 and any(run.glob("checkpoints/.*.partial"))
    start("killed").join()
    is_same = result_of(run) == result_of(folder / "undisturbed")
    verdict = "the same, bit for bit" if is_same else "DIFFERENT"
    print(f"{backend}: {count} kills, {in_saves} of them in a save. Weights and logs are {verdict}.")
    return is_same and in_saves > 0


def watch_jax(compiled: set[int], new_shapes: set[int]) -> None:
    """Fills them with the numbers of the rollouts that came before."""
    import jax

    from jaxrl.jax_backend.sharding import Layout

    put_rows, seen = Layout.put_rows, set()

    def noting(layout: Layout, tree: Any) -> Any:
        if (shapes := str(jax.tree.map(np.shape, tree))) not in seen:
            seen.add(shapes)
            new_shapes.add(len(memory))
        return put_rows(layout, tree)

    Layout.put_rows = noting
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: "/compile/" in event and compiled.add(len(memory))
    )


def endurance(folder: Path, backend: str, steps: int) -> bool:
    """As the policy changes, a batch may have a size that none had before. Only that may compile and take memory."""
    compiled, new_shapes = set[int](), set[int]()
    if backend == "jax":
        watch_jax(compiled, new_shapes)
    train(write_job(folder, backend, steps, save_every=25), "run")
    warm, peaks = int(WARM_SHARE * len(memory)), np.maximum.accumulate(memory) / 2**20
    late, new = ({number for number in numbers if number > warm} for numbers in (compiled, new_shapes))
    programs = sum(peaks[number] - peaks[number - 1] for number in new if number < len(peaks))
    print(
        f"{backend}: {steps} steps. Peak memory was {peaks[warm]:.0f} MiB after a fifth of them. Then {len(new)} met a "
        f"new shape and added {programs:.0f} MiB. The others added {peaks[-1] - peaks[warm] - programs:.0f} MiB, and "
        f"{len(late - new)} of them compiled.",
        file=sys.__stdout__,
    )
    return peaks[-1] - programs <= (1 + MOST_GROWTH) * peaks[warm] and late <= new


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["kills", "endurance"])
    parser.add_argument("backend", choices=list(ENGINES))
    parser.add_argument("count", type=int, nargs="?", help="default: 50 kills, or 1,000 steps")
    arguments = parser.parse_args()
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    trial, count = (kills, 50) if arguments.trial == "kills" else (endurance, 1000)
    with tempfile.TemporaryDirectory() as folder:
        return not trial(Path(folder), arguments.backend, arguments.count or count)


if __name__ == "__main__":
    sys.exit(main())
