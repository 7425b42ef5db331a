"""A small random model of each family, saved by transformers, and transformers' own view of a row."""

import json

import numpy as np
from PIL import Image

from tests import tiny

CONTROLS = (
    *tiny.CONTROLS,
    *("<bos>", "<image>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<fake_token_around_image>", "<global-img>", *(f"<row_{y}_col_{x}>" for y in "12" for x in "12")),
)
ID = {token: number for number, token in enumerate(CONTROLS + tiny.WORDS)}
TEXT = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": tiny.EOS,
    "bos_token_id": ID["<bos>"],
    "pad_token_id": 0,
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64, "factor": 8.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA2 = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 4}
GEMMA2 |= {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
QWEN_VL = {"text_config": TEXT | {"rope_parameters": {"rope_theta": 50.0, "mrope_section": [1, 2, 1]}}}
QWEN_VL |= {f"{name}_token_id": ID[f"<|{name}_pad|>"] for name in ("image", "video")}
QWEN_VL |= {f"vision_{side}_token_id": ID[f"<|vision_{side}|>"] for side in ("start", "end")}
QWEN_ENCODER = {"depth": 2, "num_heads": 2, "patch_size": 2}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 2}
PALIGEMMA = {"image_token_index": ID["<image>"], "projection_dim": 32}
PALIGEMMA |= {
    "vision_config": SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False, "patch_size": 4}
}
WINDOWED = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32, "window_size": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 8}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN3_5 = TEXT | DELTA | {"head_dim": 32, "rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
QWEN3_5 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
# Where a delta head's output nearly cancels, its norm magnifies rounding. With the usual 1e-6, a change in the weights'
# last bits moves transformers' log-probs by 1e-4, and the metrics of six steps on one engine by 3e-3.
QWEN3_5 |= {"rms_norm_eps": 1e-2}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 16}
QWEN3_VL = TEXT | {"head_dim": 16, "rope_parameters": MROPE, "num_hidden_layers": 3}
QWEN3_ENCODER = QWEN_ENCODER | {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
QWEN3_ENCODER |= {"num_position_embeddings": 9}
DEEPSTACK = {"vision_config": QWEN3_ENCODER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}}
GEMMA3 = TEXT | {"head_dim": 16, "sliding_window": 3, "query_pre_attn_scalar": 4, "final_logit_softcapping": 2.0}
GEMMA3 |= {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA3["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
}
# Its placeholder has no row in the embedding, and its other two tokens take the ids of Qwen's.
GEMMA3_CONTROLS = {"<|vision_start|>": "<start_of_image>", "<|vision_end|>": "<end_of_image>"}
GEMMA3_IMAGES = {"boi_token_index": ID["<|vision_start|>"], "eoi_token_index": ID["<|vision_end|>"]}
GEMMA3_IMAGES |= {"text_config": GEMMA3 | {"vocab_size": len(ID), "final_logit_softcapping": None}}
GEMMA3_IMAGES |= {"image_token_index": len(ID), "mm_tokens_per_image": 4}
GEMMA3_IMAGES |= {"vision_config": SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False}}

# By name: the model_type, and its config.
TEXT_FAMILIES = {
    "Llama 2": ("llama", TEXT | {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "Llama 3": (
        "llama",
        TEXT
        | {"attention_bias": True, "mlp_bias": True, "head_dim": 16}
        | {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500.0}},
    ),
    "Mistral": ("mistral", TEXT | {"sliding_window": 4}),
    "Qwen2": (
        "qwen2",
        TEXT | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "Qwen3": ("qwen3", TEXT | {"head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 256}),
    "Qwen3-MoE": ("qwen3_moe", TEXT | EXPERTS | {"head_dim": 16, "num_hidden_layers": 3, "mlp_only_layers": [0]}),
    "Qwen3.5 text": ("qwen3_5_text", QWEN3_5),
    "Qwen3.5-MoE text": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "Gemma": ("gemma", TEXT | {"head_dim": 16, "num_key_value_heads": 1}),
    "Gemma 2": ("gemma2", TEXT | GEMMA2),
    "Gemma 3 text": ("gemma3_text", GEMMA3),
    "GLM": ("glm", TEXT | {"head_dim": 16}),
    "GLM-4": ("glm4", TEXT | {"head_dim": 16}),
}
VISION_FAMILIES = {
    "Qwen2-VL": ("qwen2_vl", QWEN_VL | {"vision_config": QWEN_ENCODER | {"embed_dim": 16, "hidden_size": 32}}),
    "Qwen2.5-VL": ("qwen2_5_vl", QWEN_VL | {"vision_config": QWEN_ENCODER | WINDOWED | {"fullatt_block_indexes": [1]}}),
    "Qwen3-VL": ("qwen3_vl", QWEN_VL | DEEPSTACK | {"text_config": QWEN3_VL}),
    "Qwen3-VL-MoE": ("qwen3_vl_moe", QWEN_VL | DEEPSTACK | {"text_config": QWEN3_VL | EXPERTS}),
    "Qwen3.5": ("qwen3_5", QWEN_VL | {"text_config": QWEN3_5, "vision_config": QWEN3_ENCODER}),
    "Qwen3.5-MoE": ("qwen3_5_moe", QWEN_VL | {"text_config": QWEN3_5_MOE, "vision_config": QWEN3_ENCODER}),
    "PaliGemma": ("paligemma", PALIGEMMA | {"text_config": TEXT | {"model_type": "gemma", "head_dim": 16}}),
    "PaliGemma 2": ("paligemma", PALIGEMMA | {"text_config": TEXT | GEMMA2 | {"model_type": "gemma2"}}),
    "Gemma 3": ("gemma3", GEMMA3_IMAGES),
    "Idefics3": ("idefics3", {"image_token_id": ID["<image>"], "text_config": TEXT, "vision_config": SIGLIP}),
}
OTHER_FAMILIES = {
    "GPT-2": (
        "gpt2",
        {"vocab_size": 32, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "eos_token_id": 1},
    ),
    "Cohere": ("cohere", TEXT | {"logit_scale": 0.5}),
    "Mixtral": ("mixtral", TEXT | {"num_local_experts": 3}),
    "Mamba": (
        "mamba",
        {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "eos_token_id": 1},
    ),
}
FAMILIES = TEXT_FAMILIES | VISION_FAMILIES | OTHER_FAMILIES
ARCHITECTURES = ("Qwen2.5-VL", "PaliGemma", "Idefics3", tiny.long("Qwen3-VL"), tiny.long("Gemma 3"))
PARTS_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}{{ part.get('text', 'MARK') }} "
    "{% endfor %}<end> {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def image_processor(kind):
    import transformers

    if kind == "paligemma":
        return transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8}, image_seq_length=4)
    if kind == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    if kind == "idefics3":
        # From its own module: at the top level, transformers 5.8 asks for torchvision, which this class does not use.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    return transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=16 * 16)


def load(folder, name):
    import transformers

    loader = transformers.AutoModelForImageTextToText if name in VISION_FAMILIES else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, attn_implementation="eager")


def save(folder, name, **saving):
    """With norms and biases far from their neutral values."""
    import torch
    import transformers

    kind, settings = FAMILIES[name]
    loader = transformers.AutoModelForImageTextToText if name in VISION_FAMILIES else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings))))
    for path, weight in model.named_parameters():
        is_norm = ("norm" in path or "ln_" in path) and path.endswith("weight")
        weight.data.normal_(weight.data.mean().item() if is_norm else 0, 0.2)
    model.save_pretrained(folder, max_shard_size="40KB", **saving)
    template = PARTS_TEMPLATE.replace("MARK", mark_of(name)) if name in VISION_FAMILIES else tiny.TEMPLATE
    save_tokenizer(folder, name, None if kind == "paligemma" else template)
    if name in VISION_FAMILIES:
        image_processor(kind).save_pretrained(folder)
    return folder


def mark_of(name):
    """What a family's template writes for an image."""
    if name.startswith("Qwen"):
        return "<|vision_start|><|image_pad|><|vision_end|>"
    return "<start_of_image>" if name == "Gemma 3" else "<image>"


def save_tokenizer(folder, name, template, words=tiny.WORDS):
    renamed, extra = (GEMMA3_CONTROLS, {"image_token": "<image_soft_token>"}) if name == "Gemma 3" else ({}, {})
    tiny.save_tokenizer(folder, words, template, tuple(renamed.get(token, token) for token in CONTROLS))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"bos_token": "<bos>"} | extra))


def save_rows(folder, images=True):
    """Every algorithm can take them: two images of different sizes, none, one, and one that has occurred before."""
    random = np.random.default_rng(0)
    for name, shape in {"wide": (11, 21, 3), "tall": (15, 5, 3), "square": (8, 8, 3)}.items():
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(folder / f"{name}.png")
    prompts = {"a <image> b c <image>": ["wide", "tall"], "a b c d e f g h": [], "a": ["square"], "d <image>": ["tall"]}
    rows = [
        pair | {"prompt": prompt, "images": [f"{name}.png" for name in names] * images}
        for pair, (prompt, names) in zip(tiny.PAIRS, prompts.items(), strict=False)
    ]
    return tiny.write_rows(
        folder / "rows.jsonl", [row | {"prompt": row["prompt"].replace("<image>", "<image>" * images)} for row in rows]
    )


def their_logprobs(model, example, completions, temperature, tokens):
    """[samples, tokens, vocabulary], from transformers' own pixels.

    As in ours, the placeholders are ruled out. So are the ids beyond the tokenizer's `tokens`, in a job that samples.
    """
    import torch

    kind, start = model.config.model_type, len(example.ids)
    ids = torch.tensor(np.c_[np.tile(example.ids, (len(completions), 1)), completions], dtype=torch.long)
    in_prompt, inputs = (torch.arange(ids.shape[1]) < start).expand_as(ids), {}
    placeholders = [getattr(model.config, f"{name}_token_id", None) for name in ("image", "video")]
    if images := [Image.open(image.source) for image in example.dialogue.images]:
        inputs = dict(image_processor(kind)([images] * len(ids), return_tensors="pt"))
        inputs |= {"mm_token_type_ids": (ids == placeholders[0]).long()} if kind.startswith("qwen") else {}
    if kind == "paligemma":
        inputs["token_type_ids"] = (~in_prompt).long()
    if kind == "gemma3":
        inputs.pop("num_crops", None)
        inputs["token_type_ids"] = (ids == placeholders[0]).long()
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits[:, start - 1 : -1]
    banned = torch.tensor([number in placeholders or number >= tokens for number in range(logits.shape[-1])])
    return (logits.masked_fill(banned, -1e30) / temperature).log_softmax(-1)


def chosen_logprobs(model, examples, batch, temperature=1.0, tokens=np.inf):
    """One for each loss token, like an engine's. Each example has a group of the batch."""
    import torch

    groups = []
    for example, members in zip(examples, batch.members, strict=True):
        start, longest = len(example.ids), max(len(batch[n].ids) for n in members)
        completions, loss_mask = (
            np.stack([np.pad(array, (0, longest - len(array)))[start:] for array in arrays])
            for arrays in ([batch[n].ids for n in members], [batch[n].loss_mask for n in members])
        )
        every = their_logprobs(model, example, completions, temperature, tokens)
        groups.append(every.gather(-1, torch.tensor(completions).long()[..., None])[..., 0][torch.tensor(loss_mask)])
    return torch.cat(groups)
