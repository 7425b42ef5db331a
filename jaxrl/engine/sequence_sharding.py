"""One shard's packed tokens on several devices, for both engines, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each device has a slice of the tokens, which is all that most of a layer needs. Where tokens read each other, an
all-to-all trades that slice of all heads for all tokens of some heads, and a second one trades the result back. So
attention and the delta rule run as they do on one device, and every device has the same work.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.gated_delta import Inputs, flat
from jaxrl.models.gated_delta import GatedDelta


class HeadSplit(NamedTuple):
    """How heads are dealt to devices, where each key head serves a group of the others.

    Key heads are repeated until the devices divide them, and each group is padded until the copies divide it. So
    28 heads with 4 key heads give each of 8 devices 4 heads and 1 key head.
    """

    heads: int
    key_heads: int
    devices: int

    @property
    def copies(self) -> int:
        return self.devices // math.gcd(self.key_heads, self.devices)

    @property
    def padded_group(self) -> int:
        return self.copies * math.ceil(self.heads / self.key_heads / self.copies)

    def repeated(self, xp: Namespace, x: Array) -> Array:
        """From [tokens, key heads, dim] to [tokens, devices, values]."""
        tokens, _, dim = x.shape
        copied = xp.broadcast_to(x[:, :, None], (tokens, self.key_heads, self.copies, dim))
        return xp.reshape(copied, (tokens, self.devices, -1))

    def padded(self, xp: Namespace, x: Array) -> Array:
        """From [tokens, heads, ...] to [tokens, devices, values]."""
        groups = xp.reshape(x, (len(x), self.key_heads, self.heads // self.key_heads, -1))
        if missing := self.padded_group - groups.shape[2]:
            groups = xp.concat([groups, *[xp.zeros_like(groups[:, :, :1])] * missing], axis=2)
        return xp.reshape(groups, (len(x), self.devices, -1))

    def unpadded(self, xp: Namespace, x: Array) -> Array:
        """From [tokens, devices, ...] back to [tokens, heads, dim]."""
        groups = xp.reshape(x, (len(x), self.key_heads, self.padded_group, -1))
        return xp.reshape(groups[:, :, : self.heads // self.key_heads], (len(x), self.heads, -1))


@dataclass(frozen=True)
class SequenceShards:
    """One of the devices that share a shard's tokens. The default is a device that has them all."""

    xp: Namespace
    count: int = 1
    index: Array = 0
    all_to_all: Callable[[Array], Array] = lambda x: x  # sends x[n] to device n, and has a gradient

    def attend(self, attend: Callable[[Array, Array, Array], Array], q: Array, k: Array, v: Array) -> Array:
        """Runs `attend` over all the tokens. Its arrays, and these, are [tokens, heads, head dim]."""
        if self.count == 1:
            return attend(q, k, v)
        xp, split = self.xp, HeadSplit(q.shape[1], k.shape[1], self.count)
        dealt = map(self._gather_tokens, (split.padded(xp, q), split.repeated(xp, k), split.repeated(xp, v)))
        mixed = attend(*(xp.reshape(x, (len(x), -1, q.shape[2])) for x in dealt))
        return split.unpadded(xp, self._scatter_tokens(mixed))

    def recur(self, recur: Callable[[Inputs, Array], Array], delta: GatedDelta, inputs: Inputs, taps: Array) -> Array:
        """Runs a delta layer's `recur` over all the tokens. The inputs may hold only some of the layer's heads."""
        if self.count == 1:
            return recur(inputs, taps)
        xp, heads, key_dim = self.xp, inputs.betas.shape[1], delta.key_dim
        split = HeadSplit(heads, heads * delta.key_heads // delta.value_heads, self.count)
        keys = split.key_heads * key_dim

        def by_device(x: Array) -> Array:
            q, k = (split.repeated(xp, xp.reshape(x[:, n : n + keys], (len(x), -1, key_dim))) for n in (0, keys))
            return xp.concat([q, k, split.padded(xp, x[:, 2 * keys :])], axis=2)

        dealt = by_device(inputs.projected), split.padded(xp, inputs.log_decays), split.padded(xp, inputs.betas)
        outputs = recur(Inputs(*map(self._gather_tokens, dealt)), by_device(taps)[:, self.index])
        return split.unpadded(xp, self._scatter_tokens(outputs))

    def read(self, gather: Callable[[Array], Array], hidden: Array) -> Array:
        """This device's slots, of the rows that `gather` takes from all the tokens' hidden states.

        The slots are dealt in turn, so that the head's work is even wherever the loss tokens lie.
        """
        if self.count == 1:
            return gather(hidden)
        xp = self.xp
        rows = gather(self._gather_tokens(xp.reshape(hidden, (len(hidden), self.count, -1))))
        own = self._swapped(self.all_to_all(self._swapped(xp.reshape(rows, (-1, self.count, rows.shape[1])))))
        return xp.reshape(own, (len(own), -1))

    def all_slots(self, outputs: Array) -> Array:
        """The outputs for every slot, from those for this device's."""
        if self.count == 1:
            return outputs
        return flat(self.xp, self._swapped(self.all_to_all(self.xp.stack([outputs] * self.count))))

    def _gather_tokens(self, x: Array) -> Array:
        """From [own tokens, devices, values] to [all tokens, own values]."""
        return flat(self.xp, self.all_to_all(self._swapped(x)))

    def _scatter_tokens(self, x: Array) -> Array:
        """From [all tokens, ...] to [own tokens, devices, values]."""
        return self._swapped(self.all_to_all(self.xp.reshape(x, (self.count, len(x) // self.count, -1))))

    def _swapped(self, x: Array) -> Array:
        return self.xp.moveaxis(x, 0, 1)
