"""From a batch to the micro-batches of one pass over it, and from their outputs back to the batch's order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from jaxrl.engine.arrays import Array, Indices, Ints
from jaxrl.engine.balancing import Contexts, Deal, balance, balance_padded
from jaxrl.engine.chunks import Chunking, chunking, chunks_of
from jaxrl.engine.memory import Budget
from jaxrl.engine.objective import Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.packing import Packed, Tree, bucket, pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import Batch, spans
from jaxrl.engine.shares import Rows


class LossTokens(NamedTuple):
    """The loss tokens of a micro-batch. Each array is [shards, slots], with the real ones first and then -1."""

    ids: Array
    readers: Array  # the packed token that predicts each
    segment_ids: Array  # the row of each one's sequence


class MicroBatch(NamedTuple):
    packed: Packed
    loss_tokens: LossTokens
    sequences: Ints  # [shards, rows]: indices into the batch, and -1 for padding
    tokens: Ints  # [shards, slots]: indices into the batch's per-token arrays, and -1 for padding

    def loss_inputs(self, objective: Objective) -> tuple[Targets, Segments]:
        return objective.loss_inputs(self.sequences, self.tokens, self.loss_tokens.segment_ids)

    def without_spare_slots(self) -> "MicroBatch":
        """Drops the slots of padding, but for one on each device: under FSDP2, every rank must run the head."""
        ids, readers, segment_ids = self.loss_tokens
        devices = readers.shape[1] // ids.shape[1]
        each = max(math.ceil((readers >= 0).sum(-1).max() / devices), 1)
        used = slice(each * devices)
        loss_tokens = LossTokens(ids[:, :each], readers[:, used], segment_ids[:, used])
        return self._replace(loss_tokens=loss_tokens, tokens=self.tokens[:, used])

    def without_spare_tokens(self) -> "MicroBatch":
        """Drops most of the padding of whole sequences. A plan leaves room for completions that begin alike."""
        ids, positions, tree, chunks = self.packed
        # Sizes that repeat let the allocator use its blocks again.
        used = np.s_[:, : bucket(max(int((tree.depths >= 0).sum(-1).max()), 1), per_doubling=32)]
        is_whole = ids.shape == tree.depths.shape
        return self._replace(packed=Packed(ids[used], positions[used], tree.take(used), chunks)) if is_whole else self

    def over_devices(self, count: int) -> "MicroBatch":
        """Turns each shard into `count` rows, for the devices that share its sequences.

        Each gets a slice of the tokens, and the ids of the slots that are its turn. Each knows the whole tree and all
        the readers. The first computes the loss, which for the others is all padding.
        """

        def sliced(x: Array) -> Array:
            return x.reshape(len(x) * count, -1, *x.shape[2:])

        def repeated(x: Array) -> Array:
            return np.repeat(x, count, axis=0)

        def on_first(x: Ints) -> Ints:
            return np.where(np.arange(len(x) * count)[:, None] % count, -1, repeated(x))

        (ids, positions, tree, chunks), (targets, readers, segment_ids) = self.packed, self.loss_tokens
        chunks = chunks and chunks._make(map(repeated, chunks))
        packed = Packed(sliced(ids), sliced(positions), Tree(*map(repeated, tree)), chunks)
        in_turn = targets.reshape(len(targets), -1, count).swapaxes(1, 2).reshape(len(targets) * count, -1)
        loss_tokens = LossTokens(in_turn, repeated(readers), on_first(segment_ids))
        return MicroBatch(packed, loss_tokens, on_first(self.sequences), on_first(self.tokens))


@dataclass(frozen=True)
class PassPlan:
    """The micro-batches of a pass, or one rank's share of them. Packing each in its turn holds little padding."""

    batch: Batch
    images: ImageLayout
    deals: Sequence[Deal]
    sequence: int  # the devices that share a shard
    chunking: Chunking | None  # for a model with delta layers
    rows: Rows  # those to keep, of the rows that its shards make
    inputs: Sequence[Contexts] | None = None  # a share leaves them out, since they follow from the batch

    def __iter__(self) -> Iterator[tuple[MicroBatch, bool]]:
        return self.packed()

    def packed(self, agree: Callable[[int], int] = int) -> Iterator[tuple[MicroBatch, bool]]:
        """Yields each micro-batch, with whether to remat. `agree` is as in `chunks_of`."""
        inputs = self.inputs or _decoder_inputs(self.batch, self.images)
        for deal in self.deals:
            contexts = [[context for n in device for context in inputs[n]] for device in deal.devices]
            packed, paths = pack(contexts, deal.size, self.images.axes)
            if self.chunking:
                packed = packed._replace(chunks=chunks_of(packed.tree, self.chunking, agree))
            part = _with_loss_tokens(self.batch, deal, packed, paths).over_devices(self.sequence)
            yield self.rows.take(part), deal.limits.remat

    def sequences_of(self, rows: Rows) -> Indices:
        """The sequences that a rank's devices work on."""
        dealt = [n for shard in self._shards(rows) for deal in self.deals for n in deal.devices[shard]]
        return np.array(sorted(dealt), int)

    def share(self, rows: Rows) -> Self:
        """The plan of a rank's own shards, whose batch is `sequences_of` it."""
        shards, sequences = self._shards(rows), self.sequences_of(rows)
        batch, index = self.batch.take(sequences), {n: own for own, n in enumerate(sequences.tolist())}
        deals = [x._replace(devices=[[index[n] for n in x.devices[shard]] for shard in shards]) for x in self.deals]
        own = [shards.index(row // self.sequence) * self.sequence + row % self.sequence for row in rows.own]
        kept, images = Rows(own, len(shards) * self.sequence), self.images.only(batch.prompt_images)
        return replace(self, batch=batch, images=images, deals=deals, rows=kept, inputs=None)

    def ids_of(self, rows: Rows) -> Iterator[Ints]:
        """The ids that the decoder reads on a rank."""
        assert self.inputs
        for n in self.sequences_of(rows):
            yield from (context.ids for context in self.inputs[n])

    def _shards(self, rows: Rows) -> list[int]:
        return sorted({row // self.sequence for row in rows.own})


def micro_batches(role: str, batch: Batch, images: ImageLayout, budget: Budget) -> PassPlan:
    """Plans a pass. The plan fixes every shape, so that ranks can pack their own shards apart."""
    inputs, footprint = _decoder_inputs(batch, images), budget.footprint
    deal_out, unit = balance if budget.packs(role) else balance_padded, len(batch.members[0]) if batch.coupled else 1

    def with_shapes(deal: Deal) -> Deal:
        # Where shapes are compiled, they all follow from the number of tokens.
        size = deal.size + -deal.size % footprint.sequence
        compiled_rows = unit * math.ceil(min(deal.limits.rows, size) / unit) if deal.limits.sizes else 0
        return deal._replace(size=size, rows=max(compiled_rows, *map(len, deal.devices)))

    deals = list(map(with_shapes, deal_out(batch, inputs, budget.pass_shards, partial(budget.limits, role))))
    has_delta = any(network.arch.delta for network in footprint.specs.sizing(role))
    sizes = chunking(footprint.platform, footprint.backend) if has_delta else None
    every_row = Rows(range(budget.row_shards), budget.row_shards)
    return PassPlan(batch, images, deals, footprint.sequence, sizes, every_row, inputs)


def without_padding(tokens: Ints, outputs: TokenOutputs) -> tuple[Ints, TokenOutputs]:
    """A micro-batch's `tokens` and outputs, flat."""
    is_real = tokens >= 0
    return tokens[is_real], TokenOutputs(*(None if output is None else output[is_real] for output in outputs))


def in_batch_order(batch: Batch, parts: Sequence[tuple[Indices, TokenOutputs]]) -> TokenOutputs:
    """Joins flat outputs, each of which comes with its indices in the batch's per-token arrays."""
    joined = [None if output is None else np.empty(batch.loss_offsets[-1], np.float32) for output in parts[0][1]]
    for tokens, outputs in parts:
        for whole, output in zip(joined, outputs, strict=True):
            if whole is not None:
                whole[tokens] = output
    return TokenOutputs(*joined)


def _decoder_inputs(batch: Batch, images: ImageLayout) -> list[Contexts]:
    """The last token of a context is predicted and never read."""
    return [[images.decoder_input(x.ids[:-1], x.prompt_images) for x in sequence.contexts] for sequence in batch]


def _with_loss_tokens(batch: Batch, deal: Deal, packed: Packed, paths: list[list[Indices]]) -> MicroBatch:
    devices, (shards, slots) = deal.devices, packed.ids.shape
    sequences = np.full((shards, deal.rows), -1, np.int32)
    ids, readers, segment_ids, tokens = np.full((4, shards, slots), -1, np.int32)
    for shard, device in enumerate(devices):
        places = spans(batch.offsets, device)
        places = places[batch.loss_mask[places]]
        row, real = np.repeat(np.arange(len(device)), batch.loss_lengths[device]), (shard, slice(len(places)))
        sequences[shard, : len(device)], tokens[real] = device, spans(batch.loss_offsets, device)
        ids[real], segment_ids[real] = batch.ids[places], row
        contexts = (context for n in device for context in batch[n].contexts)
        read = (path[context.loss_mask[1:]] for context, path in zip(contexts, paths[shard], strict=True))
        readers[real] = np.concatenate([np.arange(0), *read])
    return MicroBatch(packed, LossTokens(ids, readers, segment_ids), sequences, tokens)
