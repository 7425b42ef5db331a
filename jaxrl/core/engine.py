"""The Engine protocol in JAX: it splits host batches into fixed shapes, and hands them to the compiled programs."""

from collections.abc import Iterator, Sequence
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
from jaxrl.core.models.network import Role, Trained
from jaxrl.core.sharding import Layout, build_mesh
from jaxrl.core.tower import add_tower_gradients, encode
from jaxrl.core.update import OptimiserSettings, TrainState, add_gradients, apply_gradients, zeros_like
from jaxrl.core.weights import load_part, named_tensors
from jaxrl.engine import POLICY, Batch, Floats, Ints, Metrics, Objective, Samples, Scene, Setup, TokenOutputs
from jaxrl.machine import release_freed_memory
from jaxrl.planning.memory import WEIGHT_SHARE, Budget
from jaxrl.planning.mesh import mesh_shape
from jaxrl.planning.packing import MicroBatch, bucket, in_batch_order, rounds
from jaxrl.planning.passes import Fineness, plan_pass
from jaxrl.planning.roles import cast_roles
from jaxrl.planning.scenery import Scenery
from jaxrl.planning.sight import Sight
from jaxrl.planning.tiles import Tiles

TRAINED_BYTES = 16  # a float32 weight, its gradient and two Adam moments
WORTH_RELEASING = 2**26  # for a smaller model, the walk through the heap takes longer than a step


class JaxEngine:
    """The methods are described in `jaxrl.engine.Engine` and `jaxrl.planning.sight.Towers`."""

    backend = JAX

    def __init__(self, setup: Setup) -> None:
        self._config = setup.config
        found = devices.find_devices(self._config.device)
        self._cast = cast_roles(setup, devices.compute_dtype(self._config.model.dtype, found[0]))
        capacity, resident = devices.memory_per_device(found), self._cast.resident_bytes(TRAINED_BYTES)
        shape = mesh_shape(self._config.mesh, len(found), resident / (WEIGHT_SHARE * capacity), self._cast.width)
        self.layout = Layout(build_mesh(shape, found))
        self._weight_shards = len(found) // shape["data"]
        self._budget = Budget.after_weights(capacity, resident / self._weight_shards, self.layout.platform)
        self._sight = Sight(self._cast, self, self._budget, self.layout.row_shards)

    def load(self) -> None:
        devices.use_compile_cache()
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
        count = jax.device_put(np.int32(0), self.layout.sharding((), ()))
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

    def describe(self) -> str:
        mesh = self.layout.mesh
        return self._cast.describe("JAX", mesh.devices.flat[0].device_kind, mesh.shape)

    def generate(
        self,
        role: str,
        prompts: Sequence[Ints],
        uniforms: Floats,
        stop_ids: Sequence[int],
        scenes: Sequence[Scene] = (),
    ) -> Samples:
        sampler, shards, rollout = self.roles[role], self.layout.row_shards, self._config.rollout
        # Unrolled decoding is faster, and holds a second copy of the layers.
        copy_bytes = sampler.network.bytes_of("model.layers.") / self._weight_shards
        unroll = self._budget.can_spare(copy_bytes)
        settings = DecodeSettings(
            self.layout.during("decoding"), rollout.temperature, rollout.top_k, rollout.top_p, tuple(stop_ids)
        )
        length = bucket(max(map(len, prompts)), smallest=32)
        slots = bucket(length, smallest=128)  # fewer sizes still: of all programs, this loop is the slowest to compile
        most_rows = self._budget.rollout_batch(sampler.network, slots, uniforms.shape[1], unroll * copy_bytes)
        view = self._sight.look([role], scenes)
        self._release_memory()
        model = decode_weights(sampler, self.state.weights, self.layout, unroll)
        parts = []
        for each in rounds(
            prompts, view.scenery, uniforms, shards, most_rows, length, self._budget.sizes_per_doubling // 2
        ):
            (packed, lengths, *rest), (features,) = self.layout.put_rows((each, view.features(each.packed)))
            packing = self.layout.during("packed")
            hidden, cache = prefill(sampler, self.state.weights, packed, features, lengths, slots, packing)
            end = decode(model, hidden, cache, lengths, *rest, settings)
            parts.append(jax.device_get((end.tokens, end.lengths, end.stopped, end.logprobs)))
        del model, cache
        self._release_memory()
        return Samples(*(np.concatenate(arrays)[: len(prompts)] for arrays in zip(*parts, strict=True)))

    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        roles, view = self._roles_behind(role), self._sight.look(self._cast.behind(role), batch.scenes)
        rows, results = [], []
        for part, settings in self._split(role, batch, view.scenery):
            rows.append(part.rows)
            inputs = self.layout.put_rows((part.packed, part.responses, view.features(part.packed)))
            results.append(forward(roles, self.state.weights, *inputs, settings))
        return jax.tree.map(lambda *arrays: in_batch_order(rows, arrays), *results)

    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        gradients, metrics = self._accumulate(objective)
        train = self._config.train
        settings = OptimiserSettings(train.adam_eps, train.weight_decay, train.max_grad_norm)
        self.state, norms = self._apply_gradients(self.state, gradients, np.float32(learning_rate), settings)
        self._sight.forget_trained()
        return metrics | {name: float(norm) for name, norm in norms.items()}

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        return dict(self._named(self._accumulate(objective)[0]))

    def weights(self) -> dict[str, Floats]:
        return dict(self._named(self.state.weights))

    def save(self, folder: Path) -> None:
        save_state(folder, self.state)

    def restore(self, folder: Path) -> None:
        self.state = restore_state(folder, self.state)
        self._sight.forget_trained()

    def encode_tiles(self, role: str, tiles: Tiles | None) -> NDArray[Any]:
        layout = self.layout.during("packed")
        return np.asarray(encode(self.roles[role], self.state.weights, layout.put_rows(tiles), layout))

    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        layout = self.layout.during("packed")
        inputs = layout.put_rows((tiles, gradients))
        self._total: Trained = self._add_tower_gradients(
            self._total, self.state.weights, self.roles[role], *inputs, layout
        )

    def _release_memory(self) -> None:
        if self.layout.platform == "cpu" and self._cast.resident_bytes(TRAINED_BYTES) > WORTH_RELEASING:
            release_freed_memory()

    def _roles_behind(self, role: str) -> list[Role]:
        return [self.roles[name] for name in self._cast.behind(role)]

    def _split(self, role: str, batch: Batch, scenery: Scenery) -> Iterator[tuple[MicroBatch, PassSettings]]:
        config, budget, layout = self._config, self._budget, self.layout.during("packed")
        fineness = Fineness(1, min(budget.sizes_per_doubling // 2, 2), budget.sizes_per_doubling)
        for part, remat in plan_pass(
            batch, scenery, self._cast.sizing(role), config.train, budget, layout.row_shards, fineness
        ):
            yield part, PassSettings(layout, config.rollout.temperature, budget.head_chunk, remat)

    def _accumulate(self, objective: Objective) -> tuple[Trained, Metrics]:
        roles, view = self._roles_behind(POLICY), self._sight.look(self._cast.behind(POLICY), objective.batch.scenes)
        scalars = {name: np.float32(value) for name, value in objective.scalars.items()}
        self._total, results = zeros_like(self.state.weights), []
        for part, settings in self._split(POLICY, objective.batch, view.scenery):
            inputs = (part.packed, part.responses, view.features(part.packed), part.take(objective.targets))
            self._total, metrics, for_features = self._add_gradients(
                self._total, self.state.weights, roles, *self.layout.put_rows(inputs), scalars, objective.loss, settings
            )
            view.collect(part.packed, jax.device_get(for_features))
            results.append(metrics)
        self._sight.backward(view)
        total, self._total = self._total, {}
        return total, {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}

    def _named(self, trained: Trained) -> Iterator[tuple[str, Any]]:
        for owner, part in self._cast.trained.items():
            yield from ((f"{owner}/{name}", tensor) for name, tensor in named_tensors(part, trained[owner]))
