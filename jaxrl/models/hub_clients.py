"""Downloads from the Hugging Face hub and ModelScope. Each hub's own library fetches, retries and caches the files.

A download first lists the repository and keeps that list, so that a missing file is noticed, also offline.
No message repeats a library's own, which quotes the mirror's URL and any password in it.
"""

import json
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.errors import InputError, as_input_error, log, warn_once, without_secrets
from jaxrl.formats.files import read_json_if_present, write_text
from jaxrl.formats.huggingface import CONFIG_FILE, GENERATION_FILE
from jaxrl.formats.stores import in_threads

T = TypeVar("T")

COMMIT = re.compile(r"[0-9a-f]{40}")
MASTER = "master"  # ModelScope's default branch
PAUSES, LONGEST_PAUSE = (2, 8, 30), 600  # seconds
LIST_SECONDS = 30
PAGE = 100  # files of a set that ModelScope lists at a time
MODELSCOPE_RECORD = ".jaxrl-files.json"  # hidden, so that `datasets` does not take it for rows
NOT_A_HUB = "the reply is not a hub's, and may be a login page. Check HF_ENDPOINT and any proxy"
CUT = "the download was cut short. The same command fetches what is left"
# By the error's name, since huggingface_hub 1 and 2 use different HTTP libraries.
CAUSES = {
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set",
    "ProxyError": "the proxy refused the connection. Check HTTPS_PROXY and NO_PROXY",
    "JSONDecodeError": NOT_A_HUB,
    "FileMetadataError": NOT_A_HUB,
    "RemoteProtocolError": CUT,
    "ReadError": CUT,
}


@dataclass(frozen=True)
class Download:
    """The files of one repository that match `patterns`. `key` is the setting that errors blame."""

    key: str
    name: str
    revision: str | None
    patterns: Sequence[str]
    kind: str = "model"
    may_lack: bool = False  # whether a cache without some of them will do, with a warning, if the hub is out of reach

    def __str__(self) -> str:
        return f"{self.key} ({self.name})"

    def wanted(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if any(fnmatchcase(file, pattern) for pattern in self.patterns)]

    def missing(self, folder: Path, files: Iterable[str]) -> list[str]:
        return [file for file in self.wanted(files) if not (folder / file).exists()]

    def from_cache(self, folder: Path, files: Sequence[str] | None, cause: str) -> Path:
        """Accepts or refuses a cached folder. `files` are those of the repository, if they are known."""
        is_model = self.wanted([GENERATION_FILE]) and (folder / CONFIG_FILE).exists()
        if files is None and is_model and not (folder / GENERATION_FILE).exists():
            doubt = f"the cache of {self.name} has no {GENERATION_FILE}, and the hub cannot say whether it should"
            warn_once(f"{doubt}. Any stop tokens that it lists are left out.")
        if missing := self.missing(folder, files or ()):
            if not self.may_lack:
                raise InputError(f"{self}: the cache lacks {_some(missing)}, and {cause}.")
            effect = " The stop tokens that it lists are left out." * (GENERATION_FILE in missing)
            outcome = f"{self.name} is read from the cache, which lacks {', '.join(missing)}"
            warn_once(f"the hub is out of reach, so {outcome}.{effect}")
        return folder


def from_hugging_face(download: Download) -> Path:
    """Returns the snapshot's folder, which is named after its commit."""
    from huggingface_hub import HfApi, errors  # here, since it is slow to load

    name, revision, api = download.name, download.revision, HfApi()
    cached = _cached_snapshot(download)
    known = _known_files(*_records_of(cached)) if cached else None
    if cached and cached.name == revision and known and not download.missing(cached, known):
        return cached
    try:
        ask = partial(api.repo_info, name, revision=revision, repo_type=download.kind, timeout=LIST_SECONDS)
        info: Any = patiently(ask)
        if not COMMIT.fullmatch(commit := info.sha or ""):
            raise errors.FileMetadataError
        # Some mirrors have no tree API, and others name no files in their first reply.
        files = [file.rfilename for file in info.siblings or ()]
        files = files or api.list_repo_files(name, revision=commit, repo_type=download.kind)
    except Exception as error:  # of the library or its client
        has_no_revision = isinstance(error, errors.RevisionNotFoundError)
        if has_no_revision and revision == MASTER:  # the first release wrote it into adapters of ModelScope's models
            warn_once(f"{name} has no branch {MASTER} on the Hugging Face hub, so its default branch is used.")
            return from_hugging_face(replace(download, revision=None))
        if cached and not has_no_revision:
            return download.from_cache(cached, known, cause_of(error))
        raise _refusal(download, error, "is not a folder or in the cache") from None
    return _fetch_snapshot(download, commit, files)


def _fetch_snapshot(download: Download, commit: str, files: list[str]) -> Path:
    from huggingface_hub import constants, file_download, hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        """A bar that stays hidden for small files."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    def fetch(file: str) -> None:
        try:
            hf_hub_download(download.name, file, repo_type=download.kind, revision=commit, tqdm_class=SlowOnly)
        except Exception as error:
            raise _refusal(download, error, f"has {file}, which is not in the cache") from None

    repository = Path(
        constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=download.name, repo_type=download.kind)
    )
    folder = repository.absolute() / "snapshots" / commit
    _keep(_records_of(folder)[0], json.dumps({"files": files}))
    in_threads(fetch, download.missing(folder, files))
    if download.revision != commit:  # by this, the cache serves a branch or a tag offline
        _keep(repository / "refs" / (download.revision or constants.DEFAULT_REVISION), commit)
    return folder


def _cached_snapshot(download: Download) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        locate = partial(snapshot_download, local_files_only=True, allow_patterns=[])
        return Path(locate(download.name, repo_type=download.kind, revision=download.revision))
    return None


def _records_of(snapshot: Path) -> list[Path]:
    """The files that may list a commit's: ours, and the one that `hf download` leaves."""
    return [snapshot.parents[1] / folder / f"{snapshot.name}.json" for folder in ("jaxrl", "trees")]


def _refusal(download: Download, error: Exception, lack: str) -> InputError:
    from huggingface_hub import errors

    advice = " For an id on ModelScope, set USE_MODELSCOPE_HUB=1." * (download.kind == "model")
    match error:
        case errors.HFValidationError():
            return InputError(f"{download} is not a folder.")
        case errors.GatedRepoError():
            login = "run `hf auth login` or set HF_TOKEN"
            return InputError(f"{download} is gated. Accept its terms on the hub, then {login}.")
        case errors.RevisionNotFoundError():
            problem = f"has no revision {download.revision} on the hub"
        case errors.RepositoryNotFoundError():
            problem = f"is neither a folder nor a {download.kind} on the hub"
            problem += ". If it is private, run `hf auth login` or set HF_TOKEN"
        case _:
            problem, advice = f"{lack}, and {cause_of(error)}", advice * cause_of(error).endswith("HF_ENDPOINT")
    return InputError(f"{download} {problem}.{advice}")


def lacks_tree_api(name: str) -> bool:
    """Whether the hub lists a set's files, but not as `datasets` asks. It raises if the hub does not serve the set."""
    from huggingface_hub import HfApi

    files = HfApi().dataset_info(name, timeout=LIST_SECONDS).siblings
    try:
        next(iter(HfApi().list_repo_tree(name, repo_type="dataset")), None)
    except Exception as error:
        return bool(files) and (_status(error) in (404, 405, 501) or cause_of(error) == NOT_A_HUB)
    return False


def cause_of(error: BaseException) -> str:
    """Why a request to the Hugging Face hub failed, and what to do."""
    for link in _chain(error):
        if cause := CAUSES.get(type(link).__name__):
            return cause
        if (status := _status(link)) == 429:
            return "the hub limits the rate of requests (status 429). Try again later, or set HF_TOKEN"
        if status:
            return f"the hub answered with status {status}. Check the name, any proxy and HF_ENDPOINT"
        if isinstance(link, OSError) and link.filename and link.strerror:
            return f"{link.filename} cannot be written ({link.strerror})"
        if str(link).startswith("Consistency check failed"):
            return CUT
    return f"the hub is out of reach ({type(error).__name__}). Check the network and HF_ENDPOINT"


def patiently(call: Callable[[], T]) -> T:
    """Calls the Hugging Face hub, and again after a 429. Its library does so for files, but not for all of its API."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_redact_record)
    for pause in PAUSES:
        try:
            return call()
        except Exception as error:
            if not (refusal := next((link for link in _chain(error) if _status(link) == 429), None)):
                raise
            headers = refusal.response.headers
            asked, limit = headers.get("Retry-After", ""), parse_ratelimit_headers(headers)
            seconds = int(asked) if asked.isdecimal() else limit.reset_in_seconds if limit else pause
            if seconds > LONGEST_PAUSE:
                raise
        log.warning(f"the hub limits the rate of requests (status 429). Trying again in {seconds} s.")
        time.sleep(seconds)
    return call()


def from_modelscope(download: Download) -> Path:
    """Returns the repository's folder. Some releases of the library return it though files failed to download."""
    from huggingface_hub import is_offline_mode

    with as_input_error(f"{download} needs ModelScope", ImportError, advice="Run `pip install modelscope`"):
        library = import_module("modelscope")
    revision, files, cause = download.revision or MASTER, None, CAUSES["OfflineModeIsEnabled"]
    snapshot = partial(library.snapshot_download, download.name, revision=revision, repo_type=download.kind)
    if not is_offline_mode():
        with suppress(Exception):  # its own kinds, and those of requests. The download names the cause
            files = list(_modelscope_files(library.HubApi(), download, revision))
        try:
            folder = Path(snapshot(allow_patterns=list(download.patterns)))
        except Exception as error:
            cause = f"ModelScope did not serve it ({type(error).__name__})"
            if files:
                raise InputError(f"{download}: {cause}. The same command fetches what is left.") from None
        else:
            if files:
                _keep(folder / MODELSCOPE_RECORD, json.dumps({"files": files}))
            if missing := download.missing(folder, files or ()):
                problem = f"ModelScope did not serve {_some(missing)}"
                raise InputError(f"{download}: {problem}. The same command fetches what is left.")
            if files:
                return folder
            cause = "ModelScope did not list its files"
    try:
        folder = Path(snapshot(local_files_only=True))
    except Exception:
        raise InputError(f"{download} is not a folder or in the cache, and {cause}.") from None
    return download.from_cache(folder, _known_files(folder / MODELSCOPE_RECORD), cause)


def _modelscope_files(api: Any, download: Download, revision: str) -> Iterator[str]:
    for page in count(1):
        if download.kind == "model":
            entries = api.get_model_files(download.name, revision=revision, recursive=True)
        else:
            entries = api.get_dataset_files(download.name, revision=revision, page_number=page, page_size=PAGE)
        yield from (x["Path"] for x in entries if x.get("Type") != "tree" and not x["Path"].startswith("."))
        if download.kind == "model" or len(entries) != PAGE:
            return


def _known_files(*records: Path) -> list[str] | None:
    for record in records:
        with suppress(InputError):
            if files := read_json_if_present(record).get("files"):
                return list(files)
    return None


def _keep(file: Path, text: str) -> None:
    with suppress(OSError):  # a shared cache may be read-only
        if not file.is_file() or file.read_text() != text:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_text(file, text)


def _chain(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _some(files: Sequence[str]) -> str:
    return files[0] + f" and {len(files) - 1} more files" * (len(files) > 1)


def _redact_record(record: logging.LogRecord) -> bool:
    """The library logs each retry with its URL, which may hold a mirror's password or a signature."""
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True
