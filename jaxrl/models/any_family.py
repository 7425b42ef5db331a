"""Reads and writes a model of a family that only transformers knows. Importing this file imports torch."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from numpy.typing import NDArray
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Index, Stored, as_array, float_type, held
from jaxrl.models.listed import ListedArchitecture
from jaxrl.models.versions import require_transformers_for
from jaxrl.models.vision import Vision

PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
FUSED_KERNELS = ("mixer.out_proj", "mixer.dt_proj")  # a state-space mixer reads these weights past any adapter


def list_architecture(base: object, config: HfConfig, as_first_release: bool = False) -> ListedArchitecture:
    """Lists the tensors of the model that transformers builds from `config`. `base` names it in messages."""
    try:
        with init_empty_weights():
            model = build_model(config, as_first_release)
        head = model.get_output_embeddings()
        vocabulary, hidden_size = head.weight.shape
    except (ValueError, KeyError, TypeError, ImportError, AttributeError) as error:
        require_transformers_for(base, config, builds=False)
        problem = str(error).strip().partition(". ")[0].partition("\n")[0]
        raise InputError(f"{base} is no causal LM in transformers, and remote code is never run ({problem}).") from None
    require_transformers_for(base, config, builds=True)
    model.tie_weights()
    prefixes, text = {module: f"{path}." for path, module in model.named_modules()}, model.config.get_text_config()
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    has_encoders = not as_first_release and type(model.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    inner = prefixes[model.get_decoder()] if has_encoders else f"{model.base_model_prefix}."
    outer = [name for name in shapes if not name.startswith(inner)]
    token_head = [name for name in shapes if name.startswith(prefixes[head])] if has_encoders else outer
    fixed = () if as_first_release else tuple(_routers_and_encoders(model))
    frozen = {x: shape for x, shape in shapes.items() if x not in token_head and (x in outer or x.startswith(fixed))}

    modules = {x: prefix[:-1] for x, prefix in prefixes.items() if prefix.startswith(inner) and x is not head}
    modules = {x: path for x, path in modules.items() if f"{path}.weight" not in frozen}
    transposed = {path: (x.nf, x.nx) for x, path in modules.items() if isinstance(x, Conv1D)}
    linears = {
        path: (x.out_features, x.in_features)
        for x, path in modules.items()
        if type(x) is nn.Linear and not path.endswith((".gate", ".router", *FUSED_KERNELS))
    }
    heads = getattr(text, "num_attention_heads", None) or 1
    has_table = sum(isinstance(module, nn.Embedding) for module in modules) > 1
    placeholders = [getattr(model.config, key, None) if has_encoders else None for key in PLACEHOLDERS]
    return ListedArchitecture(
        vocabulary=vocabulary,
        hidden_size=hidden_size,
        intermediate_size=max(outputs for outputs, _ in (linears | transposed).values()),
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        body=tuple((name, shape) for name, shape in shapes.items() if name not in frozen and name not in token_head),
        token_head=tuple((name, shapes[name]) for name in token_head),
        frozen=tuple(frozen.items()),
        adaptable=tuple((linears | transposed).items()),
        transposed=frozenset(transposed),
        buffers=frozenset((dict(model.named_buffers()).keys() & model.state_dict().keys()) | frozen.keys()),
        longest=getattr(text, "max_position_embeddings", None) if has_table else None,
        own_vision=None if placeholders[0] is None else _vision(model.config, placeholders, hidden_size),
        has_classifier=type(model.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    )


def build_model(config: HfConfig, as_first_release: bool = False, dtype: torch.dtype | None = None) -> Any:
    """Builds transformers' model for `config`, without reading any weights."""
    settings = _settings(config)
    options = {"dtype": dtype} if dtype else {}
    return _auto_class(settings, as_first_release).from_config(settings, trust_remote_code=False, **options)


def load_model(
    base: object,
    config: HfConfig,
    source: Path | Mapping[str, Stored],
    is_classifier: bool,
    as_first_release: bool = False,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """Loads a model in transformers, from its folder or its files' tensors. It also returns the keys that misfit."""
    transformers.logging.disable_progress_bar()
    settings = _settings(config)
    auto = transformers.AutoModelForSequenceClassification if is_classifier else _auto_class(settings, as_first_release)
    with as_input_error(f"{base} does not load in transformers", OSError, ValueError, RuntimeError):
        if isinstance(source, Path):
            return auto.from_pretrained(source, output_loading_info=True, trust_remote_code=False, **options)
        with init_empty_weights():  # an auto class takes no tensors, so this finds the class that it stands for
            empty = auto.from_config(settings, trust_remote_code=False)
        given = {name: _as_tensor(tensor.whole()) for name, tensor in source.items()}
        return empty.from_pretrained(None, config=empty.config, state_dict=given, output_loading_info=True, **options)


def load_weights(
    base: object, config: HfConfig, source: Path | Mapping[str, Stored], is_classifier: bool, as_first_release: bool
) -> tuple[dict[str, Stored], set[str]]:
    """Reads all the weights to the host through transformers, which may rename, join or split the files' tensors.

    It also returns every name under which they may lie in the files. transformers passes over some others in silence.
    """
    model, found = load_model(base, config, source, is_classifier, as_first_release)
    if found["missing_keys"]:
        raise InputError(f"{base} lacks the tensor {min(found['missing_keys'])}, which the model calls for.")
    distinct = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    state, prefix = model.state_dict(), f"{model.base_model_prefix}."
    names = {*state, *revert_weight_conversion(model, {name: tensor.to("meta") for name, tensor in state.items()})}
    weights = {name: held(as_array(tensor)) for name, tensor in state.items() if name in distinct}
    return weights, names | {name.removeprefix(prefix) for name in names}


def as_saved(config: HfConfig, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A model's tensors with the names and layouts of its makers' files. They are converted a layer at a time."""
    with init_empty_weights():
        model = build_model(config)
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layers[re.sub(r"(?<=\d)\..*", "", name)][name] = tensor

    @lru_cache(1)
    def converted(layer: str) -> Any:
        return revert_weight_conversion(model, {name: _as_tensor(x.whole()) for name, x in layers[layer].items()})

    def read(layer: str, name: str, index: Index) -> NDArray[Any]:
        return as_array(converted(layer)[name].contiguous())[index]

    saved = {}
    for layer, own in layers.items():
        empty = {name: torch.empty(x.shape, dtype=_torch_type(x.dtype), device="meta") for name, x in own.items()}
        for name, x in revert_weight_conversion(model, empty).items():
            saved[name] = Stored(tuple(x.shape), float_type(str(x.dtype).split(".")[1]), partial(read, layer, name))
    return saved


def config_as_first_built(config: HfConfig) -> HfConfig:
    """The config of what the first release built, which of some vision-language models was the decoder alone."""
    with init_empty_weights():
        model = build_model(config, as_first_release=True)
    if model.config.model_type == config["model_type"]:
        return config
    return dict(model.config.to_diff_dict(), architectures=[type(model).__name__])


def _settings(config: HfConfig) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def _auto_class(settings: Any, as_first_release: bool) -> Any:
    """The one that builds all of a model, unless its config declares the causal LM that is a part of it."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(settings), None)
    is_causal = as_first_release or (causal and causal.__name__ in (settings.architectures or ()))
    sees = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not settings.is_encoder_decoder
    return transformers.AutoModelForImageTextToText if sees and not is_causal else transformers.AutoModelForCausalLM


def _routers_and_encoders(model: nn.Module) -> Iterator[str]:
    """The prefixes of the modules that choose among experts, and of the models within it that read no text."""
    modules = dict(model.named_modules())
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        is_gate = name == "router" or (name == "gate" and hasattr(modules[parent], "experts"))
        is_encoder = "text" not in getattr(module, "input_modalities", "text")
        if is_gate or is_encoder or type(module).__name__.endswith("Router"):
            yield f"{path}."


def _vision(settings: Any, placeholders: list[int | None], hidden_size: int) -> Vision:
    """All that rows need to know of a vision encoder that transformers runs: its placeholders, and its patches."""
    patch = getattr(getattr(settings, "vision_config", None), "patch_size", 1)
    token_ids = tuple(dict.fromkeys(number for number in placeholders if number is not None))
    unknown: Any = dict.fromkeys(("hidden_size", "intermediate_size", "layers", "heads"), 0) | {"activation": ""}
    return Vision("listed", token_ids, hidden_size, patch=int(np.max(patch)), merge=1, **unknown)


def _torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


def _as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """It goes over as bytes, because torch cannot take NumPy's bfloat16."""
    as_bytes = np.require(array.reshape(-1), requirements=("C", "W")).view(np.uint8)
    return torch.from_numpy(as_bytes).view(_torch_type(array.dtype)).reshape(array.shape)
