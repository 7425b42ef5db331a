"""What `jaxrl plan` prints."""

import math
import shlex
from collections.abc import Iterator

import yaml

from converters.commands.dispatch import read_job
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import count_steps
from jaxrl.data.row_sets import count_rows
from jaxrl.engine.footprint import Footprint
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.memory import GIB
from jaxrl.engine.rollout_sizes import state_bytes
from jaxrl.engine.setup import Setup
from jaxrl.formats.names import is_expert
from jaxrl.models.listed import ListedArchitecture
from jaxrl.rollout.vllm.command import dtype_advice, serve_command
from jaxrl.rollout.vllm.served_roles import ServedRoles
from jaxrl.trainer.models import describe_reference, log_fallbacks
from jaxrl.trainer.planner import Changes, Plan

DOES_NOT_FIT = 1  # the exit status


def plan(job: list[str], devices: str | None) -> int:
    """Print a job's counts and its memory on each device. It loads no weights."""
    hardware = read_devices(devices)
    config = read_job(job, hardware.number)
    plan = Plan.of(config, hardware)
    log_fallbacks(plan.setup)
    rows, images = count_rows(config.data, takes_images=bool(plan.setup.policy.base.vision))
    plan = Plan(plan.setup, hardware, images)
    estimate, config, sizes = plan.estimate(), plan.setup.config, plan.sizes
    footprint, train = estimate.budget.footprint, config.train
    steps, algorithm = count_steps(train, rows), config.algorithm

    sampled = "for the rest of an episode" if config.rollout.has_episodes else "a completion"
    source = f"out of {rows:,}" if rows else "from a stream" if config.data.train else "from the environment"
    lines = [
        f"{algorithm.name.upper()} on {config.model.path}: {steps:,} steps of {train.batch_size} rows, "
        f"{source}. That is {steps * algorithm.updates_per_step:,} updates.",
        footprint.specs.describe("JAX" if config.backend == "jax" else "torch", hardware.name, footprint.mesh)
        + estimate.budget.describe_offload(),
        *([describe_reference(config.model, footprint.specs)] if config.model.reference else []),
        *_describe_policy(footprint, algorithm.is_online and not config.rollout.server),
        f"At most {sizes.prompt:,} tokens a "
        + (f"prompt and {sizes.completion:,} {sampled}" if algorithm.is_online else "row")
        + (f", with up to {images} image{'s' * (images > 1)}." if sizes.tile and images else "."),
        *_describe_servers(plan.setup, footprint),
        "",
        f"{'Held on each device':48}{'GiB':>8}",
    ]
    for role, held in footprint.held_by_role.items():
        shared = "shares the policy's base" * (role == REFERENCE and not held)
        lines.append(_line(role, "its weights are offloaded" if role in footprint.on_host else shared, held))
    if hardware.platform == "cpu":
        lines.append(_line("libraries", "", footprint.process_bytes))
    lines += ["Added by one phase at a time", *(_line(*phase[:3]) for phase in estimate.phases)]
    lines += [*_describe_host(footprint, hardware.number), ""]
    lines += [f"{model} runs through transformers, and is not counted." for model in plan.setup.foreign.values()]
    verdict = "It fits." if estimate.fits else "It does not fit."
    peak = f"The peak is {estimate.peak / GIB:.1f} GiB, of the {hardware.capacity / GIB:.1f} that can be used."
    print(*lines, f"{peak} {verdict}", sep="\n", flush=True)
    if estimate.fits:
        return 0
    changes, number = plan.smallest_change(), plan.fewest_devices()
    print(f"The smallest change that fits: {_as_overrides(changes)}" if changes else "No setting makes it fit.")
    if number:
        print(f"With the mesh on auto, it fits as it is on {number} such devices.")
    return DOES_NOT_FIT


def _describe_policy(footprint: Footprint, is_decoded: bool) -> Iterator[str]:
    network = footprint.specs.roles[POLICY].network
    arch, shapes = network.arch, network.arch.tensor_shapes(("tokens",))
    total, routed = (sum(math.prod(shapes[name]) for name in names) for names in (shapes, filter(is_expert, shapes)))
    if experts := arch.experts:
        active = total - routed + routed // experts.count * experts.active
        yield f"The policy has {total:,} parameters, of which {active:,} are active for a token."
    else:
        yield f"The policy has {total:,} parameters."
    if is_decoded and not isinstance(arch, ListedArchitecture):
        state = f", and a sequence {state_bytes(footprint, network) / 2**20:.1f} MiB of recurrent state"
        yield f"A token takes {footprint.cache_bytes(network) / 2**10:,.1f} KiB of KV cache{state * bool(arch.delta)}."


def _describe_servers(setup: Setup, footprint: Footprint) -> Iterator[str]:
    if urls := setup.config.rollout.server:
        if reason := ServedRoles.of(setup).why_whole:
            yield f"Whole weights are sent in place of adapters, since {reason}."
        dtype = footprint.specs.dtype
        yield f"A vLLM server samples, and its memory is not counted. Start it as follows{dtype_advice(setup, dtype)}:"
        yield from (f"  {serve_command(setup, url, dtype)}" for url in urls)


def _describe_host(footprint: Footprint, devices: int) -> Iterator[str]:
    if footprint.on_host:
        yield "Held on the host, for each device"
        yield from (_line(name, "", size) for name, size in footprint.on_host.items())
        yield _line("in all", f"for {devices} device{'s' * (devices > 1)}", devices * sum(footprint.on_host.values()))


def _line(name: str, note: str, size: float) -> str:
    return f"  {name:12}{note:34}{size / GIB:8.1f}"


def _as_overrides(changes: Changes) -> str:
    flows = {key: yaml.safe_dump(x, default_flow_style=True) for key, x in changes.items() if isinstance(x, dict)}
    return shlex.join(f"{key}={text}".strip() for key, text in (changes | flows).items())
