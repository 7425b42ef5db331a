"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. A call covers the whole batch, whatever the number
of devices. What does not depend on a framework is done here, once for both engines.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import Any

from numpy.typing import DTypeLike

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Array, Floats, Ints, Metrics, Namespace
from jaxrl.engine.decoding import Burst, Decoded, Generator, Tokens
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.micro_batches import MicroBatch, in_batch_order, micro_batches
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.phases import phase
from jaxrl.engine.pools import writer
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.rollout_sizes import RolloutSizes, decoding_copy
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.sequences import Batch, PromptImages
from jaxrl.engine.setup import Setup
from jaxrl.engine.vision_features import BatchFeatures, VisionEncoders, VisionFeatures

MicroBatches = Iterator[tuple[MicroBatch, bool]]  # each with whether to remat


class Engine(VisionEncoders):
    """Computes with the models of a job. Building one checks the devices and configs, and weights wait for `load`."""

    def __init__(self, setup: Setup, hardware: Hardware, dtype: DTypeLike, is_leader: bool) -> None:
        self.backend = hardware.backend  # its name in a config, and that of its folder in a checkpoint
        self.budget = choose_budget(setup, hardware, dtype)
        self.budget.require_room_for_weights()
        self._config, self._specs = setup.config, self.budget.footprint.specs
        self._vision = VisionFeatures(self, self.budget, has_pixels=is_leader)
        self._generator: Generator | None = None
        self.optimiser_steps = 0  # begun by this object. While it stays the same, so do the weights
        self.between_micro_batches: Callable[[], None] = lambda: None  # it may raise, to give the pass up
        is_sharded = setup.samples and self.budget.footprint.fsdp > 1
        # Whether decoding has to use the weights as FSDP stores them, which is slow.
        self._decodes_sharded = is_sharded and not decoding_copy(self.budget, self._specs.roles[POLICY].network)

    @abstractmethod
    def load(self) -> None:
        """Puts every role on the devices, as it is before step 1."""

    @abstractmethod
    def describe(self) -> str:
        """A line on the devices and on what is trained."""

    @phase("rollout")
    def start_decoding(self, roles: Sequence[str], sizes: RolloutSizes, sampling: Sampling) -> dict[str, int]:
        """Makes a KV cache for roles that share a base. Returns the number of updates that each one's weights have had.

        Only a sampler calls this and the next five methods, and it leaves the weights alone until `stop_decoding`.
        """
        self._sampled_roles, self._sizes = roles, sizes
        self._generator = self._start_generator(roles, sizes, sampling)
        return {role: self._updates() if self._specs.roles[role].trains else 0 for role in roles}

    @phase("rollout")
    def encode_images(self, role: str, images: Sequence[PromptImages]) -> None:
        """Computes the vision features that later calls will read. If any is new, those of other images are let go."""
        self._vision.encode(role, ImageLayout(prompts=images).images)

    @phase("rollout")
    def prefill(self, role: str, tokens: Tokens, images: Sequence[PromptImages]) -> None:
        """Writes the keys and values of the tokens to the cache."""
        assert self._generator
        tokens = tokens.padded_for_prefill(self._sizes)
        self._generator.prefill(role, tokens, *self._vision.of([role], images).gather(tokens))

    @phase("rollout")
    def decode(self, burst: Burst, images: Sequence[PromptImages]) -> Decoded:
        assert self._generator
        burst = burst.padded(self._sizes)
        # A prompt may end with an image, and a model that keeps its own cache reads the whole prompt again.
        readers = self._sampled_roles if (burst.tokens.ids < 0).any() or not self._sizes.is_paged else ()
        features = [self._vision.of([role], images).gather(burst.tokens)[0] for role in readers]
        return self._generator.decode(burst, features)

    @phase("rollout")
    def end_burst(self, table: Ints) -> None:
        """Follows each `decode` of a model with delta layers, once the sampler knows how many of its tokens count."""
        assert self._generator
        self._generator.end_burst(table)

    @phase("rollout")
    def stop_decoding(self) -> None:
        """Frees the cache, and any copy of the weights."""
        generator, self._generator = self._generator, None
        if generator:
            generator.close()

    @phase("forward")
    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        """A role's outputs, with no gradient. The policy's include the critic's values."""
        features = self._vision.of(self._specs.behind(role), batch.prompt_images)
        return in_batch_order(batch, self._forward(self._micro_batches(role, batch, features), features))

    @phase("update")
    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Takes an optimiser step, unless the loss or a gradient norm is not finite. Returns those and the metrics."""
        assert not self._generator, "The KV cache would hold the keys of other weights."
        metrics = self._accumulate(objective)
        if math.isfinite(metrics["loss"]):
            self.optimiser_steps += 1
            metrics |= self._step(learning_rate)
            self._vision.forget_trained()
        return metrics

    @abstractmethod
    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. It serves to compare engines and meshes."""

    @abstractmethod
    def differentiate(
        self, function: Callable[[Namespace, Mapping[str, Array]], Array], inputs: Mapping[str, Floats]
    ) -> tuple[Floats, dict[str, Floats]]:
        """A function's values as a loss would compute them, and the gradients of their sum.

        It serves to try a user's function, and involves neither weights nor other ranks.
        """

    @abstractmethod
    def weights(self) -> dict[str, Floats]:
        """Every trained tensor, as `<role>/<Hugging Face name>`."""

    @abstractmethod
    def save(self, folder: PathLike[str]) -> Future[None]:
        """Copies the trained weights and the optimiser's state to the host, and starts to write them into `folder`."""

    @abstractmethod
    def restore(self, folder: PathLike[str]) -> None:
        """Reads what `save` wrote, on any mesh."""

    def on_ranks(self, task: Callable[[int, int], Any]) -> Future[list[Any]]:
        """Calls `task(rank, ranks)` on each rank, in the background and after any save. It needs no weights."""
        return writer.submit(lambda: [task(0, 1)])

    @abstractmethod
    def peak_memory(self) -> int | None:
        """The most bytes that a device of the first rank has held so far, or None on a CPU."""

    def close(self) -> None:
        """Frees the weights now. A notebook keeps the last traceback, and with it this object, for the next run."""
        vars(self).clear()

    def _micro_batches(self, role: str, batch: Batch, features: BatchFeatures) -> MicroBatches:
        for index, part in enumerate(micro_batches(role, batch, features.layout, self.budget)):
            if index:
                self.between_micro_batches()
            yield part

    def _accumulate(self, objective: Objective) -> Metrics:
        features = self._vision.of(self._specs.behind(POLICY), objective.batch.prompt_images, for_update=True)
        results = self._backward(self._micro_batches(POLICY, objective.batch, features), features, objective)
        self._vision.backward(features)
        return {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}

    @abstractmethod
    def _start_generator(self, roles: Sequence[str], sizes: RolloutSizes, sampling: Sampling) -> Generator: ...

    @abstractmethod
    def _updates(self) -> int:
        """The optimiser steps so far."""

    @abstractmethod
    def _forward(self, parts: MicroBatches, features: BatchFeatures) -> list[tuple[Ints, TokenOutputs]]:
        """Each micro-batch's `tokens` and outputs, from every device."""

    @abstractmethod
    def _backward(self, parts: MicroBatches, features: BatchFeatures, objective: Objective) -> list[Metrics]:
        """Sums the gradients anew, those of `features` too. Returns each micro-batch's metrics, from every device."""

    @abstractmethod
    def _step(self, learning_rate: float) -> Metrics:
        """Clips the gradients and applies them if they are finite. Returns their norms."""
