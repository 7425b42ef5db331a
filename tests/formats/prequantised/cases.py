"""The recorded cases of record.py, and tiny models that are made with them."""

import json
from functools import cache
from pathlib import Path

from safetensors import safe_open

from jaxrl.formats.tensors import open_tensors, write_tensors
from tests import tiny

FILE = Path(__file__).with_name("cases.safetensors")
with safe_open(FILE, "numpy") as file:
    SETTINGS = {case: json.loads(text) for case, text in sorted(file.metadata().items())}
MODULE = "model.layers.1.mlp.down_proj"


@cache
def recorded(case):
    """A module's tensors as the library saves them, and the weight that the library makes of them."""
    stored = {name.partition("/"): x for name, x in open_tensors(FILE, with_codes=True).items()}
    tensors = {name: x.whole() for (owner, _, name), x in stored.items() if owner == case}
    return tensors, tensors.pop("expected")


def rewrite(folder, change, settings=None):
    """Saves `change(tensors)` as a model's weights, with any quantization_config."""
    tensors = {name: x.whole() for name, x in open_tensors(*folder.glob("*.safetensors")).items()}
    for file in list(folder.glob("model*.safetensors*")):
        file.unlink()
    write_tensors(folder / "model.safetensors", change(tensors))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def save_twins(folder, case, extra=None, **config):
    """A tiny model whose MODULE is quantised, and the same with the library's dequantised weight in its place."""
    parts, weight = recorded(case)

    def quantise(tensors):
        del tensors[f"{MODULE}.weight"]
        return tensors | {f"{MODULE}.{name}": x for name, x in (parts | (extra or {})).items()}

    quantised, plain = (tiny.save_model(folder / name, **config) for name in ("quantised", "plain"))
    return rewrite(quantised, quantise, SETTINGS[case]), rewrite(plain, lambda x: x | {f"{MODULE}.weight": weight})
