"""Times the short GRPO job from its command: to the start of step 1, to the end of that step, and to the job's end."""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from jaxrl_side import write_job
from runner import Runner, parse_arguments, positive, running
from tables import table, with_range
from workload import JAXRL_SIDES, OLD, PEERS, WORKS, engine_of, read_rows

SIDES = ("trl", *JAXRL_SIDES)


class Times(NamedTuple):
    """Seconds from the command."""

    to_step_1: float
    through_step_1: float
    whole: float


def time_jaxrl(runner: Runner, side: str, is_whole: bool) -> Times:
    """Runs the command with its defaults, and so with a dry run. Unless `is_whole`, it is killed after step 1."""
    job, metrics = write_job(side, runner.folder, runner.work), runner.folder / "run" / "metrics.jsonl"
    started = time.time()
    with subprocess.Popen(**runner.command(side, "-m", "jaxrl.launch", job)) as process:
        while not (metrics.exists() and metrics.read_text().endswith("\n")):
            if process.poll() is not None:
                sys.exit(f"{side} ended before its first step.")
            time.sleep(0.05)
        first = time.time() - started
        if not is_whole:
            process.kill()
    if is_whole and process.returncode:
        sys.exit(f"{side} failed.")
    return Times(first - read_rows(metrics)[0]["seconds"], first, time.time() - started)


def time_peer(runner: Runner, side: str) -> Times:
    started = time.time()
    if not (result := runner.run(side)):
        sys.exit(f"{side} failed.")
    first = result["started"] - started
    return Times(first, first + result["steps"][0]["seconds"], time.time() - started)


def whole_jobs(runner: Runner, sides: list[str]) -> str:
    rows = []
    for side in sides:
        for cache in ("cold", "warm") if engine_of(side) == "jax" else ("",):
            # The older checkout is there for its start alone. Its first step fills its cache.
            if not side.startswith(OLD):
                times = time_peer(runner, side) if side in PEERS else time_jaxrl(runner, side, is_whole=True)
                rows.append((side, cache, *(f"{seconds:.0f}" for seconds in times)))
                print(*rows[-1], file=sys.stderr)
            elif cache == "cold":
                time_jaxrl(runner, side, is_whole=False)
    return table(("Side", "Compile cache", "To step 1, s", "Through step 1, s", "The whole job, s"), rows)


def starts(runner: Runner, sides: list[str], rounds: int) -> str:
    """Each engine's start with a warm cache, and its share of the older checkout's in the same round."""
    times, rows = defaultdict[str, list[Times]](list), []
    for side in sides * rounds:
        times[side].append(time_jaxrl(runner, side, is_whole=False))
    for side, own in times.items():
        pairs = list(zip(own, times.get(OLD + side, ()), strict=False))
        seconds = (with_range((x[n] for x in own), "{:.1f}", "") for n in (0, 1))
        shares = (with_range((new[n] / old[n] for new, old in pairs), "{:.0%}", "") for n in (0, 1))
        rows.append((side, *seconds, *shares))
    return table(("Side", "To step 1, s", "Through step 1, s", "To it, of the old", "Through it, of the old"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--rounds", type=positive, default=3, help="of starts, beside an older checkout (default: 3)")
    arguments = parse_arguments(parser, SIDES)
    work = replace(WORKS["grpo"], steps=arguments.steps, device=arguments.device)
    with running(arguments.data, work, arguments.python, arguments.old) as runner:
        runner.choose_rows(0, batches=work.steps)
        print(whole_jobs(runner, arguments.sides), flush=True)
        compared = [x for x in arguments.sides if x.startswith(OLD) or OLD + x in arguments.sides]
        if compared:
            print(f"\n{starts(runner, compared, arguments.rounds)}")


if __name__ == "__main__":
    main()
