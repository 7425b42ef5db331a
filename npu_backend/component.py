"""A component of a transformers model, with all its adapters and heads. The roles that share its weights share it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from jaxrl.engine.roles import Part
from jaxrl.formats.names import LANGUAGE, SCORE, SCORE_BIAS, component_of, is_expert, is_lora, is_score, module_of
from jaxrl.formats.peft import module_pattern
from npu_backend.attention import recomputed
from npu_backend.experts import ExpertLinear, RoutedExperts, Router
from npu_backend.mesh import Mesh
from npu_backend.onednn import linear, prepacked
from npu_backend.quantised import packed_weight


class Component(nn.Module):
    """A decoder, a vision encoder or a projector. It is built empty, and its user sets its values.

    It holds weights in the dtype that it computes in, and score heads and routers in float32.
    """

    kind = LANGUAGE

    def __init__(self, body: Part, parts: Mapping[str, Part], trained: set[str], mesh: Mesh) -> None:
        """Of the `parts`, one is the `body`. The others are adapters, heads, or both."""
        super().__init__()
        self.arch = body.network.arch
        self._active: list[str] = []
        self._gates: Mapping[str, Tensor] | None = None  # unless a step is being decoded
        self._remat = False
        with init_empty_weights():
            layers = self._build(body)
            self._add_adapters_and_heads(parts)
        for module in self.modules():
            if type(module) is nn.Linear:
                module.forward = lambda x, layer=module: linear(x, layer.weight, layer.bias)  # type: ignore
            elif isinstance(module, RoutedExperts):
                module.usage = lambda: (self._active, self._gates)
        for key, part in parts.items():
            for name in filter(self.holds, part.shapes):
                is_exact = is_score(name) or name in self.arch.routers
                dtype = torch.float32 if is_exact else getattr(torch, part.network.dtype.name)
                weight = torch.empty(part.shapes[name], dtype=dtype, device="meta")
                if pieces := part.network.pieces(name):
                    weight = packed_weight(self.place(key, name)[0], pieces, dtype)
                setattr(*self.place(key, name), nn.Parameter(weight, requires_grad=key in trained))
        self._tie()
        for layer in layers:
            layer.forward = partial(self._run_layer, layer.forward)
        if mesh.within_replica is not None:
            self._shard(mesh, layers)
        buffers = dict(self.named_buffers())
        self.to_empty(device=mesh.ranks.device)
        self._tie()
        for name, buffer in self.named_buffers():
            buffer.copy_(buffers[name])
        self.eval()

    def holds(self, name: str) -> bool:
        return component_of(name) == self.kind

    def place(self, key: str, name: str) -> tuple[nn.Module, str]:
        """The module and the attribute that hold the weight `name` of the part `key`."""
        path, _, leaf = name.rpartition(".")
        if is_score(name):
            return self.scores[label(key)], leaf
        module = self.get_submodule(f"{path}.{label(key)}" if is_lora(name) else path)
        return module.get_base_layer() if isinstance(module, LoraLayer) else module, leaf

    def forward(self, adapters: list[str], remat: bool, *inputs: Any) -> Any:
        """Computes with these adapters. All use of the weights is in here, since FSDP2 gathers them for this call."""
        self._active[:], self._remat = adapters, remat  # PEFT passes over a name that is no adapter's
        return self._compute(*inputs)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Keeps the weights whole, so that passes with no gradient need no other rank.

        FSDP2's hooks are set aside too. They wait on streams of their own, which a graph's capture does not allow.
        """
        units: list[Any] = [module for module in self.modules() if isinstance(module, FSDPModule)]
        hooks = [(unit._forward_pre_hooks, unit._forward_hooks) for unit in units]
        try:
            for unit in units:
                unit.unshard()
                unit._forward_pre_hooks, unit._forward_hooks = {}, {}
            yield
        finally:
            for unit, its in zip(units, hooks, strict=True):
                unit._forward_pre_hooks, unit._forward_hooks = its
                unit.reshard()

    @contextmanager
    def copied(self, merged: list[str]) -> Iterator[None]:
        """Decodes from a copy of the weights that has the `merged` adapters added in. With none, all act as before."""
        plain = [module for module in self.modules() if type(module) is nn.Linear]
        before = {module: module.forward for module in (*plain, *self._adapted_linears)}
        try:
            for layer in self._adapted_linears if merged else ():
                plain.remove(base := layer.get_base_layer())
                weight = base.weight
                for name in filter(layer.lora_A.__contains__, merged):
                    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
                    weight = torch.addmm(weight, b, a, alpha=layer.scaling[name])
                layer.forward = prepacked(weight, base.bias)
            for module in plain:
                module.forward = prepacked(module.weight, module.bias)  # type: ignore
            with ExitStack() as copies:
                for experts in (module for module in self.modules() if isinstance(module, ExpertLinear)):
                    copies.enter_context(experts.copied(merged))
                yield
        finally:
            for module, forward in before.items():
                module.forward = forward  # type: ignore

    @contextmanager
    def gated(self, gates: Mapping[str, Tensor]) -> Iterator[None]:
        """A step of decoding, which roles may share: each of these adapters acts where its gate [tokens, 1] is true."""
        try:
            self._gates = gates
            yield
        finally:
            self._gates = None

    def _build(self, body: Part) -> list[nn.Module]:
        """Adds the modules, under the paths of their weights. Returns the layers, which are sharded and recomputed."""
        raise NotImplementedError

    def _compute(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def _tie(self) -> None:
        """Makes the modules that share a weight share it again, after the weights were replaced."""

    def _add_adapters_and_heads(self, parts: Mapping[str, Part]) -> None:
        self.scores = nn.ModuleDict()
        for key, part in parts.items():
            names, lora = list(filter(self.holds, part.shapes)), part.network.lora
            if SCORE in names:
                self.scores[label(key)] = nn.Linear(self.arch.hidden_size, 1, bias=SCORE_BIAS in names)
            for path in dict.fromkeys(module_of(name) for name in names if is_lora(name)):
                if lora and isinstance(experts := self.get_submodule(path), ExpertLinear):
                    experts.add_adapter(label(key), lora.scale(path))
            names = [name for name in names if not (self.arch.experts and is_expert(name))]  # PEFT adds the others
            if lora and any(map(is_lora, names)):
                where = {"target_modules": module_pattern(names), "fan_in_fan_out": bool(self.arch.transposed)}
                adapter = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, **where)
                inject_adapter_in_model(adapter, self, label(key), low_cpu_mem_usage=True)
                del self.peft_config  # or PEFT warns of the next adapter
                for path, scale in lora.scales:
                    if self.holds(path):
                        self.get_submodule(path).scaling[label(key)] = scale  # type: ignore
        adapted: list[Any] = [module for module in self.modules() if isinstance(module, LoraLayer)]
        for layer in adapted:
            # PEFT's set_adapter would also freeze the other adapters, in the middle of their backward pass.
            layer._active_adapter = self._active
        self._adapted_linears = [layer for layer in adapted if type(layer.get_base_layer()) is nn.Linear]
        for layer in self._adapted_linears:
            layer.forward = partial(self._run_adapted, layer)

    def _run_adapted(self, layer: Any, x: Tensor) -> Tensor:
        """Runs a layer and adds its adapters in place. PEFT's forward makes three more arrays of the output's size."""
        rows = x.flatten(0, -2)
        y = layer.get_base_layer()(rows)
        for name in filter(layer.lora_A.__contains__, self._active):
            low_rank = layer.lora_A[name](rows)
            low_rank = low_rank * self._gates[name] if self._gates and name in self._gates else low_rank
            y.addmm_(low_rank, layer.lora_B[name].weight.T, alpha=layer.scaling[name])
        return y.unflatten(0, x.shape[:-1])

    def _run_layer(self, forward: Callable[..., Tensor], *inputs: Any, **others: Any) -> Tensor:
        if not self._remat:
            return forward(*inputs, **others)
        adapters = list(self._active)

        def with_same_adapters(*inputs: Any) -> Tensor:
            self._active[:] = adapters  # another role has run by the time that this is recomputed
            return forward(*inputs, **others)

        return recomputed(with_same_adapters, *inputs)

    def _shard(self, mesh: Mesh, layers: list[nn.Module]) -> None:
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        routers = [module for module in self.modules() if isinstance(module, Router)]
        for module in (*routers, *layers, *self.scores.values(), self):  # the weights of a unit have one dtype
            unit = fully_shard(module, mesh=mesh.within_replica, reshard_after_forward=True, mp_policy=precision)
            # A loss is weighted for the whole batch already, so gradients are summed and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)


def label(key: str) -> str:
    """A part's key as the name of a module."""
    return f"of_{key.replace('.', '_')}"
