"""The dimensions of full-size models, from their makers' config files."""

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
CLASSIFIER = {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "score"}}


def write_shape(folder: Path, name: str, is_reward: bool = False) -> str:
    """A folder with a config and no weights."""
    model = folder / f"{name}{'-reward' * is_reward}"
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(SHAPES[name] | (CLASSIFIER if is_reward else {})))
    return str(model)
