"""Chooses a job's mesh and what it offloads: the least of each with which its longest sequences fit."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxrl.config import MeshConfig, TrainConfig
from jaxrl.config.roles import POLICY
from jaxrl.engine.estimate import Estimate, Sizes, estimate
from jaxrl.engine.footprint import Footprint
from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.offloading import offloadable
from jaxrl.engine.roles import RoleSpecs, role_specs
from jaxrl.engine.rollout_sizes import expected_tokens
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH
from jaxrl.models.listed import ListedArchitecture

AXES = ("data", "fsdp", "sequence", "tensor")  # the last talk most
WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
SEQUENCE_GAIN = 0.02  # of the peak, which sharding sequences must save in a job that fits without it

Shape = dict[str, int]
Offload = tuple[str, ...]  # values of `train.offload`


class Splits(NamedTuple):
    """What a job's models ask of a mesh."""

    shards: float  # that one copy of the weights needs
    hidden_size: int
    splits_unevenly: bool = False  # whether the engine's shards of a weight may differ in size


def choose_budget(setup: Setup, hardware: Hardware, dtype: DTypeLike) -> Budget:
    """The budget with which the job fits, or else comes closest.

    It offloads only if no mesh will do, and then the fewest bytes that do as well as offloading everything.
    """
    config, specs = setup.config, role_specs(setup, np.dtype(dtype))
    whole = Footprint(specs, hardware.backend, hardware.platform, dict.fromkeys(AXES, 1))
    shards = sum(whole.held_by_role.values()) / (WEIGHT_SHARE * hardware.capacity)
    splits = Splits(shards, specs.hidden_size, splits_unevenly=hardware.backend == TORCH)
    whole = replace(whole, fused_attention=config.model.fused_attention, trains_entropy=config.algorithm.trains_entropy)
    shapes = list(meshes(_supported(setup, specs, hardware.backend), hardware.count, splits))
    offloads = _offloads(config.train, whole)

    def budgets(offload: Offload) -> list[Budget]:
        footprints = (replace(whole, mesh=shape, offload=offload) for shape in shapes)
        return [Budget(config, footprint, hardware.capacity, setup.task) for footprint in footprints]

    if len(shapes) == len(offloads) == 1 or setup.task not in ("train", "evaluate"):
        return budgets(offloads[0])[0]
    longest = _longest(setup, specs)
    if (least := _best(budgets(offloads[0]), longest)).fits or len(offloads) == 1:
        return least.budget
    if not (most := _best(budgets(offloads[-1]), longest)).fits:
        shapes = [dict(most.budget.footprint.mesh)]
    estimates = (_best(budgets(offload), longest) for offload in offloads)
    return next(needed.budget for needed in estimates if _is_as_good(needed, most))


def _is_as_good(needed: Estimate, best: Estimate) -> bool:
    if best.fits_with_margin:
        return needed.fits_with_margin and needed.budget.footprint.sequence <= best.budget.footprint.sequence
    return needed.fits or needed.peak <= best.peak + 1  # a byte more, for the rounding of sums


def _best(budgets: list[Budget], longest: Sizes) -> Estimate:
    """Of these meshes, the first on which the job fits with a margin, or else that on which it needs least."""
    first = [budget for budget in budgets if budget.footprint.sequence == budgets[0].footprint.sequence]
    estimates: list[Estimate] = []
    # Sequences are sharded for their own sake, and not to make up for a mesh.fsdp that is too small for the weights.
    has_room = first[-1].weight_bytes + first[-1].footprint.process_bytes < first[-1].capacity
    for budget in budgets if has_room else first:
        needed = estimate(budget, longest)
        if any(_shards_for_nothing(needed, earlier) for earlier in estimates):
            continue
        if needed.fits_with_margin:
            return needed
        estimates.append(needed)
    return min(estimates, key=lambda needed: needed.peak)


def _shards_for_nothing(needed: Estimate, other: Estimate) -> bool:
    shards_more = needed.budget.footprint.sequence > other.budget.footprint.sequence
    return shards_more and other.fits and needed.peak > (1 - SEQUENCE_GAIN) * other.peak


def meshes(config: MeshConfig, devices: int, splits: Splits) -> Iterator[Shape]:
    """The meshes that `auto` may take, from the least sharded. It shards weights further before it shards sequences."""
    given = {name: size for name, size in config if size != "auto"}
    yield from _with_sequence({"sequence": 1} | given, devices, splits)
    for size in () if "sequence" in given else _divisors(devices)[1:]:
        with suppress(InputError):  # the given sizes leave no room for it
            yield from _with_sequence(given | {"sequence": size}, devices, splits)


def _with_sequence(given: Shape, devices: int, splits: Splits) -> list[Shape]:
    free, remainder = divmod(devices, math.prod(given.values()))
    unset = [name for name in AXES if name not in given]
    if remainder or (not unset and free != 1):
        sizes = ", ".join(f"{name}={given.get(name, 'auto')}" for name in AXES)
        raise InputError(f"mesh: the sizes ({sizes}) must multiply to {devices}, the number of devices.")
    shape = dict.fromkeys(AXES, 1) | given
    if unset[:2] != ["data", "fsdp"]:
        shapes = [shape | dict.fromkeys(unset[:1], free)]
    else:
        shapes = [shape | {"data": free // size, "fsdp": size} for size in _divisors(free)]
    if not (even := [x for x in shapes if not _uneven_axis(x, splits)]):
        raise InputError(f"{_uneven_axis(shapes[0], splits)} the model's hidden size of {splits.hidden_size} evenly.")
    return [x for x in even if devices / x["data"] >= splits.shards] or even[-1:]


def _uneven_axis(shape: Shape, splits: Splits) -> str | None:
    sizes = {"mesh.sequence": shape["sequence"]}
    if not splits.splits_unevenly:
        sizes |= {f"mesh.{name}": shape[name] for name in ("fsdp", "tensor")}
        sizes["mesh.fsdp x mesh.sequence"] = shape["fsdp"] * shape["sequence"]
    uneven = (f"{key}: {size} shards cannot split" for key, size in sizes.items() if splits.hidden_size % size)
    return next(uneven, None)


def _supported(setup: Setup, specs: RoleSpecs, backend: str) -> MeshConfig:
    """The config's mesh, with 1 for each axis that the engine or a model lacks."""
    mesh, reasons = setup.config.mesh, {}
    if backend == TORCH:
        reasons["tensor"] = "the torch engine has no tensor parallelism. Use mesh.fsdp, or backend=jax"
    for role, spec in specs.roles.items():
        if isinstance(spec.network.arch, ListedArchitecture):
            model = setup.models.get(role, setup.policy)
            reasons["sequence"] = f"{model} runs through transformers' own attention, which reads whole sequences"
    for name, reason in reasons.items():
        if getattr(mesh, name) not in ("auto", 1):
            raise InputError(f"mesh.{name}: {reason}.")
    return mesh.model_copy(update=dict.fromkeys(reasons, 1))


def _offloads(train: TrainConfig, footprint: Footprint) -> list[Offload]:
    """What the job may offload, from the fewest bytes to the most. `auto` leaves a CPU alone, which is its own host."""
    names = offloadable(footprint.specs)
    if train.offload != "auto":
        return [tuple(name for name in names if name in train.offload)]
    if footprint.platform == "cpu":
        return [()]
    sizes = {name: sum(replace(footprint, offload=(name,)).on_host.values()) for name in names}
    choices = (choice for count in range(len(names) + 1) for choice in combinations(names, count))
    return sorted(choices, key=lambda choice: sum(sizes[name] for name in choice))


def _longest(setup: Setup, specs: RoleSpecs) -> Sizes:
    """The config's limits. The data has not been read, and other ranks never read it."""
    config, is_online = setup.config, setup.config.algorithm.is_online
    key = "max_prompt_tokens" if is_online else "max_tokens"
    return Sizes(expected_tokens(config, key, specs.roles[POLICY].network), config.rollout.max_new_tokens * is_online)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
