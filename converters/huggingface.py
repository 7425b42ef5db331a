"""Model folders that transformers loads."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from converters.files import read_json_object, write_json
from converters.tensors import write_model_tensors

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def write_model(folder: Path, tensors: Iterable[tuple[str, NDArray[Any]]], like: Path) -> None:
    """Writes float32 weights, with the configs of the model in the folder `like`."""
    write_model_tensors(folder, tensors)
    config = read_json_object(like / CONFIG_FILE)
    # transformers loads in the dtype named here, and the base's bfloat16 would round the training away.
    write_json(folder / CONFIG_FILE, config | {"dtype": "float32", "torch_dtype": "float32"})
    _copy(like, folder, [GENERATION_FILE])


def copy_tokenizer(source: Path, folder: Path) -> None:
    _copy(source, folder, TOKENIZER_FILES)


def _copy(source: Path, folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for file in source.glob(pattern):
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
