"""A policy as files that transformers or PEFT loads. `final/` and the converter both write them here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.errors import as_input_error, log
from jaxrl.formats.files import copy_files, read_json_if_present, read_json_object, write_json
from jaxrl.formats.huggingface import GENERATION_FILE, TOKENIZER_FILES, write_model
from jaxrl.formats.names import HEAD, SCORE, is_lora, module_of
from jaxrl.formats.peft import Adapter, Lora, write_adapter
from jaxrl.formats.tensors import SHARD_BYTES, Index, Stored
from jaxrl.models.model import Model, ModelFiles


@dataclass(frozen=True)
class Policy:
    tensors: Mapping[str, Stored]  # a whole model's, or with `lora` an adapter's
    lora: Lora | None = None

    def merged(self, base: ModelFiles) -> "Policy":
        """`base` with this adapter added in. It is float32, since a narrower type would round much of that away."""
        assert self.lora
        base.require_fit()
        whole = {name: tensor for name, tensor in self.tensors.items() if not is_lora(name)}
        tensors = dict(Policy({**base.weights, **whole}).as_type(np.dtype("float32")).tensors)
        transposed = base.architecture.transposed
        for path in {module_of(name) for name in self.tensors if is_lora(name)}:
            weight, (a, b) = tensors[f"{path}.weight"], (self.tensors[f"{path}.lora_{side}.weight"] for side in "AB")
            read = partial(_read_merged, weight, a, b, self.lora.scale(path), path in transposed)
            tensors[f"{path}.weight"] = replace(weight, read=read)
        return Policy(tensors).with_score(tensors[SCORE], base) if SCORE in whole else Policy(tensors)

    def with_score(self, head: Stored, base: ModelFiles) -> "Policy":
        """The policy as a sequence classifier, with `head` in place of its token head."""
        with_head, without = (base.architecture.tensor_shapes(heads).keys() for heads in (("tokens",), ()))
        dropped = {HEAD, *(with_head - without)}
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in dropped}
        return Policy(kept | {SCORE: head}, self.lora)

    def as_type(self, dtype: np.dtype[Any]) -> "Policy":
        cast = {name: Stored(x.shape, dtype, partial(_read_as, dtype, name, x)) for name, x in self.tensors.items()}
        return Policy(cast, self.lora)

    def write(self, folder: Path, base: ModelFiles, shard_bytes: int = SHARD_BYTES) -> None:
        """Writes a model or an adapter, with the configs and the tokenizer of `base`."""
        if not self.lora:
            write_model(folder, self.tensors, base.folder, shard_bytes)
        elif base.own_weights:  # PEFT could not load a checkpoint as its base
            self.merged(base).write(folder, base, shard_bytes)
        else:
            tensors = {name: tensor.whole() for name, tensor in self.tensors.items()}
            adapter, arch = Adapter(self.lora.rank, self.lora.alpha, tensors, self.lora.scales), base.architecture
            write_adapter(folder, adapter, base.name, base.revision, base.config, bool(arch.transposed), arch.linears)
            copy_files(base.folder, folder, TOKENIZER_FILES)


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


def _read_merged(weight: Stored, a: Stored, b: Stored, scale: float, transposed: bool, index: Index) -> NDArray[Any]:
    change = scale * b.whole().astype(np.float32) @ a.whole().astype(np.float32)
    return weight.read(index) + (change.T if transposed else change)[index]
