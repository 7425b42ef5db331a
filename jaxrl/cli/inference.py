"""What `jaxrl generate` and `jaxrl score` share: they read the rows of a file, and print them as JSON lines."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from jaxrl.config import Config
from jaxrl.config.loading import build_config
from jaxrl.data.chat.messages import Dialogue
from jaxrl.data.reader import Reader
from jaxrl.data.sources.mixing import stream_rows
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError, log
from jaxrl.formats.files import Record, as_lines
from jaxrl.models.hub import folder_of
from jaxrl.trainer.standalone_evaluation import stamp_of

Item = TypeVar("Item")

KEYS = (  # the settings that apply to both commands
    *("backend", "device", "mesh.", "cluster.", "model.dtype", "model.fused_attention", "train.batch_size"),
    *("data.chat_template", "data.on_bad_row", "data.encoding", "data.delimiter", "data.raw_strings"),
    *("data.image_dir", "data.max_image_pixels", "data.system"),
)


@contextmanager
def temporary_job(
    command: str, keys: tuple[str, ...], model: str, data: str, reward: dict[str, Any], overrides: list[str]
) -> Iterator[Config]:
    """Yields the config of a job that stands for the command's arguments. Overrides may set only `keys`."""
    for key in (override.partition("=")[0] for override in overrides):
        if not key.startswith(keys):
            raise InputError(f"{command}: {key} does not apply. The settings are {', '.join(keys)}")
    with tempfile.TemporaryDirectory() as folder:
        if data == "-":  # as a file, which other processes can read too
            data = str(Path(folder, "stdin"))
            Path(data).write_bytes(sys.stdin.buffer.read())
        rows = {"train": data} | _trained_with(folder_of("the model", model), keys, overrides)
        settings = {"model": {"path": model}, "data": rows, "rewards": [reward], "output_dir": folder}
        yield build_config(command, settings | {"algorithm": {"name": "online_dpo"}}, overrides)


def _trained_with(model: Path, keys: tuple[str, ...], overrides: list[str]) -> dict[str, Any]:
    """The settings by which the model's own run made prompts, but for those that an override replaces."""
    stamp = stamp_of(model)
    given = {override.partition("=")[0] for override in overrides}
    settings = {
        key: x
        for key, x in stamp.get("data", {}).items()
        if f"data.{key}".startswith(keys) and f"data.{key}" not in given
    }
    if settings:
        log.info(f"Prompts are made as in the model's training, with its {', '.join(f'data.{x}' for x in settings)}.")
    return settings


def read_batches(config: Config, encode: Callable[[Row, Dialogue], Item], takes_images: bool) -> list[list[Item]]:
    """Encodes the usable rows, in batches of `train.batch_size`, and warns of each bad one."""
    reader, size = Reader(config.data, encode, takes_images), config.train.batch_size
    items, bad_rows = reader.usable("the data", stream_rows("data.train", config.data))
    reader.unread.name(lead="the rows hold more than the model reads, which is printed as it is")
    for row in bad_rows:
        log.warning(f"skipped {row}: {row.problem}.")
    return [items[start : start + size] for start in range(0, len(items), size)]


def print_records(records: Iterable[Record]) -> None:
    """Prints JSON lines in UTF-8, whatever the terminal's encoding."""
    sys.stdout.buffer.write(as_lines(records).encode())
    sys.stdout.buffer.flush()
