"""The Engine protocol in torch. Each rank has one device, so its share of an array has one row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from numpy.typing import NDArray

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Floats, Ints, LossNamespace, Metrics
from jaxrl.engine.decoding import Generator
from jaxrl.engine.memory import Hardware
from jaxrl.engine.micro_batches import MicroBatch
from jaxrl.engine.objective import Objective, Segments, TokenOutputs
from jaxrl.engine.packing import Packed
from jaxrl.engine.phases import phase
from jaxrl.engine.pools import writer
from jaxrl.engine.protocol import Engine
from jaxrl.engine.rank_engine import MicroBatches
from jaxrl.engine.rollout_sizes import RolloutSizes, decoding_copy
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.setup import Setup
from jaxrl.engine.shares import Rows
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import BatchFeatures
from jaxrl.formats.names import VISION_ENCODER
from jaxrl.formats.tensors import as_array
from jaxrl.formats.training_state import TORCH, open_state, write_state
from npu_backend import devices
from npu_backend.any_family_generation import UnpagedGenerator
from npu_backend.experts import describe_slow_experts
from npu_backend.forward import PassSettings, token_outputs
from npu_backend.generation import PagedGenerator
from npu_backend.mesh import Mesh
from npu_backend.offloading import devices_on_host
from npu_backend.optimiser import Optimiser, Trained
from npu_backend.ranks import Ranks
from npu_backend.roles import load_roles
from npu_backend.sequence_sharding import sequence_shards

XP = LossNamespace(array_api_compat.torch, torch.Tensor.detach)


class TorchEngine(Engine):
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        """Involves no other rank."""
        hardware = Hardware(TORCH, ranks.device.type.replace("cuda", "gpu"), ranks.size, ranks.capacity)
        super().__init__(setup, hardware, ranks.compute_dtype(setup.config.model.dtype), ranks)
        self._ranks, self._shape = ranks, self.budget.footprint.mesh
        self._rows = [Rows([rank], ranks.size) for rank in range(ranks.size)]
        self._put = partial(devices.to_device, device=ranks.device)

    @phase("loading")
    def load(self) -> None:
        footprint, train = self.budget.footprint, self._config.train
        self._mesh = Mesh(self._ranks, footprint.fsdp, footprint.sequence, self._config.cluster.timeout)
        if footprint.offload:
            self.budget.require_room_on_host(devices_on_host(self._ranks))
        self.roles, find, self._host_copies = load_roles(self._specs, self._mesh, footprint.offloaded)
        if self._specs.trained:
            self._residence.use(self._specs.behind(POLICY))
            self.optimiser = Optimiser(self._specs.trained, find, train, self._mesh, footprint.offloads_optimiser)
        self._ranks.meet()  # or a slow disk would run out the first collective's time to connect

    def describe(self) -> str:
        line = self._specs.describe("torch", self._ranks.device_name, self._shape) + self.budget.describe_offload()
        if self._decodes_sharded:
            line += "\nwarning: one device cannot hold the policy, so decoding gathers its weights for every token."
        return line + describe_slow_experts(self._specs, self._ranks.device)

    @torch.enable_grad()
    def differentiate(
        self, function: Callable[..., Any], inputs: Mapping[str, Floats]
    ) -> tuple[Floats, dict[str, Floats]]:
        # With several ranks, this may be the process that started them, which should hold no device's memory.
        device = self._ranks.device if self._ranks.size == 1 else torch.device("cpu")
        leaves = {name: devices.to_device(array, device).requires_grad_() for name, array in inputs.items()}
        values = function(XP, leaves)
        # The leaves are added, so that each has a gradient even where the function ignores it.
        total = sum((0 * leaf for leaf in leaves.values()), values).sum()
        gradients = map(devices.to_host, torch.autograd.grad(total, list(leaves.values())))
        return devices.to_host(values.detach()), dict(zip(leaves, gradients, strict=True))

    def weights(self) -> dict[str, Floats]:
        return self._whole(lambda trained: trained.exact)

    def updates(self) -> int:
        return self.optimiser.count

    def save(self, folder: PathLike[str]) -> Future[None]:
        state = self.optimiser.state() if self._mesh.is_first_replica else None

        def write() -> None:
            if state:
                write_state(folder, TORCH, state, self._ranks.rank)

        return writer.submit(self._ranks.all_succeed, write)

    def restore(self, folder: PathLike[str]) -> None:
        self._residence.use(self._specs.behind(POLICY))
        self.optimiser.restore(open_state(folder))
        self._vision.forget_trained()
        self._ranks.meet()

    def peak_memory(self) -> int | None:
        kind = self._ranks.device.type
        return None if kind == "cpu" else int(getattr(torch, kind).max_memory_allocated())

    @torch.no_grad()
    def _encode_tiles(self, role: str, tiles: Tiles) -> Floats:
        return devices.to_host(self.roles[role].run(VISION_ENCODER, Tiles(*map(self._put, tiles))).float())

    @torch.enable_grad()
    def _backward_tiles(self, role: str, tiles: Tiles, gradients: Floats) -> None:
        features = self.roles[role].run(VISION_ENCODER, Tiles(*map(self._put, tiles)), remat=True)
        features.backward(self._put(gradients).to(features.dtype))
        self.optimiser.accumulate()

    def _gradients(self) -> dict[str, Floats]:
        self.optimiser.sum_over_replicas()
        return self._whole(lambda trained: trained.gradient)

    def _start_generator(self, roles: Sequence[str], sizes: RolloutSizes, sampling: Sampling) -> Generator:
        served, network = {name: self.roles[name] for name in roles}, self._specs.roles[roles[0]].network
        first, copy = served[roles[0]], nullcontext()
        # Decoding is faster on a copy: of the whole model where it is sharded, or else with one role's LoRA merged in.
        if decoding_copy(self.budget, network):
            merged = first.parts if len(roles) == 1 else []
            copy = first.decoder.gathered() if self._mesh.shards > 1 else first.decoder.copied(merged)
        kind = PagedGenerator if sizes.is_paged else UnpagedGenerator
        return kind(served, copy, sizes, sampling, self._ranks)

    def _fetch(self, key: str) -> None:
        self._host_copies.fetch(key)

    def _release(self, key: str) -> None:
        self._host_copies.release(key)

    def _free_gradients(self) -> None:
        self.optimiser.free_gradients()

    def _policy_weights(self, names: Sequence[str], dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        exact = (self.optimiser.trained[f"{POLICY}/{name}"].exact for name in names if self._mesh.is_first_replica)
        share = [as_array(rows.detach().to(getattr(torch, dtype.name)).cpu()) for rows in exact]
        shards = self._ranks.to_leader(share)[: self._mesh.shards]
        return dict(zip(names, map(np.concatenate, zip(*shards, strict=True)), strict=bool(shards)))

    def _gather(self, features: BatchFeatures, packed: Packed) -> list[Any]:
        return [self._put(x) if isinstance(x, np.ndarray) else x for x in features.gather(packed)]

    def _run(
        self, parts: MicroBatches, features: BatchFeatures, trains_entropy: bool = False
    ) -> Iterator[tuple[MicroBatch, Any, TokenOutputs]]:
        """Yields each micro-batch, with its vision features and its outputs."""
        ranks, temperature = self._ranks, self._config.rollout.temperature
        roles = [self.roles[name] for name in features.roles]
        shards = sequence_shards(self._mesh.within_sequence)
        settings = partial(PassSettings, ranks.device, shards, temperature, self.budget.footprint.head_chunk)
        for padded, remat in parts:
            part = padded.without_spare_slots().without_spare_tokens()
            vision: list[Any] = self._gather(features, part.packed)
            for index in features.gradients:
                vision[index].requires_grad_()
            yield part, vision, token_outputs(roles, part, vision, settings(remat, trains_entropy))

    @torch.no_grad()
    def _forward(self, parts: MicroBatches, features: BatchFeatures) -> list[tuple[Ints, TokenOutputs]]:
        return [
            (part.tokens[0], TokenOutputs(*(None if output is None else devices.to_host(output) for output in outputs)))
            for part, _, outputs in self._run(parts, features)
        ]

    @torch.enable_grad()
    def _backward(self, parts: MicroBatches, features: BatchFeatures, objective: Objective) -> list[Metrics]:
        scalars, results = {name: self._put(float(value)) for name, value in objective.scalars.items()}, []
        self.optimiser.clear()
        for part, vision, outputs in self._run(parts, features, objective.trains_entropy):
            arrays, segments = part.loss_inputs(objective)
            targets = scalars | {name: self._put(array[0]) for name, array in arrays.items()}
            loss, metrics = objective.loss(XP, outputs, targets, Segments(*(self._put(x[0]) for x in segments)))
            loss.backward()
            reached = [index for index in features.gradients if vision[index].grad is not None]
            features.add_gradients(part.packed, {index: devices.to_host(vision[index].grad) for index in reached})
            self.optimiser.accumulate()
            results.append({name: float(value.detach()) for name, value in {"loss": loss, **metrics}.items()})
        return results

    def _step(self, learning_rate: float) -> Metrics:
        self.optimiser.sum_over_replicas()
        return self.optimiser.step(learning_rate)

    def _whole(self, pick: Callable[[Trained], torch.Tensor]) -> dict[str, Floats]:
        share = {name: devices.to_host(pick(trained)) for name, trained in self.optimiser.trained.items()}
        shards = self._mesh.gather_shards(share)
        return {name: np.concatenate([shard[name] for shard in shards]) for name in share}
