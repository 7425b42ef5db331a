"""Runs checks on one engine, in the folder that holds the models. Only the first rank goes through them."""

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from jaxrl.api import run_on_backend
from jaxrl.cli.doctor.checks import CHECKS, JOBS, Check, Devices, Request, job_config
from jaxrl.cli.doctor.comparison import compare, observe, on_cpu
from jaxrl.cli.doctor.redaction import redact
from jaxrl.cli.doctor.speed import time_steps
from jaxrl.config import ClusterConfig, Config
from jaxrl.config.roles import POLICY
from jaxrl.distributed.leader import BuildEngine
from jaxrl.engine.memory import GIB
from jaxrl.engine.protocol import Engine
from jaxrl.trainer.models import find_models

Task = tuple[str, str]  # a check's name and a dtype
Outcome = Literal["ok", "FAIL", "skip"]


class Event(NamedTuple):
    """The devices are found, here or with the ranks that have joined, or a task begins or ends."""

    kind: Literal["found", "joined", "begins"] | Outcome
    lines: Sequence[str]  # for the report: a title where a task begins, and none where it does not apply


def tasks_of(names: Sequence[str]) -> list[Task]:
    return [(name, dtype) for name, check in CHECKS.items() if name in names for dtype in check.dtypes]


def self_test(request: Request, tasks: Sequence[Task], send: Callable[[Event], None]) -> None:
    """Goes through the tasks in their order. An error ends it, since a device or a rank may not survive one."""
    os.environ.setdefault("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")  # an op without an NPU kernel is then an error
    run_on_backend(request.config({"path": "wide-heads"}), partial(_lead, request, tasks, send))


def _lead(
    request: Request, tasks: Sequence[Task], send: Callable[[Event], None], config: Config, build_engine: BuildEngine
) -> None:
    unloaded = build_engine(find_models(config))
    footprint = unloaded.budget.footprint
    is_launched = len(unloaded.on_ranks(_rank).result()) > 1
    devices = Devices(footprint.platform, math.prod(footprint.mesh.values()), footprint.specs.dtype.name, is_launched)
    send(Event("joined" if is_launched else "found", _describe(unloaded, devices)))
    tester = _Tester(request, devices, unloaded, build_engine)
    for name, dtype in tasks:
        check, dtype = CHECKS[name], devices.dtype if dtype == "auto" else dtype
        mesh = "".join(f", {axis}={size}" for axis, size in devices.mesh(check.axis).items() if size > 1)
        send(Event("begins", [f"{name}, {dtype}: {check.description}{mesh * (name != 'kernels')}"]))
        send(tester.run(name, dtype))


def _rank(rank: int, _: int) -> int:
    return rank


def _describe(engine: Engine, devices: Devices) -> list[str]:
    without_job = re.sub(r" \(data=.*\)|, training.*", "", engine.describe().splitlines()[0])
    lines = [f"{without_job}, with {engine.budget.capacity / GIB:.1f} GiB to use on each"]
    if devices.platform == "npu":
        lines.append(f"CANN {sys.modules['torch'].npu.utils.get_cann_version()}")
    if devices.platform == "cpu":
        lines.append("There is no accelerator, so the CPU is compared with itself, in other slots and micro-batches.")
    return lines


@dataclass
class _Tester:
    request: Request
    devices: Devices
    unloaded: Engine
    build_engine: BuildEngine

    def run(self, name: str, dtype: str) -> Event:
        if dtype not in ("float32", self.devices.dtype):
            return Event("skip", [])
        if reason := self._why_not(CHECKS[name]):
            return Event("skip", [reason])
        if name == "kernels":
            return self._kernels()
        if name == "speed":
            return Event("ok", time_steps(self.request, self.devices, self.build_engine))
        return self._compare(name, dtype)

    def _why_not(self, check: Check) -> str | None:
        if check.axis == "tensor" and self.request.backend == "torch":
            return "the torch engine has none"
        if check.axis in ("tensor", "sequence") and self.devices.number % 2:
            return "it needs an even number of devices"
        if check.restores and self.devices.is_launched:
            return "it needs a folder that all ranks share. A job's dry run tries that, in its output_dir"
        return None

    def _compare(self, name: str, dtype: str) -> Event:
        check, cpu = CHECKS[name], Request(self.request.backend, "cpu", ClusterConfig(processes=1))
        expected = on_cpu(check.job, job_config(cpu, self.devices, check.job, "float32"))
        config = job_config(self.request, self.devices, check.job, dtype, check)
        found = observe(config, self.build_engine, expected.objectives, check.restores)
        agrees, lines = compare(found, expected, dtype, JOBS[check.job].slack)
        if name == "ppo":
            how = "compiled" if found.sizes.is_compiled else "replayed graphs" if found.sizes.is_static else "eager"
            lines.append(f"the sampler's plan: {how}, {found.sizes.slots} slots, pages of {found.sizes.page_size}")
        return Event("ok" if agrees else "FAIL", lines)

    def _kernels(self) -> Event:
        specs = self.unloaded.budget.footprint.specs
        if self.request.backend == "torch":
            from npu_backend.kernel_check import try_kernels
        else:
            from jaxrl.jax_backend.kernel_check import try_kernels
        problems = try_kernels(specs.roles[POLICY].network.arch, specs.dtype, self.request.device)
        failed = ": a run goes on without it, since it failed ({})"
        lines = [name + (problem and failed.format(redact(problem))) for name, problem in problems.items()]
        return Event("FAIL" if any(problems.values()) else "ok", lines)
