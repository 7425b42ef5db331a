"""Memory on one device by phase, for the longest rows that a job can meet."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.engine import POLICY, REFERENCE
from jaxrl.planning.memory import Budget
from jaxrl.planning.packing import bucket
from jaxrl.planning.tiles import Grid, tile_batches

ANSWERS = {"sft": 1, "ppo": 1}  # for each row, where there is no group_size. The others have a pair


class Limits(NamedTuple):
    prompt: int  # tokens, with the pictures'. Where the answers are in the data, all of a row's
    answer: int = 0
    tile: Grid | None = None  # the largest


class Phase(NamedTuple):
    name: str
    work: str
    bytes: float


@dataclass(frozen=True)
class Estimate:
    budget: Budget
    phases: list[Phase]

    @property
    def largest(self) -> Phase:
        return max(self.phases, key=lambda phase: phase.bytes)

    @property
    def peak(self) -> float:
        return self.budget.footprint.held + self.largest.bytes

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget.capacity


def estimate(budget: Budget, limits: Limits) -> Estimate:
    config, footprint, cast = budget.config, budget.footprint, budget.footprint.cast
    samples = getattr(config.algorithm, "group_size", ANSWERS.get(config.algorithm.name, 2))
    longest, phases = limits.prompt + limits.answer, []
    length = bucket(longest - 1, budget.fineness.lengths)

    def on_a_device(rows: int, most: int) -> int:
        """They are dealt evenly into as few turns as will hold them."""
        return math.ceil(rows / (budget.row_shards * math.ceil(rows / (budget.row_shards * most))))

    if config.is_online:
        network, slots = cast.roles[POLICY].network, budget.prompt_sizes(limits.prompt)[1]
        own = config.train.batch_size * (1 if config.algorithm.name == "xpo" else samples)
        rows = on_a_device(own, budget.rollout_batch(network, slots, limits.answer))
        cost = footprint.rollout(network, slots, limits.answer, budget.decoding_copy(network))
        phases.append(Phase("rollout", _rows(rows, "answer"), cost.of(rows)))
    for role in (role for role in cast.roles if role.startswith("rewards")):
        rows = on_a_device(config.train.batch_size * samples, budget.split(role, longest, 1)[0])
        cost = footprint.forward(cast.sizing(role), bucket(longest, budget.fineness.lengths))
        phases.append(Phase(role, _rows(rows, "text"), cost.of(rows)))

    (size, remat), networks = budget.split(POLICY, longest - 1, samples), cast.sizing(POLICY)
    if REFERENCE in cast.roles:
        rows = on_a_device(config.train.batch_size, size)
        phases.append(Phase("forward", _rows(rows, "row"), footprint.forward(networks, length).of(rows * samples)))
    rows = on_a_device(math.ceil(config.train.batch_size / getattr(config.algorithm, "minibatches", 1)), size)
    cost = footprint.update(networks, length, remat)
    phases.append(Phase("update", _rows(rows, "row") + ", with remat" * remat, cost.of(rows * samples)))

    if limits.tile and (vision := networks[0].arch.vision):
        _, (tiles, patches) = next(tile_batches(vision, [limits.tile], 1, budget.patches_at_once, budget.tile_sizes))
        needed = footprint.tower(networks[0], tiles * patches, patches, cast.trains_tower(POLICY))
        phases.append(Phase("pictures", _rows(tiles, "tile"), needed))
    return Estimate(budget, phases)


def _rows(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} at once"
