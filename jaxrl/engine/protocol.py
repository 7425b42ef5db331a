"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. A call covers the whole batch, whatever the number
of devices. What does not depend on a framework is done here, once for both engines.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from numpy.typing import DTypeLike

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Floats, Ints, Metrics
from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.micro_batches import MicroBatch, in_batch_order, micro_batches
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.phases import phase
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.sequences import Batch
from jaxrl.engine.setup import Setup
from jaxrl.engine.vision_features import BatchFeatures, VisionEncoders, VisionFeatures

MicroBatches = Iterator[tuple[MicroBatch, bool]]  # each with whether to remat


class Engine(VisionEncoders):
    """Computes with the models of a job. Building one checks the devices and configs, and weights wait for `load`."""

    def __init__(self, setup: Setup, hardware: Hardware, dtype: DTypeLike, is_leader: bool) -> None:
        self.backend = hardware.backend  # its name in a config, and that of its folder in a checkpoint
        self.budget = Budget.of(setup, hardware, dtype)
        self.budget.require_room_for_weights()
        self._config, self._specs = setup.config, self.budget.footprint.specs
        self._vision = VisionFeatures(self, self.budget, has_pixels=is_leader)

    @abstractmethod
    def load(self) -> None:
        """Puts every role on the devices, as it is before step 1."""

    @abstractmethod
    def describe(self) -> str:
        """A line on the devices and on what is trained."""

    @abstractmethod
    def decode(self, requests: Sequence[Request]) -> list[Sample]:
        """Decodes requests that have the same role, `max_tokens` and `stop_ids`. Only a sampler calls it."""

    @phase("forward")
    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        """A role's outputs, with no gradient. The policy's include the critic's values."""
        features = self._vision.of(self._specs.behind(role), batch.prompt_images)
        return in_batch_order(batch, self._forward(micro_batches(role, batch, features.layout, self.budget), features))

    @phase("update")
    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Takes an optimiser step, unless the loss or a gradient norm is not finite. Returns those and the metrics."""
        metrics = self._accumulate(objective)
        if math.isfinite(metrics["loss"]):
            metrics |= self._step(learning_rate)
            self._vision.forget_trained()
        return metrics

    @abstractmethod
    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. It serves to compare engines and meshes."""

    @abstractmethod
    def weights(self) -> dict[str, Floats]:
        """Every trained tensor, as `<role>/<Hugging Face name>`."""

    @abstractmethod
    def save(self, folder: Path) -> Future[None]:
        """Copies the trained weights and the optimiser's state to the host, and starts to write them into `folder`."""

    @abstractmethod
    def restore(self, folder: Path) -> None:
        """Reads what `save` wrote, on any mesh."""

    def _accumulate(self, objective: Objective) -> Metrics:
        features = self._vision.of(self._specs.behind(POLICY), objective.batch.prompt_images, for_update=True)
        parts = micro_batches(POLICY, objective.batch, features.layout, self.budget)
        results = self._backward(parts, features, objective)
        self._vision.backward(features)
        return {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}

    @abstractmethod
    def _forward(self, parts: MicroBatches, features: BatchFeatures) -> list[tuple[Ints, TokenOutputs]]:
        """Each micro-batch's `tokens` and outputs, from every device."""

    @abstractmethod
    def _backward(self, parts: MicroBatches, features: BatchFeatures, objective: Objective) -> list[Metrics]:
        """Sums the gradients anew, those of `features` too. Returns each micro-batch's metrics, from every device."""

    @abstractmethod
    def _step(self, learning_rate: float) -> Metrics:
        """Clips the gradients and applies them if they are finite. Returns their norms."""
