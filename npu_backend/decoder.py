"""transformers' decoder of a family that jaxrl knows, which reads packed tokens through our attention."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.roles import Part
from jaxrl.formats.names import EMBEDDING, HEAD
from jaxrl.models.architecture import Architecture
from jaxrl.models.configs import transformers_config
from jaxrl.models.model import ModelFiles
from npu_backend.attention import IMPLEMENTATION, Attend
from npu_backend.component import Component
from npu_backend.experts import replace_experts
from npu_backend.fused import fuse, usable_ops
from npu_backend.gated_delta import Recur, run_delta_layer
from npu_backend.mesh import Mesh
from npu_backend.onednn import linear, prepacked


def empty_model(base: ModelFiles) -> Any:
    """transformers' model for `base`, with our attention and without its head."""
    settings = AutoConfig.for_model(**copy.deepcopy(transformers_config(base, base.config)))
    # With a pad id, the embedding would drop that token's gradient, and it is often the EOS token too.
    settings.get_text_config().pad_token_id = None
    # In the config's own type, a buffer such as Gemma's embedding scale would be rounded for a float32 job too.
    model = AutoModel.from_config(settings, attn_implementation="eager", dtype=torch.float32)
    for module in model.modules():
        if hasattr(module, "config"):  # not as an argument: some models refuse attention that they do not know
            module.config._attn_implementation = IMPLEMENTATION
    return model


def allowed_logprobs(logits: Tensor, arch: Architecture) -> Tensor:
    """The log-softmax in which the banned ids have probability zero. It overwrites their logits."""
    for ids in arch.banned_ids:
        logits[..., ids.start : ids.stop].fill_(MASKED)
    return torch.log_softmax(logits, dim=-1)


class Decoder(Component):
    may_be_captured = True  # until a step's capture as a graph has failed
    _copied_head: Callable[[Tensor], Tensor] | None = None

    def __init__(self, body: Part, parts: Mapping[str, Part], trained: set[str], mesh: Mesh) -> None:
        super().__init__(body, parts, trained, mesh)
        fuse(self.model, self.arch, usable_ops(mesh.ranks, getattr(torch, body.network.dtype.name)))

    @property
    def head(self) -> Tensor:
        return self.get_parameter(HEAD if hasattr(self, "lm_head") else EMBEDDING)

    @contextmanager
    def copied(self, merged: list[str]) -> Iterator[None]:
        with super().copied(merged):
            self._copied_head = self.lm_head.forward if hasattr(self, "lm_head") else prepacked(self.head)
            try:
                yield
            finally:
                self._copied_head = None

    def logprobs(self, temperature: float) -> Callable[[Tensor], Tensor]:
        """The function from hidden states to float32 log-probs: the one distribution that is sampled and trained."""
        arch, head = self.arch, self._copied_head or partial(linear, weight=self.head)

        def read(hidden: Tensor) -> Tensor:
            logits = head(hidden).float()
            logits = arch.logit_cap * torch.tanh(logits / arch.logit_cap) if arch.logit_cap else logits
            return allowed_logprobs(logits if temperature == 1 else logits / temperature, arch)

        return read

    def _build(self, body: Part) -> list[nn.Module]:
        whole = empty_model(body.base)
        self.model = getattr(whole, "language_model", None) or getattr(whole, "text_model", whole)
        # transformers indexes by the mask, which waits for the device.
        self.model._deepstack_process = lambda x, is_image, added: torch.where(is_image, x + added, x)
        if HEAD in body.shapes:
            self.lm_head = nn.Linear(self.arch.hidden_size, self.arch.vocabulary, bias=False)
        for layer in self.model.layers if self.arch.fused_qkv else ():
            _fuse_qkv(layer.self_attn, self.arch)
        for layer, kind in zip(self.model.layers, self.arch.kinds, strict=True):
            if kind.has_experts:
                replace_experts(layer, self.arch)
        for number, index in enumerate(sorted(self.arch.delta.layers) if self.arch.delta else ()):
            layer = self.model.layers[index]
            layer.forward = partial(_run_delta_block, layer, number)
        return list(self.model.layers)

    def _compute(
        self,
        ids: Tensor,
        positions: Tensor,
        images: Tensor | None,
        attend: Attend,
        read: Callable[[Tensor], Any],
        recur: Recur | None = None,
    ) -> Any:
        """Returns `read(hidden states)`. `images` has an embedding for every token, but only image tokens use it."""
        x, inputs = self.model.embed_tokens(ids.clamp(min=0)), dict[str, Any]()
        if images is not None:
            first, *deepstack = images.split(self.arch.hidden_size, dim=-1)
            x = torch.where(ids[..., None] < 0, first, x)
            inputs = {"visual_pos_masks": ids[..., None] < 0, "deepstack_visual_embeds": deepstack} if deepstack else {}
        positions = positions.permute(2, 0, 1) if self.arch.rope.axes else positions[..., 0]
        inputs |= {"attend": attend, "recur": recur}
        return read(self.model(inputs_embeds=x, position_ids=positions, use_cache=False, **inputs)[0])


def _run_delta_block(layer: Any, number: int, x: Tensor, *_: Any, recur: Recur, **__: Any) -> Tensor:
    """Stands in for the whole layer's `forward`, which in transformers 5.8 would not pass `recur` on."""
    x = x + run_delta_layer(layer.linear_attn, number, layer.input_layernorm(x), recur)
    return x + layer.mlp(layer.post_attention_layernorm(x))


def _fuse_qkv(attention: Any, arch: Architecture) -> None:
    """Gives q, k and v one projection. transformers calls three in turn, so the first computes for the others."""
    outputs, inputs = arch.projections["self_attn.qkv_proj"]
    attention.qkv_proj = nn.Linear(inputs, outputs, bias="qkv_proj" in arch.biased)
    sizes, waiting = [count * arch.head_dim for count in (arch.heads, arch.kv_heads, arch.kv_heads)], {}

    def queries(x: Tensor) -> Tensor:
        q, waiting["k"], waiting["v"] = attention.qkv_proj(x).split(sizes, dim=-1)
        return q

    del attention.q_proj, attention.k_proj, attention.v_proj
    attention.q_proj = queries
    attention.k_proj, attention.v_proj = lambda _: waiting.pop("k"), lambda _: waiting.pop("v")
