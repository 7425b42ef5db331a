"""The Engine protocol in JAX: it splits host batches into fixed shapes, and hands them to the compiled programs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from converters.huggingface import copy_tokenizer, write_model
from converters.peft import Adapter, write_adapter
from jaxrl.core import devices, memory
from jaxrl.core.checkpoint import restore_state, save_state
from jaxrl.core.forward import PassSettings, forward
from jaxrl.core.generation import DecodeSettings, decode, prefill
from jaxrl.core.packing import MicroBatch, bucket, micro_batches, pack
from jaxrl.core.roles import Role, Trained, cast_roles
from jaxrl.core.sharding import Layout, build_mesh
from jaxrl.core.update import OptimiserSettings, TrainState, add_gradients, apply_gradients, zeros_like
from jaxrl.core.weights import check_files, load_part, named_tensors
from jaxrl.engine import (
    CRITIC,
    POLICY,
    REFERENCE,
    Batch,
    Floats,
    Ints,
    Metrics,
    Objective,
    Samples,
    Setup,
    TokenOutputs,
)


class JaxEngine:
    """The methods are described in `jaxrl.engine.Engine`."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._config = setup, setup.config
        found = devices.find_devices(self._config.device)
        self._cast = cast_roles(setup, devices.compute_dtype(self._config.model.dtype, found[0]))
        capacity, resident = devices.memory_per_device(found), self._cast.resident_bytes
        shards_needed = resident / (memory.WEIGHT_SHARE * capacity)
        width = self._cast.roles[POLICY].network.arch.width
        self.layout = Layout(build_mesh(self._config.mesh, found, shards_needed, width))
        weight_shards = len(found) // self.layout.mesh.shape["data"]
        self._budget = memory.Budget.after_weights(capacity, resident, weight_shards, self.layout.platform)

    def check_weights(self) -> None:
        for model, network in self._cast.files:
            check_files(model, network)

    def load(self) -> None:
        devices.use_compile_cache()
        frozen = {key: load_part(part, self.layout) for key, part in self._cast.frozen.items()}
        self.roles = {
            role: Role({name: x for key in plan.frozen for name, x in frozen[key].items()}, plan.network, plan.trains)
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
            out_shardings=(shardings.weights, None),
        )
        self._apply_gradients = jax.jit(
            apply_gradients, static_argnames="settings", donate_argnames="state", out_shardings=(shardings, None)
        )

    def describe(self) -> str:
        mesh = self.layout.mesh
        shape = f" ({', '.join(f'{axis}={size}' for axis, size in mesh.shape.items())})" if mesh.size > 1 else ""
        hardware = f"{mesh.size} x {mesh.devices.flat[0].device_kind}{shape}"
        trained = f"{sum(part.size for part in self._cast.trained.values()):,} values"
        method = " with LoRA" if self._config.model.lora else ""
        return f"JAX on {hardware} in {self._cast.roles[POLICY].network.dtype}, training {trained}{method}."

    def generate(self, role: str, prompts: Sequence[Ints], uniforms: Floats, stop_ids: Sequence[int]) -> Samples:
        sampler, shards, rollout = self.roles[role], self.layout.row_shards, self._config.rollout
        unroll = self._budget.can_unroll(sampler.network)
        settings = DecodeSettings(
            self.layout.during("decoding"), rollout.temperature, rollout.top_k, rollout.top_p, tuple(stop_ids), unroll
        )
        length = bucket(max(map(len, prompts)), smallest=32)
        most_rows = self._budget.rollout_batch(sampler.network, length, uniforms.shape[1])
        rounds = math.ceil(len(prompts) / (shards * most_rows))
        rows = math.ceil(len(prompts) / (shards * rounds))
        filler = rounds * shards * rows - len(prompts)
        texts = [*prompts, *[np.zeros(0, np.int32)] * filler]
        uniforms = np.pad(uniforms, ((0, filler), (0, 0), (0, 0)))

        parts = []
        for start in range(0, len(texts), shards * rows):
            part = slice(start, start + shards * rows)
            by_shard = [texts[part][row : row + rows] for row in range(0, shards * rows, rows)]
            packed = pack(by_shard, rows, length, self._budget.sizes_per_doubling // 2)
            lengths = np.array([len(text) for text in texts[part]], np.int32)
            packed, lengths, draws = self.layout.put_rows((packed, lengths, uniforms[part]))
            hidden, cache = prefill(sampler, self.state.weights, packed, lengths, self.layout.during("packed"))
            end = decode(sampler, self.state.weights, hidden, cache, lengths, draws, settings)
            parts.append(jax.device_get((end.tokens, end.lengths, end.stopped, end.logprobs)))
        return Samples(*(np.concatenate(arrays)[: len(prompts)] for arrays in zip(*parts, strict=True)))

    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        roles = self._roles_behind(role)
        settings, parts = self._split(role, batch)
        results = [
            forward(roles, self.state.weights, *self.layout.put_rows((part.packed, part.responses)), settings)
            for part in parts
        ]
        rows = np.concatenate([part.rows.ravel() for part in parts])
        in_order = np.argsort(rows)[-len(batch.prompts) :]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[in_order], *results)

    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        gradients, metrics = self._accumulate(objective)
        train = self._config.train
        settings = OptimiserSettings(train.adam_eps, train.weight_decay, train.max_grad_norm)
        self.state, norms = self._apply_gradients(self.state, gradients, np.float32(learning_rate), settings)
        return metrics | {name: float(norm) for name, norm in norms.items()}

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        return dict(self._named(self._accumulate(objective)[0]))

    def weights(self) -> dict[str, Floats]:
        return dict(self._named(self.state.weights))

    def save(self, folder: Path) -> None:
        save_state(folder, self.state)

    def restore(self, folder: Path) -> None:
        self.state = restore_state(folder, self.state)

    def export(self, folder: Path) -> None:
        base, lora = self._setup.policy, self._config.model.lora
        tensors = named_tensors(self._cast.trained[POLICY], self.state.weights[POLICY])
        if lora:
            write_adapter(folder, Adapter(lora.rank, lora.alpha, dict(tensors)), base.name, base.revision)
        else:
            write_model(folder, tensors, like=base.folder)
        copy_tokenizer(base.folder, folder)

    def _roles_behind(self, role: str) -> list[Role]:
        return [self.roles[name] for name in ((POLICY, CRITIC) if role == POLICY else (role,)) if name in self.roles]

    def _split(self, role: str, batch: Batch) -> tuple[PassSettings, list[MicroBatch]]:
        # The reference splits a batch as the policy does, so that equal weights give equal log-probs in bfloat16 too.
        networks = [each.network for each in self._roles_behind(POLICY if role == REFERENCE else role)]
        train, samples, per_doubling = self._config.train, batch.lengths.shape[1], self._budget.sizes_per_doubling
        length = bucket(batch.longest_input, per_doubling // 2)
        remat = self._budget.needs_remat(networks, length, samples) if train.remat == "auto" else train.remat
        size = train.micro_batch_size
        if size == "auto":
            size = self._budget.micro_batch(networks, length, samples, remat)
        layout = self.layout.during("packed")
        settings = PassSettings(layout, self._config.rollout.temperature, self._budget.head_chunk, remat)
        return settings, micro_batches(batch, layout.row_shards, size, length, per_doubling)

    def _accumulate(self, objective: Objective) -> tuple[Trained, Metrics]:
        roles = self._roles_behind(POLICY)
        settings, parts = self._split(POLICY, objective.batch)
        scalars = {name: np.float32(value) for name, value in objective.scalars.items()}
        # Row -1, the filler, finds zeros at the end.
        padded = [np.concatenate([target, np.zeros_like(target[:1])]) for target in objective.targets]
        total, results = zeros_like(self.state.weights), []
        for part in parts:
            targets = type(objective.targets)(*(target[part.rows.ravel()] for target in padded))
            inputs = self.layout.put_rows((part.packed, part.responses, targets))
            total, metrics = self._add_gradients(
                total, self.state.weights, roles, *inputs, scalars, objective.loss, settings
            )
            results.append(metrics)
        return total, {name: sum(float(metrics[name]) for metrics in results) for name in results[0]}

    def _named(self, trained: Trained) -> Iterator[tuple[str, Any]]:
        for owner, part in self._cast.trained.items():
            yield from ((f"{owner}/{name}", tensor) for name, tensor in named_tensors(part, trained[owner]))
