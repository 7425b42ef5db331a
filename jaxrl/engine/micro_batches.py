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
    """The loss tokens of a micro-batch. Each array is [shards, slots], with the real ones first."""

    ids: Array
    readers: Array  # the packed token that predicts each
    segment_ids: Array  # the row of each one's sequence, and -1 for padding


class MicroBatch(NamedTuple):
    packed: Packed
    loss_tokens: LossTokens
    sequences: Ints  # [shards, rows]: indices into the batch, and -1 for padding
    tokens: Ints  # [shards, slots]: indices into the batch's per-token arrays, and -1 for padding

    def loss_inputs(self, objective: Objective) -> tuple[Targets, Segments]:
        return objective.loss_inputs(self.sequences, self.tokens, self.loss_tokens.segment_ids)

    def without_spare_slots(self) -> "MicroBatch":
        """Drops the slots of padding, but for one: under FSDP2, every rank must run the head."""
        used = slice(max((self.tokens >= 0).sum(-1).max(), 1))
        loss_tokens = LossTokens(*(array[:, used] for array in self.loss_tokens))
        return self._replace(loss_tokens=loss_tokens, tokens=self.tokens[:, used])


def micro_batches(role: str, batch: Batch, images: ImageLayout, budget: Budget) -> Iterator[tuple[MicroBatch, bool]]:
    """Yields each micro-batch, with whether to remat. One is built at a time, so the host holds little padding."""
    # The last token of a context is predicted and never read.
    inputs = [[images.decoder_input(x.ids[:-1], x.prompt_images) for x in sequence.contexts] for sequence in batch]
    plan, footprint = balance if budget.packs(role) else balance_padded, budget.footprint
    for deal in plan(batch, inputs, budget.row_shards, partial(budget.limits, role)):
        contexts = [[context for n in device for context in inputs[n]] for device in deal.devices]
        packed, paths = pack(contexts, deal.size, images.axes)
        if any(network.arch.delta for network in footprint.specs.sizing(role)):
            packed = packed._replace(chunks=chunks_of(packed.tree, chunking(footprint.platform, footprint.backend)))
        yield _with_loss_tokens(batch, deal, packed, paths), deal.limits.remat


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
    ids, readers = np.zeros((2, shards, slots), np.int32)
    segment_ids, tokens = np.full((2, shards, slots), -1, np.int32)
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
