"""From a Hugging Face config.json to the switches of the decoder. What the decoder would get wrong is refused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.errors import InputError
from jaxrl.hub import ModelFiles

HfConfig = dict[str, Any]

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = ATTENTION + MLP


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    biased: tuple[str, ...]  # the projections that have a bias
    tied_head: bool


def _llama_biases(config: HfConfig) -> tuple[str, ...]:
    return (ATTENTION if config.get("attention_bias") else ()) + (MLP if config.get("mlp_bias") else ())


BIASES: dict[str, Callable[[HfConfig], tuple[str, ...]]] = {
    "llama": _llama_biases,
    "qwen2": lambda _: ("q_proj", "k_proj", "v_proj"),
}


def read_architecture(model: ModelFiles) -> Architecture:
    config, family = model.config, model.config.get("model_type")
    if family not in BIASES:
        raise InputError(f"{model} has model_type {family}, which is not supported. Use one of: {', '.join(BIASES)}.")
    unsupported = {
        "hidden_act": config.get("hidden_act", "silu") != "silu",
        "use_sliding_window": config.get("use_sliding_window"),
        "quantization_config": config.get("quantization_config"),
    }
    for key, is_set in unsupported.items():
        if is_set:
            raise InputError(f"{model} sets {key} to {config[key]} in its config.json, which is not supported.")
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        return Architecture(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_frequencies=_rope_frequencies(model, head_width),
            biased=BIASES[family](config),
            tied_head=config.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise InputError(f"{model} lacks {error} in its config.json.") from None


def _rope_frequencies(model: ModelFiles, head_width: int) -> tuple[float, ...]:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
    rope = model.config.get("rope_scaling") or model.config.get("rope_parameters") or {}
    theta = rope.get("rope_theta", model.config.get("rope_theta", 10_000))
    frequencies = float(theta) ** (-np.arange(0, head_width, 2) / head_width)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise InputError(f"{model} uses {kind} RoPE scaling, which is not supported. linear and llama3 are.")
    return tuple(frequencies.tolist())
