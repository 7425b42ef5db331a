"""From the scheduler's requests and their pages to the arrays of a prefill or a burst."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Ints
from jaxrl.engine.chunks import Chunk, Chunks, scheduled
from jaxrl.engine.decoding import Burst, Reads, Tokens
from jaxrl.engine.packing import bucket
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.randomness import Uniforms
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sequences import PromptImages
from jaxrl.models.architecture import Architecture
from jaxrl.rollout.pages import Span
from jaxrl.rollout.request_state import RequestState

Block = tuple[Sequence[int], Sequence[Span]]  # the indices of some tokens, and the pages that they all read


class Piece(NamedTuple):
    """Consecutive tokens of one sequence."""

    state: RequestState
    cached: int  # its tokens before this have their keys and values already, and are read only for the delta layers
    start: int
    end: int
    source: int = 0  # the rows of the recurrent states before and after the tokens
    target: int = 0


def prefills_of(
    role: str, admitted: Sequence[Sequence[Piece]], arch: Architecture, sizes: RolloutSizes
) -> Iterator[tuple[Tokens, list[PromptImages]]]:
    """The calls that compute what each shard's new requests of that role lack, each with the images that it reads."""
    calls = (_split([x for x in newcomers if x.state.request.role == role], sizes) for newcomers in admitted)
    for shards in zip_longest(*calls, fillvalue=()):
        images = [piece.state.request.prompt_images for pieces in shards for piece in pieces]
        layout = ImageLayout(arch, images)
        yield _stacked([_prefill(pieces, layout, sizes) for pieces in shards]), images


def burst_of(
    running: Sequence[Sequence[RequestState]],
    roles: Sequence[str],
    most_steps: int,
    fewest_live: int,
    arch: Architecture,
    sizes: RolloutSizes,
) -> tuple[Burst, list[PromptImages]]:
    """The next burst, and the images of the prompts that it starts from."""
    everyone = [state for states in running for state in states]
    images = [state.request.prompt_images for state in everyone if not (sizes.is_paged and len(state.logprobs))]
    layout, stops = ImageLayout(arch, images), bucket(max(len(x.request.stop_ids) for x in everyone) or 1, smallest=8)

    def of_shard(states: Sequence[RequestState]) -> Burst:
        stop_ids = np.full((len(states), stops), -1, np.int32)
        for slot, state in enumerate(states):
            stop_ids[slot, : len(state.request.stop_ids)] = state.request.stop_ids
        whole = (layout.decoder_input(state.ids, state.request.prompt_images).ids for state in states)
        return Burst(
            _newest(states, layout, sizes),
            np.array([roles.index(state.request.role) for state in states], np.int32),
            np.array([state.remaining for state in states], np.int32),
            stop_ids,
            None,
            np.array([state.row for state in states], np.int32),
            np.int32(most_steps),
            np.int32(fewest_live),
            None if sizes.is_paged else _stacked(list(whole) or [np.zeros(1, np.int32)]),
        )

    burst: Burst = _stacked(list(map(of_shard, running)))
    draws = [[(x.request.key, len(x.logprobs), x.remaining) for x in states] for states in running]
    burst = burst._replace(uniforms=Uniforms(draws, (*burst.roles.shape, sizes.burst, 2)))
    if (burst.tokens.ids < 0).any():  # each step adds 1 to the positions, but after an image M-RoPE's jump
        burst.most_steps[:] = 1
    own, *shared = burst.tokens.reads
    if not (sizes.is_static or any(reads.table.any() for reads in shared)):  # a pass over nothing has its cost too
        burst = burst._replace(tokens=burst.tokens._replace(reads=(own,)))
    return burst, images


def burst_end_of(changes: Sequence[Sequence[Chunk]], sizes: RolloutSizes) -> Ints:
    """The table that brings each shard's recurrent states up to date after a burst."""
    table = _stacked([scheduled(chunks, sizes.states_at_once) for chunks in changes])
    return np.pad(table, [(0, 0), (0, sizes.slots - table.shape[1]), (0, 0), (0, 0)])


def _split(admitted: Sequence[Piece], sizes: RolloutSizes) -> Iterator[list[Piece]]:
    """Cuts the tokens into calls. They keep their order, since a later request may share an earlier one's pages."""
    pieces: list[Piece] = []
    tokens = blocks = 0
    for state, cached, start, stop, source, target in admitted:
        while start < stop:
            room = min(sizes.prefill - tokens, (sizes.prefill_blocks(sizes.prefill) - blocks) * sizes.prefill_block)
            # A two-way run goes in one call, and one that is longer than a call goes alone.
            run = state.prompt.run_across(min(start + room, stop))
            if pieces and run.start <= start:
                yield pieces
                pieces, tokens, blocks = [], 0, 0
                continue
            end = run.start if run.start > start else run.stop
            pieces.append(Piece(state, cached, start, end, source, target))
            source = target
            tokens, blocks, start = tokens + end - start, blocks + math.ceil((end - start) / sizes.prefill_block), end
    if pieces:
        yield pieces


def _prefill(pieces: Sequence[Piece], layout: ImageLayout, sizes: RolloutSizes) -> Tokens:
    count, size = sum(piece.end - piece.start for piece in pieces), sizes.prefill_block
    tokens, blocks, used = _empty(count, layout.axes, 1), list[Block](), 0
    for state, cached, start, end, *_ in pieces:
        sequence, own = layout.decoder_input(state.ids, state.request.prompt_images), slice(used, used + end - start)
        tokens.ids[own], tokens.positions[own] = sequence.ids[start:end], sequence.positions[start:end]
        tokens.indices[own], tokens.prefixes[own] = np.arange(start, end), sequence.prefix
        tokens.run_ends[own] = sequence.run_bounds()[1][start:end]
        addresses = _addresses(state.spans, start, end, sizes.page_size)
        tokens.addresses[own, 0] = np.where(tokens.indices[own] < cached, 0, addresses)
        for first in range(start, end, size):
            last = min(first + size, end)
            seen = [span for span in state.spans if span.start < sequence.run_across(last).stop]
            blocks.append((range(used + first - start, used + last - start), seen))
        used = own.stop
    chunks = _chunks(pieces, sizes) if sizes.states else None
    return tokens._replace(reads=(_reads(blocks, size, count),), chunks=chunks)


def _chunks(pieces: Sequence[Piece], sizes: RolloutSizes) -> Chunks:
    (size, lanes), chunks, used = sizes.chunking, list[Chunk](), 0
    for *_, start, end, source, target in pieces:
        for first in range(0, end - start, size):
            chunks.append(Chunk(min(size, end - start - first), used + first, target if first else source, target))
        used += end - start
    return Chunks(scheduled(chunks, lanes), np.arange(size, dtype=np.int32))


def _newest(states: Sequence[RequestState], layout: ImageLayout, sizes: RolloutSizes) -> Tokens:
    """The last token of each sequence, with the addresses of a burst's steps."""
    tokens = _empty(len(states), layout.axes, sizes.burst)
    for slot, state in enumerate(states):
        last = len(state.ids) - 1
        tokens.ids[slot], tokens.positions[slot] = state.ids[last], last + state.position_shift
        if not len(state.logprobs):  # the prompt's last token may be an image's
            sequence = layout.decoder_input(state.ids, state.request.prompt_images)
            tokens.ids[slot], tokens.positions[slot] = sequence.ids[last], sequence.positions[last]
        tokens.indices[slot], tokens.prefixes[slot] = last, state.prompt.prefix
        addresses = _addresses(state.spans, state.computed, last + sizes.burst, sizes.page_size)
        tokens.addresses[slot, state.computed - last :][: len(addresses)] = addresses

    own, groups, shared = [state.spans for state in states], defaultdict(list), list[Block]()
    for slot, state in enumerate(states if sizes.group > 1 else ()):
        groups[tuple(state.prompt_spans)].append(slot)
    for spans, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        for block in (members[n : n + sizes.group] for n in range(0, len(members), sizes.group)):
            if spans and len(block) > 1 and len(shared) < sizes.shared_blocks:
                shared.append((block, spans))
                for slot in block:
                    own[slot] = own[slot][len(spans) :]
    reads = [_reads([([slot], spans) for slot, spans in enumerate(own)], 1, len(states))]
    return tokens._replace(reads=(*reads, _reads(shared, sizes.group, len(states))) if sizes.group > 1 else (*reads,))


def _empty(count: int, axes: int, steps: int) -> Tokens:
    ids, indices, run_ends, prefixes = np.zeros((4, count), np.int32)
    positions, addresses = np.zeros((count, axes), np.int32), np.zeros((count, steps), np.int32)
    return Tokens(ids, positions, indices, run_ends, prefixes, addresses, ())


def _addresses(spans: Sequence[Span], start: int, end: int, page_size: int) -> list[int]:
    """Where the cache holds those tokens, as far as the sequence has pages."""
    return [
        page * page_size + index - first
        for page, first, last in spans
        if last > start
        for index in range(max(first, start), min(last, end))
    ]


def _reads(blocks: Sequence[Block], size: int, tokens: int) -> Reads:
    queries, places = np.zeros((1 + len(blocks), size), np.int32), np.zeros(tokens, np.int32)
    for number, (members, _) in enumerate(blocks, 1):
        queries[number, : len(members)], places[members] = members, number * size + np.arange(len(members))
    table = [(number, *span) for number, (_, spans) in enumerate(blocks, 1) for span in spans]
    return Reads(queries, places, np.array(table or [(0, 0, 0, 0)], np.int32))


def _stacked(shards: Sequence[Any]) -> Any:
    """Joins arrays, or equal tuples of them, along a new first axis. Zeros fill each to the largest shape."""
    if (first := shards[0]) is None:
        return None
    if isinstance(first, tuple):
        parts = map(_stacked, zip(*shards, strict=True))
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    whole: Array = np.zeros((len(shards), *map(max, zip(*(x.shape for x in shards), strict=True))), first.dtype)
    for row, x in enumerate(shards):
        whole[row, *map(slice, x.shape)] = x
    return whole
