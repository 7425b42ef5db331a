"""The Engine protocol in torch. Every rank gets each call with the whole batch, and works on its own share of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import array_api_compat.torch as xp
import numpy as np
import torch

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Floats, Metrics
from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.micro_batches import MicroBatch, in_batch_order, micro_batches
from jaxrl.engine.objective import Objective, Segments, TokenOutputs
from jaxrl.engine.packing import Packed, share_of
from jaxrl.engine.phases import phase
from jaxrl.engine.pools import writer
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.requests import Request, Sample, rounds
from jaxrl.engine.sequences import Batch
from jaxrl.engine.setup import Setup
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import BatchFeatures, VisionFeatures
from jaxrl.formats.names import VISION_ENCODER
from jaxrl.formats.training_state import TORCH, open_state, write_torch_rows
from npu_backend import devices
from npu_backend.any_family import AnyDecoder
from npu_backend.forward import PassSettings, token_outputs
from npu_backend.generation import DecodeState, decode, decode_unpacked
from npu_backend.optimiser import Optimiser, Trained
from npu_backend.ranks import Mesh, Ranks
from npu_backend.roles import load_roles


class TorchEngine:
    """The methods are those of `Engine` and `VisionEncoders`. Building one involves no other rank."""

    backend = TORCH

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        self._config, self._ranks = setup.config, ranks
        hardware = Hardware(TORCH, ranks.device.type.replace("cuda", "gpu"), ranks.size, ranks.capacity)
        self.budget = Budget.of(setup, hardware, ranks.compute_dtype(self._config.model.dtype))
        self.budget.require_room_for_weights()
        self._specs, self._shape = self.budget.footprint.specs, self.budget.footprint.mesh
        self._is_sharded, policy = self._shape["fsdp"] > 1, self._specs.roles.get(POLICY)
        # Decoding is faster on a copy: of the whole policy where it is sharded, or else with LoRA merged in.
        self._has_copy = bool(policy and self.budget.decoding_copy(policy.network))
        self._gathers_per_token = self._is_sharded and not self._has_copy
        self._vision = VisionFeatures(self, self.budget, has_pixels=ranks.rank == 0)
        self._samples = setup.task == "generate" or (setup.task == "train" and self._config.algorithm.is_online)

    @phase("loading")
    def load(self) -> None:
        self._mesh = Mesh.over(self._ranks, self._shape["fsdp"])
        self.roles, find = load_roles(self._specs, self._mesh)
        if self._specs.trained:
            self.optimiser = Optimiser(self._specs.trained, find, self._config.train, self._mesh)
        self._ranks.meet()  # or a slow disk would run out the first collective's time to connect

    def describe(self) -> str:
        line = self._specs.describe("torch", devices.name_of(self._ranks.device), self._shape)
        if self._gathers_per_token and self._samples:
            line += "\nwarning: one device cannot hold the policy, so decoding gathers its weights for every token."
        return line

    @phase("rollout")
    @torch.no_grad()
    def decode(self, requests: Sequence[Request]) -> list[Sample]:
        name, stop_ids, ranks = requests[0].role, requests[0].stop_ids, self._ranks
        role, version = self.roles[name], self.optimiser.count if self._specs.roles[name].trains else 0
        copy = role.decoder.gathered() if self._is_sharded else role.decoder.merged(role.parts)
        features = self._vision.of([name], (request.prompt_images for request in requests))
        replay = ranks.device.type == "cuda" and not self._is_sharded

        def is_finished(here: bool) -> bool:
            return all(ranks.gather(here)) if self._gathers_per_token else here

        by_round = []
        with copy if self._has_copy else nullcontext():
            for prompts in rounds(requests, features.layout, self.budget):
                share = share_of(prompts, ranks.rank, ranks.size)
                state = DecodeState(share, self._config.rollout, stop_ids, ranks.device)
                if isinstance(role.decoder, AnyDecoder):
                    decode_unpacked(role, state, is_finished)
                else:
                    decode(role, state, self._gather(features, share.packed)[0], is_finished, replay)
                by_round.append(state.decoded().samples(version))
        return [sample for by_rank in zip(*ranks.gather(by_round), strict=True) for part in by_rank for sample in part]

    @phase("forward")
    @torch.no_grad()
    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        features = self._vision.of(self._specs.behind(role), batch.prompt_images)
        roles, parts = [self.roles[name] for name in features.roles], []
        for part, settings in self._micro_batches(role, batch, features.layout):
            outputs = token_outputs(roles, part, self._gather(features, part.packed), settings)
            parts.append((part.tokens[0], TokenOutputs(*(x if x is None else devices.to_host(x) for x in outputs))))
        return in_batch_order(batch, [part for by_rank in self._ranks.gather(parts) for part in by_rank])

    @phase("update")
    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        metrics = self._accumulate(objective)
        metrics |= self.optimiser.step(learning_rate) if math.isfinite(metrics["loss"]) else {}
        self._vision.forget_trained()
        return metrics

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        self._accumulate(objective)
        return self._whole(lambda trained: trained.gradient)

    def weights(self) -> dict[str, Floats]:
        return self._whole(lambda trained: trained.exact)

    def save(self, folder: Path) -> Future[None]:
        state = self.optimiser.state() if self._mesh.is_first_replica else None

        def write() -> None:
            if state:
                write_torch_rows(folder, state, self._ranks.rank)

        return writer().submit(self._ranks.all_succeed, write)

    def restore(self, folder: Path) -> None:
        self.optimiser.restore(open_state(folder))
        self._vision.forget_trained()
        self._ranks.meet()

    @torch.no_grad()
    def encode_tiles(self, role: str, tiles: Tiles | None) -> Floats:
        features = self.roles[role].run(VISION_ENCODER, self._share_of_tiles(tiles))
        return np.concatenate(self._ranks.gather(devices.to_host(features.float())))

    @torch.enable_grad()
    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        features, ranks = self.roles[role].run(VISION_ENCODER, self._share_of_tiles(tiles), remat=True), self._ranks
        features.backward(
            devices.to_device(share_of(gradients, ranks.rank, ranks.size), ranks.device).to(features.dtype)
        )
        self.optimiser.accumulate()

    def _share_of_tiles(self, tiles: Tiles | None) -> Tiles:
        ranks = self._ranks
        share = ranks.scatter(tiles and [share_of(tiles, rank, ranks.size) for rank in range(ranks.size)])
        return Tiles(*(devices.to_device(array, ranks.device) for array in share))

    def _gather(self, features: BatchFeatures, packed: Packed) -> list[torch.Tensor | None]:
        return [None if x is None else devices.to_device(x, self._ranks.device) for x in features.gather(packed)]

    def _micro_batches(self, role: str, batch: Batch, images: ImageLayout) -> Iterator[tuple[MicroBatch, PassSettings]]:
        """This rank's share of each micro-batch."""
        ranks, temperature = self._ranks, self._config.rollout.temperature
        for part, remat in micro_batches(role, batch, images, self.budget):
            settings = PassSettings(ranks.device, temperature, self.budget.footprint.head_chunk, remat)
            yield share_of(part, ranks.rank, ranks.size).without_spare_slots(), settings

    @torch.enable_grad()
    def _accumulate(self, objective: Objective) -> Metrics:
        features = self._vision.of(self._specs.behind(POLICY), objective.batch.prompt_images, for_update=True)
        roles, put = (
            [self.roles[name] for name in features.roles],
            partial(devices.to_device, device=self._ranks.device),
        )
        scalars, results = {name: put(float(value)) for name, value in objective.scalars.items()}, []
        self.optimiser.clear()
        for part, settings in self._micro_batches(POLICY, objective.batch, features.layout):
            vision = self._gather(features, part.packed)
            live = {n: x.requires_grad_() for n, x in enumerate(vision) if x is not None and n in features.gradients}
            outputs = token_outputs(roles, part, vision, settings)
            outputs = outputs._replace(
                constant_logprobs=None if outputs.logprobs is None else outputs.logprobs.detach()
            )
            targets, segments = part.loss_inputs(objective)
            targets, segments = (
                {name: put(x[0]) for name, x in targets.items()},
                Segments(*(put(x[0]) for x in segments)),
            )
            loss, metrics = objective.loss(xp, outputs, targets | scalars, segments)
            loss.backward()
            features.add_gradients(
                part.packed, {n: devices.to_host(x.grad) for n, x in live.items() if x.grad is not None}
            )
            self.optimiser.accumulate()
            results.append({name: float(value.detach()) for name, value in {"loss": loss, **metrics}.items()})
        for gradients in features.gradients.values():
            self._ranks.sum_in_place(gradients)
        self._vision.backward(features)
        self.optimiser.sum_over_replicas()
        results = [metrics for by_rank in self._ranks.gather(results) for metrics in by_rank]
        return {name: sum(metrics[name] for metrics in results) for name in results[0]}

    def _whole(self, pick: Callable[[Trained], torch.Tensor]) -> dict[str, Floats]:
        share = {name: devices.to_host(pick(trained)) for name, trained in self.optimiser.trained.items()}
        shards = self._mesh.gather_shards(share)
        return {name: np.concatenate([shard[name] for shard in shards]) for name in share}
