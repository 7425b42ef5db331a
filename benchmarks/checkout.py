"""The internals of jaxrl that the benchmarks use, in whichever checkout is imported.

The first release has other names for them, so they are imported where they are used.
"""

import pkgutil
import shlex
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from clock import CompileClock

import jaxrl
from jaxrl.config import Config

ROOT = Path(jaxrl.__file__).parents[1]
IS_FIRST_RELEASE = (ROOT / "jaxrl" / "backends.py").exists()


def start_clock(config: Config) -> CompileClock:
    """Sets glibc up as a run does, which must come before a framework is imported, and then starts the clock."""
    module = "jaxrl.machine" if IS_FIRST_RELEASE else "jaxrl.engine.machine"
    pkgutil.resolve_name(f"{module}:keep_freed_memory")(config.device)
    return CompileClock(config.backend)


def describe(config: Config) -> str:
    """Names the commit and the framework."""
    failed, commit = subprocess.getstatusoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
    return f"jaxrl {ROOT.name if failed else commit}, {config.backend} {version(config.backend)}"


def load_job(config: Config) -> Any:
    """Prepares a job, and loads its weights."""
    if IS_FIRST_RELEASE:
        from jaxrl.backends import run_on_backend

        prepare = "jaxrl.job:prepare"
    else:
        from jaxrl.api import run_on_backend
        from jaxrl.trainer.job import prepare

    job = run_on_backend(config, prepare)
    job.engine.load()
    return job


def sample(job: Any, prompts: Sequence[Any], step: int, stop_ids: Sequence[int] = ()) -> list[list[int]]:
    """Returns the policy's completion of each prompt. Every checkout draws the same random numbers."""
    if IS_FIRST_RELEASE:
        uniforms = job.sampler.uniforms("", step, range(len(prompts)))
        samples = job.engine.generate("policy", prompts, uniforms, stop_ids or [-1])
        return [ids[:length].tolist() for ids, length in zip(samples.tokens, samples.lengths, strict=True)]

    from jaxrl.config.roles import POLICY
    from jaxrl.engine.randomness import RandomKey
    from jaxrl.engine.requests import Request
    from jaxrl.rollout import sampler

    seed, limit = job.config.train.seed, job.config.rollout.max_new_tokens
    requests = [
        Request(POLICY, prompt, RandomKey(seed, "", step, row), limit, stop_ids=tuple(stop_ids))
        for row, prompt in enumerate(prompts)
    ]
    return [result.ids.tolist() for result in sampler.sample(job.worker.sampler, requests)]
