"""The slots, pages and shapes of decoding on one shard. They follow from the config, and not from a step's lengths."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial

from jaxrl.config.data import AUTO_TOKENS
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import Network
from jaxrl.formats.training_state import TORCH
from jaxrl.models.architecture import ListedArchitecture

COPY_SHARE = 0.5  # of the room, for a copy of the weights that decodes faster
IMAGE_TOKENS = 4096  # in a prompt, before the cache takes another size
TYPICAL_TOKENS = 512  # that a slot holds at one time
LARGEST_BLOCK = 16  # the members of a group that read their prompt together


@dataclass(frozen=True)
class RolloutSizes:
    slots: int
    pages: int  # with page 0, which is padding's
    page_size: int
    burst: int  # the most steps in one
    group: int  # the slots that read a prompt together
    prefill: int  # the tokens in one call. A longer two-way prefix goes whole
    prefill_block: int
    chunk: int  # the pages that attention fetches at a time for single queries
    smaller_slots: tuple[int, ...]  # the other sizes of a burst, where shapes are static
    is_compiled: bool
    is_static: bool  # whether each new shape costs a compilation or a graph's capture
    is_paged: bool  # false for a model that keeps its own cache, and reads its sequences anew in each burst

    @classmethod
    def of(cls, budget: Budget, network: Network, longest: int = 0) -> "RolloutSizes":
        """The sizes for sequences within the config's limits, or of `longest` tokens if that is more."""
        config, footprint = budget.config, budget.footprint
        is_cpu, is_compiled = footprint.platform == "cpu", footprint.backend != TORCH
        is_paged, page_size = not isinstance(network.arch, ListedArchitecture), 32 if is_cpu else 64
        prompt = config.data.max_prompt_tokens
        prompt = (
            AUTO_TOKENS["max_prompt_tokens"] + IMAGE_TOKENS * bool(network.arch.vision) if prompt == "auto" else prompt
        )
        limit = prompt + config.rollout.max_new_tokens
        # A prompt's last page may be part full, and so may a completion's.
        per_sequence = math.ceil((limit if longest <= limit else bucket(longest)) / page_size) + 2
        typical = min(per_sequence, TYPICAL_TOKENS // page_size) if is_paged else per_sequence

        prefill = (128 if is_compiled else 512) if is_cpu else 1024
        chunk = (32 if is_compiled else 256) if is_cpu else 512 if is_compiled else 2048
        page_bytes = page_size * footprint.cache_bytes(network)
        cost_of = partial(footprint.rollout, network, longest=limit, copy=decoding_copy(budget, network))
        while chunk > 8 and cost_of(prefill, chunk * page_size).fixed - cost_of(0, 0).fixed > budget.room / 4:
            prefill, chunk = max(prefill // 2, 64), chunk // 2
        cost = cost_of(prefill, chunk * page_size)
        room = budget.room - cost.fixed
        slots = config.rollout.batch_size
        if slots == "auto":
            slots = max(min(int(room // (cost.each + typical * page_bytes)), 128 if is_cpu else 512), 1)
        if footprint.specs.trained:
            sequences = config.train.batch_size * len(config.algorithm.sampled_roles)
            slots = min(slots, max(math.ceil(sequences / budget.row_shards), 1))
        # A CPU takes long to clear memory, so there a high limit gets no larger cache.
        wanted = slots * (typical if is_cpu else per_sequence)
        pages = max(min(wanted, int((room - slots * cost.each) // page_bytes)), per_sequence if is_paged else wanted)

        group = max(Counter(config.algorithm.sampled_roles).values(), default=1) if footprint.specs.trained else 1
        is_replayed = footprint.platform == "gpu" and footprint.shards == 1 and is_paged
        return cls(
            slots=slots,
            pages=1 + pages,
            page_size=page_size,
            burst=256 if not is_paged else 16 if is_cpu else 32,
            group=min(group, slots, LARGEST_BLOCK),
            prefill=prefill,
            prefill_block=16 if is_cpu else 64,
            chunk=chunk,
            smaller_slots=tuple(size for size in (slots // 2, slots // 4) if size >= 8)
            if is_cpu
            else tuple(size for size in (slots // 4, slots // 16) if size >= 8),
            is_compiled=is_compiled,
            is_static=is_compiled or is_replayed,
            is_paged=is_paged,
        )

    def holds(self, tokens: int) -> bool:
        """Whether a sequence of that length fits if it is alone."""
        return math.ceil(tokens / self.page_size) + 2 < self.pages

    def slots_for(self, running: int) -> int:
        """The slots of a burst, where the fullest shard has that many requests."""
        return min(x for x in (self.slots, *self.smaller_slots) if x >= running) if self.is_static else running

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
        reads = bucket(reads, 2) if self.is_static else reads
        return (chunks := math.ceil(reads / most)), math.ceil(reads / chunks)

    def bytes(self, budget: Budget, network: Network, longest: int) -> float:
        """The memory that a rollout adds."""
        footprint, copy = budget.footprint, decoding_copy(budget, network)
        cost = footprint.rollout(network, self.prefill, self.chunk * self.page_size, longest, copy)
        return cost.of(self.slots) + self.pages * self.page_size * footprint.cache_bytes(network)


def decoding_copy(budget: Budget, network: Network) -> float:
    """The bytes of a copy of the weights that decodes faster, or 0 where none is made."""
    needed = budget.footprint.decoding_copy(network)
    return needed if needed <= COPY_SHARE * budget.room else 0
