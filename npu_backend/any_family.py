"""Any other causal LM that transformers has. It reads plain rows with its own attention, cache and head."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ml_dtypes
import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from jaxrl.engine.roles import Part
from jaxrl.errors import InputError
from jaxrl.formats.tensors import Stored, held
from jaxrl.models.architecture import ListedArchitecture
from jaxrl.models.model import ModelFiles
from npu_backend.component import Component
from npu_backend.devices import to_device


def list_architecture(base: ModelFiles) -> ListedArchitecture:
    try:
        with init_empty_weights():
            model = _empty_model(base)
    except (ValueError, KeyError, TypeError, ImportError) as error:
        problem = str(error).partition(". ")[0].splitlines()[0]
        raise InputError(
            f"{base} is no causal LM that transformers has, and remote code is never run ({problem})."
        ) from None
    model.tie_weights()
    inner, text = f"{model.base_model_prefix}.", model.config.get_text_config()
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    modules = {path: module for path, module in model.named_modules() if path.startswith(inner)}
    transposed = {path: (x.nf, x.nx) for path, x in modules.items() if isinstance(x, Conv1D)}
    # A router's choice, and a state-space mixer's fused kernel, would pass an adapter by.
    linears = {
        path: (x.out_features, x.in_features)
        for path, x in modules.items()
        if type(x) is nn.Linear and not path.endswith((".gate", ".router", "mixer.out_proj", "mixer.dt_proj"))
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


def load_weights(base: ModelFiles) -> dict[str, Stored]:
    """transformers reads the files, since it may rename, join or split their tensors. The host holds them all."""
    logging.disable_progress_bar()
    loader = AutoModelForSequenceClassification if base.is_classifier else AutoModelForCausalLM
    try:
        model, found = loader.from_pretrained(base.folder, output_loading_info=True, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{base} does not load in transformers: {str(error).splitlines()[0]}") from error
    if found["missing_keys"]:
        raise InputError(f"{base} lacks the tensor {min(found['missing_keys'])}, which the model calls for.")
    distinct = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    return {name: held(_as_array(tensor)) for name, tensor in model.state_dict().items() if name in distinct}


class AnyDecoder(Component):
    """Its calls are `read` and `write`."""

    def read(self, ids: Tensor, readers: Tensor, has_tokens: bool) -> tuple[Tensor, Tensor | None]:
        """The hidden states and the logits at `readers`, which index the flattened rows. Padding is on the right."""
        model, hidden = self._whole[0], []

        def pick(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1).index_select(0, readers))
            return hidden[0][None]

        plain = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if not has_tokens:
            return model.base_model(**plain)[0].flatten(0, 1).index_select(0, readers), None
        with ExitStack() as stack:  # the family may scale or cap what its head gives
            stack.callback(model.get_output_embeddings().register_forward_pre_hook(pick).remove)
            logits = model(**plain).logits[0]
        return hidden[0], logits.float()

    def write(
        self, ids: Tensor, mask: Tensor, limit: int, pick: Callable[[Tensor], Tensor], stop: Callable[[], bool]
    ) -> None:
        """Padding is on the left. `pick` turns each step's logits into its tokens, and `stop` is asked after each."""

        def only_the_picked(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, pick(logits), 1.0)

        def has_stopped(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), stop(), device=ids.device)

        hooks = {"logits_processor": [only_the_picked], "stopping_criteria": [has_stopped], "synced_gpus": False}
        self._whole[0].generate(ids, attention_mask=mask, max_new_tokens=limit, **hooks)

    def _build(self, body: Part) -> list[nn.Module]:
        model = _empty_model(body.base)
        model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
        model.eval()
        assert isinstance(self.arch, ListedArchitecture)
        self._whole, has_head = (
            [model],
            all(name in body.shapes for name, _ in self.arch.token_head),
        )  # in a list: not a child
        for name, child in model.named_children():
            if has_head or name == model.base_model_prefix:
                self.add_module(name, child)
        for name in self.arch.buffers:
            model.get_buffer(name).copy_(to_device(body.base.weights[name].whole(), torch.device("cpu")))
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # or that token would get no gradient
        return [module for module in self.modules() if type(module).__name__ in (model._no_split_modules or ())]

    def _tie(self) -> None:
        for copied, source in self._whole[0].get_expanded_tied_weights_keys(all_submodels=True).items():
            path, _, leaf = copied.rpartition(".")
            setattr(self._whole[0].get_submodule(path), leaf, self._whole[0].get_parameter(source))

    def _compute(self, call: Callable[[], Any]) -> Any:
        return call()


def _empty_model(base: ModelFiles) -> Any:
    settings = AutoConfig.for_model(**copy.deepcopy(base.config))
    return AutoModelForCausalLM.from_config(settings, trust_remote_code=False)


def _as_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()
