"""The Engine protocol in JAX: it splits host batches into fixed shapes, and hands them to the compiled programs."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from converters.training_state import JAX
from jaxrl.core import devices
from jaxrl.core.checkpoint import restore_state, save_state
from jaxrl.core.forward import PassSettings, forward
from jaxrl.core.generation import DecodeSettings, decode, decode_weights, prefill
from jaxrl.core.kernels import disagreement
from jaxrl.core.models.network import Role, Trained, sharing_once
from jaxrl.core.processes import processes
from jaxrl.core.sharding import Layout, build_mesh, to_host
from jaxrl.core.tower import add_tower_gradients, encode
from jaxrl.core.update import OptimiserSettings, TrainState, add_gradients, apply_gradients, zeros_like
from jaxrl.core.weights import load_part, named_tensors
from jaxrl.engine import POLICY, Batch, Floats, Ints, Metrics, Objective, Samples, Scene, Setup, TokenOutputs
from jaxrl.machine import release_freed_memory
from jaxrl.phases import phase
from jaxrl.planning.memory import Budget, Hardware
from jaxrl.planning.packing import MicroBatch, in_batch_order, rounds
from jaxrl.planning.passes import plan_pass
from jaxrl.planning.scenery import Scenery
from jaxrl.planning.sight import Sight
from jaxrl.planning.tiles import Tiles
from jaxrl.terminal import say

WORTH_RELEASING = 2**26  # for a smaller model, the walk through the heap takes longer than a step


class JaxEngine:
    """The methods are described in `jaxrl.engine.Engine` and `jaxrl.planning.sight.Towers`."""

    backend = JAX

    def __init__(self, setup: Setup) -> None:
        self._config, self._peers = setup.config, processes()
        found = devices.find_devices(self._config.device)
        hardware = Hardware(JAX, found[0].platform, len(found), devices.memory_per_device(found))
        self.budget = Budget.of(setup, hardware, devices.compute_dtype(self._config.model.dtype, found[0]))
        self.budget.require_room_for_weights()
        self._cast = self.budget.footprint.cast
        self.layout = Layout(build_mesh(self.budget.footprint.mesh, found))
        self._sight = Sight(self, self.budget, has_pixels=self._peers.rank == 0)

    @phase("loading")
    def load(self) -> None:
        devices.use_compile_cache()
        if self.layout.platform == "cpu":
            devices.release_memory_after_compiling()
        # Processes that planned each for itself could compile different programs.
        own = self.budget.capacity, self._config.model.fused_attention and self._is_fused_attention_right()
        capacity, is_fused = self._peers.from_leader(own) if self._peers.size > 1 else own
        self.budget, self.layout = (
            replace(self.budget, capacity=capacity, footprint=replace(self.budget.footprint, fused_attention=is_fused)),
            replace(self.layout, fused_attention=is_fused),
        )
        frozen = {key: load_part(part, self.layout) for key, part in self._cast.frozen.items()}
        self.roles = {
            role: Role(
                {name: x for key in plan.frozen for name, x in frozen[key].items()},
                plan.network,
                plan.trains,
                self._cast.trains_tower(role),
            )
            for role, plan in self._cast.roles.items()
        }
        weights = {owner: load_part(part, self.layout) for owner, part in self._cast.trained.items()}
        count = self.layout.put(np.zeros((), np.int32))
        self.state = TrainState(weights, zeros_like(weights), zeros_like(weights), count)

        # What comes out is sharded like what went in, so each buffer is donated to its successor.
        shardings = jax.tree.map(lambda x: x.sharding, self.state)
        self._add_gradients = jax.jit(
            add_gradients,
            static_argnames=("loss", "settings"),
            donate_argnames="total",
            out_shardings=(shardings.weights, None, None),
        )
        self._add_tower_gradients = jax.jit(
            add_tower_gradients, static_argnames="layout", donate_argnames="total", out_shardings=shardings.weights
        )
        self._apply_gradients = jax.jit(
            apply_gradients, static_argnames="settings", donate_argnames="state", out_shardings=(shardings, None)
        )
        self._peers.meet()  # or a slow disk would run out the first collective's time to connect

    def describe(self) -> str:
        mesh = self.layout.mesh
        return self._cast.describe("JAX", mesh.devices.flat[0].device_kind, mesh.shape)

    @phase("rollout")
    def generate(
        self,
        role: str,
        prompts: Sequence[Ints],
        uniforms: Floats,
        stop_ids: Sequence[int],
        scenes: Sequence[Scene] = (),
    ) -> Samples:
        sampler, budget, rollout = self.roles[role], self.budget, self._config.rollout
        settings = DecodeSettings(self.layout.during("decoding"), rollout.temperature, rollout.top_k, rollout.top_p)
        length, slots = budget.prompt_sizes(max(map(len, prompts)))
        most_rows = budget.rollout_batch(sampler.network, slots, uniforms.shape[1])
        view, packing = self._sight.look([role], scenes), self.layout.during("packed")
        self._release_memory()
        model = decode_weights(sampler, self.state.weights, self.layout, bool(budget.decoding_copy(sampler.network)))
        parts = []
        for each in rounds(
            prompts, view.scenery, uniforms, budget.row_shards, most_rows, length, budget.fineness.tokens // 2
        ):
            (packed, lengths, *rest), (features,) = self.layout.put_rows((each, view.features(each.packed)))
            hidden, cache = prefill(sampler, self.state.weights, packed, features, lengths, slots, packing)
            end = decode(model, hidden, cache, lengths, *rest, np.array(stop_ids, np.int32), settings)
            parts.append(to_host((end.tokens, end.lengths, end.stopped, end.logprobs)))
            del cache  # before the next round makes its own
        del model
        self._release_memory()
        return Samples(*(np.concatenate(arrays)[: len(prompts)] for arrays in zip(*parts, strict=True)))

    @phase("forward")
    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        roles, view = self._roles_behind(role), self._sight.look(self._cast.behind(role), batch.scenes)
        rows, results = [], []
        for part, settings in self._split(role, batch, view.scenery):
            rows.append(part.rows)
            inputs = self.layout.put_rows((part.packed, part.responses, view.features(part.packed)))
            results.append(forward(roles, self.state.weights, *inputs, settings))
        return jax.tree.map(lambda *arrays: in_batch_order(rows, arrays), *to_host(results))

    @phase("update")
    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        gradients, metrics = self._accumulate(objective)
        if not math.isfinite(metrics["loss"]):
            return metrics
        train = self._config.train
        settings = OptimiserSettings(train.adam_eps, train.weight_decay, train.max_grad_norm)
        self.state, norms = self._apply_gradients(self.state, gradients, np.float32(learning_rate), settings)
        self._sight.forget_trained()
        return metrics | {name: float(norm) for name, norm in to_host(norms).items()}

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        return dict(self._named(self._accumulate(objective)[0]))

    def weights(self) -> dict[str, Floats]:
        return dict(self._named(self.state.weights))

    def save(self, folder: Path) -> Future[None]:
        return save_state(folder, self.state)

    def restore(self, folder: Path) -> None:
        self.state = restore_state(folder, self.state)
        self._sight.forget_trained()

    def encode_tiles(self, role: str, tiles: Tiles | None) -> NDArray[Any]:
        layout = self.layout.during("packed")
        return to_host(encode(self.roles[role], self.state.weights, self._put_tiles(tiles), layout))

    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        layout = self.layout.during("packed")
        inputs = self._put_tiles(tiles), layout.put_rows(gradients)
        self._total: Trained = self._add_tower_gradients(
            self._total, self.state.weights, self.roles[role], *inputs, layout
        )

    def _put_tiles(self, tiles: Tiles | None) -> Tiles:
        """Only the first process has pixels. It sends each of the others its own rows."""
        if self._peers.size == 1:
            return self.layout.put_rows(tiles)
        shares = tiles and [
            (len(tiles.is_real), Tiles(*(x[rows] for x in tiles)))
            for rows in self.layout.rows_by_process(len(tiles.is_real))
        ]
        count, own = self._peers.scatter(shares)
        sharding = self.layout.sharding((count,), ("rows",))
        return Tiles(*(jax.make_array_from_process_local_data(sharding, x, (count, *x.shape[1:])) for x in own))

    def _is_fused_attention_right(self) -> bool:
        for arch in {plan.network.arch for plan in self._cast.roles.values()}:
            if problem := disagreement(arch, self._cast.dtype, self.layout.platform):
                say(f"warning: fused attention is off, because it failed its test on this device: {problem}.")
                return False
        return True

    def _release_memory(self) -> None:
        if self.layout.platform == "cpu" and sum(self.budget.footprint.held_by_role.values()) > WORTH_RELEASING:
            release_freed_memory()

    def _roles_behind(self, role: str) -> list[Role]:
        return sharing_once(*(self.roles[name] for name in self._cast.behind(role)))

    def _split(self, role: str, batch: Batch, scenery: Scenery) -> Iterator[tuple[MicroBatch, PassSettings]]:
        layout, temperature = self.layout.during("packed"), self._config.rollout.temperature
        for part, remat in plan_pass(role, batch, scenery, self.budget):
            yield part, PassSettings(layout, temperature, self.budget.footprint.head_chunk, remat)

    def _accumulate(self, objective: Objective) -> tuple[Trained, Metrics]:
        roles = self._roles_behind(POLICY)
        view = self._sight.look(self._cast.behind(POLICY), objective.batch.scenes, for_update=True)
        scalars = {name: np.float32(value) for name, value in objective.scalars.items()}
        self._total, results = zeros_like(self.state.weights), []
        for part, settings in self._split(POLICY, objective.batch, view.scenery):
            inputs = (part.packed, part.responses, view.features(part.packed), part.take(objective.targets))
            self._total, metrics, for_features = self._add_gradients(
                self._total, self.state.weights, roles, *self.layout.put_rows(inputs), scalars, objective.loss, settings
            )
            view.collect(part.packed, to_host(for_features))
            # A CPU would take the next one's scratch space while this one still holds its own.
            results.append(jax.block_until_ready(metrics) if self.layout.platform == "cpu" else metrics)
        self._sight.backward(view)
        total, self._total, results = self._total, {}, to_host(results)
        return total, {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}

    def _named(self, trained: Trained) -> Iterator[tuple[str, Any]]:
        for owner, part in self._cast.trained.items():
            yield from ((f"{owner}/{name}", tensor) for name, tensor in named_tensors(part, trained[owner]))
