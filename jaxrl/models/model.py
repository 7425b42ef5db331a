"""A model on disk: the files of its base, and the adapter or head that was trained on top of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_if_present, read_json_object
from jaxrl.formats.huggingface import CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE
from jaxrl.formats.names import HfConfig, from_file
from jaxrl.formats.tensors import Stored, fingerprint, model_file_names, open_tensors
from jaxrl.models.architecture import Architecture, ListedArchitecture
from jaxrl.models.families import VISION_FAMILIES, Unloadable, Unsupported, read_architecture
from jaxrl.models.hub import download, find_folder
from jaxrl.models.torch_import import import_torch
from jaxrl.models.vision import Vision


@dataclass(frozen=True)
class ModelFiles:
    """A model whose config and tokenizer are on disk. Its weights are fetched when they are first opened."""

    key: str  # the config key that named it, for messages
    name: str  # the hub id or folder
    revision: str | None  # the hub commit
    folder: Path
    config: dict[str, Any]
    own_weights: Mapping[str, Stored] | None = None  # a checkpoint's or a merge's, in place of those in `folder`
    quantization: str | None = None  # of its layers' projections, as they load

    def __str__(self) -> str:
        return f"{self.key} ({self.name})"

    @cached_property
    def architecture(self) -> Architecture:
        try:
            return read_architecture(self, self.config)
        except Unsupported as error:
            import_torch(f"{error} Any other causal LM runs through torch.", ("torch", "accelerate"))
        from jaxrl.models.any_family import list_architecture

        return list_architecture(self, self.config)

    @cached_property
    def why_unsupported(self) -> str | None:
        """Why only transformers can run this model, or None if the engines can. A damaged config is refused."""
        try:
            read_architecture(self, self.config)
        except (Unsupported, Unloadable) as error:
            return str(error)
        return None

    @cached_property
    def weights(self) -> Mapping[str, Stored]:
        if self.own_weights:
            return self.own_weights
        is_listed, stored = isinstance(self.architecture, ListedArchitecture), self.open_files()
        if not is_listed:
            return stored
        from jaxrl.models.any_family import load_weights

        return load_weights(self, self.folder, self.is_classifier)

    def fetch_weights(self, or_pickles: bool = False) -> bool:
        """Fetches a hub model's safetensors, or else perhaps its pickles. Returns whether it has safetensors."""
        names = model_file_names(self.folder)
        if self.revision:
            download(self.key, self.name, self.revision, names)
        has_safetensors = any((self.folder / name).exists() for name in names)
        if self.revision and or_pickles and not has_safetensors:
            download(self.key, self.name, self.revision, ["pytorch_model*.bin*"])
        return has_safetensors

    def open_files(self) -> Mapping[str, Stored]:
        """Fetches and opens the safetensors files, whatever the model's family."""
        names = model_file_names(self.folder)
        if not self.fetch_weights():
            raise InputError(f"{self} has no {names[0]}. `jaxrl convert to-hf` turns pickled weights into that.")
        return from_file(self.config, open_tensors(*(self.folder / name for name in names)))

    @property
    def vision(self) -> Vision | None:
        return self.architecture.vision if self.config.get("model_type") in VISION_FAMILIES else None

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.get("architectures") or ())

    @property
    def labels(self) -> list[str]:
        names = self.config.get("id2label") or {n: f"LABEL_{n}" for n in range(self.config.get("num_labels", 2))}
        return [names[number] for number in sorted(names, key=int)]

    def require_fit(self) -> None:
        self.architecture.require_fit(self, self.weights, ("score" if self.is_classifier else "tokens",))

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
    image_settings: HfConfig = field(default_factory=dict)  # its image processor's, within data.max_image_pixels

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
    return ModelFiles(key, name, commit, folder, read_json_object(folder / CONFIG_FILE))
