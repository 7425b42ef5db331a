"""From a Hugging Face config.json to an architecture. A family is its defaults and its switches."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress, count
from typing import Any, NamedTuple

from jaxrl.errors import InputError
from jaxrl.formats.names import HfConfig
from jaxrl.models.architecture import Architecture, Norms
from jaxrl.models.experts import Experts
from jaxrl.models.gated_delta import GatedDelta
from jaxrl.models.rope import SCALINGS, read_rope, rope_settings
from jaxrl.models.vision import Vision, read_gemma3_vision, read_qwen3_vision, read_qwen_vision, read_siglip_vision

Switches = dict[str, Any]  # fields of Architecture

QKV, MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu")


class Unsupported(InputError):
    """The decoder has no switch for this model, though transformers may know it."""


class Unloadable(InputError):
    """Only transformers' loader can read this model: its config leaves a size to a default."""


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
_GEMMA3 = _GEMMA | {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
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
MODEL_TYPES = (*FAMILIES, "chatglm", *VISION_FAMILIES)
LLAMA_DEFAULTS = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


def read_architecture(model: object, config: HfConfig) -> Architecture:
    """The architecture that a config.json describes. `model` names the config's owner in messages."""
    kind = config.get("model_type")
    if kind not in MODEL_TYPES:
        raise Unsupported(f"{model} has model_type {kind}, which is not among {', '.join(MODEL_TYPES)}.")
    try:
        arch = _read_decoder(model, _text_config(transformers_config(model, config)))
        if kind in VISION_FAMILIES:
            arch = replace(arch, vision=VISION_FAMILIES[kind](config, arch.hidden_size))
    except KeyError as error:
        raise Unloadable(f"{model} lacks {error} in its config.json.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{model} has a value of the wrong kind in its config.json ({error}).") from None
    for activation in (part.activation for part in (arch, arch.vision) if part):
        if activation not in ACTIVATIONS:
            raise Unsupported(f"{model} sets hidden_act to {activation}, which is not among {', '.join(ACTIVATIONS)}.")
    return replace(arch, fused_qkv=kind == "chatglm")


def transformers_config(model: object, config: HfConfig) -> HfConfig:
    """The config in a form that transformers builds without remote code.

    That changes only GLM-4's original form, which is transformers' `glm` with one projection for q, k and v.
    """
    if config.get("model_type") != "chatglm":
        return config
    usual = {"rmsnorm": True, "post_layer_norm": True, "apply_residual_connection_post_layernorm": False}
    for key, value in (usual | dict.fromkeys(("add_bias_linear", "vision_config", "pre_seq_len"), False)).items():
        if bool(config.get(key, value)) != value:
            raise InputError(f"{model} sets {key} in its config.json otherwise than GLM-4-9B, which is not supported.")
    heads = config["num_attention_heads"]
    return {
        "model_type": "glm",
        "vocab_size": config["padded_vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["ffn_hidden_size"],
        "num_hidden_layers": config["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": config["multi_query_group_num"] if config.get("multi_query_attention") else heads,
        "head_dim": config["kv_channels"],
        "rms_norm_eps": config["layernorm_epsilon"],
        "attention_bias": config.get("add_qkv_bias", False),
        "rope_theta": 10_000.0 * config.get("rope_ratio", 1),
        "eos_token_id": config.get("eos_token_id"),
        "pad_token_id": None,
    }


def _text_config(config: HfConfig) -> HfConfig:
    kind = config["model_type"]
    if kind not in VISION_FAMILIES:
        return config
    text, tied = config.get("text_config") or config, config.get("tie_word_embeddings", "gemma" in kind)
    if kind == "gemma3":  # with a vision encoder, transformers applies no cap
        text = text | {"final_logit_softcapping": None}
    if f"{kind}_text" in DECODERS:  # its two configs have each had this key
        return text | {"model_type": f"{kind}_text", "tie_word_embeddings": tied or text.get("tie_word_embeddings")}
    defaults = {"model_type": "gemma"} if kind == "paligemma" else LLAMA_DEFAULTS | {"model_type": "llama"}
    return defaults | text | {"tie_word_embeddings": tied}


def _read_decoder(model: object, config: HfConfig) -> Architecture:
    if not (family := DECODERS.get(config["model_type"])):
        raise Unsupported(f"{model} has a decoder of model_type {config['model_type']}, which is not supported.")
    config = family.defaults | config
    for scaling in (rope_settings(config, slides)["rope_type"] for slides in (False, True)):
        if scaling not in SCALINGS:
            raise Unsupported(f"{model} uses {scaling} RoPE scaling, which is not linear, llama3 or yarn.")
    if config.get("use_bidirectional_attention") and config["model_type"] == "gemma3_text":
        raise InputError(f"{model} attends in both directions, as an embedding model does, and cannot write text.")
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    arch = Architecture(
        vocabulary=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        tied_head=bool(config.get("tie_word_embeddings")),
        rope=read_rope(config, head_dim, family.interleaved_rope),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        activation=config.get("hidden_act", "silu"),
    )
    return replace(arch, **family.switches(config))
