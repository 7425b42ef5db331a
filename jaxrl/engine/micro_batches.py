"""From a batch to the micro-batches of one pass over it, and from their outputs back to the batch's order."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Indices, Ints
from jaxrl.engine.balancing import Deal, balance, balance_padded
from jaxrl.engine.chunks import chunking, chunks_of
from jaxrl.engine.memory import Budget
from jaxrl.engine.objective import Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.packing import Packed, pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import Batch, spans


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
        packed = Packed(sliced(ids), sliced(positions), tree._make(map(repeated, tree)), chunks)
        in_turn = targets.reshape(len(targets), -1, count).swapaxes(1, 2).reshape(len(targets) * count, -1)
        loss_tokens = LossTokens(in_turn, repeated(readers), on_first(segment_ids))
        return MicroBatch(packed, loss_tokens, on_first(self.sequences), on_first(self.tokens))


def micro_batches(role: str, batch: Batch, images: ImageLayout, budget: Budget) -> Iterator[tuple[MicroBatch, bool]]:
    """Yields each micro-batch, with whether to remat. One is built at a time, so the host holds little padding."""
    # The last token of a context is predicted and never read.
    inputs = [[images.decoder_input(x.ids[:-1], x.prompt_images) for x in sequence.contexts] for sequence in batch]
    plan, footprint = balance if budget.packs(role) else balance_padded, budget.footprint
    for deal in plan(batch, inputs, budget.pass_shards, partial(budget.limits, role)):
        contexts = [[context for n in device for context in inputs[n]] for device in deal.devices]
        packed, paths = pack(contexts, deal.size + -deal.size % footprint.sequence, images.axes)
        if any(network.arch.delta for network in footprint.specs.sizing(role)):
            packed = packed._replace(chunks=chunks_of(packed.tree, chunking(footprint.platform, footprint.backend)))
        yield _with_loss_tokens(batch, deal, packed, paths).over_devices(footprint.sequence), deal.limits.remat


def in_batch_order(batch: Batch, parts: Sequence[tuple[Ints, TokenOutputs]]) -> TokenOutputs:
    """Joins the outputs of micro-batches, each of which comes with its `tokens`."""
    joined = [None if output is None else np.empty(batch.loss_offsets[-1], np.float32) for output in parts[0][1]]
    for tokens, outputs in parts:
        for whole, output in zip(joined, outputs, strict=True):
            if whole is not None:
                whole[tokens[tokens >= 0]] = output[tokens >= 0]
    return TokenOutputs(*joined)


def _with_loss_tokens(batch: Batch, deal: Deal, packed: Packed, paths: list[list[Indices]]) -> MicroBatch:
    # Where shapes are compiled, they all follow from the number of tokens.
    devices, (shards, slots) = deal.devices, packed.ids.shape
    unit, compiled_rows = len(batch.members[0]) if batch.coupled else 1, min(deal.limits.rows, slots)
    rows = max(unit * math.ceil(compiled_rows / unit) if deal.limits.sizes else 0, *map(len, devices))
    sequences = np.full((shards, rows), -1, np.int32)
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
