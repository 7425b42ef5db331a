"""One transformers model with all its adapters and heads. The roles that share a base share a tower."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel

from converters.architecture import EMBEDDING, HEAD, SCORE, SCORE_BIAS, HfConfig, is_lora, is_score
from jaxrl.planning.roles import Part
from npu_backend.attention import IMPLEMENTATION, Attend
from npu_backend.ranks import Mesh


class Tower(nn.Module):
    """It holds weights in the dtype that it computes in, and score heads in float32. Its values are set by its user."""

    def __init__(self, config: HfConfig, parts: Mapping[str, Part], trained: set[str], mesh: Mesh) -> None:
        """Of the `parts`, one is a model's body. The others are adapters, heads, or both."""
        super().__init__()
        self._active: list[str] = []
        self._remat = False
        with init_empty_weights():
            self._build(config, parts)
        for key, part in parts.items():
            for name, shape in part.shapes.items():
                dtype = torch.float32 if is_score(name) else getattr(torch, part.network.dtype.name)
                weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=key in trained)
                setattr(*self._place(key, name), weight)
        if mesh.within_replica is not None:
            self._shard(mesh)
        buffers = dict(self.named_buffers())
        self.to_empty(device=mesh.ranks.device)
        for name, buffer in self.named_buffers():
            buffer.copy_(buffers[name])
        self.eval()

    def parameter(self, key: str, name: str) -> nn.Parameter:
        """By its part and its Hugging Face name."""
        return getattr(*self._place(key, name))

    @property
    def token_head(self) -> Tensor:
        return self.get_parameter(HEAD if hasattr(self, "lm_head") else EMBEDDING)

    def forward(
        self, adapters: list[str], ids: Tensor, positions: Tensor, attend: Attend, read: Callable[..., Any], remat: bool
    ) -> Any:
        """Returns `read(hidden states)`. Heads run in there, because FSDP2 gathers their weights for this call only."""
        self._active[:], self._remat = adapters, remat
        return read(self.model(input_ids=ids, position_ids=positions, use_cache=False, attend=attend)[0])

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Under FSDP2, what the first pass gathers stays whole, so later ones need no other rank."""
        units = [module for module in self.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        yield
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()

    @contextmanager
    def merged(self, adapters: list[str]) -> Iterator[None]:
        """Each adapted layer is one matmul, on a copy of its weight with these adapters added in."""
        layers = [module for module in self.modules() if isinstance(module, LoraLayer)]
        try:
            for layer in layers:
                weight, bias = layer.get_base_layer().weight, layer.get_base_layer().bias
                for name in filter(layer.lora_A.__contains__, adapters):
                    weight = torch.addmm(
                        weight, layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name]
                    )
                layer.forward = partial(nn.functional.linear, weight=weight, bias=bias)
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def _build(self, config: HfConfig, parts: Mapping[str, Part]) -> None:
        # With a pad id, the embedding would drop that token's gradient, and it is often the EOS token too.
        settings = AutoConfig.for_model(**config | {"pad_token_id": None})
        self.model = AutoModel.from_config(settings, attn_implementation=IMPLEMENTATION)
        self.scores = nn.ModuleDict()
        for key, part in parts.items():
            width, lora = part.network.arch.width, part.network.lora
            if HEAD in part.shapes:
                self.lm_head = nn.Linear(width, part.network.arch.vocabulary, bias=False)
            if SCORE in part.shapes:
                self.scores[label(key)] = nn.Linear(width, 1, bias=SCORE_BIAS in part.shapes)
            if lora and any(map(is_lora, part.shapes)):
                adapter = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets))
                inject_adapter_in_model(adapter, self.model, label(key), low_cpu_mem_usage=True)
                del self.model.peft_config  # or PEFT warns of the next adapter
        for module in self.modules():
            if isinstance(module, LoraLayer):
                # PEFT's set_adapter would also freeze the other adapters, in the middle of their backward pass.
                module._active_adapter = self._active
        for layer in self.model.layers:
            layer.forward = partial(self._run_layer, layer.forward)

    def _run_layer(self, forward: Callable[..., Tensor], hidden: Tensor, **others: Any) -> Tensor:
        if not self._remat:
            return forward(hidden, **others)
        adapters = list(self._active)

        def with_own_adapters(hidden: Tensor) -> Tensor:
            self._active[:] = adapters  # another role has run by the time that this is recomputed
            return forward(hidden, **others)

        return checkpoint(with_own_adapters, hidden, use_reentrant=False, preserve_rng_state=False)

    def _place(self, key: str, name: str) -> tuple[nn.Module, str]:
        path, _, leaf = name.rpartition(".")
        if is_score(name):
            return self.scores[label(key)], leaf
        module = self.get_submodule(f"{path}.{label(key)}" if is_lora(name) else path)
        return module.get_base_layer() if isinstance(module, LoraLayer) else module, leaf

    def _shard(self, mesh: Mesh) -> None:
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*self.model.layers, *self.scores.values(), self):
            unit = fully_shard(module, mesh=mesh.within_replica, reshard_after_forward=True, mp_policy=precision)
            # A loss is weighted for the whole batch already, so gradients are summed and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)


def label(key: str) -> str:
    """A part's key as the name of a module."""
    return f"of_{key.replace('.', '_')}"


@dataclass(frozen=True)
class Role:
    tower: Tower
    parts: list[str]  # labels
    has_tokens: bool

    @property
    def score(self) -> nn.Module | None:
        return next((self.tower.scores[part] for part in self.parts if part in self.tower.scores), None)

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend, read: Callable[[Tensor], Any], remat: bool = False
    ) -> Any:
        # PEFT passes over a name that is no adapter's.
        return self.tower(self.parts, ids, positions, attend, read, remat)
