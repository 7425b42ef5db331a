"""A model's dimensions, the switches that set its family apart, and the tensors that follow from them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxrl.formats.huggingface import MTP
from jaxrl.formats.names import EMBEDDING, HEAD, LANGUAGE, SCORE, SCORE_BIAS, component_of, is_lora, is_score, target_of
from jaxrl.formats.peft import Lora, ranks_among
from jaxrl.formats.stacks import Stage, stack_name, stages_of
from jaxrl.formats.tensors import Shape, Stored, require_shapes, shapes_of
from jaxrl.models.experts import ROUTER, Experts
from jaxrl.models.gated_delta import GatedDelta
from jaxrl.models.rope import Rope
from jaxrl.models.vision import Vision

Shapes = dict[str, Shape]


class Norms(NamedTuple):
    """The names of a layer's norms, by where they stand."""

    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


class LayerKind(NamedTuple):
    has_delta: bool = False  # a gated delta layer, in place of attention
    has_experts: bool = False  # in place of the MLP


@dataclass(frozen=True)
class Architecture:
    """A decoder's dimensions and switches. The defaults are Llama's."""

    vocabulary: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied_head: bool = False
    rope: Rope = Rope()
    sliding_rope: Rope | None = None  # of the layers that slide, where it differs
    norm_eps: float = 1e-6
    norms: Norms = Norms()
    norm_offset: float = 0  # added to each norm's weight
    head_norms: bool = False  # on each head's query and key
    attention_gate: bool = False  # each head's query is followed by a gate on its output
    biased: tuple[str, ...] = ()  # the projections that have a bias
    fused_qkv: bool = False
    fused_gate: bool = False
    activation: str = "silu"
    embedding_scale: float = 1
    query_scale: float | None = None  # in place of 1 / sqrt(head_dim)
    score_cap: float | None = None  # cap * tanh(x / cap), on attention's scores
    logit_cap: float | None = None
    windows: tuple[int, ...] = ()  # if any layer slides: how many tokens each one sees, and 0 for all
    experts: Experts | None = None
    delta: GatedDelta | None = None
    vision: Vision | None = None
    transposed: frozenset[str] = frozenset()  # the linear modules that are stored [inputs, outputs], as GPT-2's are
    buffers: frozenset[str] = frozenset()  # the tensors in its files that are never trained
    unused_ids: frozenset[int] = frozenset()  # rows that only pad the embedding, where a job rules them out

    @cached_property
    def banned_ids(self) -> list[range]:
        """The ids that have probability zero in sampling and in every log-prob: unused ones, and image placeholders."""
        ids = np.array(sorted(self.unused_ids.union(self.vision.token_ids if self.vision else ())))
        return [range(run[0], run[-1] + 1) for run in np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if run.size]

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        parts = self.delta, self.experts
        return tuple(LayerKind(*(bool(part and n in part.layers) for part in parts)) for n in range(self.layers))

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.kinds)

    @cached_property
    def stacks(self) -> dict[str, range]:
        """The layers of each stack, by what stands for them in a tensor's name."""
        return {stack_name(stack): stack for stage in self.stages for stack in stage}

    @property
    def delta_layers(self) -> int:
        return sum(kind.has_delta for kind in self.kinds)

    @property
    def attention_layers(self) -> int:
        return self.layers - self.delta_layers

    @cached_property
    def routers(self) -> frozenset[str]:
        """The tensors that choose each token's experts. They are float32, and never trained."""
        return frozenset(f"model.layers.{n}.{ROUTER}" for n, kind in enumerate(self.kinds) if kind.has_experts)

    def layer_projections(self, kind: LayerKind) -> Shapes:
        """The linear modules of a layer, by their paths in it: [outputs, inputs], after any axis of experts."""
        hidden = self.hidden_size
        mixer = self.delta.projections(hidden) if self.delta and kind.has_delta else self._attention_projections()
        return mixer | (
            self.experts.projections(hidden) if self.experts and kind.has_experts else self._mlp_projections()
        )

    @cached_property
    def projections(self) -> Shapes:
        """Those of every kind of layer."""
        return {path: shape for kind in self.kinds for path, shape in self.layer_projections(kind).items()}

    @cached_property
    def linears(self) -> Shapes:
        """Every module that LoRA can adapt, by its path."""
        return {**self._in_each_layer(self.layer_projections), **(self.vision.linears if self.vision else {})}

    def targets(self, component: str = LANGUAGE) -> tuple[str, ...]:
        return tuple(dict.fromkeys(target_of(path) for path in self.linears if component_of(path) == component))

    def tensor_shapes(self, heads: tuple[str, ...], lora: Lora | None = None) -> Shapes:
        """The shape of every tensor. `heads` may hold `tokens`, and `value` or `score`, which has no bias."""
        shapes = self._body_shapes("tokens" in heads)
        for path in self.linears:
            if lora and target_of(path) in lora.targets:
                shapes |= self._lora_shapes(path, lora.rank)
        if "value" in heads or "score" in heads:
            shapes[SCORE] = (1, self.hidden_size)
        if "value" in heads:
            shapes[SCORE_BIAS] = (1,)
        return shapes

    def require_fit(self, model: object, tensors: Mapping[str, Stored], heads: tuple[str, ...]) -> None:
        """Refuses a model's files if they lack a tensor, or hold one that would be ignored."""
        # Old checkpoints store the RoPE frequencies, and some a head that is tied or that a classifier has no use for.
        used = (name for name in tensors if not name.endswith(".inv_freq") and not name.startswith(MTP))
        found = {name: tensors[name].shape for name in used}
        expected = self.tensor_shapes(heads)
        has_spare_head = HEAD in found and HEAD not in expected
        require_shapes(model, found, expected | ({HEAD: found[HEAD]} if has_spare_head else {}))

    def require_adapter_fit(self, owner: object, tensors: Mapping[str, Any], lora: Lora, needed: Iterable[str]) -> None:
        """Refuses an adapter whose tensors do not fit, or that lacks a `needed` module.

        It may hold a score head, and whole vision components.
        """
        shapes = self.tensor_shapes(("score",) * (SCORE in tensors))
        whole = {component_of(name) for name in tensors if not is_lora(name)} - {LANGUAGE}
        expected = {name: shape for name, shape in shapes.items() if is_score(name) or component_of(name) in whole}
        ranks = dict.fromkeys(needed, lora.rank) | ranks_among(tensors)
        for path in filter(ranks.__contains__, self.linears):
            expected |= self._lora_shapes(path, ranks[path])
        require_shapes(owner, shapes_of(tensors), expected)

    def _lora_shapes(self, path: str, rank: int) -> Shapes:
        *experts, outputs, inputs = self.linears[path]
        return {f"{path}.lora_A.weight": (*experts, rank, inputs), f"{path}.lora_B.weight": (*experts, outputs, rank)}

    def _attention_projections(self) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"q": queries * (1 + self.attention_gate), "k": keys, "v": keys}
        outputs = {"qkv": sum(outputs.values())} if self.fused_qkv else outputs
        inward = {f"self_attn.{name}_proj": (size, self.hidden_size) for name, size in outputs.items()}
        return {**inward, "self_attn.o_proj": (self.hidden_size, queries)}

    def _mlp_projections(self) -> Shapes:
        size = self.intermediate_size
        outputs = {"gate_up": 2 * size} if self.fused_gate else {"gate": size, "up": size}
        inward = {f"mlp.{name}_proj": (size, self.hidden_size) for name, size in outputs.items()}
        return {**inward, "mlp.down_proj": (self.hidden_size, size)}

    def _in_each_layer(self, shapes_in: Callable[[LayerKind], Shapes]) -> Shapes:
        layers = enumerate(map(shapes_in, self.kinds))
        return {f"model.layers.{n}.{name}": shape for n, layer in layers for name, shape in layer.items()}

    def _layer_shapes(self, kind: LayerKind) -> Shapes:
        layer: Shapes = {f"{norm}.weight": (self.hidden_size,) for norm in self.norms if norm}
        if self.delta and kind.has_delta:
            layer |= self.delta.other_tensors()
        elif self.head_norms:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
        if self.experts and kind.has_experts:
            layer |= self.experts.other_tensors(self.hidden_size)
        for path, shape in self.layer_projections(kind).items():
            layer |= {f"{path}.weight": shape} | ({f"{path}.bias": shape[:1]} if target_of(path) in self.biased else {})
        return layer

    def _body_shapes(self, writes_text: bool) -> Shapes:
        shapes: Shapes = {EMBEDDING: (self.vocabulary, self.hidden_size), **self._in_each_layer(self._layer_shapes)}
        shapes["model.norm.weight"] = (self.hidden_size,)
        if writes_text and not self.tied_head:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes | (self.vision.tensor_shapes() if self.vision else {})
