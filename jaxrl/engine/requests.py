"""What a sampler is asked and what it returns, and the rounds in which an engine decodes."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Floats, Ints
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import Packed, bucket, pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.sequences import PromptImages


class Request(NamedTuple):
    """One completion to sample."""

    role: str
    prompt: Ints
    key: RandomKey
    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    prompt_images: PromptImages = PromptImages()


class Sample(NamedTuple):
    """The result of a request."""

    ids: Ints  # the stop token included
    logprobs: Floats  # as the sampler saw them
    stop_reason: Literal["stop", "length"]
    weights_version: int  # the updates that the role's weights had had


class Round(NamedTuple):
    """Prompts that are decoded together. An empty one is padding."""

    packed: Packed
    paths: Array  # [shards, rows, length]: each prompt's packed tokens
    lengths: Array  # [shards * rows]
    next_positions: Array  # [shards * rows]: of each completion's first token
    uniforms: Array  # [shards * rows, max tokens, 2]


class Decoded(NamedTuple):
    """The buffers that decoding a round fills."""

    tokens: Array  # [rows, max tokens]
    logprobs: Array  # [rows, max tokens]
    lengths: Array  # [rows], and 0 for padding
    stopped: Array  # [rows]: true for a stop token, and false for the length limit

    def samples(self, weights_version: int) -> list[Sample]:
        """Copies each completion out, so that the buffers can go."""
        return [
            Sample(ids[:n].astype(np.int32), logprobs[:n].copy(), "stop" if stopped else "length", weights_version)
            for ids, logprobs, n, stopped in zip(*self, strict=True)
            if n
        ]


def rounds(requests: Sequence[Request], images: ImageLayout, budget: Budget) -> Iterator[Round]:
    """Splits requests of one role and limit, in order, into as few rounds of one shape as memory allows."""
    shards, role, max_tokens = budget.row_shards, requests[0].role, requests[0].max_tokens
    length, slots = budget.prompt_sizes(max(len(request.prompt) for request in requests))
    count = math.ceil(len(requests) / (shards * budget.rollout_batch(role, slots, max_tokens)))
    rows = math.ceil(len(requests) / (shards * count))
    for start in range(0, len(requests), shards * rows):
        part = requests[start : start + shards * rows]
        padding = shards * rows - len(part)
        inputs = [images.decoder_input(request.prompt, request.prompt_images) for request in part]
        inputs += [images.decoder_input(np.zeros(0, np.int32))] * padding
        by_shard = [inputs[n : n + rows] for n in range(0, len(inputs), rows)]
        most = (pack(by_shard, rows * length, images.axes)[0].tree.depths >= 0).sum(-1).max()
        packed, found = pack(by_shard, bucket(int(most), 4, smallest=64), images.axes)
        paths = np.array([[np.pad(path, (0, length - len(path))) for path in shard] for shard in found], np.int32)
        lengths, nexts = np.array([(len(x.ids), x.positions.max(initial=-1) + 1) for x in inputs], np.int32).T
        uniforms = np.stack([request.key.uniforms(max_tokens) for request in part])
        yield Round(packed, paths, lengths, nexts, np.pad(uniforms, ((0, padding), (0, 0), (0, 0))))
