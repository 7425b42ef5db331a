"""Fetches a model's files from the Hugging Face hub, ModelScope or an object store.

huggingface_hub does the fetching, so HF_TOKEN, HF_HUB_OFFLINE, HF_ENDPOINT and HF_HOME work as in transformers.
"""

import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from jaxrl.errors import InputError
from jaxrl.formats import huggingface as hf
from jaxrl.formats import peft, stores
from jaxrl.formats.files import read_json_if_present
from jaxrl.formats.tensors import INDEX_FILE
from jaxrl.formats.tiktoken import RANKS_FILE
from jaxrl.models.hub_clients import MASTER, Download, from_hugging_face, from_modelscope

# Of an ordinary model, only what transformers also fetches, so that its cache serves offline.
CONFIG_FILES = (hf.CONFIG_FILE, hf.GENERATION_FILE, hf.STAMP_FILE, peft.CONFIG_FILE, INDEX_FILE, *hf.PROCESSOR_FILES)
DESCRIPTION_FILES = (*CONFIG_FILES, *hf.FAST_TOKENIZER_FILES, hf.TEMPLATE_FILE, *hf.VALUE_HEAD_FILES)
# A store stands for a folder, so it also gives what an export copies, and what marks a run, a checkpoint or a critic.
FOLDER_FILES = (*hf.TOKENIZER_FILES, "*.bin.index.json", "run.json", "manifest.json", "description/*", hf.TRAINER_LOG)
AT_REVISION = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)@(.+)")
LONGEST_HEADER = 10**8  # bytes, as in safetensors


def find_folder(
    key: str, name: str, revision: str | None = None, with_adapter_weights: bool = True
) -> tuple[Path, str | None]:
    """Returns a model's folder, with all but the weights in it, and the revision that a run records of it.

    That is a commit of the Hugging Face hub, or any branch or tag of ModelScope but its default.
    """
    if stores.is_url(name):
        folder, commit = download(key, name, None, DESCRIPTION_FILES + FOLDER_FILES), None
    elif Path(name).is_dir():
        return Path(name), None
    elif prefers_modelscope():
        commit = None if revision == MASTER else revision
        folder = download(key, name, commit, DESCRIPTION_FILES, may_lack=True)
    else:
        folder = download(key, name, revision, DESCRIPTION_FILES, may_lack=True)
        commit = folder.name
    if with_adapter_weights and (folder / peft.CONFIG_FILE).is_file():
        download(key, name, commit, [peft.WEIGHTS_FILE])
        if not (folder / peft.WEIGHTS_FILE).exists():
            download(key, name, commit, [peft.PICKLED_FILE])
    if read_json_if_present(folder / hf.CONFIG_FILE).get("model_type") == "chatglm":
        download(key, name, commit, (RANKS_FILE, hf.CHATGLM_CODE), may_lack=True)
    return folder, commit


def split_revision(name: str) -> tuple[str, str | None]:
    """A model's name, and its revision if it is written as `owner/name@revision`."""
    found = AT_REVISION.fullmatch(name)
    return (found[1], found[2]) if found and not Path(name).is_dir() else (name, None)


def folder_of(key: str, name: str) -> Path:
    """A model's own folder, or for one on a store, this host's copy of all but its weights. No hub is asked."""
    return find_folder(key, name, with_adapter_weights=False)[0] if stores.is_url(name) else Path(name)


def download(
    key: str, name: str, revision: str | None, patterns: Sequence[str], kind: str = "model", may_lack: bool = False
) -> Path:
    """Fetches the files that match `patterns`, and returns the folder that they are in. See `Download`."""
    files = Download(key, name, revision, patterns, kind, may_lack)
    if stores.is_url(name) and "" not in stores.Store(key, name).objects():
        return stores.fetch(key, name, lambda file: bool(files.wanted([file])))
    if stores.is_url(name) or Path(name).is_file():
        raise InputError(f"{files} is a file. Give the folder that holds it.")
    return from_modelscope(files) if prefers_modelscope() and kind == "model" else from_hugging_face(files)


def remote_tensor_names(key: str, name: str, revision: str | None, file: str) -> Collection[str]:
    """The tensors that a safetensors file on the hub or a store lists. It is empty if no header is served alone."""
    from huggingface_hub import HfApi

    try:
        if stores.is_url(name):
            read, path = stores.Store(key, name).file_system.cat_file, f"{name.rstrip('/')}/{file}"
            size = int.from_bytes(read(path, start=0, end=8), "little")
            return json.loads(read(path, start=8, end=8 + min(size, LONGEST_HEADER))).keys() - {"__metadata__"}
        if prefers_modelscope():
            return ()
        return HfApi().parse_safetensors_file_metadata(name, file, revision=revision).tensors
    except Exception:  # of a library or its client. The download that follows names the cause
        return ()


def prefers_modelscope() -> bool:
    """Whether ids are looked up on ModelScope, by the variable that LLaMA-Factory reads."""
    return os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y")
