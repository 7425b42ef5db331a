"""The part of an engine that every rank runs, on its own share of a call, and what a backend supplies for that.

A rank sees only the rows of its process's devices, and its results go to rank 0 alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from jaxrl.engine.arrays import Floats, Ints, Metrics
from jaxrl.engine.decoding import Burst, Decoded, Generator, Tokens
from jaxrl.engine.footprint import Footprint
from jaxrl.engine.micro_batches import MicroBatch, PassPlan, without_padding
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.offloading import Residence
from jaxrl.engine.phases import phase
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.shares import Transport
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import BatchFeatures
from jaxrl.formats.names import VISION_ENCODER

MicroBatches = Iterator[tuple[MicroBatch, bool]]  # each with whether to remat


class RankEngine(ABC):
    """Each method whose name ends in `_share` is one rank's part of a call to `Engine`."""

    _sizes: RolloutSizes  # of the rollout that is under way

    def __init__(self, footprint: Footprint, transport: Transport) -> None:
        self._transport = transport
        self._residence = Residence(footprint.specs, footprint.offloaded, self._fetch, self._release)
        self._generator: Generator | None = None
        self.optimiser_steps = 0  # begun by this object. While it stays the same, so do the weights
        self.between_micro_batches: Callable[[], None] = lambda: None  # it may raise, to give the pass up

    @phase("rollout")
    def prefill_share(self, role: str, tokens: Tokens, features: BatchFeatures) -> None:
        assert self._generator
        tokens = tokens.padded_for_prefill(self._sizes)
        self._generator.prefill(role, tokens, *features.gather(tokens))

    @phase("rollout")
    def decode_share(self, burst: Burst, features: Sequence[BatchFeatures]) -> list[Decoded]:
        assert self._generator
        burst = burst.padded(self._sizes)
        return self._transport.to_leader(self._generator.decode(burst, [x.gather(burst.tokens)[0] for x in features]))

    @phase("rollout")
    def end_burst_share(self, table: Ints) -> None:
        assert self._generator
        self._generator.end_burst(table)

    @phase("forward")
    def encode_share(self, role: str, tiles: Tiles) -> list[NDArray[Any]]:
        if self._generator:  # whose roles have to stay
            self._residence.add(role, VISION_ENCODER)
        else:
            self._residence.use([role])
        return self._transport.to_leader(self._encode_tiles(role, tiles))

    @phase("forward")
    def forward_share(self, plan: PassPlan, features: BatchFeatures) -> list[list[tuple[Ints, TokenOutputs]]]:
        self._residence.use(features.roles)
        results = self._forward(self._micro_batches(plan), features)
        return self._transport.to_leader([without_padding(*result) for result in results])

    @phase("update")
    def backward_share(self, plan: PassPlan, features: BatchFeatures, objective: Objective) -> list[Any]:
        self._residence.use(features.roles)
        metrics = self._backward(self._micro_batches(plan), features, objective)
        return self._transport.to_leader((metrics, features.rows, features.gradients))

    @phase("update")
    def step_share(self, learning_rate: float) -> Metrics:
        self.optimiser_steps += 1
        return self._step(learning_rate)

    def _micro_batches(self, plan: PassPlan) -> MicroBatches:
        for index, part in enumerate(plan.packed(self._agreed_size)):
            if index:
                self.between_micro_batches()
            yield part

    def _agreed_size(self, size: int) -> int:
        """The largest of the ranks' sizes, in an engine whose ranks need equal shapes."""
        return size

    @abstractmethod
    def _start_generator(self, roles: Sequence[str], sizes: RolloutSizes, sampling: Sampling) -> Generator: ...

    @abstractmethod
    def _fetch(self, key: str) -> None:
        """Copies an offloaded part to the devices."""

    @abstractmethod
    def _release(self, key: str) -> None:
        """Frees an offloaded part on the devices. A trained one is copied to the host first."""

    @abstractmethod
    def _free_gradients(self) -> None:
        """Follows each update, also one that took no step."""

    @abstractmethod
    def _forward(self, parts: MicroBatches, features: BatchFeatures) -> list[tuple[Ints, TokenOutputs]]:
        """Each micro-batch's `tokens` and outputs."""

    @abstractmethod
    def _backward(self, parts: MicroBatches, features: BatchFeatures, objective: Objective) -> list[Metrics]:
        """Sums the gradients anew, those of `features` too. Returns each micro-batch's metrics.

        Rank 0 adds up the ranks' metrics, and their gradients for the features.
        """

    @abstractmethod
    def _encode_tiles(self, role: str, tiles: Tiles) -> NDArray[Any]: ...

    @abstractmethod
    def _backward_tiles(self, role: str, tiles: Tiles, gradients: Floats) -> None: ...

    @abstractmethod
    def _gradients(self) -> dict[str, Floats]:
        """The sum of the gradients, whole."""

    @abstractmethod
    def _step(self, learning_rate: float) -> Metrics:
        """Clips the gradients and applies them if they are finite. Returns their norms."""
