"""GRPO with long completions of mixed lengths: a step against TRL's, and its rollout against transformers'."""

import argparse
import shutil
import sys
from dataclasses import replace

from runner import Result, Runner, parse_arguments, positive, running
from tables import average, speed, table
from workload import GROUP_SIZE, OLD, SAMPLERS, Workload

SIDES = (*SAMPLERS, "trl", f"{OLD}jax", "jax", "torch")
STEP_PHASES = ("rollout", "forward", "update")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment with the newest TRL")
    parser.add_argument("--steps", type=positive, default=1, help="the first of several is a warm-up (default: 1)")
    parser.add_argument("--prompts", type=positive, default=4, help=f"in a step, each with {GROUP_SIZE} completions")
    parser.add_argument("--new-tokens", type=positive, default=512)
    parser.add_argument("--trl-micro-batch", type=positive, default=2)
    parser.add_argument("--trl-sampler", choices=SAMPLERS, help="by default, the one that was faster alone")
    parser.add_argument("--mixed-lengths", action="store_true", help="have a mid-sized random model end early")
    parser.add_argument("--plain-malloc", action="store_true", help="do not give the peers jaxrl's glibc settings")
    arguments = parse_arguments(parser, SIDES)
    if arguments.prompts * GROUP_SIZE % arguments.trl_micro_batch:
        parser.error("--trl-micro-batch must divide the completions of a step")
    if arguments.mixed_lengths and not arguments.data.startswith("mid-"):
        parser.error("--mixed-lengths is for the mid-sized random models")
    if not shutil.which(arguments.trl_python):
        parser.error(f"--trl-python: {arguments.trl_python} is not a program")
    return arguments


def result_of(runner: Runner, side: str) -> Result | None:
    return runner.result("peer", side) if side in SAMPLERS else runner.result(side.replace("trl", "peer"), "long")


def faster_sampler(runner: Runner) -> str:
    """Of transformers' two, by tokens a second. Until `generate_batch` has a result, it is `generate`."""
    results = {name: result for name in SAMPLERS if (result := result_of(runner, name))}
    rates = {name: average(result, "tokens") / average(result, "seconds") for name, result in results.items()}
    return max(rates, key=rates.__getitem__, default="generate")


def tables(runner: Runner) -> str:
    results = {side: result for side in SIDES if (result := result_of(runner, side))}
    trl, old, sampler = (results.get(side) for side in ("trl", f"{OLD}jax", faster_sampler(runner)))
    steps, rollouts = [], []
    for side, result in results.items():
        tokens, seconds = average(result, "tokens"), average(result, "seconds/rollout")
        speeds = (speed(result, other, "seconds/rollout") for other in (sampler, old))
        rollouts.append((result["version"], f"{tokens:.0f}", f"{seconds:.1f}", f"{tokens / seconds:.1f}", *speeds))
        if side not in SAMPLERS:
            times = [f"{average(result, key):.1f}" for key in (*(f"seconds/{x}" for x in STEP_PHASES), "seconds")]
            costs = f"{result['peak_gib']:.1f}", f"{result['compiling']:.0f}" if result.get("compiling") else ""
            steps.append((result["version"], f"{tokens:.0f}", *times, speed(result, trl), speed(result, old), *costs))
    times = (f"{name.capitalize()}, s" for name in (*STEP_PHASES, "step"))
    step_columns = ("Step", "Tokens", *times, "Against TRL", "Against the old", "Peak GiB", "Compiling, s")
    rollout_columns = ("Rollout", "Tokens", "Seconds", "Tokens/s", "Against transformers", "Against the old")
    return f"{table(step_columns, steps)}\n\n{table(rollout_columns, rollouts)}"


def main() -> None:
    arguments = parse()
    sizes = {"prompts_per_step": arguments.prompts * GROUP_SIZE // 2, "new_tokens": arguments.new_tokens}
    work = Workload(arguments.steps, arguments.device, trl_micro_batch=arguments.trl_micro_batch, **sizes)
    with running(arguments, replace(work, ends_early=arguments.mixed_lengths)) as runner:
        for side in arguments.sides:
            if side == "trl":
                replace(runner.work, trl_sampler=arguments.trl_sampler or faster_sampler(runner)).save(runner.folder)
            if side in ("trl", *SAMPLERS):
                runner.run_peer(arguments.trl_python, "long" if side == "trl" else side, not arguments.plain_malloc)
            else:
                runner.run_jaxrl(side, "long")
            print(tables(runner), file=sys.stderr)
        print(tables(runner))


if __name__ == "__main__":
    main()
