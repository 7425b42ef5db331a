"""TensorBoard and Weights & Biases. metrics.jsonl stays the record, and these follow it."""

import os
import secrets
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from jaxrl.errors import InputError, as_input_error
from jaxrl.run.logs import Record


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

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs to W&B. A resumed run goes on under the same id, and the service drops the steps that it has already."""

    def __init__(self, run: Path, settings: Record, earlier: Sequence[Record]) -> None:
        with as_input_error("report_to needs a library", ImportError, advice="Run `pip install wandb`"):
            library = import_module("wandb")
        id_file = run / "wandb" / "id"
        if not id_file.exists() or not earlier:
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(secrets.token_hex(6))
        try:
            self._run = library.init(
                project=os.environ.get("WANDB_PROJECT", "jaxrl"),
                name=os.environ.get("WANDB_NAME", run.name),
                id=id_file.read_text(),
                resume="allow",
                dir=str(run),
                config=settings,
            )
        except library.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline."
            raise InputError(f"report_to: wandb cannot start ({type(error).__name__}). {advice}") from None

    def log(self, row: Record) -> None:
        self._run.log({name: value for name, value in row.items() if name != "step"}, step=row["step"], commit=True)

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
