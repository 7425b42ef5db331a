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
MOST_DRAWN = 4_194_301  # values, which a larger tensor repeats. As it is a prime, no two rows are the same
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_random_model(folder: Path, config: HfConfig, head: str = "tokens", dtype: str = "float32") -> None:
    """Writes a model and its tokenizer, whose words are the numerals from 4 up. A numeral is its own id."""
    folder.mkdir()
    config = config | {"eos_token_id": CONTROLS.index("<end>"), "pad_token_id": CONTROLS.index("<pad>")}
    arch, tensors = read_architecture(folder, config), {}
    for name, shape in arch.tensor_shapes((head,)).items():
        offset = 0 if "linear_attn" in name else arch.norm_offset  # that the model adds to a norm's weight
        mean = 1 - offset if name.endswith("norm.weight") else 0
        tensors[name] = Stored(shape, float_type(dtype), partial(_read, name, shape, mean, dtype))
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


def _read(name: str, shape: Shape, mean: float, dtype: str, index: Index) -> NDArray[Any]:
    return _draw(name, shape, mean, dtype)[index]


@lru_cache(1)  # experts are read one at a time
def _draw(name: str, shape: Shape, mean: float, dtype: str) -> NDArray[Any]:
    """Draws a tensor. Matrices keep their input's variance, and norms stay near 1."""
    centred = generator(0, name).random(min(math.prod(shape), MOST_DRAWN), np.float32) - 0.5
    if name.endswith("A_log"):  # a delta layer's heads remember from a few tokens to hundreds
        return np.linspace(-5, -1, shape[0]).astype(dtype)
    values = mean + centred / 2 if len(shape) == 1 else centred * math.sqrt(12 / shape[-1])
    return np.resize(values.astype(dtype), shape)
