"""Checkpoints that were quantised before they were published. Their weights are dequantised as they are read."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.names import HfConfig
from jaxrl.formats.prequantised import methods
from jaxrl.formats.prequantised.methods import BITS, Parts, Settings
from jaxrl.formats.tensors import FLOAT_TYPES, Stored, float_type
from jaxrl.formats.views import in_chunks

KEY = "quantization_config"
# These quantise activations or the cache, which the engines keep in the run's dtype.
OF_ACTIVATIONS = re.compile(r"(\.|_proj_)(input|output|activation|[qkv])_(scale|scale_ub|zero_point)$")


class Unreadable(InputError):
    """The model is quantised in a way that only its own library reads."""


class Method(NamedTuple):
    name: str  # for messages
    library: str  # with which transformers computes on the weights as they are stored
    dequantise: Callable[[Parts, Settings], Stored]
    mark: str  # the pattern that ends the name of one tensor of each quantised weight, after the stem of them all
    suffix: str = ""  # what follows that stem in the name of the weight

    @property
    def has_library(self) -> bool:
        return find_spec(self.library) is not None


METHODS = {  # by quant_method
    "fp8": Method("FP8", "triton", methods.fp8, "(?<=weight|._proj)_scale(_inv)?"),
    "fbgemm_fp8": Method("FP8", "fbgemm_gpu", methods.fp8, "(?<=weight|._proj)_scale"),
    "mxfp4": Method("MXFP4", "triton", methods.mxfp4, "_blocks"),
    "gptq": Method("GPTQ", "gptqmodel", methods.gptq, r"\.qweight", ".weight"),
    "awq": Method("AWQ", "gptqmodel", methods.awq, r"\.qweight", ".weight"),
    "compressed-tensors": Method(
        "compressed-tensors", "compressed_tensors", methods.compressed_tensors, "(?<=weight|._proj)_scale"
    ),
    "bitsandbytes": Method("4-bit bitsandbytes", "bitsandbytes", methods.bitsandbytes_4bit, r"\.absmax"),
}
INT8 = Method("8-bit bitsandbytes", "bitsandbytes", methods.bitsandbytes_8bit, r"\.SCB", ".weight")
# By method, the settings that change the layout, and the values that are read. Each may also be left out.
LAYOUTS: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {"bits": BITS, "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2")},
    "awq": {"bits": (4,), "zero_point": ("true",)}
    | dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
    "compressed-tensors": {
        "format": ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
    },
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
    with as_input_error(f"{owner} has a value of the wrong kind in its {KEY}", AttributeError, TypeError):
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # early configs name no method
        name = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
        if problem := next(_unread_settings(name, settings), None):
            raise Unreadable(f"{owner} sets {KEY} with {problem}.")
    return INT8 if settings.get("load_in_8bit") else METHODS[str(name)]


def equivalent_quantization(config: HfConfig) -> str | None:
    """The value of `model.quantization` that holds the same codes as a model's files, if one does."""
    settings = settings_of(config)
    is_nf4 = settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4"
    return "int8" if settings.get("load_in_8bit") else "nf4" if is_nf4 else None


def dequantised(owner: object, config: HfConfig, tensors: Mapping[str, Stored]) -> Mapping[str, Stored]:
    """A file's tensors, with each quantised weight under its plain name. `owner` names the model in messages.

    The weights have the dtype of the largest tensor that is not quantised, which is the model's own.
    """
    if not (method := method_of(owner, config)):
        return tensors
    plain, weights = {name: x for name, x in tensors.items() if not OF_ACTIVATIONS.search(name)}, {}
    for match in filter(None, map(re.compile(f"(.+?){method.mark}").fullmatch, list(plain))):
        name = match[1] + method.suffix
        problem = f"{owner}: {name} is damaged, or is not {method.name} as jaxrl knows it"
        with as_input_error(problem, ValueError, LookupError, TypeError, ZeroDivisionError):
            weights[name] = method.dequantise(Parts(plain, match[1]), settings_of(config))
    for name, tensor in plain.items():
        # AWQ scales some activations too, and transformers would pass over that tensor.
        if tensor.dtype.name not in FLOAT_TYPES.values() or name.endswith(".scales"):
            raise InputError(f"{owner}: {name} ({tensor.dtype}) belongs to no whole {method.name} weight.")
    dtype = max(plain.values(), key=lambda tensor: tensor.size).dtype if plain else float_type("float32")
    return plain | {name: in_chunks(weight, dtype) for name, weight in weights.items()}


def without_unused_biases(tensors: Mapping[str, Stored], expected: Container[str]) -> dict[str, Stored]:
    """Drops the biases of zeros that AutoGPTQ saves for modules that have none."""
    unused = {name for name in tensors if name.endswith(".bias") and name not in expected}
    return {name: tensor for name, tensor in tensors.items() if name not in unused or tensor.whole().any()}


def _unread_settings(name: str | None, settings: Settings) -> Iterator[str]:
    """Describes each setting that changes the files in a way that is not read."""
    if name not in METHODS:
        yield f"{f'quant_method {name}' if name else 'no quant_method'}, where jaxrl reads only {', '.join(METHODS)}"
    checks = [(settings, LAYOUTS.get(str(name), {}))]
    if name == "compressed-tensors":
        checks += [(group.get("weights") or {}, {"num_bits": BITS}) for group in methods.config_groups(settings)]
        checks += [(group, LAYOUTS[name]) for group in methods.config_groups(settings)]
        checks += [(settings.get("sparsity_config") or {}, {"format": ("dense",)})]
    for section, layout in checks:
        for key, known in layout.items():
            if section.get(key) is not None and str(section[key]).lower() not in map(str, known):
                yield f"{key} {section[key]}, where jaxrl reads only {', '.join(map(str, known))}"
    yield from (f"a {key}, which jaxrl does not apply" for key in ("transform_config", "rotation") if settings.get(key))
