"""A policy as files that transformers or PEFT loads. `final/` and the converter both write them here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import copy_files, read_json_if_present, read_json_object, write_json
from jaxrl.formats.huggingface import (
    GENERATION_FILE,
    MTP,
    TOKENIZER_FILES,
    as_stored,
    has_own_head,
    write_model,
    write_weights,
)
from jaxrl.formats.merging import merge
from jaxrl.formats.names import EMBEDDING, HEAD, LANGUAGE, SCORE, component_of, is_expert, is_lora, module_of
from jaxrl.formats.peft import ADVICE, MATRIX_LORA, Adapter, Lora, write_adapter
from jaxrl.formats.tensors import SHARD_BYTES, Index, Stored, held, require_shapes
from jaxrl.models.model import Model, ModelFiles


@dataclass(frozen=True)
class Policy:
    tensors: Mapping[str, Stored]  # a whole model's, or with `lora` an adapter's
    lora: Lora | None = None

    @classmethod
    def held(cls, arrays: Mapping[str, NDArray[Any]], lora: Lora) -> "Policy":
        """An adapter that is in memory."""
        return cls({name: held(array) for name, array in arrays.items()}, lora)

    @property
    def changes_vocabulary(self) -> bool:
        """Whether an adapter changes the embedding or the token head."""
        return any(f"{module_of(name)}.weight" in (EMBEDDING, HEAD) for name in self.tensors)

    def why_merged(self, base: ModelFiles) -> str | None:
        """What keeps the engines from holding this adapter beside its base, if anything."""
        assert self.lora
        if self.lora.config and self.lora.config.use_dora:
            return "uses DoRA"
        others = self.tensors.keys() - self._beside(base).keys()
        return f"changes {min(map(module_of, others))}" if others else None

    def merged(self, owner: object, base: ModelFiles) -> "Policy":
        """`base` with this adapter added in. It is float32, since a narrower type would round much of that away."""
        assert self.lora
        base.require_fit()
        base.require_adapter_fit(owner, self._beside(base), self.lora)
        arch, weights = base.architecture, dict(base.weights)
        is_tied = not base.is_classifier and HEAD not in arch.tensor_shapes(("tokens",))
        changed = (weights.get(f"{path}.weight") for path in set(map(module_of, self.tensors)) - arch.linears.keys())
        shapes = {weight.shape for weight in changed if weight}
        if is_tied and EMBEDDING not in weights and (arch.vocabulary, arch.hidden_size) in shapes:
            raise InputError(f"{owner} changes the tied embedding of a family that jaxrl does not know. {ADVICE}")
        if unties := is_tied and self.changes_vocabulary:
            weights |= self._tied_start(weights)
        tensors = merge(owner, weights, self.tensors, self.lora, arch.transposed)
        if self.changes_vocabulary and HEAD in tensors and SCORE not in tensors:
            require_shapes(owner, {HEAD: tensors[HEAD].shape}, {HEAD: tensors[EMBEDDING].shape})
        if unties and not has_own_head(tensors):
            del tensors[HEAD]
        policy = Policy(tensors).as_type(np.dtype("float32"))
        return policy.with_score(policy.tensors[SCORE], base) if SCORE in self.tensors else policy

    def with_score(self, head: Stored, base: ModelFiles) -> "Policy":
        """The policy as a sequence classifier, with `head` in place of its token head."""
        with_head, without = (base.architecture.tensor_shapes(heads).keys() for heads in (("tokens",), ()))
        dropped = {HEAD, *(with_head - without), *(name for name in self.tensors if name.startswith(MTP))}
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in dropped}
        return Policy(kept | {SCORE: head}, self.lora)

    def as_type(self, dtype: np.dtype[Any]) -> "Policy":
        cast = {name: Stored(x.shape, dtype, partial(_read_as, dtype, name, x)) for name, x in self.tensors.items()}
        return Policy(cast, self.lora)

    def write(self, folder: Path, base: ModelFiles, shard_bytes: int = SHARD_BYTES) -> None:
        """Writes a model or an adapter, with the configs and the tokenizer of `base`."""
        if not self.lora:
            listed = base.for_export(self.tensors) if base.why_listed else None
            write_model(folder, self.tensors, base.folder, shard_bytes, listed)
        elif base.own_weights:  # PEFT could not load a checkpoint as its base
            self.merged("The adapter", base).write(folder, base, shard_bytes)
        else:
            self.write_weights(folder, base)
            copy_files(base.folder, folder, TOKENIZER_FILES)

    def write_weights(self, folder: Path, base: ModelFiles) -> None:
        """Writes only what a server that has `base` needs: a model's tensors, or an adapter's and their settings."""
        if not self.lora:
            write_weights(folder, self._as_published(base) if base.why_listed else as_stored(base.config, self.tensors))
        else:
            tensors = {name: tensor.whole() for name, tensor in self.tensors.items()}
            adapter, arch = Adapter(self.lora.rank, self.lora.alpha, tensors, self.lora.scales), base.architecture
            layout = bool(arch.transposed), arch.linears, any(map(is_expert, arch.tensor_shapes(())))
            write_adapter(folder, adapter, base.name, base.revision, base.naming, *layout)

    def _as_published(self, base: ModelFiles) -> dict[str, Stored]:
        """A listed model's tensors. transformers drops `vision_model` from some encoders' names, and vLLM needs it."""
        names = {name.replace(".vision_model.", "."): name for name in base.file_tensors()}
        return {names.get(name, name): tensor for name, tensor in base.for_export(self.tensors)[1].items()}

    def _beside(self, base: ModelFiles) -> dict[str, Stored]:
        """An adapter's tensors that the engines can hold: LoRA's matrices, a score head and whole vision components."""
        arch = base.architecture
        shapes = arch.tensor_shapes(())
        lacking = {LANGUAGE, *(component_of(name) for name in shapes if name not in self.tensors)}
        names = {f"{path}.{ending}" for path in arch.linears for ending in MATRIX_LORA}
        names |= {SCORE, *(name for name in shapes if component_of(name) not in lacking)}
        return {name: tensor for name, tensor in self.tensors.items() if name in names}

    def _tied_start(self, weights: Mapping[str, Stored]) -> dict[str, Stored]:
        """A tied embedding and head, as two tensors. PEFT changes either without the other, but for the weight that it
        saves under a LoRA, which both share."""
        adapted = {f"{module_of(name)}.weight" for name in self.tensors if is_lora(name)}
        saved = [self.tensors[name] for name in (EMBEDDING, HEAD) if name in adapted and name in self.tensors]
        return dict.fromkeys((EMBEDDING, HEAD), saved[0]) if saved else {HEAD: weights.get(HEAD, weights[EMBEDDING])}


def with_stop_tokens(policy: Model, encoder: PolicyEncoder, has_turns: bool, is_adapter: bool) -> Model:
    """The policy with the tokens at which its job ends a completion, so that its export stops at the same."""
    end, tokenizer = encoder.end_of_turn, encoder.tokenizer
    is_new = has_turns and end and tokenizer.control_id(end) not in tokenizer.stop_ids()
    if is_new:
        advice = " To generate from the adapter in transformers, pass its tokenizer's eos_token_id." * is_adapter
        log.info(f"The chat template ends a turn with {end}, so that becomes the trained model's EOS token.{advice}")
    return replace(policy, stop_ids=tuple(encoder.stop_ids), end_of_turn=end if is_new else None)


def write_stop_tokens(folder: Path, policy: Model) -> None:
    """Puts the policy's stop tokens in the generation config and the tokenizer in `folder`, where they are missing."""
    config = policy.base.config
    named = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    settings = read_json_if_present(folder / GENERATION_FILE) or named
    listed = np.atleast_1d([] if settings.get("eos_token_id") is None else settings["eos_token_id"]).tolist()
    if missing := [token for token in policy.stop_ids if token not in listed]:
        write_json(
            folder / GENERATION_FILE,
            settings | {"eos_token_id": missing + listed if policy.end_of_turn else listed + missing},
        )
    # A server that is given an adapter reads its tokenizer, and not its generation config.
    for file in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if policy.end_of_turn and file.is_file():
            write_json(file, read_json_object(file) | {"eos_token": policy.end_of_turn})


def _read_as(dtype: np.dtype[Any], name: str, tensor: Stored, index: Index) -> NDArray[Any]:
    problem, advice = f"{name} holds values too large for {dtype}", "Choose bfloat16 or float32"
    with as_input_error(problem, FloatingPointError, advice=advice), np.errstate(over="raise"):
        return tensor.read(index).astype(dtype, copy=False)
