"""Fetches a model's files from the Hugging Face hub or ModelScope.

huggingface_hub does the fetching, so HF_TOKEN, HF_HUB_OFFLINE, HF_ENDPOINT and HF_HOME work as in transformers.
"""

import os
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats import huggingface as hf
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_if_present
from jaxrl.formats.tensors import INDEX_FILE
from jaxrl.formats.tiktoken import RANKS_FILE

# Of an ordinary model, only what transformers also fetches, so that its cache serves offline.
CONFIG_FILES = (hf.CONFIG_FILE, hf.GENERATION_FILE, hf.STAMP_FILE, peft.CONFIG_FILE, INDEX_FILE, *hf.PROCESSOR_FILES)
DESCRIPTION_FILES = (*CONFIG_FILES, *hf.FAST_TOKENIZER_FILES, hf.TEMPLATE_FILE, *hf.VALUE_HEAD_FILES)


def find_folder(
    key: str, name: str, revision: str | None = None, with_adapter_weights: bool = True
) -> tuple[Path, str | None]:
    """Returns a model's folder, with all but the weights in it, and its commit if it is from the hub."""
    if Path(name).is_dir():
        return Path(name), None
    folder = download(key, name, revision, DESCRIPTION_FILES)
    commit = (revision or "master") if prefers_modelscope() else folder.name
    if with_adapter_weights and (folder / peft.CONFIG_FILE).is_file():
        download(key, name, commit, (peft.WEIGHTS_FILE, peft.PICKLED_FILE))
    if read_json_if_present(folder / hf.CONFIG_FILE).get("model_type") == "chatglm":
        download(key, name, commit, (RANKS_FILE, hf.CHATGLM_CODE))
    return folder, commit


def download(key: str, name: str, revision: str | None, patterns: Sequence[str], kind: str = "model") -> Path:
    """Fetches the files that match `patterns`, and returns the snapshot's folder, which is named after its commit."""
    if Path(name).is_file():
        raise InputError(f"{key} ({name}) is a file. Give the folder that holds it.")
    if prefers_modelscope() and kind == "model":
        return from_modelscope(key, name, revision=revision, allow_patterns=list(patterns))
    from huggingface_hub import errors, is_offline_mode, snapshot_download  # here, since it is slow to load
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        """A bar that stays hidden for files that are in the cache already."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    # No message repeats the library's own, which quotes the mirror's URL and any password in it.
    try:
        files = list(patterns)
        return Path(
            snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=files, tqdm_class=SlowOnly)
        )
    except errors.IncompleteSnapshotError as error:
        missing = re.search(r"are missing \((.*?)\)\. ", str(error))
        _warn_of_missing_files(name, missing[1] if missing else "some files")
        return Path(error.snapshot_path)
    except errors.HFValidationError:
        problem = "is not a folder"
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision} on the hub"
    except errors.RepositoryNotFoundError:
        problem = f"is neither a folder nor a {kind} on the hub. If it is private, run `hf auth login` or set HF_TOKEN"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub did not serve it"
        problem = f"is not a folder or in the cache, and {cause}. Check the name, the network and HF_ENDPOINT"
    advice = " For an id on ModelScope, set USE_MODELSCOPE_HUB=1." * ("hub" in problem and "gated" not in problem)
    raise InputError(f"{key} ({name}) {problem}.{advice}")


def remote_header(name: str, revision: str, file: str) -> dict[str, Any]:
    """The tensors that a safetensors file on the hub lists. It is empty if the hub does not serve a header alone."""
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        return {} if prefers_modelscope() else parse_safetensors_file_metadata(name, file, revision=revision).tensors
    except Exception:  # of the library or its client. The download that follows names the cause
        return {}


@cache
def _warn_of_missing_files(name: str, files: str) -> None:
    log.warning(f"the hub is out of reach, so {name} is read from the cache, which lacks {files}.")


def prefers_modelscope() -> bool:
    """Whether ids are looked up on ModelScope, by the variable that LLaMA-Factory reads."""
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y")


def from_modelscope(key: str, name: str, **options: Any) -> Path:
    with as_input_error(f"{key} ({name}) needs ModelScope", ImportError, advice="Run `pip install modelscope`"):
        library = import_module("modelscope")
    try:
        return Path(library.snapshot_download(name, **options))
    except Exception as error:  # its own kinds, and those of requests
        cause = type(error).__name__
        raise InputError(f"{key} ({name}) is not a folder, and ModelScope did not serve it ({cause}).") from None
