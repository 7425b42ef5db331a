"""Opens a run to read it, while it may be training. Of one on an object store, the files that are needed are copied."""

import re

from jaxrl.config import Config
from jaxrl.config.loading import Overrides, read_config
from jaxrl.errors import InputError
from jaxrl.formats.huggingface import STAMP_FILE
from jaxrl.formats.stores import Store, is_url, keep_copy
from jaxrl.run.checkpoints import MANIFEST
from jaxrl.run.folder import CONFIG_FILE, IDENTITY_FILE, RunFolder
from jaxrl.run.stored_folder import OUTLINE, incomplete_folders

# What tells a run's job, and how far it has got.
JOB_FILES = rf"run\.json|config\.yaml|metrics\.jsonl|final/{STAMP_FILE}|checkpoints/\d+/{MANIFEST}"
MODEL_IN_RUN = re.compile(r"(?P<run>.+?)(/(earlier-\d+/)?(final|best)|/checkpoints/\d+)?/*")


def read_run(key: str, location: str, wanted: str = JOB_FILES) -> RunFolder:
    """The run at a path or a URL. `wanted` is a pattern for the files that will be read."""
    if not is_url(location):
        return RunFolder(location)
    objects = (store := Store(key, location)).objects()
    incomplete = incomplete_folders(objects)
    whole = {x: objects[x] for x in objects if not x.startswith(incomplete) and not x.endswith(".pending")}
    copy = keep_copy("runs-read", store, whole, (name for name in whole if re.fullmatch(wanted, name)))
    return RunFolder(str(copy), store.url)


def read_saved_run(key: str, url: str) -> RunFolder:
    """A run on a store, with its records, its final model and its newest whole checkpoint."""
    run = read_run(key, url)
    for step in reversed(run.saved_steps()):
        if not read_run(key, url, f"{OUTLINE.pattern}|(final|checkpoints/{step})/.+").damaged_file(step):
            break
    return run


def run_around(key: str, url: str) -> RunFolder | None:
    """The run that a URL names, or in which it names a model or a checkpoint."""
    found = MODEL_IN_RUN.fullmatch(url)
    places = dict.fromkeys([url.rstrip("/"), found["run"] if found else url])
    return next((read_run(key, x) for x in places if Store(key, x).objects(IDENTITY_FILE)), None)


def read_run_config(url: str, overrides: Overrides, may_be_partial: bool) -> Config:
    """The config.yaml of a run on a store. As a local one does, it resumes the run that it lies in."""
    place, _, name = url.rpartition("/")
    if name != CONFIG_FILE or not ((run := read_run("config", place)).path / name).is_file():
        Store("config", url)  # which refuses one that is not safe to show
        raise InputError(f"{url} is not a run's {CONFIG_FILE}, which is the only config that is read from a store.")
    config = read_config(str(run.path / name), overrides, may_be_partial)
    is_own = config.output_dir == str(run.path.resolve())
    return config.model_copy(update={"output_dir": run.location}) if is_own else config
