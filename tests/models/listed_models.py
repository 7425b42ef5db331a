"""Small random models of families that only transformers knows, and what transformers alone makes of a row."""

import json

import numpy as np
from PIL import Image

from tests import tiny
from tests.models.small import PARTS_TEMPLATE, SIGLIP

SPECIAL = {"image_token": "<image>", "video_token": "<|video|>", "audio_token": "<audio>"}
SPECIAL |= {"boi_token": "<boi>", "eoi_token": "<eoi>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
CONTROLS = (*tiny.CONTROLS, *SPECIAL.values())
ID = {token: number for number, token in enumerate(CONTROLS + tiny.WORDS)}
PLACEHOLDERS = {f"{kind}_token_id": ID[SPECIAL[f"{kind}_token"]] for kind in ("image", "video", "audio")}
TEXT = {"vocab_size": len(ID), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": tiny.EOS, "pad_token_id": 0}
GEMMA4 = TEXT | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_SMALL = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(ID)}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_MOE |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_ENCODER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
GEMMA4_ENCODER |= {"pooling_kernel_size": 2, "use_clipped_linears": True, "standardize": True}
GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
GEMMA4_AUDIO |= {"subsampling_conv_channels": [8, 4]}
GLM_ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
GLM_ENCODER = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 32}
LLAVA = {"image_token_id": ID["<image>"], "text_config": TEXT | {"model_type": "llama"}}
LLAVA |= {"vision_config": SIGLIP | {"model_type": "clip_vision_model", "patch_size": 4}}

# By name: the model_type, and its config.
TEXT_MODELS = {
    "gpt-oss": (
        "gpt_oss",
        TEXT | {"head_dim": 8, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "GLM-4.5": (
        "glm4_moe",
        TEXT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
        | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    ),
    "Gemma 4 text": ("gemma4_text", GEMMA4_SMALL),
}
VISION_MODELS = {
    "Gemma 4": (
        "gemma4",
        PLACEHOLDERS | {"text_config": GEMMA4_SMALL, "vision_config": GEMMA4_ENCODER, "audio_config": GEMMA4_AUDIO},
    ),
    "Gemma 4 MoE": (
        "gemma4",
        PLACEHOLDERS
        | {"text_config": GEMMA4_MOE | {"use_bidirectional_attention": "vision"}, "vision_config": GEMMA4_ENCODER},
    ),
    "GLM-4.1V": (
        "glm4v",
        PLACEHOLDERS
        | {"image_start_token_id": ID["<boi>"], "image_end_token_id": ID["<eoi>"]}
        | {"text_config": TEXT | {"rope_parameters": GLM_ROPE}}
        | {"vision_config": GLM_ENCODER | {"image_size": 8, "patch_size": 2}},
    ),
    "LLaVA": ("llava", LLAVA),
    "LLaVA-NeXT": ("llava_next", LLAVA | {"image_grid_pinpoints": [[8, 8], [8, 16], [16, 8], [8, 24]]}),
    "Llama 4": (
        "llama4",
        {"image_token_index": ID["<image>"]}
        | {"text_config": TEXT | {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 48}}
        | {"vision_config": SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}},
    ),
}
MODELS = TEXT_MODELS | VISION_MODELS


def processor_of(name, tokenizer):
    """transformers' own, or None. Its parts for video and sound need torchvision, and nothing here calls them."""
    import transformers as t

    def built(kind, **parts):
        unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return unchecked(tokenizer=tokenizer, **dict.fromkeys(set(kind.get_attributes()) - {"tokenizer"}) | parts)

    (kind, config), square = MODELS[name], {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    llava = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if kind == "gemma4":
        images = t.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        return built(t.Gemma4Processor, image_processor=images)
    if kind == "glm4v":
        images = t.Glm4vImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 512})
        return built(t.Glm4vProcessor, image_processor=images)
    if kind == "llava":
        return built(t.LlavaProcessor, image_processor=t.CLIPImageProcessorPil(**square), **llava)
    if kind == "llava_next":
        images = t.LlavaNextImageProcessorPil(image_grid_pinpoints=config["image_grid_pinpoints"], **square)
        return built(t.LlavaNextProcessor, image_processor=images, **llava)
    return None


def load(folder):
    """As the class that its config declares, with every tensor in its place."""
    import transformers

    (declared,) = json.loads((folder / "config.json").read_text())["architectures"]
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, found = getattr(transformers, declared).from_pretrained(folder, **options)
    assert not any(found.values()), found
    return model


def save(folder, name):
    """With norms, biases and stored scales far from their neutral values."""
    import torch
    import transformers

    kind, settings = MODELS[name]
    loader = transformers.AutoModelForImageTextToText if name in VISION_MODELS else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings))))
    for path, weight in model.state_dict().items():
        if weight.ndim:
            weight.normal_(1 if path.endswith(("norm.weight", "scale", "scalar")) else 0, 0.2)
    model.save_pretrained(folder)
    template = PARTS_TEMPLATE.replace("MARK", "<boi><image><eoi>" if kind == "glm4v" else "<image>")
    tiny.save_tokenizer(folder, controls=CONTROLS)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=SPECIAL)
    if processor := processor_of(name, tokenizer):
        own = {
            key: getattr(processor, key) for key in ("patch_size", "vision_feature_select_strategy") if "llava" in kind
        }
        own |= {"num_additional_image_tokens": 1} if own else {}
        (folder / "processor_config.json").write_text(json.dumps(own))
        processor.image_processor.save_pretrained(folder)
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def save_with_cross_attention(folder):
    """Llama 3.2 Vision. It embeds eight ids more than it writes, and its placeholder is one."""
    import transformers

    text = TEXT | {"vocab_size": len(ID) - 1, "cross_attention_layers": [1], "num_hidden_layers": 3, "bos_token_id": 2}
    encoder = SIGLIP | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        text_config=text, vision_config=encoder | {"vision_output_dim": 32}, image_token_index=len(ID) - 1
    )
    transformers.MllamaForConditionalGeneration(config).save_pretrained(folder)
    template, words = PARTS_TEMPLATE.replace("MARK", "<|image|>"), (*tiny.WORDS, *"uvwxyz", "<|image|>")
    tiny.save_tokenizer(folder, words, template)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, bos_token="<user>")
    tokenizer.add_tokens(["<|image|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    transformers.MllamaImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def their_logprobs(name, folder, model, examples, batch):
    """One for each loss token, from the row's own text and images. Each example has a group of the batch."""
    import torch
    import transformers

    from jaxrl.data.chat.messages import as_parts

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor, results = processor_of(name, tokenizer), []
    banned = [number for key in PLACEHOLDERS if (number := getattr(model.config, key, None)) is not None]
    for example, members in zip(examples, batch.members, strict=True):
        images, turns = [Image.open(image.source) for image in example.dialogue.images], example.dialogue.prompt
        turns = as_parts(turns, len(images)) if processor else turns
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        inputs = (
            processor(images=[images], text=[text], return_tensors="pt")
            if images
            else tokenizer([text], return_tensors="pt")
        )
        start = inputs["input_ids"].shape[1]
        for sequence in map(batch.__getitem__, members):
            np.testing.assert_array_equal(sequence.ids[:start], inputs["input_ids"][0])
            ids = torch.tensor(sequence.ids).long()[None]
            longer = {
                x: torch.nn.functional.pad(y, (0, ids.shape[1] - start)) for x, y in inputs.items() if "type" in x
            }
            logits = model(**dict(inputs) | longer | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits
            every = logits[0, :-1].index_fill(-1, torch.tensor(banned).long(), -1e30).log_softmax(-1)
            results.append(every.gather(-1, ids[0, 1:, None])[:, 0][torch.tensor(sequence.loss_mask[1:])])
    return torch.cat(results)
