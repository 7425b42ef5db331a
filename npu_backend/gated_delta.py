"""Gated delta layers over packed sequences, as a plug-in for transformers' models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from jaxrl.engine.arrays import Ints
from jaxrl.engine.chunks import Chunks
from jaxrl.engine.delta_decoding import state_shapes
from jaxrl.engine.gated_delta import ChunkedDelta, Inputs, States
from jaxrl.engine.sequence_sharding import SequenceShards
from jaxrl.models.gated_delta import GatedDelta
from npu_backend.devices import to_device
from npu_backend.operations import OPERATIONS

# (the layer's number among the delta layers, its inputs, the convolution's taps) -> [tokens, heads, value dim]
Recur = Callable[[int, Inputs, Tensor], Tensor]


def run_delta_layer(module: Any, number: int, hidden_states: Tensor, recur: Recur, **_: Any) -> Tensor:
    """Stands in for the `forward` of transformers' module, which knows no packed tokens."""
    x = hidden_states[0]
    log_decays = -module.A_log.float().exp() * softplus(module.in_proj_a(x).float() + module.dt_bias)
    inputs = Inputs(module.in_proj_qkv(x), log_decays, module.in_proj_b(x).float().sigmoid())
    outputs = recur(number, inputs, module.conv1d.weight[:, 0].T.float().contiguous()).to(x.dtype)
    return module.out_proj(module.norm(outputs, module.in_proj_z(x).view_as(outputs)).flatten(1))[None]


def recur_packed(delta: GatedDelta, chunks: Chunks, shards: SequenceShards, device: torch.device) -> Recur:
    """Runs over one shard's chunks."""
    (table,), (offsets,), _ = chunks
    chunked = ChunkedDelta(OPERATIONS, steps_of(table, device), to_device(offsets, device))
    (rows, _, *matrix), (_, tail, _) = state_shapes(delta, int(table[..., -1].max()) + 1)

    def over_tokens(inputs: Inputs, taps: Tensor) -> Tensor:
        shapes = States((rows, inputs.betas.shape[1], *matrix), (rows, tail, taps.shape[1]))
        return _OverChunks.apply(chunked, shapes, taps, *inputs)

    return lambda _, inputs, taps: shards.recur(over_tokens, delta, inputs, taps)


def steps_of(table: Ints, device: torch.device) -> list[Tensor]:
    """A shard's table of chunks without its padding: [lanes, 4] for each step."""
    is_real = table[..., 0] > 0
    lanes = is_real.sum(1)[is_real.any(1)].tolist()
    return list(to_device(table[is_real], device).split(lanes)) if lanes else []


class _OverChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunked: ChunkedDelta, shapes: States, taps: Tensor, *inputs: Tensor) -> Tensor:
        outputs, states = chunked.forward(Inputs(*inputs), taps, States(*map(taps.new_zeros, shapes)))
        ctx.chunked = chunked
        ctx.save_for_backward(*states, taps, *inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        matrices, tails, taps, *inputs = ctx.saved_tensors
        d_inputs, d_taps = ctx.chunked.backward(Inputs(*inputs), taps, States(matrices, tails), d_outputs)
        return None, None, d_taps, *d_inputs
