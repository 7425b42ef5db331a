"""GRPO on random weights of the 0.5B and 7B shapes, against one device's limits and beside TRL. It needs no network."""

import argparse
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.util import find_spec

from runner import NoInputs, Result, Runner, positive, running
from tables import average, speed, table, work_of
from workload import ENGINES, GRPO

from jaxrl.engine.machine import installed_accelerator

# Dense bfloat16 operations and bytes in a second, from NVIDIA's data sheets, by the name that a device gives.
PEAKS = {
    "NVIDIA A100-SXM4-80GB": {"operations": 312e12, "bytes": 2039e9},
    "NVIDIA H100 80GB HBM3": {"operations": 989e12, "bytes": 3350e9},
    "NVIDIA H200": {"operations": 989e12, "bytes": 4800e9},
}
PACKAGES = {"jax": ("jax",), "trl": ("trl", "peft", "datasets"), "torch": ("torch", "peft")}
# The shapes, with the rows in TRL's micro-batch: as many as should fit in 80 GB without gradient checkpointing.
TRL_MICRO_BATCHES = {"qwen2.5-0.5b": 32, "qwen2.5-7b": 8, "small": 16}
TIME_TO_TIDY = 15  # seconds, in which the weights are deleted and the results printed


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default=installed_accelerator() or "cpu")
    parser.add_argument("--sides", nargs="+", choices=list(PACKAGES), help="(default: those that are installed)")
    parser.add_argument("--shapes", nargs="+", choices=list(TRL_MICRO_BATCHES), help="(a CPU: small)")
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32, 64], help="(default: by the shape)")
    parser.add_argument("--seconds", type=positive, default=480, help="after which the rest is left out (default: 480)")
    arguments = parser.parse_args()
    if arguments.device == "npu":
        parser.error("it does not run on Ascend. `jaxrl doctor` times a few steps there")
    installed = [side for side, names in PACKAGES.items() if all(map(find_spec, names))]
    if not arguments.sides:
        arguments.sides = ["jax"] if arguments.device == "tpu" else installed
    if missing := [side for side in PACKAGES if side not in installed]:
        print(f'{" and ".join(missing)} cannot run without `pip install ".[torch]" trl`.', file=sys.stderr)
    arguments.shapes = arguments.shapes or (["small"] if arguments.device == "cpu" else ["qwen2.5-0.5b", "qwen2.5-7b"])
    return arguments


def row(result: Result, peer: Result | None, limits: dict[str, float] | None) -> tuple[str, ...]:
    shares = ["", ""]
    if limits and result.get("phases"):
        works = {"bytes": work_of(result, "rollout"), "operations": work_of(result, "update")}
        shares = [f"{work[key] / work['seconds'] / limits[key]:.0%}" for key, work in works.items()]
    seconds = (f"{average(result, key):.3g}" for key in ("seconds", "seconds/rollout"))
    against = f"{speed(result, peer):.2f}x" if peer and peer is not result else ""
    compiling = f"{result['compiling']:.0f}" if result.get("compiling") else ""
    return result["version"], *seconds, against, *shares, f"{result['peak_gib']:.1f}", compiling


def main() -> None:
    arguments = parse()
    deadline = time.monotonic() + arguments.seconds - TIME_TO_TIDY
    prompts, new_tokens = (2, 32) if arguments.device == "cpu" else (8, 256)
    work = replace(GRPO, prompts=prompts, new_tokens=new_tokens, device=arguments.device)
    runners, results, left_out = dict[str, Runner](), dict[tuple[str, str], Result](), list[str]()
    measured: Result | None = None
    # The figures that matter most come first, in case the time runs out.
    order = [(shape, side) for shape in arguments.shapes for side in PACKAGES if side in arguments.sides]
    with ExitStack() as folders:
        for shape, side in sorted(order, key=lambda x: x[1] == "torch"):
            if shape not in runners:
                micro_batch = min(arguments.trl_micro_batch or TRL_MICRO_BATCHES[shape], work.rows_per_step)
                own = replace(work, trl_micro_batch=micro_batch)
                with suppress(NoInputs):  # the 7B's weights take 15 GB of the temporary folder
                    runners[shape] = folders.enter_context(running(shape, own, timeout=deadline - time.monotonic()))
            if shape in runners and side in ENGINES and not measured:
                measured = runners[shape].run(side, "limits.py", deadline - time.monotonic())
            if shape in runners and (result := runners[shape].run(side, timeout=deadline - time.monotonic())):
                results[shape, side] = result
            else:
                left_out.append(f"{side} on {shape}")

    limits = measured and PEAKS.get(measured["version"], measured["rates"])
    rows = [(x[0], *row(results[x], results.get((x[0], "trl")), limits)) for x in order if x in results]
    shares = ("Decoding, of the bandwidth", "Update, of the peak FLOPs")
    print(table(("Shape", "Side", "Step, s", "Rollout, s", "Against TRL", *shares, "Peak GiB", "Compiling, s"), rows))
    if measured and limits:
        source = "its data sheet's" if measured["version"] in PEAKS else "measured"
        rates = f"{limits['bytes'] / 1e9:,.0f} GB/s and {limits['operations'] / 1e12:,.3g} TFLOP/s"
        print(f"\nThe limits of {measured['version']} in {work.dtype} are {source}: {rates}.")
    if left_out:
        sys.exit(f"These failed or ran out of time: {', '.join(left_out)}.")


if __name__ == "__main__":
    main()
