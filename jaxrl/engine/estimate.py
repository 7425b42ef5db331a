"""Memory on one device by phase, for the longest rows that a job can meet."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import bucket
from jaxrl.engine.tiles import Grid, tile_batches

ANSWERS = {"sft": 1, "ppo": 1}  # for each row, where there is no group_size. The others have a pair


class Limits(NamedTuple):
    prompt: int  # tokens, with the images'. Where the answers are in the data, all of a row's
    answer: int = 0
    tile: Grid | None = None  # the largest


class Phase(NamedTuple):
    name: str
    work: str
    bytes: float
    length: int = 0  # of a pass's sequences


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
    config, footprint, specs = budget.config, budget.footprint, budget.footprint.specs
    samples = getattr(config.algorithm, "group_size", ANSWERS.get(config.algorithm.name, 2))
    longest, phases = limits.prompt + limits.answer, []

    def on_a_device(rows: int, most: int) -> int:
        """They are dealt evenly into as few turns as will hold them."""
        return math.ceil(rows / (budget.row_shards * math.ceil(rows / (budget.row_shards * most))))

    if config.is_online:
        network, slots = specs.roles[POLICY].network, budget.prompt_sizes(limits.prompt)[1]
        own = config.train.batch_size * (1 if config.algorithm.name == "xpo" else samples)
        rows = on_a_device(own, budget.rollout_batch(network, slots, limits.answer))
        cost = footprint.rollout(network, slots, limits.answer, budget.decoding_copy(network))
        phases.append(Phase("rollout", _rows(rows, "answer"), cost.of(rows)))

    def worst_pass(name: str, role: str, rows: int, samples: int, longest: int) -> Phase:
        """Shorter rows go in larger numbers, and may add up to more."""
        networks, fineness, candidates = specs.sizing(role), budget.fineness, []
        for own in {longest, *(min(2**power, longest) for power in range(4, longest.bit_length()))}:
            (size, remat), length = budget.split(role, own, samples), bucket(own, fineness.lengths)
            count = on_a_device(rows, size)
            tokens = min(bucket(count * samples * own, fineness.tokens, smallest=64), count * samples * length)
            cost = (
                footprint.update(networks, length, remat) if name == "update" else footprint.forward(networks, length)
            )
            work = f"{count * samples} x {own:,} tokens" + ", with remat" * (remat and name == "update")
            candidates.append(Phase(name, work, cost.of(tokens), own))
        return max(candidates, key=lambda phase: (phase.bytes, phase.length))

    rows, networks = config.train.batch_size, specs.sizing(POLICY)
    phases += [worst_pass(role, role, rows * samples, 1, longest) for role in specs.roles if role.startswith("rewards")]
    if REFERENCE in specs.roles:
        phases.append(worst_pass("forward", POLICY, rows, samples, longest - 1))
    rows = math.ceil(rows / getattr(config.algorithm, "minibatches", 1))
    phases.append(worst_pass("update", POLICY, rows, samples, longest - 1))

    if limits.tile and (vision := networks[0].arch.vision):
        _, (tiles, patches) = next(tile_batches(vision, [limits.tile], 1, budget.patches_at_once, budget.tile_sizes))
        needed = footprint.tower(networks[0], tiles * patches, patches, specs.trains_vision_encoder(POLICY))
        phases.append(Phase("images", _rows(tiles, "tile"), needed))
    return Estimate(budget, phases)


def _rows(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} at once"
