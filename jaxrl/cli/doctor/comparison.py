"""A few steps of a job on the devices, against the same steps on one CPU device.

The devices sample for themselves, but train on the CPU's rollouts, so one token that they pick differently does not
change all that follows.
"""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.api import run_on_backend
from jaxrl.cli.doctor.checks import STEPS
from jaxrl.cli.doctor.child import start_child
from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.distributed.leader import BuildEngine
from jaxrl.engine.objective import Objective
from jaxrl.engine.protocol import Engine
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.trainer.job import prepare

# docs/doctor.md says what each measures. bfloat16 moves the probabilities too much for tokens to be compared.
LIMITS = {
    "float32": {"tokens": 0.1, "decoding": 1e-4, "log-probs": 1e-4, "loss": 1e-4, "gradients": 1e-3, "update": 1e-2},
    "bfloat16": {"decoding": 1e-2, "log-probs": 1e-2, "loss": 2e-2, "gradients": 0.2, "update": 0.3},
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {  # for the rest, the relative error
    "tokens": lambda ours, theirs: np.mean([one != other for one, other in zip(ours, theirs, strict=True)]),
    "decoding": lambda ours, _: ours,
    "loss": lambda ours, theirs: abs(ours - theirs),
}
ONE_CPU = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "WORLD_SIZE": "1"}


class Observed(NamedTuple):
    arrays: dict[str, dict[str, Any]]  # by what LIMITS names, then by step and tensor
    objectives: Sequence[Objective]
    sizes: RolloutSizes


def observe(
    config: Config, build_engine: BuildEngine, objectives: Sequence[Objective] = (), restores: bool = False
) -> Observed:
    """Trains on the `objectives`, or else on its own."""
    job, arrays, objectives = prepare(config, build_engine), defaultdict[str, dict[str, Any]](dict), list(objectives)
    with closing(job.engine) as engine:
        engine.load()
        start = engine.weights()
        for step in range(1, STEPS + 1):
            experience, when = job.algorithm.collect(job.examples(step), job.clock(step)), f"step {step}"
            objectives += experience.objectives[: len(objectives) < step]
            objective, rollout = objectives[step - 1], experience.rollout
            assert rollout
            is_policy = rollout.batch.broadcast(np.resize(np.equal(rollout.roles, POLICY), len(rollout.batch)))
            whole_pass = engine.forward(POLICY, rollout.batch).logprobs
            arrays["tokens"][when] = [sequence.ids.tolist() for sequence in rollout.batch]
            arrays["decoding"][when] = _relative_error(rollout.sampler_logprobs[is_policy], whole_pass[is_policy])
            arrays["log-probs"][when] = engine.forward(POLICY, objective.batch).logprobs
            arrays["gradients"] |= {f"{name}, {when}": x for name, x in engine.gradients(objective).items()}
            arrays["loss"][when] = engine.update(objective, config.train.learning_rate)["loss"]
            if restores and step == 1:
                _save_spoil_and_restore(engine, objective)
        arrays["update"] = {name: weight - start[name] for name, weight in engine.weights().items()}
        sizes = RolloutSizes.of(engine.budget, engine.budget.footprint.specs.roles[POLICY].network)
    return Observed(dict(arrays), objectives, sizes)


def _save_spoil_and_restore(engine: Engine, objective: Objective) -> None:
    """A weight or a moment that does not come back shows in the next step."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        engine.save(Path(folder)).result()
        engine.update(objective, 1.0)
        engine.restore(Path(folder))


def on_cpu(name: str, config: Config) -> Observed:
    """What one CPU device makes of a job. A process of its own runs it, once for all the checks that share it."""
    if not (record := Path(f"{name}.pickle")).exists():
        printed, _ = start_child(partial(_record, record, config), os.environ | ONE_CPU).communicate()
        if not record.exists():
            raise RuntimeError(f"The CPU's run failed.\n{printed}")
    return pickle.loads(record.read_bytes())


def _record(record: Path, config: Config) -> None:
    record.write_bytes(pickle.dumps(run_on_backend(config, observe)))


def compare(found: Observed, expected: Observed, dtype: str, slack: float = 1) -> tuple[bool, list[str]]:
    """Whether they agree, and lines with the largest errors and the place of any that is too large."""
    limits = {measure: limit * (slack if dtype == "bfloat16" else 1) for measure, limit in LIMITS[dtype].items()}
    errors = {}
    for measure in limits:
        error_of, ours = COMPARISONS.get(measure, _relative_error), found.arrays[measure]
        by_place = ((error_of(ours[where], theirs), where) for where, theirs in expected.arrays[measure].items())
        errors[measure] = max((float(np.nan_to_num(error, nan=np.inf)), where) for error, where in by_place)
    failed = [
        f"{measure}: above the limit of {limits[measure]:g} in {where}"
        for measure, (error, where) in errors.items()
        if error > limits[measure]
    ]
    return not failed, ["  ".join(f"{measure} {error:.1e}" for measure, (error, _) in errors.items()), *failed]


def _relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-12))
