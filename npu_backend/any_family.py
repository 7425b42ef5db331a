"""Runs a model of a family that only transformers knows, on plain rows, with its own attention and cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import GenerationConfig

from jaxrl.engine.arrays import Bools, Ints
from jaxrl.engine.packing import Packed
from jaxrl.engine.roles import Part
from jaxrl.engine.vision_features import InputsById
from jaxrl.models.any_family import build_model
from jaxrl.models.listed import TOKEN_TYPES, ListedArchitecture
from npu_backend.component import Component
from npu_backend.decoder import allowed_logprobs
from npu_backend.devices import to_device


class AnyDecoder(Component):
    """A component around a transformers model. Its calls are `read` and `write`."""

    arch: ListedArchitecture

    def inputs(self, ids: Ints, is_real: Bools, images: InputsById | None) -> dict[str, Tensor]:
        """The model's arguments for rows of ids, in which an image's are negative."""
        ids, weight = np.where(is_real, ids, 0), next(self.parameters())
        arrays = {"input_ids": ids.astype(int), "attention_mask": is_real.astype(int)}
        if (is_image := ids < 0).any():
            assert images and self.arch.own_vision
            arrays["input_ids"][is_image] = self.arch.own_vision.token_ids[0]
            shown = [images[number] for number in ids[is_image].tolist() if number in images]
            for name in shown[0]:
                arrays[name] = is_image.astype(int) if name in TOKEN_TYPES else _joined([x[name] for x in shown])
        tensors = {name: to_device(array, weight.device) for name, array in arrays.items()}
        return {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in tensors.items()}

    def read(
        self, packed: Packed, readers: Tensor, has_tokens: bool, images: InputsById | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the hidden states and logits of the packed tokens at `readers`. The model gets right-padded rows."""
        model, hidden, (rows, places) = self._whole[0], [], packed.tree.take(0).unpacked()
        inputs = self.inputs(packed.ids[0][rows], (rows > 0) | (np.arange(rows.shape[1]) == 0), images)
        inputs["attention_mask"].fill_(1)  # no real token sees the padding after it, and attention is faster unmasked
        readers = to_device(places, readers.device).index_select(0, readers)

        def pick(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1).index_select(0, readers))
            return hidden[0][None]

        if not has_tokens and model.base_model is not model:
            return model.base_model(**inputs, use_cache=False)[0].flatten(0, 1).index_select(0, readers), None
        with model.get_output_embeddings().register_forward_pre_hook(pick):  # the family may scale or cap its logits
            logits = model(**inputs, use_cache=False).logits[0]
        return hidden[0], logits.float() if has_tokens else None

    def write(
        self, inputs: dict[str, Tensor], limit: int, pick: Callable[[Tensor], Tensor], stop: Callable[[], bool]
    ) -> None:
        """Decodes from left-padded rows. `pick` turns each step's logits into tokens, and `stop` is asked after it."""

        def only_the_picked(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, pick(logits), 1.0)

        def has_stopped(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), stop(), device=ids.device)

        hooks = {"logits_processor": [only_the_picked], "stopping_criteria": [has_stopped], "synced_gpus": False}
        self._whole[0].generate(**inputs, max_new_tokens=limit, **hooks)

    def logprobs(self, temperature: float) -> Callable[[Tensor], Tensor]:
        """The function from logits to float32 log-probs: the one distribution that is sampled and trained."""
        return lambda logits: allowed_logprobs(logits.float() / temperature, self.arch)

    def frozen_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The weights that are in no part of a role, for its user to set."""
        return ((name, self.get_parameter(name)) for name, _ in self.arch.frozen)

    def _build(self, body: Part) -> list[nn.Module]:
        self._dtype = getattr(torch, body.network.dtype.name)
        model = build_model(body.base.built_config, body.base.as_first_release, self._dtype)
        model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
        model.eval()
        self._whole = [model]  # in a list, so that it is not a child module
        has_head = all(name in body.shapes for name, _ in self.arch.token_head)
        if not has_head and model.base_model is model:
            model.set_output_embeddings(nn.Identity())
        for name, child in model.named_children():
            if has_head or model.base_model in (model, child):
                self.add_module(name, child)
        for name, weight in self.frozen_weights():
            path, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(path), leaf, nn.Parameter(weight.to(self._dtype), requires_grad=False))
        for name in self.arch.buffers - dict(self.arch.frozen).keys():
            model.get_buffer(name).copy_(to_device(body.base.weights[name].whole(), torch.device("cpu")))
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # or that token would get no gradient
        layers = (module for module in self.modules() if type(module).__name__ in (model._no_split_modules or ()))
        # An encoder's layers are gathered with the whole model, since a rank without images never calls them.
        return [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]

    def _tie(self) -> None:
        for copied, source in self._whole[0].get_expanded_tied_weights_keys(all_submodels=True).items():
            path, _, leaf = copied.rpartition(".")
            setattr(self._whole[0].get_submodule(path), leaf, self._whole[0].get_parameter(source))

    def _compute(self, call: Callable[[], Any]) -> Any:
        return call()


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins images' inputs along the first axis. As in a processor, zeros fill any other axis to its largest size."""
    largest = np.max([array.shape for array in arrays], axis=0)
    return np.concatenate([np.pad(x, [(0, 0), *((0, n) for n in (largest - x.shape)[1:])]) for x in arrays])
