"""A model on disk: the files of its base, and the adapter or head that was trained on top of it."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jaxrl.errors import InputError, log
from jaxrl.formats import peft
from jaxrl.formats.experts import fused_experts
from jaxrl.formats.files import read_json_if_present, read_json_object
from jaxrl.formats.huggingface import CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, has_own_head, untied
from jaxrl.formats.names import EMBEDDING, HEAD, HfConfig, for_file, from_file, target_of
from jaxrl.formats.prequantised import (
    Unreadable,
    dequantised,
    method_of,
    settings_of,
    unquantised,
    without_unused_biases,
)
from jaxrl.formats.tensors import INDEX_FILE, MODEL_FILE, Stored, fingerprint, model_file_names, open_tensors
from jaxrl.models.architecture import Architecture
from jaxrl.models.configs import Unloadable, Unsupported, read_architecture
from jaxrl.models.first_release import was_built_in
from jaxrl.models.hub import download, find_folder, remote_tensor_names
from jaxrl.models.listed import ListedArchitecture, vision_of
from jaxrl.models.torch_import import import_torch
from jaxrl.models.vision import Vision


@dataclass(eq=False)
class Deferred(Mapping[str, Stored]):
    """Tensors that are fetched when they are first looked at."""

    fetch: Callable[[], Mapping[str, Stored]]

    @cached_property
    def _tensors(self) -> Mapping[str, Stored]:
        return self.fetch()

    def __getitem__(self, name: str) -> Stored:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __bool__(self) -> bool:
        return True


@dataclass(frozen=True)
class ModelFiles:
    """A model whose config and tokenizer are on disk. Its weights are fetched when they are first opened."""

    key: str  # the config key that named it, for messages
    name: str  # the hub id, URL or folder
    revision: str | None  # the hub commit
    folder: Path
    config: dict[str, Any]
    own_weights: Mapping[str, Stored] | None = None  # a checkpoint's or a merge's, in place of those in `folder`
    quantization: str | None = None  # of its layers' projections, as they load
    is_untied: bool = False  # whether it has a head of its own, though its config says that it is tied
    as_first_release: bool = False  # whether it runs through transformers as it did then. See first_release.py
    is_remote: bool = False  # whether `folder` is a cache, which has only the files that were fetched so far

    def __str__(self) -> str:
        return f"{self.key} ({self.name})"

    @property
    def built_config(self) -> HfConfig:
        """The config from which the model is built."""
        return unquantised(untied(self.config) if self.is_untied else self.config)

    @cached_property
    def architecture(self) -> Architecture:
        method_of(self, self.config)  # which refuses a quantisation that cannot be read
        if not self.why_listed:
            return read_architecture(self, self.built_config)
        import_torch(f"{self.why_listed} So it runs on torch.", ("torch", "accelerate"))
        from jaxrl.models.any_family import list_architecture

        return list_architecture(self, self.built_config, self.as_first_release)

    @cached_property
    def why_listed(self) -> str | None:
        """Why it runs through transformers in place of the engines' decoder, if it does."""
        with suppress(Unloadable):
            try:
                read_architecture(self, self.built_config)
            except Unsupported as error:
                return str(error)
        return f"{self} goes on as the first release of jaxrl ran it." if self.as_first_release else None

    @cached_property
    def why_unsupported(self) -> str | None:
        """Why only transformers can run this model, or None if the engines can. A damaged config is refused."""
        try:
            method_of(self, self.config)
            read_architecture(self, self.built_config)
        except (Unreadable, Unsupported, Unloadable) as error:
            return str(error)
        return self.why_listed

    @property
    def naming(self) -> HfConfig:
        """The config by which its tensors are named in adapters. A listed model's have those names already."""
        return self.config | {"model_type": ""} if self.why_listed else self.config

    def with_first_release(self, applies: bool = True) -> "ModelFiles":
        """The model as the first release ran it, where that `applies` and makes a difference."""
        return replace(self, as_first_release=True) if applies and not was_built_in(self.config) else self

    def for_export(self, tensors: Mapping[str, Stored]) -> tuple[HfConfig, Mapping[str, Stored]]:
        """The config of a listed model, and its `tensors` as files of the class that this declares hold them."""
        from jaxrl.models.any_family import as_saved, config_as_first_built

        if self.as_first_release:
            return config_as_first_built(self.built_config), tensors
        return self.built_config, as_saved(self.built_config, tensors)

    @cached_property
    def weights(self) -> Mapping[str, Stored]:
        if self.own_weights:
            return self.own_weights
        if not isinstance(self.architecture, ListedArchitecture):
            stored = fused_experts(self.open_files(), self.architecture.tensor_shapes(()))
            # Of two tied tensors, a file may keep either.
            has_head_only = self.architecture.tied_head and EMBEDDING not in stored
            return {EMBEDDING if has_head_only and name == HEAD else name: x for name, x in stored.items()}
        from jaxrl.models.any_family import load_weights

        in_files = self.file_tensors()
        source = in_files if settings_of(self.config) else self.folder
        weights, read = load_weights(self, unquantised(self.config), source, self.is_classifier, self.as_first_release)
        if unread := in_files.keys() - read:
            lack = f"transformers does not load {len(unread)} of the tensors of {self}, such as {min(unread)}"
            log.info(f"{lack}. A whole model's export leaves them out.")
        return weights

    def has_unused_head(self) -> bool:
        """Whether the model is built with a tied head, but stores one that differs from its embedding.

        Only the values tell, so a model that is said to be tied and stores a head has its weights fetched here.
        """
        arch = self.architecture
        if isinstance(self.own_weights, Deferred):  # a checkpoint's, which says whether it is untied
            return False
        if self.is_classifier or HEAD in arch.tensor_shapes(("tokens",)) or HEAD not in self._stored_names():
            return False
        return HEAD in self.weights if isinstance(arch, ListedArchitecture) else has_own_head(self.weights)

    def with_head_as_stored(self, was_trained_tied: bool = False) -> "ModelFiles":
        """The model with an unused head untied, as transformers loads it, unless it was trained on without that."""
        if not self.has_unused_head():
            return self
        if was_trained_tied:
            log.warning(f"{self} holds a head of its own, but was trained with its head tied. It stays tied.")
            return self
        log.info(f"{self} says that its head is tied, but holds one of its own. As in transformers, that is used.")
        return replace(self, is_untied=True)

    def _stored_names(self) -> Collection[str]:
        """The names of its tensors, without a download of the weights where their index or the hub tells."""
        names = read_json_if_present(self.folder / INDEX_FILE).get("weight_map")
        if not names and self.is_remote and not (self.folder / MODEL_FILE).exists():
            names = dict.fromkeys(remote_tensor_names(self.key, self.name, self.revision, MODEL_FILE))
        return self.own_weights or from_file(self.naming, names or {}) or self.open_files()

    def fetch(self, patterns: Sequence[str], may_lack: bool = False) -> None:
        """Brings a remote model's files that match into its folder."""
        if self.is_remote:
            download(self.key, self.name, self.revision, patterns, may_lack=may_lack)

    def fetch_weights(self, or_pickles: bool = False) -> bool:
        """Fetches a remote model's safetensors, or else perhaps its pickles. Returns whether it has safetensors."""
        names = model_file_names(self.folder)
        self.fetch(names)
        has_safetensors = any((self.folder / name).exists() for name in names)
        if or_pickles and not has_safetensors:
            self.fetch(["pytorch_model*.bin*"])
        return has_safetensors

    def open_files(self) -> Mapping[str, Stored]:
        """Fetches and opens the safetensors files, whatever the model's family."""
        stored = from_file(self.naming, self.file_tensors())
        if settings_of(self.config) and not self.why_unsupported:
            return without_unused_biases(stored, self.architecture.tensor_shapes(()))
        return stored

    def file_tensors(self) -> Mapping[str, Stored]:
        """The tensors of its safetensors files under the names there, but dequantised."""
        names = model_file_names(self.folder)
        if not self.fetch_weights():
            raise InputError(f"{self} has no {names[0]}. `jaxrl convert to-hf` turns pickled weights into that.")
        stored = open_tensors(*(self.folder / name for name in names), with_codes=bool(settings_of(self.config)))
        return dequantised(self, self.config, stored)

    @property
    def vision(self) -> Vision | None:
        if self.why_unsupported and (self.is_classifier or "vision_config" not in self.config):
            return None  # it may be a reward model that has no architecture here
        return vision_of(self.architecture)

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.get("architectures") or ())

    @property
    def labels(self) -> list[str]:
        names = self.config.get("id2label") or {n: f"LABEL_{n}" for n in range(self.config.get("num_labels", 2))}
        return [names[number] for number in sorted(names, key=int)]

    def require_fit(self) -> None:
        self.architecture.require_fit(self, self.weights, ("score" if self.is_classifier else "tokens",))

    def require_adapter_fit(self, owner: object, tensors: Mapping[str, Any], lora: peft.Lora) -> None:
        """Refuses an adapter whose tensors do not fit, or that lacks a module which its config calls for."""
        targeted = {path: path for path in self.architecture.linears if target_of(path) in lora.targets}
        named = for_file(self.naming, targeted, is_adapter=True)
        needed = [path for name, path in named.items() if lora.config and lora.config.covers(name)]
        self.architecture.require_adapter_fit(owner, tensors, lora, needed)

    def fingerprint(self) -> str:
        """Returns a hash of the config and the weights, which is the same wherever the model is stored."""
        config = json.dumps(self.config, sort_keys=True)
        return hashlib.sha256((config + fingerprint(self.weights)).encode()).hexdigest()

    def eos_ids(self) -> set[int]:
        """Returns every id that the model's configs list as the end of a completion."""
        ids: set[int] = set()
        for config in (self.config, read_json_if_present(self.folder / GENERATION_FILE)):
            listed = config.get("eos_token_id")
            ids.update([listed] if isinstance(listed, int) else listed or [])
        return ids


@dataclass(frozen=True)
class Model:
    """What a name in a config stands for: a whole model, and what was trained on top of it."""

    key: str
    name: str
    revision: str | None
    base: ModelFiles
    tokenizer_folder: Path
    adapter: peft.Adapter | None = None
    head: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # a score head that is not among the base's weights
    has_value_head: bool = False  # LLaMA-Factory's
    chat_template: str | None = None  # data.chat_template of its training, if jaxrl trained it as a reward model
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # and data.chat_template_kwargs
    new_template: str | None = None  # the Jinja text from its job's file, which its export has for its own
    image_settings: HfConfig = field(default_factory=dict)  # its image processor's, within data.max_image_pixels
    stop_ids: tuple[int, ...] = ()  # at which its job ends a completion
    end_of_turn: str | None = None  # the token that its job's template ends a turn with, if that is no EOS of its own
    was_trained_tied: bool = False  # whether jaxrl trained it, and did not untie its base's head for that

    def __str__(self) -> str:
        return f"{self.key} ({self.name})"

    @property
    def template_folder(self) -> Path:
        """The folder of the processor's chat template. An adapter is often saved with a tokenizer and no processor."""
        has_template = any((self.tokenizer_folder / name).is_file() for name in (TEMPLATE_FILE, "chat_template.jinja"))
        return self.tokenizer_folder if has_template else self.base.folder

    @property
    def has_head(self) -> bool:
        return bool(self.head) or self.base.is_classifier

    def fingerprint(self) -> str:
        head = b"".join(tensor.tobytes() for _, tensor in sorted(self.head.items()))
        adapter = self.adapter.fingerprint() if self.adapter else ""
        return hashlib.sha256((self.base.fingerprint() + adapter).encode() + head).hexdigest()


def find_model(key: str, name: str, revision: str | None = None) -> ModelFiles:
    folder, commit = find_folder(key, name, revision)
    if not (folder / CONFIG_FILE).exists():
        advice = "Give a Hugging Face model, a LoRA adapter, or a run's final folder or checkpoint."
        raise InputError(f"{key} ({name}) has no {CONFIG_FILE}. {advice}")
    return ModelFiles(key, name, commit, folder, read_json_object(folder / CONFIG_FILE), is_remote=folder != Path(name))
