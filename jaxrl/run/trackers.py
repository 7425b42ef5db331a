"""The trackers that `report_to` names. metrics.jsonl stays the record, and these follow it."""

import os
import secrets
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError, as_input_error, log, without_secrets
from jaxrl.formats.files import Record


class TensorBoard:
    """Logs to TensorBoard. A resumed run writes the file anew, so that it has each step once."""

    def __init__(self, run: Path, settings: Record, earlier: Sequence[Record]) -> None:
        with as_input_error("report_to needs a library", ImportError, advice="Run `pip install tensorboardX`"):
            library = import_module("tensorboardX")
        for file in (run / "tensorboard").glob("events.out.tfevents.*"):
            file.unlink()
        self._writer = library.SummaryWriter(str(run / "tensorboard"), flush_secs=10)
        for row in earlier:
            self.log(row)

    def log(self, row: Record) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, row["step"])

    def close(self, has_ended: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to W&B. A resumed run goes on under the same id, and sends the steps that the service lacks."""

    def __init__(self, run: Path, settings: Record, earlier: Sequence[Record]) -> None:
        with as_input_error("report_to needs a library", ImportError, advice="Run `pip install wandb`"):
            self._library = import_module("wandb")
        self._folder, self._settings, id_file = run, settings, run / "wandb" / "id"
        id_file.parent.mkdir(exist_ok=True)
        known = id_file.read_text().strip() if earlier and id_file.exists() else ""
        try:
            self._run: Any = self._resume(known) if known else None
            self._run = self._run or self._start(secrets.token_hex(6))
        except Exception as error:  # its own kinds, those of its settings, and those of its background process
            advice = "Run `wandb login`, or set WANDB_MODE=offline."
            raise InputError(f"report_to: wandb cannot start ({type(error).__name__}). {advice}") from None
        if self._run.id != known:
            id_file.write_text(self._run.id)
            if known:
                log.warning(f"wandb cannot resume its run {known}, which may be deleted. It goes on as {self._run.id}.")
        elif self._run.offline:  # the earlier steps are in the earlier files, and all are synced to one run
            return
        first = self._run.step if earlier else 0
        for row in earlier:
            if row["step"] >= first:
                self.log(row)

    def log(self, row: Record) -> None:
        self._run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"], commit=True)

    def close(self, has_ended: bool) -> None:
        self._run.finish(exit_code=0 if has_ended else 1)

    def _resume(self, run_id: str) -> Any:
        """The run of that id, or None. A deleted one fails as a time-out does, so only a new id tells them apart."""
        try:
            return self._start(run_id)
        except self._library.Error:
            return None

    def _start(self, run_id: str) -> Any:
        # W&B would record the command line, where a URL may hold a secret.
        command, sys.argv = sys.argv, [without_secrets(word) for word in sys.argv]
        try:
            return self._library.init(
                project=os.environ.get("WANDB_PROJECT", "jaxrl"),
                name=os.environ.get("WANDB_NAME", self._folder.name),
                id=run_id,
                resume="allow",
                dir=str(self._folder),
                config=self._settings,
            )
        finally:
            sys.argv = command


Tracker = TensorBoard | WeightsAndBiases
TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def start_trackers(names: Sequence[str], run: Path, settings: Record, earlier: Sequence[Record]) -> dict[str, Tracker]:
    """Starts each tracker with the `earlier` rows of metrics. One that cannot start stops a new run, and no resume."""
    trackers = {}
    for name in names:
        try:
            trackers[name] = TRACKERS[name](run, settings, earlier)
        except Exception as error:
            if not earlier:
                raise
            log.warning(f"the run goes on without {name}, which gets these steps at a later start. {error}")
    return trackers
