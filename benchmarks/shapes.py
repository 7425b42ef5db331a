"""The dimensions of full-size models, from their makers' config files except where a comment says otherwise."""

import json
from pathlib import Path
from typing import Any

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def decoder(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}
    return names | dict(zip(KEYS, sizes, strict=True)) | {"rope_theta": 1e6, "tie_word_embeddings": False} | others


SHAPES = {
    "qwen2.5-0.5b": decoder("Qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "qwen2.5-7b": decoder("Qwen2", 152064, 3584, 18944, 28, 28, 4),
    "qwen2.5-14b": decoder("Qwen2", 152064, 5120, 13824, 48, 40, 8),
    "qwen2.5-72b": decoder("Qwen2", 152064, 8192, 29568, 80, 64, 8),
    "mistral-7b": decoder("Mistral", 32768, 4096, 14336, 32, 32, 8, sliding_window=None),
    "glm-4-9b": decoder("Glm", 151552, 4096, 13696, 40, 32, 2, head_dim=128, attention_bias=True),
}
SHAPES["qwen2.5-vl-7b"] = SHAPES["qwen2.5-7b"] | {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "image_token_id": 151655,
    "video_token_id": 151656,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "hidden_act": "silu",
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
}

# The sizes of these three are those in torchtitan's definitions of them, and for the first in MaxText's too.
SHAPES["qwen3-30b-a3b"] = decoder("Qwen3Moe", 151936, 2048, 6144, 48, 32, 4, model_type="qwen3_moe", head_dim=128)
SHAPES["qwen3-30b-a3b"] |= {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def with_qwen3_vision(family: str, kind: str, *sizes: int, **others: Any) -> dict[str, Any]:
    text = dict(zip(KEYS, sizes, strict=True)) | {"model_type": f"{kind}_text"} | others
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [8, 16, 24] * (kind == "qwen3_vl")}
    names = {"model_type": kind, "architectures": [f"{family}ForConditionalGeneration"]}
    return names | {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}


DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SHAPES["qwen3.5-9b"] = with_qwen3_vision("Qwen3_5", "qwen3_5", 248320, 4096, 12288, 32, 16, 4, rope_theta=1e7, **DELTA)
SHAPES["qwen3-vl-8b"] = with_qwen3_vision("Qwen3VL", "qwen3_vl", 151936, 4096, 12288, 36, 32, 8, rope_theta=5e6)
CLASSIFIER = {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "score"}}


def write_shape(folder: Path, name: str, is_reward: bool = False) -> str:
    """A folder with a config and no weights."""
    model = folder / f"{name}{'-reward' * is_reward}"
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(SHAPES[name] | (CLASSIFIER if is_reward else {})))
    return str(model)
