"""From a Hugging Face config.json to a model's dimensions and tensors. What an engine would get wrong is refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.errors import InputError
from converters.tensors import Shape, Stored, require_shapes

HfConfig = dict[str, Any]

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = ATTENTION + MLP
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]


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

    def projection_shape(self, name: str) -> tuple[int, int]:
        """[outputs, inputs]"""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": self.width, "down_proj": self.width}
        inputs = {"o_proj": queries, "down_proj": self.mlp_width}
        return outputs.get(name, self.mlp_width), inputs.get(name, self.width)

    def tensor_shapes(self, heads: tuple[str, ...], lora: Lora | None = None) -> dict[str, Shape]:
        """By Hugging Face name. `heads` are any of `tokens`, and `value` or `score`: a score head has no bias."""
        layer: dict[str, Shape] = {f"{norm}_layernorm.weight": (self.width,) for norm in ("input", "post_attention")}
        for name in PROJECTIONS:
            path = f"{'mlp' if name in MLP else 'self_attn'}.{name}"
            layer[f"{path}.weight"] = outputs, inputs = self.projection_shape(name)
            if name in self.biased:
                layer[f"{path}.bias"] = (outputs,)
            if lora and name in lora.targets:
                layer |= {f"{path}.lora_A.weight": (lora.rank, inputs), f"{path}.lora_B.weight": (outputs, lora.rank)}

        shapes: dict[str, Shape] = {EMBEDDING: (self.vocabulary, self.width)}
        shapes |= {f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()}
        shapes["model.norm.weight"] = (self.width,)
        if "tokens" in heads and not self.tied_head:
            shapes[HEAD] = shapes[EMBEDDING]
        if "value" in heads or "score" in heads:
            shapes[SCORE] = (1, self.width)
        if "value" in heads:
            shapes[SCORE_BIAS] = (1,)
        return shapes

    def require_fit(self, model: object, tensors: Mapping[str, Stored], heads: tuple[str, ...]) -> None:
        """Refuses a model's files if they lack a tensor, or hold one that would be ignored."""
        # Old checkpoints store the RoPE frequencies, and some a head that is tied or that a classifier has no use for.
        found = {name: tensor.shape for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
        expected = self.tensor_shapes(heads)
        has_spare_head = HEAD in found and HEAD not in expected
        require_shapes(model, found, expected | ({HEAD: found[HEAD]} if has_spare_head else {}))
        if has_spare_head and "tokens" in heads:
            head, embedding = (tensors[name].read((slice(0, 1),)) for name in (HEAD, EMBEDDING))
            if not np.array_equal(head, embedding):
                raise InputError(f"{model} has an {HEAD} of its own. Set tie_word_embeddings to false in config.json.")


def is_lora(name: str) -> bool:
    return ".lora_" in name


def is_score(name: str) -> bool:
    return name.startswith("score.")


def _llama_biases(config: HfConfig) -> tuple[str, ...]:
    return (ATTENTION if config.get("attention_bias") else ()) + (MLP if config.get("mlp_bias") else ())


BIASES: dict[str, Callable[[HfConfig], tuple[str, ...]]] = {
    "llama": _llama_biases,
    "qwen2": lambda _: ("q_proj", "k_proj", "v_proj"),
}


def read_architecture(model: object, config: HfConfig) -> Architecture:
    """`model` names the config's owner in messages."""
    family = config.get("model_type")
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
            rope_frequencies=_rope_frequencies(model, config, head_width),
            biased=BIASES[family](config),
            tied_head=config.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise InputError(f"{model} lacks {error} in its config.json.") from None


def _rope_frequencies(model: object, config: HfConfig, head_width: int) -> tuple[float, ...]:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta: Any = rope.get("rope_theta", config.get("rope_theta", 10_000))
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
