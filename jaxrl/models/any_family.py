"""Reads a causal LM of a family that only transformers knows. Importing this file imports torch."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Stored, as_array, held
from jaxrl.models.listed import ListedArchitecture


def list_architecture(base: object, config: HfConfig) -> ListedArchitecture:
    """Lists the tensors of the model that transformers builds from `config`. `base` names it in messages."""
    try:
        with init_empty_weights():
            model = build_model(config)
    except (ValueError, KeyError, TypeError, ImportError) as error:
        problem = str(error).partition(". ")[0].splitlines()[0]
        raise InputError(f"{base} is no causal LM in transformers, and remote code is never run ({problem}).") from None
    model.tie_weights()
    inner, text = f"{model.base_model_prefix}.", model.config.get_text_config()
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    modules = {path: module for path, module in model.named_modules() if path.startswith(inner)}
    transposed = {path: (module.nf, module.nx) for path, module in modules.items() if isinstance(module, Conv1D)}
    # A router's choice, and a state-space mixer's fused kernel, would pass an adapter by.
    linears = {
        path: (module.out_features, module.in_features)
        for path, module in modules.items()
        if type(module) is nn.Linear and not path.endswith((".gate", ".router", "mixer.out_proj", "mixer.dt_proj"))
    }
    vocabulary, hidden_size = model.get_output_embeddings().weight.shape
    heads = getattr(text, "num_attention_heads", None) or 1
    has_table = sum(isinstance(module, nn.Embedding) for module in modules.values()) > 1
    return ListedArchitecture(
        vocabulary=vocabulary,
        hidden_size=hidden_size,
        intermediate_size=max(outputs for outputs, _ in (linears | transposed).values()),
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden_size // heads,
        body=tuple((name, shape) for name, shape in shapes.items() if name.startswith(inner)),
        token_head=tuple((name, shape) for name, shape in shapes.items() if not name.startswith(inner)),
        adaptable=tuple((linears | transposed).items()),
        transposed=frozenset(transposed),
        buffers=frozenset(dict(model.named_buffers()).keys() & model.state_dict().keys()),
        longest=getattr(text, "max_position_embeddings", None) if has_table else None,
    )


def load_weights(
    base: object, config: HfConfig, source: Path | Mapping[str, Stored], is_classifier: bool
) -> dict[str, Stored]:
    """Reads all the weights to the host through transformers, which may rename, join or split the files' tensors."""
    logging.disable_progress_bar()
    classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if is_classifier else MODEL_FOR_CAUSAL_LM_MAPPING
    settings, folder = AutoConfig.for_model(**copy.deepcopy(config)), source if isinstance(source, Path) else None
    given = None if isinstance(source, Path) else {name: _as_tensor(x.whole()) for name, x in source.items()}
    with as_input_error(f"{base} does not load in transformers", OSError, ValueError, RuntimeError, KeyError):
        loader = classes[type(settings)]
        model, found = loader.from_pretrained(folder, config=settings, state_dict=given, output_loading_info=True)
    if found["missing_keys"]:
        raise InputError(f"{base} lacks the tensor {min(found['missing_keys'])}, which the model calls for.")
    distinct = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    return {name: held(as_array(tensor)) for name, tensor in model.state_dict().items() if name in distinct}


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """It goes over as bytes, because torch cannot take NumPy's bfloat16."""
    as_bytes = np.require(array.reshape(-1), requirements="CW").view(np.uint8)
    return torch.from_numpy(as_bytes).view(getattr(torch, array.dtype.name)).reshape(array.shape)


def build_model(config: HfConfig) -> Any:
    """Builds transformers' causal LM for `config`, without reading any weights."""
    settings = AutoConfig.for_model(**copy.deepcopy(config))
    return AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
