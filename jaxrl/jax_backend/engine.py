"""The Engine protocol in JAX: it splits host batches into fixed shapes, and hands them to the compiled programs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import numpy as np
import psutil
from numpy.typing import NDArray

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Floats, Ints, Metrics
from jaxrl.engine.machine import release_freed_memory
from jaxrl.engine.memory import Hardware
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.offloading import host_memory
from jaxrl.engine.phases import phase
from jaxrl.engine.protocol import Engine
from jaxrl.engine.rank_engine import MicroBatches
from jaxrl.engine.rollout_sizes import RolloutSizes, decoding_copy
from jaxrl.engine.sampling import Sampling
from jaxrl.engine.setup import Setup
from jaxrl.engine.tiles import Tiles
from jaxrl.engine.vision_features import BatchFeatures
from jaxrl.formats.training_state import JAX
from jaxrl.jax_backend import devices
from jaxrl.jax_backend.checkpoint import restore_state, save_state
from jaxrl.jax_backend.forward import PassSettings, forward
from jaxrl.jax_backend.generation import DecodeSettings, JaxGenerator
from jaxrl.jax_backend.kernel_check import check_fused_attention
from jaxrl.jax_backend.mesh import build_mesh
from jaxrl.jax_backend.modules.network import Role, Trained, Weights, sharing_once
from jaxrl.jax_backend.offloading import DEVICE, HOST, HostCopies, devices_on_host, shardings_in
from jaxrl.jax_backend.processes import processes
from jaxrl.jax_backend.sharding import Layout, to_host
from jaxrl.jax_backend.update import XP, OptimiserSettings, TrainState, add_gradients, apply_gradients, zeros_like
from jaxrl.jax_backend.vision_encoder import add_encoder_gradients, encode
from jaxrl.jax_backend.weights import chosen_tensors, load_part, log_unsplit, named_tensors

WORTH_RELEASING = 0.25  # of the host's memory. A smaller job keeps what it frees, which is slow to get back


class JaxEngine(Engine):
    def __init__(self, setup: Setup) -> None:
        self._peers, found = processes(), devices.find_devices(setup.config.device)
        hardware = Hardware(JAX, found[0].platform, len(found), devices.memory_per_device(found))
        dtype = devices.compute_dtype(setup.config.model.dtype, found[0])
        super().__init__(setup, hardware, dtype, self._peers)
        self.layout = Layout(build_mesh(self.budget.footprint.mesh, found))
        self._devices, self._rows = found, self.layout.rows_by_process

    @phase("loading")
    def load(self) -> None:
        devices.use_compile_cache()
        if self.layout.platform == "cpu":
            devices.release_memory_after_compiling()
        # Processes that planned each for itself could compile different programs.
        archs, is_fused = [spec.network.arch for spec in self._specs.roles.values()], False
        if self._peers.rank == 0:
            log_unsplit(self._specs, self.layout)
            if self._config.model.fused_attention:
                is_fused = check_fused_attention(archs, self._specs.dtype, self.layout)
        decided = self.budget.capacity, is_fused
        capacity, is_fused = self._peers.from_leader(decided) if self._peers.size > 1 else decided
        footprint = replace(self.budget.footprint, fused_attention=is_fused)
        self.budget = replace(self.budget, capacity=capacity, footprint=footprint)
        self.layout = replace(self.layout, fused_attention=is_fused)
        if footprint.offload:
            self.budget.require_room_on_host(devices_on_host(self.layout.mesh))
        self._host_copies = copies = HostCopies(footprint.offloaded, self._specs.trained)
        frozen = {
            key: copies.add(key, load_part(x, self.layout, is_frozen=True)) for key, x in self._specs.frozen.items()
        }
        self.roles = {
            role: Role(
                {name: x for key in spec.frozen for name, x in frozen[key].items()},
                spec.network,
                spec.trains,
                self._specs.trains_vision_encoder(role),
            )
            for role, spec in self._specs.roles.items()
        }
        weights = {key: copies.add(key, load_part(part, self.layout)) for key, part in self._specs.trained.items()}
        count, memory = self.layout.put(np.zeros((), np.int32)), HOST if footprint.offloads_optimiser else DEVICE
        self.state = TrainState(weights, zeros_like(weights, memory), zeros_like(weights, memory), count)

        # What comes out is sharded like what went in, so each buffer is donated to its successor.
        shardings = shardings_in(DEVICE, self.state)
        self._add_gradients = jax.jit(
            add_gradients,
            static_argnames=("loss", "settings"),
            donate_argnames="total",
            out_shardings=(shardings.weights, None, None),
        )
        self._add_encoder_gradients = jax.jit(
            add_encoder_gradients, static_argnames="layout", donate_argnames="total", out_shardings=shardings.weights
        )
        self._peers.connect(self._devices)

    def describe(self) -> str:
        mesh = self.layout.mesh
        line = self._specs.describe("JAX", mesh.devices.flat[0].device_kind, mesh.shape)
        line += self.budget.describe_offload()
        if self._decodes_sharded:
            line += "\nwarning: a second copy of the policy does not fit, so decoding talks more between devices."
        return line

    def stop_decoding(self) -> None:
        super().stop_decoding()
        self._release_memory()

    def differentiate(
        self, function: Callable[..., Any], inputs: Mapping[str, Floats]
    ) -> tuple[Floats, dict[str, Floats]]:
        def total(inputs: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
            values = function(XP, inputs)
            return values.sum(), values

        devices.use_compile_cache()  # JAX looks for one only at its first compilation
        gradients, values = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(dict(inputs)))
        return values, gradients

    def weights(self) -> dict[str, Floats]:
        return dict(self._named(self.state.weights))

    def updates(self) -> int:
        return int(to_host(self.state.adam_count))

    def save(self, folder: PathLike[str]) -> Future[None]:
        return save_state(folder, self.state)

    def restore(self, folder: PathLike[str]) -> None:
        self.state = restore_state(folder, self.state)
        self._vision.forget_trained()

    def peak_memory(self) -> int | None:
        return max((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in self.layout.mesh.local_devices) or None

    def _encode_tiles(self, role: str, tiles: Tiles) -> NDArray[Any]:
        layout = self.layout.during("packed")
        return to_host(layout.own_rows(encode(self.roles[role], self.state.weights, layout.put_rows(tiles), layout)))

    def _backward_tiles(self, role: str, tiles: Tiles, gradients: Floats) -> None:
        layout = self.layout.during("packed")
        self._total: Trained = self._add_encoder_gradients(
            self._total, self.state.weights, self.roles[role], *layout.put_rows((tiles, gradients)), layout
        )

    def _gradients(self) -> dict[str, Floats]:
        return dict(self._named(self._total))

    def _agreed_size(self, size: int) -> int:
        return self._peers.largest(size)

    def _release_memory(self) -> None:
        if self.layout.platform != "cpu":
            return
        if psutil.Process().memory_info().rss > WORTH_RELEASING * host_memory() / self._peers.size:
            release_freed_memory()

    def _start_generator(self, roles: Sequence[str], sizes: RolloutSizes, sampling: Sampling) -> JaxGenerator:
        self._release_memory()
        has_copy = bool(decoding_copy(self.budget, self.roles[roles[0]].network))
        layout = self.layout.during("decoding" if has_copy else "decoding in place")
        settings = DecodeSettings(layout, sampling)
        return JaxGenerator({name: self.roles[name] for name in roles}, self.state.weights, sizes, settings)

    def _fetch(self, key: str) -> None:
        self._host_copies.fetch(key, self._holders(key))

    def _release(self, key: str) -> None:
        self._host_copies.release(key, self._holders(key))

    def _holders(self, key: str) -> list[Weights]:
        """The dicts from which the programs take a part's arrays."""
        users = [self.roles[role].frozen for role, spec in self._specs.roles.items() if key in spec.frozen]
        return users or [self.state.weights[key]]

    def _free_gradients(self) -> None:
        self._total = {}

    def _policy_weights(self, names: Sequence[str], dtype: np.dtype[Any]) -> dict[str, NDArray[Any]]:
        return dict(chosen_tensors(self._specs.trained[POLICY], self.state.weights[POLICY], set(names), dtype))

    def _forward(self, parts: MicroBatches, features: BatchFeatures) -> list[tuple[Ints, TokenOutputs]]:
        roles, tokens, outputs = sharing_once(*(self.roles[name] for name in features.roles)), [], []
        for part, remat in parts:
            inputs = self.layout.put_rows((part.packed, part.loss_tokens, features.gather(part.packed)))
            tokens.append(part.tokens)
            outputs.append(forward(roles, self.state.weights, *inputs, self._pass_settings(remat)))
        return list(zip(tokens, to_host(self.layout.own_rows(outputs)), strict=True))

    def _backward(self, parts: MicroBatches, features: BatchFeatures, objective: Objective) -> list[Metrics]:
        roles = sharing_once(*(self.roles[name] for name in features.roles))
        scalars = {name: np.float32(value) for name, value in objective.scalars.items()}
        self._total, results, rank = zeros_like(self.state.weights), [], self._peers.rank
        # Where several processes hold a row, the first adds its gradients for the features. To the others it is text.
        counts = ~np.isin(self._rows[rank].own, [row for rows in self._rows[:rank] for row in rows.own])[:, None]
        for part, remat in parts:
            inputs = (part.packed, part.loss_tokens, features.gather(part.packed), *part.loss_inputs(objective))
            inputs, settings = self.layout.put_rows(inputs), self._pass_settings(remat, objective.trains_entropy)
            self._total, metrics, for_features = self._add_gradients(
                self._total, self.state.weights, roles, *inputs, scalars, objective.loss, settings
            )
            counted = part.packed._replace(ids=counts * part.packed.ids)
            features.add_gradients(counted, to_host(self.layout.own_rows(for_features)))
            # A CPU would take the next one's scratch space while this one still holds its own.
            results.append(jax.block_until_ready(metrics) if self.layout.platform == "cpu" else metrics)
        return [] if rank else to_host(results)  # they are sums over all devices already

    def _step(self, learning_rate: float) -> Metrics:
        train, is_offloaded = self._config.train, self.budget.footprint.offloads_optimiser
        settings = OptimiserSettings(train.adam_eps, train.weight_decay, train.max_grad_norm, is_offloaded)
        self.state, norms = apply_gradients(self.state, self._total, learning_rate, settings)
        return {name: float(norm) for name, norm in to_host(norms).items()}

    def _pass_settings(self, remat: bool, trains_entropy: bool = False) -> PassSettings:
        temperature, head_chunk = self._config.rollout.temperature, self.budget.footprint.head_chunk
        return PassSettings(self.layout.during("packed"), temperature, head_chunk, remat, trains_entropy)

    def _named(self, trained: Trained) -> Iterator[tuple[str, Any]]:
        for owner, part in self._specs.trained.items():
            yield from ((f"{owner}/{name}", tensor) for name, tensor in named_tensors(part, trained[owner]))
