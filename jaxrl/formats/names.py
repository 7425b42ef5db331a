"""Tensor names. Every family is held under Llama's, with `tower.` for a vision encoder and `projector.` after it.

Files have their family's own names, which transformers has changed over the years. All of those are read.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

Value = TypeVar("Value")
HfConfig = dict[str, Any]
Prefixes = dict[str, str]  # from ours to a file's. The first that fits is used

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"
LANGUAGE, VISION_ENCODER, PROJECTOR = "language", "tower", "projector"  # the components of a model
LAYER = re.compile(r"(?<=\.layers\.)\d+(?=\.)")


def _qwen(visual: str, language: str) -> Prefixes:
    return {"projector.": f"{visual}merger.", "tower.layers.": f"{visual}blocks.", "tower.": visual, "model.": language}


def _siglip(vision: str, projector: str, language: str) -> Prefixes:
    return {"tower.layers.": f"{vision}encoder.layers.", "tower.": vision, "projector.": projector, "model.": language}


_QWEN = _qwen("model.visual.", "model.language_model."), _qwen("visual.", "model.")
_QWEN3 = ({"projector.deepstack.": "model.visual.deepstack_merger_list."} | _QWEN[0],)
# A Qwen3.5 that was saved without its vision encoder may keep the decoder where it lay.
_QWEN3_TEXT = {"model.": "model."}, {"model.": "model.language_model."}, {"model.": "model."}
_LLAVA = (
    _siglip("model.vision_tower.", "model.multi_modal_projector.", "model.language_model."),
    _siglip("model.vision_tower.vision_model.", "model.multi_modal_projector.", "model.language_model."),
    _siglip("vision_tower.", "multi_modal_projector.", "language_model.model."),
    {"lm_head.": "language_model.lm_head."}
    | _siglip("vision_tower.vision_model.", "multi_modal_projector.", "language_model.model."),
)
_IDEFICS = (_siglip("model.vision_model.", "model.connector.", "model.text_model."),)
_CHATGLM = {
    "model.embed_tokens.": "transformer.embedding.word_embeddings.",
    "model.layers.": "transformer.encoder.layers.",
    "model.norm.": "transformer.encoder.final_layernorm.",
    "lm_head.": "transformer.output_layer.",
}
# By model_type: first the paths of transformers' modules, which adapters use, and last the names in the makers' files.
PREFIXES: dict[str, tuple[Prefixes, ...]] = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "paligemma": _LLAVA,
    "gemma3": _LLAVA,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_TEXT),
    "chatglm": (_CHATGLM,),
}
CHATGLM_PROJECTIONS = {
    "self_attn.qkv_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.gate_up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}


def from_file(config: HfConfig, tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The tensors of a file, under our names. Names that are ours already stay as they are."""
    family = str(config.get("model_type"))
    inverse = {theirs: ours for prefixes in PREFIXES.get(family, ()) for ours, theirs in prefixes.items()}
    longest_first = {theirs: inverse[theirs] for theirs in sorted(inverse, key=len, reverse=True)}
    inner = {theirs: ours for ours, theirs in CHATGLM_PROJECTIONS.items()} if family == "chatglm" else {}
    return {_renamed(name, longest_first, inner): tensor for name, tensor in tensors.items()}


def for_file(config: HfConfig, tensors: Mapping[str, Value], is_adapter: bool = False) -> dict[str, Value]:
    """The tensors under the names that their family's files, or its adapters, give them."""
    family = str(config.get("model_type"))
    prefixes = PREFIXES.get(family, ({},))[0 if is_adapter else -1]
    inner = CHATGLM_PROJECTIONS if family == "chatglm" else {}
    return {_renamed(name, prefixes, inner): tensor for name, tensor in tensors.items()}


def component_of(name: str) -> str:
    first = name.partition(".")[0]
    return first if first in (VISION_ENCODER, PROJECTOR) else LANGUAGE


def target_of(path: str) -> str:
    """What names a module among LoRA's targets: `up_proj`, `experts.down_proj` or `tower.layers.*.mlp.fc1`."""
    if component_of(path) != LANGUAGE:
        return LAYER.sub("*", path)
    return "experts." * is_expert(path) + path.rpartition(".")[2]


def module_of(name: str) -> str:
    """The path of the module that a tensor belongs to, or adapts."""
    return name.partition(".lora_")[0] if is_lora(name) else name.rpartition(".")[0]


def is_lora(name: str) -> bool:
    return ".lora_" in name


def is_score(name: str) -> bool:
    return name.startswith("score.")


def is_expert(name: str) -> bool:
    """Whether a tensor or a module is a layer's routed experts, or their adapter. Its first axis is the expert."""
    return ".experts." in f".{name}"


def _renamed(name: str, prefixes: Prefixes, inner: Mapping[str, str]) -> str:
    for old, new in inner.items():  # the name may be a module's
        name = f"{name}.".replace(f".{old}.", f".{new}.")[:-1]
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)
