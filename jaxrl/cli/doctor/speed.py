"""A few timed steps of GRPO, on a model that is large enough to keep an accelerator busy, and small on a CPU."""

import resource
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from jaxrl.cli.doctor.checks import SYSTEM_TOKENS, Devices, Request, write_prompts
from jaxrl.distributed.leader import BuildEngine
from jaxrl.engine.memory import GIB
from jaxrl.trainer.job import prepare
from jaxrl.trainer.step import take_step

TIMED_STEPS, GROUP = 3, 8


def time_steps(request: Request, devices: Devices, build_engine: BuildEngine) -> list[str]:
    is_large = devices.platform != "cpu" and Path("large").exists()
    rows, prompt, completion = (8 * devices.number, 256, 256) if is_large else (devices.number, 96, 32)
    config = request.config(
        {"path": "large" if is_large else "dense"},
        algorithm={"name": "grpo", "group_size": GROUP},
        data=write_prompts("speed.json", [prompt - SYSTEM_TOKENS] * rows * (1 + TIMED_STEPS)),
        rollout={"max_new_tokens": completion},
        train={"steps": 1 + TIMED_STEPS, "batch_size": rows},
        mesh=devices.mesh("data"),
    )
    job = prepare(config, build_engine)
    with closing(job.engine) as engine:
        engine.load()
        first, *later = (take_step(job, step).metrics for step in range(1, job.steps + 1))
        peak, capacity = engine.peak_memory(), engine.budget.capacity
    if any("skipped_updates" in metrics for metrics in (first, *later)):
        raise FloatingPointError("a loss or a gradient was not finite")
    usual = {name: median(metrics[name] for metrics in later) for name in first if "second" in name}
    rollout, update = (usual[f"tokens_per_second/{name}"] for name in ("rollout", "update"))
    return [
        f"{'the shape of Qwen3-0.6B' if is_large else 'a tiny model'}, with {rows} x {GROUP} completions of up to "
        f"{completion} tokens, after prompts of {prompt}",
        f"rollout {rollout:,.0f} tokens a second, update {update:,.0f}, a whole step {usual['seconds']:.2f} s",
        f"compiling and warming up added {max(first['seconds'] - usual['seconds'], 0):.1f} s to the first step",
        f"peak memory {peak / GIB:.1f} of a device's {capacity / GIB:.1f} GiB"
        if peak
        else f"peak memory {_peak_of_process() / GIB:.1f} GiB, in this process and over all checks",
    ]


def _peak_of_process() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
