"""Memory on one device by phase, for the longest rows that a job can meet."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.balancing import PROMPTS_PER_PART, SIZE_STEP
from jaxrl.engine.memory import Budget
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.tiles import Grid, tile_batches

ROUNDING = 1.02  # a cache or a micro-batch that fills its room is rounded up to whole pages or blocks


class Sizes(NamedTuple):
    """The largest that a job's rows can be."""

    prompt: int  # tokens, with the images'. Where the completions are in the data, all of a row's
    completion: int = 0
    tile: Grid | None = None


class Phase(NamedTuple):
    name: str
    work: str
    bytes: float
    fetched: float  # those of its bytes that are offloaded between phases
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

    @property
    def fits_with_margin(self) -> bool:
        """Whether each phase leaves free what `auto` sizes leave, for the memory that is lost between blocks."""
        return all(x.bytes - x.fetched <= ROUNDING * self.budget.room_beside(x.fetched) for x in self.phases)


def estimate(budget: Budget, sizes: Sizes) -> Estimate:
    algorithm, rows, specs = budget.config.algorithm, budget.config.train.batch_size, budget.footprint.specs
    longest, group = sizes.prompt + sizes.completion, algorithm.sequences_per_row
    read = _with_all_contexts(budget, sizes)
    sharing = min(sizes.prompt + group * (read - sizes.prompt), PROMPTS_PER_PART * sizes.prompt) if group > 1 else 0
    decoded = () if budget.config.rollout.server else algorithm.sampled_roles
    rollouts = [_rollout(budget, role, sizes) for role in dict.fromkeys(decoded)]
    phases = [max(rollouts, key=lambda phase: phase.bytes)] if rollouts else []
    scorers = [role for role in specs.roles if role not in algorithm.roles]
    phases += [_pass(budget, role, role, rows * group, longest, sharing) for role in scorers]
    if REFERENCE in specs.roles or algorithm.needs_old_pass:
        phases.append(_pass(budget, "forward", POLICY, rows * group, read - 1, sharing))
    apart = [x for x in algorithm.frozen_roles if x in specs.roles and specs.sizing(x) != specs.sizing(POLICY)]
    phases += [_pass(budget, role, role, rows * group, read - 1, sharing) for role in apart]
    phases.append(
        _pass(budget, "update", POLICY, math.ceil(rows / algorithm.updates_per_epoch) * group, read - 1, sharing)
    )

    seeing = [role for role in (POLICY, *apart) if specs.roles[role].network.arch.vision]
    if sizes.tile and seeing:
        phases.append(max((_images(budget, role, sizes.tile) for role in seeing), key=lambda phase: phase.bytes))
    return Estimate(budget, phases)


def _images(budget: Budget, role: str, tile: Grid) -> Phase:
    footprint, specs = budget.footprint, budget.footprint.specs
    network, is_trained = specs.roles[role].network, specs.trains_vision_encoder(role)
    assert network.arch.vision
    _, (tiles, patches) = next(tile_batches(network.arch.vision, [tile], 1, budget.patches_at_once))
    needed = footprint.vision_encoder(network, tiles * patches, patches, is_trained)
    fetched = footprint.fetched_for(specs.behind(role), is_update=is_trained)
    return Phase("images", _at_once(tiles, "tile"), needed + fetched, fetched)


def _with_all_contexts(budget: Budget, sizes: Sizes) -> int:
    """The tokens of the longest sequence. A rewritten turn counts twice, and a padded context has a row of its own."""
    rollout, longest = budget.config.rollout, sizes.prompt + sizes.completion
    if not (rollout.has_episodes and rollout.history == "rerender"):
        return longest
    return longest + sizes.completion if budget.packs(POLICY) else rollout.max_turns * longest


def _rollout(budget: Budget, role: str, sizes: Sizes) -> Phase:
    specs = budget.footprint.specs
    # Roles that decode in one batch do so at the sizes of the first.
    network = specs.roles[specs.batched_with(role)[0]].network
    longest = sizes.prompt + max(sizes.completion, budget.config.eval.max_new_tokens or 0)
    rollout = RolloutSizes.of(budget, network, longest)
    work = f"{rollout.slots} slot{'s' * (rollout.slots > 1)}, {(rollout.pages - 1) * rollout.page_size:,} tokens cached"
    fetched = budget.footprint.fetched_for([role])
    return Phase("rollout", work, rollout.bytes(budget, network, longest) + fetched, fetched)


def _pass(budget: Budget, name: str, role: str, sequences: int, longest: int, sharing: int = 0) -> Phase:
    """The largest micro-batch of a pass. Shorter sequences may need no remat, and so more memory."""
    footprint, algorithm, candidates = budget.footprint, budget.config.algorithm, []
    networks, unit = footprint.specs.sizing(role), algorithm.coupled_sequences if role in algorithm.roles else 1
    is_update, specs, forward = name == "update", footprint.specs, footprint.forward(networks)
    readers = [role] if is_update else specs.sized_like(role)
    fetched = max(footprint.fetched_for(specs.behind(reader), is_update) for reader in readers)
    for length in {longest, *(min(2**power, longest) for power in range(4, longest.bit_length()))}:
        limits = budget.limits(role, unit * length, sharing)
        rows = min(unit * math.ceil(sequences / unit / budget.pass_shards), limits.rows)
        # A micro-batch that ends at its limit of rows, or keeps a group together, is rounded up to a size.
        whole = rows * length if rows == limits.rows else sharing
        largest = max(unit * length, min(whole, rows * length, limits.tokens))
        tokens = SIZE_STEP * math.ceil(limits.size_for(rows * length, largest) / SIZE_STEP)
        cost = budget.pass_cost(role, limits.remat) if is_update else forward
        work = f"{tokens:,} tokens at once" + ", with remat" * (limits.remat and is_update)
        candidates.append(Phase(name, work, cost.of(tokens) + fetched, fetched, length))
    return max(candidates, key=lambda phase: (phase.bytes, phase.length))


def _at_once(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} at once"
