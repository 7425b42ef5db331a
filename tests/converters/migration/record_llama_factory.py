"""Writes llama_factory.json: the token ids and image sizes that LLaMA-Factory itself gives.

Run it in an environment of its own, with llamafactory and the transformers that it needs.
"""

import itertools
import json
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # its merges cross the ends of turns, if they are let
CONTROLS = [
    *(
        "<|vision_start|>",
        "<|image_pad|>",
        "<|vision_end|>",
        "[gMASK]",
        "<sop>",
        "<|system|>",
        "<|user|>",
        "<|assistant|>",
    ),
    *("<|observation|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<start_of_turn>"),
    *("<end_of_turn>", "<image>", "<bos>", "<eos>"),
]
TEMPLATES = ("qwen", "qwen2_vl", "glm4", "paligemma", "llama3", "gemma", "gemma2", "smollm", "smollm2", "yi", "chatml")
TEMPLATES += ("qwen3_nothink", "qwen3_vl_nothink", "qwen3_5_nothink", "llama2", "mistral", "ministral", "deepseek3")
TEMPLATES += ("default",)
REASONING = ("qwen3", "qwen3_vl", "qwen3_5", "glmz1", "deepseekr1")
# Turns with a thought, with none, and with one that LLaMA-Factory does not take for a thought that it can remove.
THOUGHTS = [
    ["Hi", "\nHello"],
    ["Hi", "<think>\nWhy?\n</think>\n\nHello", "Sum", "Two", "More", "<think>\n1\n+ 2\n</think>\n\n\nThree"],
    ["Hi", "<think>Why?</think>Hello", "Sum", "Two"],
]
# A system text, and the turns.
CHATS = [("", ["Hi", "Hello"]), ("Be brief.\n", ["\n two  spaces ", "\n\nyes ", "你好 {x}", " 42\n"])]
SIZES = [(3904, 2928), (640, 480), (20, 12), (1000, 590)]
RECORD = Path(__file__).with_name("llama_factory.json")


def tokenizer(name=None):
    from transformers import PreTrainedTokenizerFast

    made = PreTrainedTokenizerFast.from_pretrained(TOKENIZER)
    made.add_tokens(CONTROLS, special_tokens=True)
    made.add_tokens(["<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>"])
    if name != "llama2":  # whose tokenizer has no such tokens
        made.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
    made.bos_token, made.eos_token = "<bos>", "<eos>"
    return made


def turns_of(texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def main():
    from PIL import Image
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    tokenizer()
    sys.modules.setdefault("torchaudio", ModuleType("torchaudio"))  # imported there, and not used for this
    from llamafactory.data import get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments

    record = {"version": metadata.version("llamafactory")}
    for name in TEMPLATES:
        template = get_template_and_fix_tokenizer(fixed := tokenizer(name), DataArguments(template=name))
        record[name] = [template.encode_oneturn(fixed, turns_of(texts), system) for system, texts in CHATS]
        if name == "qwen2_vl":
            shrunk = [
                template.mm_plugin._preprocess_image(
                    Image.new("RGB", size), image_max_pixels=768**2, image_min_pixels=32**2
                )
                for size in SIZES
            ]
            record["pixels"] = [smart_resize(x.height, x.width, 28, 56**2, 16384 * 28**2) for x in shrunk]
    for name, thinking in itertools.product(REASONING, (True, False)):
        arguments = DataArguments(template=name, enable_thinking=thinking)
        template = get_template_and_fix_tokenizer(fixed := tokenizer(), arguments)
        for stage, encode in (("sft", template.encode_multiturn), ("other", template.encode_oneturn)):
            record[f"{name} {thinking} {stage}"] = [encode(fixed, turns_of(texts), "Be brief.") for texts in THOUGHTS]
    RECORD.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(x)}' for key, x in record.items()) + "\n}\n")


if __name__ == "__main__":
    main()
