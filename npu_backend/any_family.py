"""Runs a causal LM of a family that only transformers knows, on plain rows, with its own attention and cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from jaxrl.engine.packing import Packed
from jaxrl.engine.roles import Part
from jaxrl.models.any_family import build_model
from jaxrl.models.listed import ListedArchitecture
from npu_backend.component import Component
from npu_backend.decoder import allowed_logprobs
from npu_backend.devices import to_device


class AnyDecoder(Component):
    """A component around a transformers model. Its calls are `read` and `write`."""

    def read(self, packed: Packed, readers: Tensor, has_tokens: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the hidden states and logits of the packed tokens at `readers`. The model gets right-padded rows."""
        model, hidden, (rows, places) = self._whole[0], [], packed.tree.take(0).unpacked()
        ids = to_device(packed.ids[0][rows], readers.device)
        readers = to_device(places, readers.device).index_select(0, readers)

        def pick(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1).index_select(0, readers))
            return hidden[0][None]

        plain = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if not has_tokens:
            return model.base_model(**plain)[0].flatten(0, 1).index_select(0, readers), None
        with model.get_output_embeddings().register_forward_pre_hook(pick):  # the family may scale or cap its logits
            logits = model(**plain).logits[0]
        return hidden[0], logits.float()

    def write(
        self, ids: Tensor, mask: Tensor, limit: int, pick: Callable[[Tensor], Tensor], stop: Callable[[], bool]
    ) -> None:
        """Decodes from left-padded rows. `pick` turns each step's logits into tokens, and `stop` is asked after it."""

        def only_the_picked(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, pick(logits), 1.0)

        def has_stopped(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(ids),), stop(), device=ids.device)

        hooks = {"logits_processor": [only_the_picked], "stopping_criteria": [has_stopped], "synced_gpus": False}
        self._whole[0].generate(ids, attention_mask=mask, max_new_tokens=limit, **hooks)

    def logprobs(self, temperature: float) -> Callable[[Tensor], Tensor]:
        """The function from logits to float32 log-probs: the one distribution that is sampled and trained."""
        return lambda logits: allowed_logprobs(logits.float() / temperature, self.arch)

    def _build(self, body: Part) -> list[nn.Module]:
        model = build_model(body.base.built_config)
        model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
        model.eval()
        assert isinstance(self.arch, ListedArchitecture)
        self._whole = [model]  # in a list, so that it is not a child module
        has_head = all(name in body.shapes for name, _ in self.arch.token_head)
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
