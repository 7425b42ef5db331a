"""Rotary position embeddings, with the scalings that do not depend on a text's length."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.formats.names import HfConfig

SCALINGS = ("default", "mrope", "linear", "llama3", "yarn")


class Rope(NamedTuple):
    frequencies: tuple[float, ...] = ()  # each turns two of a head's channels. The rest of them stay
    scale: float = 1
    interleaved: bool = False  # the two are neighbours, and not half of the turned channels apart
    axes: tuple[int, ...] = ()  # Qwen-VL: whether each frequency reads a token's time, row or column


def rope_settings(config: HfConfig, slides: bool = False) -> dict[str, Any]:
    """All of RoPE's settings in one dict. transformers 4 wrote rope_theta and rope_scaling, and 5 rope_parameters."""
    nested: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    nested = nested.get("sliding_attention" if slides else "full_attention", nested)  # Gemma 3 has one for each
    outer = ("rope_theta", "partial_rotary_factor", "mrope_section")
    defaults = {"rope_theta": 10_000, "partial_rotary_factor": 1, "rope_type": nested.get("type", "default")}
    return defaults | {key: config[key] for key in outer if config.get(key)} | nested


def read_rope(config: HfConfig, head_dim: int, interleaved: bool = False, slides: bool = False) -> Rope:
    rope, scale = rope_settings(config, slides), 1.0
    channels, theta = int(head_dim * rope["partial_rotary_factor"]), float(rope["rope_theta"])
    frequencies = theta ** (-np.arange(0, channels, 2) / channels)
    kept: Any = 1  # the share of each frequency that is not divided by the factor
    if rope["rope_type"] == "linear":
        kept = 0
    elif rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    elif rope["rope_type"] == "yarn":
        context = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        low, high = (
            channels / 2 * math.log(context / (2 * math.pi * turns), theta)
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        low, high = (math.floor(low), math.ceil(high)) if rope.get("truncate", True) else (low, high)
        kept = np.interp(np.arange(len(frequencies)), [max(low, 0), min(high, channels - 1)], [1, 0])
        scale = rope.get("attention_factor") or _yarn_scale(rope)
    frequencies *= kept + (1 - kept) / rope.get("factor", 1)
    axes = _axes(rope.get("mrope_section") or (), len(frequencies), config.get("mrope_interleaved", False))
    return Rope(tuple(frequencies.tolist()), scale, interleaved, axes)


def _axes(sections: Sequence[int], frequencies: int, take_turns: bool) -> tuple[int, ...]:
    """M-RoPE's axes follow one another, or take turns until the row and the column have had their share."""
    if take_turns:
        return tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(frequencies))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def _yarn_scale(rope: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
