"""A model of any shape with random weights, for work that must need no download."""

import math
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrl.engine.randomness import generator
from jaxrl.formats.files import write_json
from jaxrl.formats.huggingface import CONFIG_FILE, write_model
from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Index, Shape, Stored, float_type
from jaxrl.models.configs import read_architecture

CONTROLS = ("<end>", "<pad>", "<user>", "<assistant>")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_random_model(folder: Path, config: HfConfig, head: str = "tokens", dtype: str = "float32") -> None:
    """Writes a model and its tokenizer, whose words are the numerals from 4 up. A numeral is its own id."""
    folder.mkdir()
    config = config | {"eos_token_id": CONTROLS.index("<end>"), "pad_token_id": CONTROLS.index("<pad>")}
    shapes = read_architecture(folder, config).tensor_shapes((head,)).items()
    tensors = {name: Stored(shape, float_type(dtype), partial(_read, name, shape, dtype)) for name, shape in shapes}
    with tempfile.TemporaryDirectory() as description:
        write_json(Path(description, CONFIG_FILE), config)
        write_model(folder, tensors, like=Path(description))

    words = [*CONTROLS, *map(str, range(len(CONTROLS), config["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(CONTROLS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<pad>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})


def _read(name: str, shape: Shape, dtype: str, index: Index) -> NDArray[Any]:
    return _draw(name, shape, dtype)[index]


@lru_cache(1)  # experts are read one at a time
def _draw(name: str, shape: Shape, dtype: str) -> NDArray[Any]:
    """Draws a tensor. Matrices keep their input's variance, and norms stay near 1."""
    centred = generator(0, name).random(shape, np.float32) - 0.5
    if len(shape) == 1:
        return (name.endswith("norm.weight") + centred / 2).astype(dtype)
    return (centred * math.sqrt(12 / shape[-1])).astype(dtype)
