"""Runs the example jobs of LLaMA-Factory's unpacked source package for two steps, on small random models.

python -m tests.converters.migration.run_llama_factory_examples llamafactory-0.9.5
"""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

import transformers

from jaxrl.cli import main
from tests import tiny
from tests.converters.migration.record_llama_factory import tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def save_models(folder):
    """A Qwen3 and a Llama, and a Qwen2.5-VL in place of Qwen3-VL. Their tokenizer has each template's tokens."""
    shared = tokenizer()
    shared.add_tokens(["<|video_pad|>"], special_tokens=True)
    text = SIZES | {"vocab_size": len(shared), "num_key_value_heads": 2, "eos_token_id": shared.eos_token_id}
    marks = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    vision = transformers.Qwen2_5_VLConfig(
        text_config=text | {"bos_token_id": 1, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 64},
        **{f"{key}_token_id": shared.convert_tokens_to_ids(f"<|{mark}|>") for key, mark in marks.items()},
    )
    models = {
        "qwen3vl": transformers.Qwen2_5_VLForConditionalGeneration(vision),
        "qwen3": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text, head_dim=16)),
        "llama3": transformers.LlamaForCausalLM(transformers.LlamaConfig(**text)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        shared.save_pretrained(folder / name)
    transformers.Qwen2VLImageProcessorPil().save_pretrained(folder / "qwen3vl")


def save_data(data, folder):
    """Its demo data, with a local stand-in for the hub's set `rlhf_v`."""
    folder.mkdir()
    for file in data.iterdir():
        if file.name != "dataset_info.json":
            (folder / file.name).symlink_to(file)
    entries = json.loads((data / "dataset_info.json").read_text())
    del entries["rlhf_v"]["hf_hub_url"]
    entries["rlhf_v"]["file_name"] = "rlhf_v.jsonl"
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    pair = {"chosen": {"from": "gpt", "value": "Two players."}, "rejected": {"from": "gpt", "value": "A cat."}}
    question = {"conversations": [{"from": "human", "value": "<image>Who are they?"}]}
    rows = [question | pair | {"images": [f"mllm_demo_data/{n}.jpg"]} for n in (1, 2, 3)]
    tiny.write_rows(folder / "rlhf_v.jsonl", rows)


def run(example, scratch):
    changes = {"model_name_or_path": scratch / example.name.partition("_")[0], "dataset_dir": scratch / "data"}
    changes |= {"output_dir": scratch / example.name, "max_steps": 2}
    if example.suffix == ".yaml":
        words = [str(example), *(f"{key}={value}" for key, value in changes.items())]
    else:
        words = shlex.split(example.read_text().partition("llamafactory-cli train")[2].replace("\\\n", ""))
        words += [f"--{key}={value}" for key, value in changes.items()]
    return main(["train", *words, "train.batch_size=2", "train.rehearse=false"]) == 0


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        save_models(Path(name))
        save_data(Path("data").absolute(), Path(name, "data"))
        results = {example: run(example, Path(name)) for example in sorted(Path("examples").glob("train_*/*"))}
    print(*(f"{'runs   ' if runs else 'refused'} {example}" for example, runs in results.items()), sep="\n")
    print(f"{sum(results.values())} of {len(results)} run.")
