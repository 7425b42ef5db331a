"""The Engine protocol in torch. Every rank gets each call with the whole batch, and works on its own share of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import array_api_compat.torch as xp
import numpy as np
import torch

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Floats, Ints, Metrics
from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.micro_batches import plan_pass
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.packing import MicroBatch, Packed, in_batch_order, rounds, share_of
from jaxrl.engine.phases import phase
from jaxrl.engine.pools import writer
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.requests import Samples
from jaxrl.engine.sequences import Batch, PromptImages
from jaxrl.engine.setup import Setup
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import BatchFeatures, VisionFeatures
from jaxrl.formats.names import VISION_ENCODER
from jaxrl.formats.training_state import TORCH, open_state, write_torch_rows
from npu_backend import devices
from npu_backend.any_family import AnyDecoder
from npu_backend.forward import PassSettings, token_outputs
from npu_backend.generation import Answers, decode, decode_unpacked
from npu_backend.optimiser import Optimiser, Trained
from npu_backend.ranks import Mesh, Ranks
from npu_backend.roles import load_roles


class TorchEngine:
    """An `Engine`, and the `VisionEncoders` of its `VisionFeatures`. Building one involves no other rank."""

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
        self._samples = setup.task == "generate" or (setup.task == "train" and self._config.is_online)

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
    def generate(
        self,
        role: str,
        prompts: Sequence[Ints],
        uniforms: Floats,
        stop_ids: Sequence[int],
        prompt_images: Sequence[PromptImages] = (),
    ) -> Samples:
        sampler, ranks, per_token = self.roles[role], self._ranks, self._gathers_per_token
        length, slots = self.budget.prompt_sizes(max(map(len, prompts)))
        most_rows = self.budget.rollout_batch(self._specs.roles[role].network, slots, uniforms.shape[1])
        copy = sampler.decoder.gathered() if self._is_sharded else sampler.decoder.merged(sampler.parts)
        view, replay = self._vision.look([role], prompt_images), ranks.device.type == "cuda" and not self._is_sharded

        def is_finished(here: bool) -> bool:
            return all(ranks.gather(here)) if per_token else here

        own = []
        with copy if self._has_copy else nullcontext():
            for each in rounds(
                prompts, view.image_layout, uniforms, ranks.size, most_rows, length, self.budget.fineness.tokens
            ):
                share = share_of(each, ranks.rank, ranks.size)
                answers = Answers(share, self._config.rollout, stop_ids, ranks.device)
                if isinstance(sampler.decoder, AnyDecoder):
                    own.append(decode_unpacked(sampler, answers, is_finished))
                else:
                    own.append(decode(sampler, answers, self._features(view, share.packed)[0], is_finished, replay))
        parts = [part for by_rank in zip(*ranks.gather(own), strict=True) for part in by_rank]
        return Samples(*(np.concatenate(arrays)[: len(prompts)] for arrays in zip(*parts, strict=True)))

    @phase("forward")
    @torch.no_grad()
    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        view = self._vision.look(self._specs.behind(role), batch.prompt_images)
        roles = [self.roles[name] for name in view.roles]
        own = []
        for part, settings in self._split(role, batch, view.image_layout):
            outputs = token_outputs(roles, part, self._features(view, part.packed), settings)._asdict()
            own.append((part.rows, {name: devices.to_host(x) for name, x in outputs.items() if x is not None}))
        rows, results = zip(*(result for by_rank in self._ranks.gather(own) for result in by_rank), strict=True)
        return TokenOutputs(**{name: in_batch_order(rows, [each[name] for each in results]) for name in results[0]})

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
        features = self.roles[role].run(VISION_ENCODER, self._own_tiles(tiles))
        return np.concatenate(self._ranks.gather(devices.to_host(features.float())))

    @torch.enable_grad()
    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        features, ranks = self.roles[role].run(VISION_ENCODER, self._own_tiles(tiles), remat=True), self._ranks
        features.backward(
            devices.to_device(share_of(gradients, ranks.rank, ranks.size), ranks.device).to(features.dtype)
        )
        self.optimiser.accumulate()

    def _own_tiles(self, tiles: Tiles | None) -> Tiles:
        ranks = self._ranks
        own = ranks.scatter(tiles and [share_of(tiles, rank, ranks.size) for rank in range(ranks.size)])
        return Tiles(*(devices.to_device(array, ranks.device) for array in own))

    def _features(self, view: BatchFeatures, packed: Packed) -> list[torch.Tensor | None]:
        return [None if own is None else devices.to_device(own, self._ranks.device) for own in view.features(packed)]

    def _split(self, role: str, batch: Batch, image_layout: ImageLayout) -> Iterator[tuple[MicroBatch, PassSettings]]:
        """This rank's micro-batches. Every rank has as many."""
        ranks, temperature = self._ranks, self._config.rollout.temperature
        for part, remat in plan_pass(role, batch, image_layout, self.budget):
            settings = PassSettings(ranks.device, temperature, self.budget.footprint.head_chunk, remat)
            yield share_of(part, ranks.rank, ranks.size), settings

    @torch.enable_grad()
    def _accumulate(self, objective: Objective) -> Metrics:
        view = self._vision.look(self._specs.behind(POLICY), objective.batch.prompt_images, for_update=True)
        roles, device = [self.roles[name] for name in view.roles], self._ranks.device
        scalars = {name: devices.to_device(float(value), device) for name, value in objective.scalars.items()}
        self.optimiser.clear()
        own = []
        for part, settings in self._split(POLICY, objective.batch, view.image_layout):
            targets = type(objective.targets)(*(devices.to_device(x, device) for x in part.take(objective.targets)))
            features = self._features(view, part.packed)
            seen = {
                n: own.requires_grad_() for n, own in enumerate(features) if own is not None and n in view.gradients
            }
            outputs = token_outputs(roles, part, features, settings)
            constant = None if outputs.logprobs is None else outputs.logprobs.detach()
            loss, metrics = objective.loss(xp, outputs._replace(constant_logprobs=constant), targets, scalars)
            loss.backward()
            view.collect(part.packed, {n: devices.to_host(own.grad) for n, own in seen.items() if own.grad is not None})
            self.optimiser.accumulate()
            own.append({name: float(value.detach()) for name, value in {"loss": loss, **metrics}.items()})
        for gradients in view.gradients.values():
            self._ranks.sum_in_place(gradients)
        self._vision.backward(view)
        self.optimiser.sum_over_replicas()
        results = [metrics for by_rank in self._ranks.gather(own) for metrics in by_rank]
        return {name: sum(metrics[name] for metrics in results) for name in results[0]}

    def _whole(self, pick: Callable[[Trained], torch.Tensor]) -> dict[str, Floats]:
        own = {name: devices.to_host(pick(trained)) for name, trained in self.optimiser.trained.items()}
        shards = self._mesh.gather_shards(own)
        return {name: np.concatenate([shard[name] for shard in shards]) for name in own}
