"""Rows from a set on the Hugging Face hub or on ModelScope, through `datasets`."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxrl.config.data import Source
from jaxrl.data.sources.dataset_info import MODELSCOPE
from jaxrl.data.sources.row import Restorers, Row, numbered
from jaxrl.errors import InputError, as_input_error, warn_once
from jaxrl.models.hub_clients import Download, cause_of, from_hugging_face, from_modelscope, lacks_tree_api, patiently


class HubRows(Sequence[Row]):
    """The rows of a hub set, each read on demand from the cache of `datasets`. A stream can only be iterated over."""

    def __init__(self, key: str, source: Source, restorers: Restorers, streaming: bool = False) -> None:
        self._name = "/".join(filter(None, (source.path, source.subset, source.split)))
        self._problem, path = f"{key}: {source.path} is not a file", source.path
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        with as_input_error(self._problem, ImportError, advice="To read it from the hub, run `pip install datasets`"):
            import datasets

        def load(path: object) -> Any:
            split = source.split or ("test" if key == "data.eval" else "train")
            options = {"data_dir": source.folder, "split": split, "streaming": streaming}
            with self._as_step_error():
                rows = patiently(lambda: datasets.load_dataset(str(path), source.subset, **options))
                return as_stored(self._name, rows, restorers)

        whole = Download(key, path.removeprefix(MODELSCOPE), None, ["*"], "dataset")
        if path.startswith(MODELSCOPE):
            self._rows = load(from_modelscope(whole))
            return
        try:
            self._rows = load(path)
        except InputError as failure:
            self._rows = load(_from_plain_mirror(whole, failure))

    @property
    def files(self) -> list[Path]:
        """The files in which `datasets` keeps the set."""
        return [Path(entry["filename"]) for entry in self._rows.cache_files]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return Row(self._name, index + 1, self._rows[int(index)])

    def __iter__(self) -> Iterator[Row]:
        with self._as_step_error():
            yield from numbered(self._name, self._rows)

    @contextmanager
    def _as_step_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library, its parsers and its client raise many kinds
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            cause = re.sub(r"https?://\S+", "the hub", cause)  # a mirror's URL may hold a password
            raise InputError(f"{self._problem}, and `datasets` cannot read it ({cause}).") from None


def _from_plain_mirror(whole: Download, failure: InputError) -> Path:
    """Downloads a set that `datasets` has failed on, if that is for want of the tree API. Otherwise it raises."""
    try:
        is_plain = lacks_tree_api(whole.name)
    except Exception as error:  # `datasets` often reports a fault of the network as a missing file
        raise InputError(f"{failure} Note that {cause_of(error)}.") from None
    if not is_plain:
        raise failure
    warn_once(f"the hub is a mirror with no tree API, so all the files of {whole.name} are downloaded.")
    return from_hugging_face(whole)


def as_stored(name: str, rows: Any, restorers: Restorers) -> Any:
    """A `datasets` set whose rows are read as those of its Arrow files would be."""
    import datasets

    from jaxrl.data.sources.arrow_values import ArrowValues  # here, since pyarrow is slow to import

    def undecoded(feature: Any) -> Any:
        """The feature with its media left as bytes, so that a damaged image costs a row and not the run."""
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            return type(feature)(decode=False)
        if isinstance(feature, datasets.List | datasets.LargeList):
            return dataclasses.replace(feature, feature=undecoded(feature.feature))
        return {name: undecoded(part) for name, part in feature.items()} if isinstance(feature, dict) else feature

    for column, feature in (rows.features or {}).items():
        if undecoded(feature) != feature:
            rows = rows.cast_column(column, undecoded(feature))
    if rows.features:  # a stream of JSON may have none, and then its rows are as they were written
        is_stream = isinstance(rows, datasets.IterableDataset)
        read = (lambda _: ()) if is_stream else (lambda columns: rows.data.table.select(columns).to_batches())
        restorers[name] = ArrowValues(name, rows.features.arrow_schema, read, is_json_parsed=True)
    return rows
