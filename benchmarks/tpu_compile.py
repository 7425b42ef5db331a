"""Compiles the engine's programs at full size with the real TPU compiler, and holds `jaxrl plan` against its figures.

It needs libtpu, and neither a TPU nor weights. Without libtpu, --cuda and --tpu only lower the same programs for an
NVIDIA GPU or a TPU, and --cpu compiles them in float32 for as many simulated devices.
"""

import os

# Before JAX is imported: libtpu would ask a cloud's metadata server what machine this is.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_WORKER_HOSTNAMES": "localhost"}
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "16",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from shapes import write_shape
from without_devices import Programs, engine_on

from jaxrl import load_config
from jaxrl.algorithms import grpo, ppo, sft, xpo
from jaxrl.algorithms.policy_losses import clipped
from jaxrl.config.loading import build_config
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.arrays import Ints
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.objective import LossVariant, Objective
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.engine.sequences import Batch, PromptImages, SizedImage, TokenSequence
from jaxrl.jax_backend import kernels
from jaxrl.jax_backend.sharding import Layout
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.trainer.planner import Plan

GIB = 2**30
MOST_ABOVE = 1.3
CPU_GIB = 160  # in float32, twice an H100's
RECIPES = Path(__file__).parents[1] / "configs"


class Case(NamedTuple):
    policy: str
    reward: str | None
    topology: str
    settings: str = ""
    gpu: str | None = None  # the kind that it is sized for. With no settings, the case is the recipe of its name


PPO = "train.batch_size=64 data.max_prompt_tokens=1024 rollout.max_new_tokens=512"
XPO = "algorithm.name=xpo model.quantization=nf4 rewards.0.quantization=nf4 train.batch_size=16"
LONG = "algorithm.name=sft rewards=[] data.max_tokens=262144 train.batch_size=2 train.remat=true mesh.sequence=8"
OFFLOAD = "train.offload=[optimizer,policy,reference,rewards]"
CASES = {
    "ppo-7b": Case("qwen2.5-7b", "qwen2.5-72b", "v5p:2x2x1", PPO),
    "ppo-glm": Case("glm-4-9b", "qwen2.5-72b", "v5e:4x4", f"{PPO} rewards.0.quantization=nf4"),
    "ppo-vl": Case(
        "qwen2.5-vl-7b", "qwen2.5-72b", "v6e:2x4", f"{PPO} rewards.0.quantization=int8 data.max_image_pixels=589824"
    ),
    "xpo-14b": Case("qwen2.5-14b", "qwen2.5-72b", "v5e:2x4", XPO),
    "xpo-72b": Case("qwen2.5-72b", "qwen2.5-72b", "v6e:2x4", XPO),
    "held-out": Case("mistral-7b", "qwen2.5-7b", "v6e:2x2", f"{PPO} algorithm.critic=separate"),
    "offloaded": Case("qwen2.5-7b", "qwen2.5-72b", "v6e:2x4", f"{PPO} model.lora=null {OFFLOAD}"),
    "small": Case("qwen2.5-0.5b", None, "v5e:2x2", "model.lora.targets=v_proj model.quantization=nf4 mesh.fsdp=4"),
    "256k": Case("qwen2.5-7b", None, "v5p:2x2x2", LONG, gpu="h100"),
    "qwen3-moe": Case("qwen3-30b-a3b", None, "v5p:2x2x2", gpu="h100"),
    "qwen3.5": Case("qwen3.5-9b", None, "v5p:2x2x1", gpu="h100"),
    "qwen3-vl": Case("qwen3-vl-8b", None, "v5p:2x2x1", gpu="h100"),
}


def plan_of(name: str, folder: Path, target: str | None) -> Plan:
    case, is_cpu = CASES[name], target == "cpu"
    kind, _, sides = case.topology.partition(":")
    kind = f"cpu-{CPU_GIB}gb" if is_cpu else case.gpu if case.gpu and target == "cuda" else kind
    settings = [f"model.path={write_shape(folder, case.policy)}", f"model.dtype={'float32' if is_cpu else 'bfloat16'}"]
    settings += case.settings.split()
    reward = {"model": write_shape(folder, case.reward, True)} if case.reward else {"builtin": "length", "tokens": 1}
    job = {"data": {"train": "unread"}, "rewards": [reward], "output_dir": "unused"}
    config = build_config("case", job, settings) if case.settings else load_config(RECIPES / f"{name}.yaml", settings)
    return Plan.of(config, read_devices(f"{np.prod(list(map(int, sides.split('x'))))}x{kind}"))


def prompts_of(plan: Plan, length: int) -> list[tuple[Ints, PromptImages]]:
    """No two share a token, and each has the largest image if it has room for one."""
    rows, tile, vision = plan.setup.config.train.batch_size, plan.sizes.tile, plan.setup.policy.base.vision
    prompts = np.random.default_rng(0).integers(10_000, size=(rows, length), dtype=np.int32)
    if not (vision and tile and np.prod(tile) < length):
        return [(ids, PromptImages()) for ids in prompts]
    pixels = [np.zeros((*(side * vision.patch * vision.merge for side in tile), 3), np.float32)]
    prompts[:, 1 : 1 + np.prod(tile)] = vision.token_ids[0]
    return [(ids, PromptImages((SizedImage(str(n), "", (tile,), lambda: pixels),))) for n, ids in enumerate(prompts)]


def batch_of(plan: Plan, prompt_tokens: int, new_tokens: int) -> Batch:
    """No completion ends early."""
    algorithm, draws = plan.setup.config.algorithm, np.random.default_rng(1)
    shape = algorithm.sequences_per_row, new_tokens
    groups = (
        [TokenSequence.of(ids, completion, images) for completion in draws.integers(10_000, size=shape)]
        for ids, images in prompts_of(plan, prompt_tokens)
    )
    return Batch.of(groups, algorithm.couples_groups)


def take_first_burst(engine: Any, requests: list[Request]) -> None:
    with EngineSampler(engine, str).session() as session:
        for request in requests:
            session.submit(request)
        session.step()


def take_largest_step(plan: Plan, engine: Any, programs: Programs) -> None:
    """Runs each phase at the length at which the plan expects it to need most."""
    algorithm, (prompt_tokens, new_tokens, _), held = plan.setup.config.algorithm, plan.sizes, programs.held
    lengths = {phase.name: phase.length for phase in plan.estimate().phases}

    def call(label: str, method: Any, *arguments: Any) -> None:
        programs.label, programs.held = label, list(held)
        method(*arguments)

    def batch_for(phase: str) -> Batch:
        share = new_tokens / (prompt_tokens + new_tokens) if algorithm.name == "grpo" else 1 / 8  # a group needs most
        completion = min(new_tokens or prompt_tokens, int(share * lengths[phase]))
        return batch_of(plan, lengths[phase] + 1 - completion, completion)

    batch = batch_for("update")
    if algorithm.is_online:
        prompts, key = prompts_of(plan, prompt_tokens), RandomKey(0, "", 0, 0)
        specs = engine.budget.footprint.specs
        for roles in dict.fromkeys(tuple(specs.batched_with(role)) for role in algorithm.sampled_roles):
            asked = [role for role in algorithm.sampled_roles if role in roles]
            requests = [Request(role, ids, key, new_tokens, (0,), images) for ids, images in prompts for role in asked]
            call(asked[0], take_first_burst, engine, requests)
        for role in (REFERENCE, POLICY) if algorithm.name == "ppo" else (REFERENCE,):
            call(role, engine.forward, role, batch_for("forward"))
    if "rewards.0" in lengths:
        texts = np.random.default_rng(0).integers(10_000, size=(len(batch), lengths["rewards.0"] + 1))
        call("reward", engine.forward, "rewards.0", Batch.of([TokenSequence.of(ids[:-1], ids[-1:])] for ids in texts))

    loss, per_token, per_sequence = {
        "ppo": (LossVariant(ppo.ppo_loss, clipped), ("old_logprobs", "old_values", "advantages", "returns"), ()),
        "xpo": (LossVariant(xpo.xpo_loss, "sigmoid"), ("reference_logprobs",), ("wins",)),
        "grpo": (
            LossVariant(grpo.grpo_loss, (clipped, getattr(algorithm, "ratio", None))),
            ("old_logprobs", "reference_logprobs", "advantages", "counts"),
            ("weight", "inverse_length"),
        ),
        "sft": (sft.sft_loss, (), ()),
    }[algorithm.name]
    scalars = "clip_range", "clip_range_high", "value_clip_range", "value_weight", "alpha", "beta", "mean_length"
    objective = Objective(
        batch,
        loss,
        dict.fromkeys(per_token, np.zeros(batch.loss_offsets[-1])),
        dict.fromkeys(per_sequence, np.zeros(len(batch))),
        dict.fromkeys((*scalars, "kl_correction", "divisor"), 1.0),
    )
    call(POLICY, engine.update, objective, 0.0)


def compile_for(name: str, plan: Plan) -> bool:
    topology, is_tpu, programs = CASES[name].topology, plan.devices.platform == "tpu", Programs(None)
    found = topologies.get_topology_desc(topology, "tpu").devices if is_tpu else jax.devices()[: plan.devices.number]
    with engine_on(found, plan.devices.capacity, plan.setup, programs) as engine:
        take_largest_step(plan, engine, programs)
    estimate, peak = plan.estimate(), max(programs.peaks.values())
    held = sum(estimate.budget.footprint.held_by_role.values())  # a compiler does not count a CPU's libraries
    for phase in estimate.phases:
        print(f"  planned  {phase.name:10}{phase.work:36}{(held + phase.bytes) / GIB:6.2f} GiB", file=sys.stderr)
    print(f"  held {held / GIB:.2f} GiB", file=sys.stderr)
    mesh, planned = " x ".join(map(str, engine.layout.mesh.shape.values())), held + estimate.largest.bytes
    figures = " | ".join(f"{x:.2f}" for x in (peak / GIB, planned / GIB, planned / peak, programs.largest_gather / 1e9))
    print(f"| {name} | {topology if is_tpu else 'cpu'} | {mesh} | {figures} |", flush=True)
    table = max(role.network.arch.hidden_size * role.network.arch.vocabulary for role in engine.roles.values())
    is_fused = not is_tpu or any("tpu_custom_call" in text for text in programs.texts.values())
    return is_fused and peak <= planned <= MOST_ABOVE * peak and programs.largest_gather <= table


def lower_for(target: str, name: str, plan: Plan) -> bool:
    """On simulated devices. Only the checks of cuDNN's version and of the GPU's generation need real ones."""
    programs, cudnn = Programs(target), "jax._src.cudnn.fused_attention_stablehlo"
    platform, kernel = ("gpu", "__cudnn$fmha") if target == "cuda" else ("tpu", "tpu_custom_call")
    with (
        mock.patch.object(Layout, "platform", platform),
        mock.patch(f"{cudnn}.check_cudnn_version", lambda: 91_000),
        mock.patch(f"{cudnn}.check_compute_capability", lambda least: float(least) <= 9),
        mock.patch.object(kernels, "largest_cudnn_head", lambda: 256),
        engine_on(jax.devices()[: plan.devices.number], plan.devices.capacity, plan.setup, programs) as engine,
    ):
        take_largest_step(plan, engine, programs)
    fused, estimate = sum(kernel in text for text in programs.texts.values()), plan.estimate()
    print(
        f"{name}: {len(programs.texts)} programs lower for {target.upper()}, {fused} of them with fused attention. "
        f"The plan's peak is {estimate.peak / GIB:.1f} GiB on {plan.devices.number} x {plan.devices.name}.",
        flush=True,
    )
    print(f"  {', '.join(programs.texts)}", file=sys.stderr)
    return fused > 0 and estimate.fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)} (default: all)")
    targets = parser.add_mutually_exclusive_group()
    for target in ("cuda", "tpu", "cpu"):
        targets.add_argument(f"--{target}", dest="target", action="store_const", const=target)
    arguments = parser.parse_args()
    check = partial(lower_for, arguments.target) if arguments.target in ("cuda", "tpu") else compile_for
    if check is compile_for:
        print("| Case | Topology | Mesh | Compiled, GiB | Planned, GiB | Ratio | Largest gather, billion values |")
    with tempfile.TemporaryDirectory() as folder:
        failed = [name for name in arguments.cases if not check(name, plan_of(name, Path(folder), arguments.target))]
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
