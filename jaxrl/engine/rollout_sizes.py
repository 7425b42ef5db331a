"""The slots, pages and shapes of decoding on one shard. They follow from the config, and not from a step's lengths."""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.config.data import AUTO_TOKENS
from jaxrl.config.roles import POLICY
from jaxrl.engine.chunks import Chunking, chunking
from jaxrl.engine.delta_decoding import recent_shapes, state_shapes
from jaxrl.engine.footprint import Cost, Footprint
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import Network
from jaxrl.formats.training_state import TORCH
from jaxrl.models.listed import ListedArchitecture

COPY_SHARE = 0.5  # of the room, for a copy of the weights that decodes faster
IMAGE_TOKENS = 4096  # in a prompt, before the cache takes another size
TYPICAL_TOKENS = (
    512  # that a slot holds at one time. An accelerator reckons with a quarter of the limit, if that is more
)
TURN_TOKENS = 128  # that each later turn of an episode adds to those
SLOTS_PER_SPARE_STATE, SPARE_STATES = 8, 4  # for the prompts that later requests may go on from
LARGEST_BLOCK = 16  # the members of a group that read their prompt together


class Tuning(NamedTuple):
    """The sizes that suit a kind of device. RolloutSizes says what each is."""

    most_slots: int
    slot_divisors: tuple[int, ...]
    page_size: int
    burst: int
    prefill: int
    prefill_block: int
    chunk: int


# By whether it is a CPU, and whether the engine compiles. torch pays for each call, so it takes more in one.
TUNINGS = {
    (True, True): Tuning(128, (2, 4), page_size=32, burst=16, prefill=128, prefill_block=16, chunk=32),
    (True, False): Tuning(128, (), page_size=32, burst=16, prefill=512, prefill_block=16, chunk=256),
    (False, True): Tuning(512, (4, 16), page_size=64, burst=32, prefill=1024, prefill_block=64, chunk=512),
    (False, False): Tuning(512, (4, 16), page_size=64, burst=32, prefill=1024, prefill_block=64, chunk=2048),
}
DELTA_BURST = 16  # at most, with delta layers, whose every step reads what the earlier ones noted
UNPAGED_BURST = 256  # such a model reads its sequences again in each


@dataclass(frozen=True)
class RolloutSizes:
    slots: int
    pages: int  # with page 0, which is padding's
    page_size: int
    burst: int  # the most steps in one
    group: int  # the slots that read a prompt together
    prefill: int  # the tokens in one call. A longer two-way run goes whole
    prefill_block: int
    chunk: int  # the pages that attention fetches at a time for single queries
    smaller_slots: tuple[int, ...]  # the other sizes of a burst, where shapes are static
    is_compiled: bool
    is_static: bool  # whether each new shape costs a compilation or a graph's capture
    is_paged: bool  # false for a model that keeps its own cache, and reads its sequences anew in each burst
    episodes: int  # that the cache is likely to hold, in a turn or between two. It is 0 where it keeps none
    states: int  # the rows for recurrent states, with row 0, which is that of no tokens. It is 0 with no delta layers
    states_at_once: int  # that are brought up to date together, after a burst
    chunking: Chunking  # of a prefill through delta layers

    @classmethod
    def of(cls, budget: Budget, network: Network, longest: int = 0) -> "RolloutSizes":
        """The sizes for sequences within the config's limits, or of `longest` tokens if that is more."""
        config, footprint = budget.config, budget.footprint
        is_cpu, is_compiled = footprint.platform == "cpu", footprint.backend != TORCH
        is_paged, tuning = not isinstance(network.arch, ListedArchitecture), TUNINGS[is_cpu, is_compiled]
        limit = expected_tokens(config, "max_prompt_tokens", network) + config.rollout.max_new_tokens
        page_bytes = max(tuning.page_size * footprint.cache_bytes(network), 1)
        keeps_turns = config.rollout.has_episodes and is_paged
        later_turns = (config.rollout.max_turns - 1) * keeps_turns
        # In each turn, the prompt's last page may be part full, and so may the completion's.
        per_sequence = math.ceil((limit if longest <= limit else bucket(longest)) / tuning.page_size)
        per_sequence += 2 + 2 * later_turns
        tokens = TYPICAL_TOKENS + min(TURN_TOKENS * later_turns, config.rollout.max_new_tokens)
        typical = max(tokens // tuning.page_size + 2 * later_turns, 0 if is_cpu else per_sequence // 4)
        typical = min(per_sequence, typical) if is_paged else per_sequence

        prefill, chunk, room = tuning.prefill, tuning.chunk, budget.rollout_room(network)
        cost_of = partial(footprint.rollout, network, longest=limit, copy=decoding_copy(budget, network))
        while chunk > 8 and cost_of(prefill, chunk * tuning.page_size).fixed - cost_of(0, 0).fixed > room / 4:
            prefill, chunk = max(prefill // 2, 64), chunk // 2
        cost, patches = cost_of(prefill, chunk * tuning.page_size), budget.patches_at_once
        burst = min(tuning.burst, DELTA_BURST) if network.arch.delta else tuning.burst
        state, states_at_once = state_bytes(footprint, network), 1 if is_cpu else 4
        room, in_burst = room - cost.fixed, _burst_cost(footprint, network, burst, states_at_once)
        room -= in_burst.fixed + (1 + SPARE_STATES) * state
        each = cost.each + in_burst.each + (1 + 1 / SLOTS_PER_SPARE_STATE) * state
        if network.arch.vision:  # requests that come later are encoded beside the cache
            room -= footprint.vision_encoder(network, patches, patches, is_trained=False)

        roles = _sampled_roles(budget)
        needed = math.ceil(config.train.batch_size * len(roles) / budget.row_shards) or sys.maxsize
        fitting = max(min(int(room // (each + typical * page_bytes)), tuning.most_slots, needed), 1)
        slots = fitting if config.rollout.batch_size == "auto" else min(config.rollout.batch_size, needed)
        # An episode that waits for a tool has no slot, but keeps its pages.
        held = max(slots, min(needed, 2 * tuning.most_slots)) if keeps_turns else slots
        if state:  # and its state, as far as there is room for both
            spare = room - slots * (each + typical * page_bytes)
            held = min(held, slots + max(int(spare // (state + typical * page_bytes)), 0))
        # A CPU takes long to clear memory, so there a high limit gets no larger cache.
        wanted = min(held * per_sequence, max(held, fitting) * typical if is_cpu else sys.maxsize)
        left = room - slots * each - (held - slots) * state
        pages = max(min(wanted, int(left // page_bytes)), per_sequence if is_paged else wanted)

        has_whole_weights = footprint.shards == 1 or decoding_copy(budget, network) > 0  # a graph holds no collective
        is_replayed = not is_cpu and has_whole_weights and is_paged
        return cls(
            slots=slots,
            pages=1 + pages,
            page_size=tuning.page_size,
            burst=burst if is_paged else UNPAGED_BURST,
            group=min(max(Counter(roles).values(), default=1), slots, LARGEST_BLOCK),
            prefill=prefill,
            prefill_block=tuning.prefill_block,
            chunk=chunk,
            smaller_slots=tuple(slots // divisor for divisor in tuning.slot_divisors if slots // divisor >= 8),
            is_compiled=is_compiled,
            is_static=is_compiled or is_replayed,
            is_paged=is_paged,
            episodes=max(min(pages // typical, held if state else pages), 1) * keeps_turns,
            states=(1 + held + slots // SLOTS_PER_SPARE_STATE + SPARE_STATES) * bool(state),
            states_at_once=states_at_once,
            chunking=chunking(footprint.platform, footprint.backend),
        )

    def holds(self, tokens: int) -> bool:
        """Whether a sequence of that length fits if it is alone."""
        return math.ceil(tokens / self.page_size) + 2 < self.pages

    def slots_for(self, running: int) -> int:
        """The slots of a burst, where the fullest shard has that many requests."""
        return min(x for x in (self.slots, *self.smaller_slots) if x >= running) if self.is_static else running

    @property
    def shared_blocks(self) -> int:
        """The most blocks of slots that read a prompt together. Groups thin out, so there is room for twice as many."""
        return 2 * math.ceil(self.slots / self.group)

    def prefill_for(self, tokens: int) -> int:
        return bucket(tokens, smallest=self.prefill) if self.is_compiled else tokens

    def prefill_blocks(self, tokens: int) -> int:
        """The most blocks that a prefill of that many tokens has. Each sequence's last one is part full."""
        return 2 * math.ceil(tokens / self.prefill_block)

    def table_shape(self, reads: int, block_size: int, tokens: int) -> tuple[int, int]:
        """The chunks of a table with that many reads, and the reads in each."""
        most = self.chunk if block_size == 1 else max(self.chunk // 4, 1)
        if self.is_compiled:  # chunks of padding are skipped, so there is room for any table that is likely
            most = min(most, 8 * tokens if block_size == 1 else max(tokens // 2, 8))  # or it would be mostly padding
            return bucket(math.ceil(max(reads, 4 * self.pages) / most), smallest=1), most
        reads = bucket(reads, 2, smallest=64) if self.is_static else reads
        return (chunks := math.ceil(reads / most)), math.ceil(reads / chunks)

    def bytes(self, budget: Budget, network: Network, longest: int) -> float:
        """The memory that a rollout adds."""
        footprint, copy = budget.footprint, decoding_copy(budget, network)
        cost = footprint.rollout(network, self.prefill, self.chunk * self.page_size, longest, copy)
        pages = self.pages * self.page_size * footprint.cache_bytes(network)
        in_burst = _burst_cost(footprint, network, self.burst, self.states_at_once)
        return cost.of(self.slots) + pages + self.states * state_bytes(footprint, network) + in_burst.of(self.slots)


def state_bytes(footprint: Footprint, network: Network) -> float:
    """The bytes on one device of a sequence's recurrent state, in all delta layers."""
    if not (delta := network.arch.delta):
        return 0
    return 4 * sum(map(math.prod, state_shapes(delta, len(delta.layers)))) / delta.head_shards(footprint.mesh["tensor"])


def _burst_cost(footprint: Footprint, network: Network, steps: int, states_at_once: int) -> Cost:
    """The copies of the states that are being brought up to date, and for each slot what delta layers note."""
    if not (delta := network.arch.delta):
        return Cost(0, 0)
    noted = 4 * sum(map(math.prod, recent_shapes(delta, steps, 1))) / delta.head_shards(footprint.mesh["tensor"])
    return Cost(3 * states_at_once * state_bytes(footprint, network), noted)


def decoding_copy(budget: Budget, network: Network) -> float:
    """The bytes of a copy of the weights that decodes faster, or 0 where none is made."""
    needed = budget.footprint.decoding_copy(network)
    return needed if needed <= COPY_SHARE * budget.rollout_room(network) else 0


def _sampled_roles(budget: Budget) -> tuple[str, ...]:
    """The role that writes each completion of a prompt, or none where rows are not sampled in batches."""
    roles, samples = budget.config.algorithm.sampled_roles, budget.config.eval.samples
    # An evaluation keeps a run's shapes where those will do, and so rounds as the run did.
    return {"train": roles, "evaluate": max(roles, (POLICY,) * samples, key=len)}.get(budget.task, ())


def expected_tokens(config: Config, key: str, network: Network) -> int:
    """data.max_prompt_tokens or data.max_tokens, as far as the config tells. `auto` leaves room for images."""
    limit = getattr(config.data, key)
    return AUTO_TOKENS[key] + IMAGE_TOKENS * bool(network.arch.vision) if limit == "auto" else limit
