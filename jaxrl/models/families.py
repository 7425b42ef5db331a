"""The families that both engines run. A family is its defaults, and the switches that it sets in the one decoder."""

from collections.abc import Callable
from itertools import compress, count
from typing import Any, NamedTuple

from jaxrl.formats.names import HfConfig
from jaxrl.models.architecture import Norms
from jaxrl.models.experts import Experts
from jaxrl.models.gated_delta import GatedDelta
from jaxrl.models.rope import read_rope
from jaxrl.models.vision import Vision, read_gemma3_vision, read_qwen3_vision, read_qwen_vision, read_siglip_vision

Switches = dict[str, Any]  # fields of Architecture

QKV, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")


def _llama(config: HfConfig) -> Switches:
    return {"biased": (*QKV, "o_proj") * bool(config.get("attention_bias")) + MLP * bool(config.get("mlp_bias"))}


def _qwen2(config: HfConfig) -> Switches:
    slides = config.get("use_sliding_window")
    return {"biased": QKV} | (_sliding(config, lambda layer: layer >= config["max_window_layers"]) if slides else {})


def _qwen3(config: HfConfig) -> Switches:
    return _qwen2(config) | _llama(config) | {"head_norms": True}


def _qwen3_moe(config: HfConfig) -> Switches:
    windows = _sliding(config) if config.get("use_sliding_window") else {}
    return _qwen3_vl_moe(config, config.get("norm_topk_prob", False)) | windows


def _qwen3_vl(config: HfConfig) -> Switches:
    return _llama(config) | {"head_norms": True}


def _qwen3_vl_moe(config: HfConfig, normalises: bool = True) -> Switches:
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = frozenset(range(step - 1, config["num_hidden_layers"], step)).difference(dense)
    return _qwen3_vl(config) | _experts(config, layers, normalises)


def _qwen3_5(config: HfConfig) -> Switches:
    every = config.get("full_attention_interval", 4)
    is_linear = _of_type(config, "linear_attention", lambda layer: (layer + 1) % every > 0)
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = GatedDelta(frozenset(compress(count(), is_linear)), *(config[f"linear_{key}"] for key in keys))
    return _qwen3_vl(config) | {"delta": delta if delta.layers else None, "attention_gate": True, "norm_offset": 1}


def _qwen3_5_moe(config: HfConfig) -> Switches:
    layers = frozenset(range(config["num_hidden_layers"]))
    return _qwen3_5(config) | _experts(config, layers, True, config["shared_expert_intermediate_size"])


def _gemma(config: HfConfig) -> Switches:
    # Gemma 1's files say `gelu`, and mean the approximation.
    scale = config["hidden_size"] ** 0.5
    return _llama(config) | {"activation": "gelu_pytorch_tanh", "norm_offset": 1, "embedding_scale": scale}


def _gemma2(config: HfConfig) -> Switches:
    return {
        **_gemma(config),
        **_sliding(config, lambda layer: layer % 2 == 0),
        "activation": config.get("hidden_activation") or "gelu_pytorch_tanh",
        "norms": Norms(
            "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
        ),
        "query_scale": config.get("query_pre_attn_scalar", 256) ** -0.5,
        "score_cap": config.get("attn_logit_softcapping", 50.0),
        "logit_cap": config.get("final_logit_softcapping", 30.0),
    }


def _gemma3(config: HfConfig) -> Switches:
    every = config.get("sliding_window_pattern", 6)
    local = {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    return {
        **_gemma2(config),
        **_sliding(config, lambda layer: (layer + 1) % every > 0),
        "head_norms": True,
        "sliding_rope": read_rope(config | local, config["head_dim"], slides=True),
        "score_cap": None,  # transformers reads that key, and applies no cap
        "logit_cap": config.get("final_logit_softcapping"),
    }


def _glm(config: HfConfig) -> Switches:
    return {"biased": (*QKV, "qkv_proj") * bool(config.get("attention_bias", True)), "fused_gate": True}


def _glm4(config: HfConfig) -> Switches:
    return _glm(config) | {"norms": Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")}


def _sliding(config: HfConfig, slides: Callable[[int], bool] = lambda layer: True) -> Switches:
    window = config.get("sliding_window", 4096) or 0
    windows = tuple(window * is_sliding for is_sliding in _of_type(config, "sliding_attention", slides))
    return {"windows": windows if any(windows) else ()}


def _of_type(config: HfConfig, layer_type: str, by_default: Callable[[int], bool]) -> list[bool]:
    listed, layers = config.get("layer_types"), range(config["num_hidden_layers"])
    if listed and (len(listed) != len(layers) or set(listed) - {layer_type, "full_attention"}):
        raise ValueError(f"layer_types must say {layer_type} or full_attention for each of {len(layers)} layers")
    return [listed[layer] == layer_type if listed else by_default(layer) for layer in layers]


def _experts(config: HfConfig, layers: frozenset[int], normalises: bool, shared_size: int = 0) -> Switches:
    total = config.get("num_local_experts") or config["num_experts"]  # transformers 5 writes the first
    if not 0 < config["num_experts_per_tok"] <= total:
        raise ValueError(f"num_experts_per_tok must be from 1 to {total}")
    sizes = total, config["num_experts_per_tok"], config["moe_intermediate_size"]
    return {"experts": Experts(layers, *sizes, normalises, shared_size) if layers else None}


class Family(NamedTuple):
    switches: Callable[[HfConfig], Switches]
    defaults: HfConfig  # transformers' own, where they are not Llama's. A config.json may leave them out
    interleaved_rope: bool = False


_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GLM = {"head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5}
_QWEN_VL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80, "mrope_section": (16, 24, 24)}
_QWEN3_VL = {"rope_theta": 5e5, "mrope_section": (24, 20, 20), "mrope_interleaved": True}
_QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25, "mrope_section": (11, 11, 10), "mrope_interleaved": True}
_QWEN3_5 |= {"linear_conv_kernel_dim": 4}
_GEMMA3: HfConfig = _GEMMA | {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA3 |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
FAMILIES = {
    "llama": Family(_llama, {}),
    "mistral": Family(_sliding, {"num_key_value_heads": 8}),
    "qwen2": Family(_qwen2, {"max_window_layers": 28}),
    "qwen3": Family(_qwen3, {"max_window_layers": 28, "head_dim": 128}),
    "qwen3_moe": Family(_qwen3_moe, {"num_key_value_heads": 4}),
    "qwen3_5_text": Family(_qwen3_5, _QWEN3_5 | {"num_key_value_heads": 4}),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, _QWEN3_5 | {"num_key_value_heads": 2, "intermediate_size": 0}),
    "gemma": Family(_gemma, _GEMMA | {"num_key_value_heads": 16}),
    "gemma2": Family(_gemma2, _GEMMA | {"num_key_value_heads": 4}),
    "gemma3_text": Family(_gemma3, _GEMMA3),
    "glm": Family(_glm, _GLM, interleaved_rope=True),
    "glm4": Family(_glm4, _GLM, interleaved_rope=True),
}
# The decoders that come only with a vision encoder.
DECODERS = FAMILIES | {
    "qwen2_vl_text": Family(_qwen2, _QWEN_VL),
    "qwen2_5_vl_text": Family(_qwen2, _QWEN_VL),
    "qwen3_vl_text": Family(_qwen3_vl, _QWEN3_VL | {"head_dim": 128, "num_key_value_heads": 32}),
    "qwen3_vl_moe_text": Family(_qwen3_vl_moe, _QWEN3_VL | {"num_key_value_heads": 16}),
}
# Each has one of the above as its decoder.
VISION_FAMILIES: dict[str, Callable[[HfConfig, int], Vision]] = {
    "qwen2_vl": read_qwen_vision,
    "qwen2_5_vl": read_qwen_vision,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), read_qwen3_vision),
    "gemma3": read_gemma3_vision,
    "paligemma": read_siglip_vision,
    "idefics3": read_siglip_vision,
    "smolvlm": read_siglip_vision,
}
