"""How much of a slow tool's time a rollout hides, and how many tokens ten turns prefill.

The models have random weights and cannot write a call. So the tool is the `step` of a gym environment, which answers
every turn. The episode loop, its threads, the sampler and the engine are those of a run, but no call is parsed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import checkout
import numpy as np
from runner import ONE_DEVICE, positive
from shapes import decoder
from tables import table
from workload import ENGINES, GROUP_SIZE

from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model
from jaxrl.config import Config
from jaxrl.config.loading import build_config
from jaxrl.config.roles import POLICY

EPISODES, TURNS, TOOL_SECONDS, MANY_TURNS = 64, 4, 1.0, 10
PROMPT_TOKENS, REPLY_TOKENS, VOCABULARY = 64, 8, 1024
SMALL, LARGER = decoder("Llama", VOCABULARY, 64, 128, 2, 2, 1), decoder("Llama", VOCABULARY, 512, 1536, 8, 8, 2)
# A model and the most tokens in a turn. They are named for their sampling on a small CPU, against the tool's time.
CASES = {"shorter": (SMALL, 4), "alike": (SMALL, 48), "longer": (LARGER, 48)}
COLUMNS = ("Side", "Case", "Slots", "Sampling alone, s", "With the tool, s", "Against the longer", "Compiling, s")


class Sleeper:
    seconds = 0.0

    def reset(self, seed: int) -> str:
        self._random = np.random.default_rng(seed)
        return self._words(PROMPT_TOKENS)

    def step(self, text: str) -> tuple[str, float, bool]:
        time.sleep(Sleeper.seconds)
        return self._words(REPLY_TOKENS), 0.0, False

    def _words(self, count: int) -> str:
        return " ".join(map(str, self._random.integers(len(CONTROLS), VOCABULARY, count)))


class Played(NamedTuple):
    seconds: float
    sequences: list[list[int]]
    sampled: int  # tokens
    prefilled: int


def config_of(arguments: argparse.Namespace, folder: Path, case: str, slots: object, turns: int) -> Config:
    (model, turn_tokens), path = CASES[case], folder / case
    if not path.exists():
        write_random_model(path, model)
    rollout = {
        "environment": Sleeper,
        "environment_api": "gym",
        "max_turns": turns,
        "max_turn_tokens": turn_tokens,
        "max_new_tokens": turns * (turn_tokens + 2 * REPLY_TOKENS),
        "stop_ids": list(range(len(CONTROLS), VOCABULARY, turn_tokens // 2)),  # so that turns have mixed lengths
        "batch_size": slots,
    }
    job = {
        "algorithm": {"name": "grpo", "group_size": GROUP_SIZE},
        "backend": arguments.sides[0],
        "device": arguments.device,
        "model": {"path": str(path)},
        "rollout": rollout,
        "train": {"steps": 1, "batch_size": EPISODES // GROUP_SIZE},
        "output_dir": str(folder / "unused"),
    }
    return build_config("job", job, ())


def play(job: Any, tool_seconds: float, rows: int | None = None, group: int = GROUP_SIZE) -> Played:
    Sleeper.seconds, started = tool_seconds, time.perf_counter()
    batch = job.worker.roll_out(job.examples(1)[:rows], [POLICY] * group, job.clock(1)).batch
    seconds, prefilled = time.perf_counter() - started, job.worker.sampler.take_metrics()["rollout/prefill_tokens"]
    return Played(seconds, [x.ids.tolist() for x in batch], int(batch.loss_mask.sum()), prefilled)


def prefill_counts(job: Any) -> str:
    """Counts one episode alone, and then all of them side by side, whose groups share their prompts."""
    rows = []
    for played in (play(job, 0, rows=1, group=1), play(job, TOOL_SECONDS / 10)):
        read = sum(len(ids) - 1 for ids in played.sequences)  # nothing reads an episode's last token
        counts = len(played.sequences), read, played.prefilled, played.sampled
        rows.append((*map(str, counts), f"{(played.prefilled + played.sampled) / read:.2f}"))
    return table((f"Episodes of {MANY_TURNS} turns", "Tokens", "Prefilled", "Decoded", "Passes for each token"), rows)


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    config, rows = partial(config_of, arguments, folder), []
    counted = config("alike", "auto", MANY_TURNS)
    clock = checkout.start_clock(counted)
    for case in arguments.cases:
        for slots in ("auto", *arguments.slots):
            job, compiled = checkout.load_job(config(case, slots, TURNS)), clock.compiling
            play(job, 0)  # a warm-up
            tries = [(play(job, 0), play(job, TOOL_SECONDS)) for _ in range(arguments.repeats)]
            alone, slow = map(min, zip(*tries, strict=True))
            ratio = slow.seconds / max(alone.seconds, TURNS * TOOL_SECONDS)
            figures = (
                f"{alone.seconds:.2f}",
                f"{slow.seconds:.2f}",
                f"{ratio:.2f}x",
                f"{clock.compiling - compiled:.0f}",
            )
            rows.append((checkout.describe(counted), case, str(slots), *figures))
            print(*rows[-1], file=sys.stderr)
    print(table(COLUMNS, rows), prefill_counts(checkout.load_job(counted)), sep="\n\n", end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=ENGINES, default=ENGINES, help="each runs in its own process")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--slots", nargs="+", type=positive, default=[], help="further values of rollout.batch_size")
    parser.add_argument("--repeats", type=positive, default=2, help="the fastest counts (default: 2)")
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default="cpu", help="one device of this kind")
    arguments = parser.parse_args()
    os.environ.update(ONE_DEVICE)
    if len(arguments.sides) == 1:
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments, Path(folder))
    else:
        for side in arguments.sides:
            subprocess.run([sys.executable, *sys.argv, "--sides", side], check=True)


if __name__ == "__main__":
    main()
