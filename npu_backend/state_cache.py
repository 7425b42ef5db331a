"""The sampler's recurrent states in torch: one table for all delta layers, on each rank."""

import math

import torch
from torch import Tensor

from jaxrl.engine.arrays import Ints
from jaxrl.engine.delta_decoding import Recent, decode_step, end_burst, recent_shapes, start_burst, state_shapes
from jaxrl.engine.gated_delta import ChunkedDelta, States
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.models.gated_delta import GatedDelta
from npu_backend.gated_delta import Recur, steps_of
from npu_backend.operations import OPERATIONS


class StateCache:
    def __init__(self, delta: GatedDelta, sizes: RolloutSizes, device: torch.device) -> None:
        self._delta, self._sizes, self._device = delta, sizes, device
        shapes = state_shapes(delta, len(delta.layers) * sizes.states)
        self._states = States(*(torch.zeros(shape, device=device) for shape in shapes))
        # Bursts of every size use the start of these, so a captured graph finds its arrays where they were.
        self._room = [torch.zeros(math.prod(x), device=device) for x in recent_shapes(delta, sizes.burst, sizes.slots)]

    def in_prefill(self, table: Ints, offsets: Tensor) -> Recur:
        chunked, rows = ChunkedDelta(OPERATIONS, steps_of(table, self._device), offsets), self._sizes.states
        return lambda layer, inputs, taps: chunked.forward(inputs, taps, self._states, layer * rows)[0]

    def start_burst(self, rows: Tensor) -> None:
        shapes = zip(self._room, recent_shapes(self._delta, self._sizes.burst, len(rows)), strict=True)
        recent = Recent(*(room[: math.prod(shape)].view(shape) for room, shape in shapes))
        self._recent = start_burst(OPERATIONS, self._states, rows, recent)

    def in_burst(self, rows: Tensor, step: Tensor) -> Recur:
        held = self._recent, self._states
        return lambda layer, inputs, taps: decode_step(OPERATIONS, inputs, taps, *held, rows, step, layer)[0]

    def end_burst(self, table: Ints) -> None:
        end_burst(OPERATIONS, self._states, self._recent, steps_of(table, self._device))
