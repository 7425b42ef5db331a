"""From a Hugging Face config.json to an architecture."""

from dataclasses import replace

from jaxrl.errors import InputError
from jaxrl.formats.names import HfConfig
from jaxrl.models.architecture import Architecture
from jaxrl.models.families import DECODERS, FAMILIES, VISION_FAMILIES
from jaxrl.models.rope import SCALINGS, read_rope, rope_settings

ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu")
MODEL_TYPES = (*FAMILIES, "chatglm", *VISION_FAMILIES)
LLAMA_DEFAULTS = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


class Unsupported(InputError):
    """The decoder has no switch for this model, though transformers may know it."""


class Unloadable(InputError):
    """Only transformers' loader can read this model: its config leaves a size to a default, or it writes no text."""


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
        raise Unloadable(f"{model} attends in both directions, as an embedding model does, and cannot write text.")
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
