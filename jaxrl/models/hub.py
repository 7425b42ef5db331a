"""A model's files, from a folder or the Hugging Face hub.

huggingface_hub does the fetching, so HF_TOKEN, HF_HUB_OFFLINE, HF_ENDPOINT and HF_HOME work as in transformers.
"""

import hashlib
import json
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub import errors, is_offline_mode, snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats import peft, value_head
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import (
    CHATGLM_CODE,
    CONFIG_FILE,
    GENERATION_FILE,
    PROCESSOR_FILES,
    STAMP_FILE,
    TEMPLATE_FILE,
)
from jaxrl.formats.names import HfConfig, from_file
from jaxrl.formats.tensors import INDEX_FILE, Stored, fingerprint, model_file_names, open_tensors
from jaxrl.formats.tiktoken import RANKS_FILE
from jaxrl.models.architecture import Architecture, ListedArchitecture
from jaxrl.models.families import VISION_FAMILIES, Unsupported, read_architecture
from jaxrl.models.vision import Vision

# Of an ordinary model, only what transformers also fetches, so that its cache serves offline.
DESCRIPTION_FILES = (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    peft.CONFIG_FILE,
    *value_head.FILES,
    STAMP_FILE,
    *PROCESSOR_FILES,
    TEMPLATE_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# Named and not imported: they need torch.
LIST_ARCHITECTURE, LOAD_LISTED = "npu_backend.plugins:list_architecture", "npu_backend.any_family:load_weights"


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
            return pkgutil.resolve_name(LIST_ARCHITECTURE)(self, error)

    @cached_property
    def weights(self) -> Mapping[str, Stored]:
        if self.own_weights:
            return self.own_weights
        is_listed, stored = isinstance(self.architecture, ListedArchitecture), self.open_files()
        return pkgutil.resolve_name(LOAD_LISTED)(self) if is_listed else stored

    def open_files(self) -> Mapping[str, Stored]:
        """Of a model of any family."""
        names = model_file_names(self.folder)
        if self.revision:
            download(self.key, self.name, self.revision, names)
        if not any((self.folder / name).exists() for name in names):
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
        """The same for a copy of the model in another place, and different for another model."""
        config = json.dumps(self.config, sort_keys=True)
        return hashlib.sha256((config + fingerprint(self.weights)).encode()).hexdigest()

    def eos_ids(self) -> set[int]:
        """Every id that the model's configs list as an end of the answer."""
        generation = self.folder / GENERATION_FILE
        ids: set[int] = set()
        for config in (self.config, read_json_object(generation) if generation.exists() else {}):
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
        """Where a processor's chat template would be. An adapter is often saved with a tokenizer and no processor."""
        has_own = any((self.tokenizer_folder / name).is_file() for name in (TEMPLATE_FILE, "chat_template.jinja"))
        return self.tokenizer_folder if has_own else self.base.folder

    @property
    def has_head(self) -> bool:
        return bool(self.head) or self.base.is_classifier

    def fingerprint(self) -> str:
        head = b"".join(tensor.tobytes() for _, tensor in sorted(self.head.items()))
        adapter = self.adapter.fingerprint() if self.adapter else ""
        return hashlib.sha256((self.base.fingerprint() + adapter).encode() + head).hexdigest()


def find_folder(
    key: str, name: str, revision: str | None = None, with_adapter_weights: bool = True
) -> tuple[Path, str | None]:
    """The folder, with all but the weights, and its commit if it is from the hub."""
    if Path(name).is_dir():
        return Path(name), None
    folder = download(key, name, revision, DESCRIPTION_FILES)
    commit = (revision or "master") if prefers_modelscope() else folder.name
    if with_adapter_weights and (folder / peft.CONFIG_FILE).is_file():
        download(key, name, commit, (peft.WEIGHTS_FILE, peft.PICKLED_FILE))
    if (folder / CONFIG_FILE).is_file() and read_json_object(folder / CONFIG_FILE).get("model_type") == "chatglm":
        download(key, name, commit, (RANKS_FILE, CHATGLM_CODE))
    return folder, commit


def find_model(key: str, name: str, revision: str | None = None) -> ModelFiles:
    folder, commit = find_folder(key, name, revision)
    if not (folder / CONFIG_FILE).exists():
        advice = "Give a Hugging Face model, a LoRA adapter, or a run's final folder or checkpoint."
        raise InputError(f"{key} ({name}) has no {CONFIG_FILE}. {advice}")
    return ModelFiles(key, name, commit, folder, read_json_object(folder / CONFIG_FILE))


class _SlowOnly(tqdm):
    """A bar that stays hidden for files that are in the cache already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1})


def download(key: str, name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The snapshot's folder, which is named after its commit."""
    if Path(name).is_file():
        raise InputError(f"{key} ({name}) is a file. Give the folder that holds it.")
    if prefers_modelscope():
        return from_modelscope(key, name, revision=revision, allow_patterns=list(patterns))
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=_SlowOnly))
    except errors.IncompleteSnapshotError as error:
        # The hub is out of reach. Whoever needs a file that the cache lacks will name it.
        return Path(error.snapshot_path)
    except errors.HFValidationError:
        problem = "is not a folder"
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision} on the hub"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor a model on the hub. If it is private, run `hf auth login` or set HF_TOKEN"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        # The library's own text is left out: it quotes the mirror's URL, which may hold a password.
        cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub did not serve it"
        problem = f"is not a folder or in the cache, and {cause}. Check the name, the network and HF_ENDPOINT"
    advice = " For an id on ModelScope, set USE_MODELSCOPE_HUB=1." * ("hub" in problem and "gated" not in problem)
    raise InputError(f"{key} ({name}) {problem}.{advice}")


def prefers_modelscope() -> bool:
    """By LLaMA-Factory's switch."""
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y")


def from_modelscope(key: str, name: str, **options: Any) -> Path:
    try:
        library = import_module("modelscope")
    except ImportError:
        raise InputError(f"{key} ({name}) is to come from ModelScope. Run `pip install modelscope`.") from None
    try:
        return Path(library.snapshot_download(name, **options))
    except Exception as error:  # its own kinds, and those of requests
        raise InputError(
            f"{key} ({name}) is not a folder, and ModelScope did not serve it ({type(error).__name__})."
        ) from None
