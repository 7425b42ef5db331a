"""A small model and its adapters in the original form of GLM-4-9B-Chat, made from one of transformers' `glm`."""

import base64
import json

import numpy as np
from safetensors.numpy import load_file, save_file

MERGED = [b"ab", b"abc", b" a", b"bc", b" ab", b"\n\n", "é".encode(), b"12"]
RANKS = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + MERGED)}
CONTROLS = [
    "<|endoftext|>",
    "[MASK]",
    "[gMASK]",
    "[sMASK]",
    "<sop>",
    "<eop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
]
ID = {token: number for number, token in enumerate(CONTROLS, len(RANKS))}
TEMPLATE = (
    "[gMASK]<sop>{% for item in messages %}{% if item['tools'] is defined %}<|system|>\n{% endif %}"
    "<|{{ item['role'] }}|>\n{{ item['content'] }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CONFIG = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"},
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "kv_channels": 16,
    "num_layers": 2,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1.5625e-07,
    "rope_ratio": 0.01,
    "padded_vocab_size": 288,
    "eos_token_id": [ID["<|endoftext|>"], ID["<|user|>"]],
    "pad_token_id": ID["<|endoftext|>"],
}
LAYER = {
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.dense": ["self_attn.o_proj"],
    "mlp.dense_h_to_4h": ["mlp.gate_up_proj"],
    "mlp.dense_4h_to_h": ["mlp.down_proj"],
}
NORMS = {name: [name] for name in ("input_layernorm", "post_attention_layernorm")}
# Each module, and those of `glm` that it holds one after another.
MODULES = {
    "transformer.embedding.word_embeddings": ["model.embed_tokens"],
    "transformer.encoder.final_layernorm": ["model.norm"],
    "transformer.output_layer": ["lm_head"],
} | {
    f"transformer.encoder.layers.{n}.{name}": [f"model.layers.{n}.{part}" for part in parts]
    for n in range(2)
    for name, parts in (LAYER | NORMS).items()
}


def twin(adapter=None):
    """The same model in transformers, with an adapter's folder added in."""
    import torch
    import transformers

    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.GlmConfig(**sizes, num_attention_heads=4, rope_theta=100.0, pad_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    model = transformers.GlmForCausalLM(config)
    for path, weight in model.named_parameters():
        weight.data.normal_("norm" in path, 0.2)
    tensors = load_file(adapter / "adapter_model.safetensors") if adapter else {}
    for path, parts in MODULES.items():
        if f"base_model.model.{path}.lora_A.weight" in tensors:
            a, b = (tensors.pop(f"base_model.model.{path}.lora_{side}.weight") for side in "AB")
            weights = [model.get_submodule(part).weight.data for part in parts]
            for weight, change in zip(weights, torch.tensor(2 * b @ a).split(list(map(len, weights))), strict=True):
                weight += change
    assert not tensors
    return model


def save(folder):
    state = {name: tensor.numpy() for name, tensor in twin().state_dict().items()}
    tensors = {
        f"{path}.{leaf}": np.concatenate([state[f"{part}.{leaf}"] for part in parts])
        for path, parts in MODULES.items()
        for leaf in ("weight", "bias")
        if f"{parts[0]}.{leaf}" in state
    }
    save_file(tensors | {"transformer.rotary_pos_emb.inv_freq": np.ones(4, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(x), n) for x, n in RANKS.items()))
    tokenizer = {
        "tokenizer_class": "ChatGLM4Tokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_chatglm.ChatGLM4Tokenizer", None]},
        "added_tokens_decoder": {str(number): {"content": token, "special": True} for token, number in ID.items()},
        "eos_token": "<|endoftext|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    for name in ("modeling", "tokenization", "configuration"):
        (folder / f"{name}_chatglm.py").write_text("raise SystemExit('remote code was run')")
    return folder


def save_adapter(folder, base, seed=0):
    """As LLaMA-Factory saves one, with a copy of the tokenizer."""
    random, tensors = np.random.default_rng(seed), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if (path := name.removesuffix(".weight")).endswith(tuple(LAYER)):
            for side, shape in (("A", (3, weight.shape[1])), ("B", (len(weight), 3))):
                tensors[f"base_model.model.{path}.lora_{side}.weight"] = random.normal(0, 0.1, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "base_model_name_or_path": "elsewhere/glm-4-9b-chat"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    for name in ("tokenizer.model", "tokenizer_config.json"):
        (folder / name).write_bytes((base / name).read_bytes())
    return folder
