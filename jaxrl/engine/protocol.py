"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. A call covers the whole batch, whatever the number
of devices. What does not depend on a framework is done here, once for both engines.

Only rank 0 gets the calls that hold a batch. It cuts each into shares, and joins what the ranks make of them
(see rank_engine.py).
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Array, Floats, Ints, Metrics, Namespace
from jaxrl.engine.decoding import Burst, Decoded, Tokens
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.micro_batches import in_batch_order, micro_batches
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.phases import phase
from jaxrl.engine.pools import writer
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.rank_engine import RankEngine
from jaxrl.engine.rollout_sizes import RolloutSizes, decoding_copy
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.sequences import Batch, PromptImages, spans
from jaxrl.engine.setup import Setup
from jaxrl.engine.shares import Rows, Transport, joined
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import VisionEncoders, VisionFeatures

T = TypeVar("T")


class Engine(RankEngine, VisionEncoders):
    """Computes with the models of a job. Building one checks the devices and configs, and weights wait for `load`."""

    def __init__(self, setup: Setup, hardware: Hardware, dtype: DTypeLike, transport: Transport) -> None:
        self.backend = hardware.backend  # its name in a config, and that of its folder in a checkpoint
        self.budget = choose_budget(setup, hardware, dtype)
        self.budget.require_room_for_weights()
        super().__init__(self.budget.footprint, transport)
        self._config, self._specs = setup.config, self.budget.footprint.specs
        self._vision = VisionFeatures(self, self.budget)
        self._rows: list[Rows] = []  # of each rank, which the engine sets
        is_sharded = setup.samples and not setup.config.rollout.server and self.budget.footprint.fsdp > 1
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
        self._residence.use(roles)
        self._generator = self._start_generator(roles, sizes, sampling)
        return {role: self.updates() if self._specs.roles[role].trains else 0 for role in roles}

    @phase("rollout")
    def encode_images(self, role: str, images: Sequence[PromptImages]) -> None:
        """Computes the vision features that later calls will read. If any is new, those of other images are let go."""
        self._vision.encode(role, ImageLayout(prompts=images).images)

    @phase("rollout")
    def prefill(self, role: str, tokens: Tokens, images: Sequence[PromptImages]) -> None:
        """Writes the keys and values of the tokens to the cache."""
        features = self._vision.of([role], images)

        def share(rows: Rows) -> tuple[Any, ...]:
            return role, (own := rows.take(tokens)), features.share([own.ids])

        self._in_shares(self.prefill_share, (role, tokens, features), share)

    @phase("rollout")
    def decode(self, burst: Burst, images: Sequence[PromptImages]) -> Decoded:
        # A prompt may end with an image, and a model that keeps its own cache reads the whole prompt again.
        readers = self._sampled_roles if (burst.tokens.ids < 0).any() or not self._sizes.is_paged else ()
        features = [self._vision.of([role], images) for role in readers]

        def share(rows: Rows) -> tuple[Any, ...]:
            own = rows.take(burst)
            return own, [x.share([own.tokens.ids if self._sizes.is_paged else own.sequences]) for x in features]

        by_rank = self._in_shares(self.decode_share, (burst, features), share)
        return Decoded(*(joined(parts, self._rows) for parts in zip(*by_rank, strict=True)))

    @phase("rollout")
    def end_burst(self, table: Ints) -> None:
        """Follows each `decode` of a model with delta layers, once the sampler knows how many of its tokens count."""
        self._in_shares(self.end_burst_share, (table,), lambda rows: (rows.take(table),))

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
        plan, parts = micro_batches(role, batch, features.layout, self.budget), []

        def share(rows: Rows) -> tuple[Any, ...]:
            return plan.share(rows), features.share(plan.ids_of(rows))

        for rows, results in zip(self._rows, self._in_shares(self.forward_share, (plan, features), share), strict=True):
            places = spans(batch.loss_offsets, plan.sequences_of(rows))
            parts += [(places[tokens], outputs) for tokens, outputs in results]
        return in_batch_order(batch, parts)

    @phase("update")
    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Takes an optimiser step, unless the loss or a gradient norm is not finite. Returns those and the metrics."""
        assert not self._generator, "The KV cache would hold the keys of other weights."
        metrics = self._accumulate(objective)
        if math.isfinite(metrics["loss"]):
            metrics |= self._in_shares(self.step_share, (learning_rate,))
            self._vision.forget_trained()
        self._in_shares(self._free_gradients, ())
        return metrics

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. It serves to compare engines and meshes."""
        self._accumulate(objective)
        return self._in_shares(self._gradients, ())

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

    def policy_weights(self, names: Sequence[str], dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        """Some of the policy's trained tensors, by their Hugging Face names. Only rank 0 gets them.

        They are cast before they leave the devices, so a large model can be written out a tensor at a time.
        """
        self._residence.use([POLICY])
        return self._policy_weights(names, dtype)

    @abstractmethod
    def _policy_weights(self, names: Sequence[str], dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]: ...

    @abstractmethod
    def updates(self) -> int:
        """The updates that the trained weights have had, those before a resume included."""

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

    def encode_tiles(self, role: str, tiles: Tiles) -> NDArray[Any]:
        by_rank = self._in_shares(self.encode_share, (role, tiles), lambda rows: (role, rows.take(tiles)))
        return joined(by_rank, self._rows)

    def backward_tiles(self, role: str, tiles: Tiles, gradients: Floats) -> None:
        work = tiles, gradients
        self._in_shares(self._backward_tiles, (role, *work), lambda rows: (role, *rows.take(work)))

    def _in_shares(
        self, method: Callable[..., T], whole: tuple[Any, ...], share: Callable[[Rows], tuple[Any, ...]] | None = None
    ) -> T:
        """Has every rank call a method with its `share` of the `whole` arguments, and returns rank 0's result."""
        own, *others = list(map(share, self._rows)) if share and len(self._rows) > 1 else [whole] * len(self._rows)
        self._transport.scatter([(method.__name__, arguments) for arguments in others])
        return method(*own)

    def _accumulate(self, objective: Objective) -> Metrics:
        features = self._vision.of(self._specs.behind(POLICY), objective.batch.prompt_images, for_update=True)
        plan, results = micro_batches(POLICY, objective.batch, features.layout, self.budget), []

        def share(rows: Rows) -> tuple[Any, ...]:
            own = plan.share(rows)
            return own, features.share(plan.ids_of(rows)), objective.share(plan.sequences_of(rows), own.batch)

        for metrics, *for_features in self._in_shares(self.backward_share, (plan, features, objective), share):
            results += metrics
            features.add_share(*for_features)
        self._vision.backward(features)
        return {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}
