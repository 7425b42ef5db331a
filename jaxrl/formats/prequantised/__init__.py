"""Checkpoints that were quantised before they were published. Their weights are dequantised as they are read."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.names import HfConfig
from jaxrl.formats.prequantised import methods
from jaxrl.formats.prequantised.methods import Parts, Settings
from jaxrl.formats.prequantised.views import in_chunks
from jaxrl.formats.tensors import FLOAT_TYPES, Stored, float_type

KEY = "quantization_config"
# These quantise activations or the cache, which the engines keep in the run's dtype.
OF_ACTIVATIONS = re.compile(r"[._]((input|output|activation)_(scale|scale_ub|zero_point)|[qkv]_(scale|zero_point))$")
ADVICE = "Use the model's unquantised weights."


class Method(NamedTuple):
    name: str  # for messages
    dequantise: Callable[[Parts, Settings], Stored]
    mark: str  # the pattern that ends the name of one tensor of each quantised weight, after the stem of them all
    suffix: str = ""  # what follows that stem in the name of the weight


METHODS = {
    "fp8": Method("FP8", methods.fp8, "_scale(_inv)?"),
    "fbgemm_fp8": Method("FP8", methods.fp8, "_scale"),
    "mxfp4": Method("MXFP4", methods.mxfp4, "_blocks"),
    "gptq": Method("GPTQ", methods.gptq, r"\.qweight", ".weight"),
    "awq": Method("AWQ", methods.awq, r"\.qweight", ".weight"),
    "compressed-tensors": Method("compressed-tensors", methods.compressed_tensors, "(?<=weight|._proj)_scale"),
    "bitsandbytes": Method("4-bit bitsandbytes", methods.bitsandbytes_4bit, r"\.quant_state\.bitsandbytes__[nf][fp]4"),
}
INT8 = Method("8-bit bitsandbytes", methods.bitsandbytes_8bit, r"\.SCB", ".weight")
# By method, the settings that change the layout, and the values that are read. Each may also be left out.
LAYOUTS: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {"bits": (2, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")},
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",), "zero_point": (True,)},
    "compressed-tensors": {"format": ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")},
}


def settings_of(config: HfConfig) -> Settings:
    """A config's quantization_config, which is empty for a model that is not quantised."""
    return config.get(KEY) or (config.get("text_config") or {}).get(KEY) or {}


def unquantised(config: HfConfig) -> HfConfig:
    """The config of the same model with plain weights."""
    text = {"text_config": unquantised(config["text_config"])} if config.get("text_config") else {}
    return {key: value for key, value in config.items() if key != KEY} | text


def method_of(owner: object, config: HfConfig) -> Method | None:
    """How a model's files are quantised, if they are. A method or a layout that cannot be read is refused."""
    if not (settings := settings_of(config)):
        return None
    if not isinstance(settings, dict):
        raise InputError(f"{owner} has a {KEY} that is no mapping.")
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # early configs name no method
    name = "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method")).lower()
    if name not in METHODS:
        found = f"the quant_method {name}" if settings.get("quant_method") else "no quant_method"
        raise InputError(f"{owner} has {found} in its {KEY}, and jaxrl reads {', '.join(METHODS)}. {ADVICE}")
    for key, known in LAYOUTS.get(name, {}).items():
        value = settings.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in known:
            listed = " or ".join(map(str, known))
            raise InputError(f"{owner} is {name} with {key} {value} in its {KEY}, and jaxrl reads {listed}. {ADVICE}")
    if settings.get("transform_config") or settings.get("rotation"):
        raise InputError(f"{owner} has a {KEY} that rotates weights or activations, which jaxrl does not. {ADVICE}")
    return INT8 if settings.get("load_in_8bit") else METHODS[name]


def dequantised(owner: object, config: HfConfig, tensors: Mapping[str, Stored]) -> Mapping[str, Stored]:
    """A file's tensors, with each quantised weight under its plain name. `owner` names the model in messages.

    The weights have the dtype of the largest tensor that is not quantised, which is the model's own.
    """
    if not (method := method_of(owner, config)):
        return tensors
    plain, weights = {name: x for name, x in tensors.items() if not OF_ACTIVATIONS.search(name)}, {}
    for match in filter(None, map(re.compile(f"(.+?){method.mark}").fullmatch, list(plain))):
        name = match[1] + method.suffix
        with as_input_error(f"{owner}: {name} cannot be read as {method.name}", ValueError, LookupError, TypeError):
            weights[name] = method.dequantise(Parts(plain, match[1]), settings_of(config))
    for name, tensor in plain.items():
        if tensor.dtype.name not in FLOAT_TYPES.values():
            raise InputError(f"{owner}: {name} is {tensor.dtype}, but belongs to no whole {method.name} weight.")
    dtype = max(plain.values(), key=lambda tensor: tensor.size).dtype if plain else float_type("float32")
    return plain | {name: in_chunks(weight, dtype) for name, weight in weights.items()}
