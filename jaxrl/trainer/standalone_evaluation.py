"""Evaluates a model outside a run, for `jaxrl eval` and `jaxrl.evaluate`. It may be the result of any job."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config import Config, ModelConfig
from jaxrl.config.roles import REFERENCE
from jaxrl.distributed.leader import BuildEngine
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import Record, as_lines, read_json_if_present
from jaxrl.formats.huggingface import STAMP_FILE
from jaxrl.formats.stores import Store, is_url
from jaxrl.models.hub import folder_of
from jaxrl.run.checkpoints import DESCRIPTION, MANIFEST, Checkpoint
from jaxrl.run.folder import IDENTITY_FILE, THUMBNAILS, RunFolder
from jaxrl.run.identity import Identity
from jaxrl.trainer.eval_settings import check_pass_reward
from jaxrl.trainer.evaluation import evaluate
from jaxrl.trainer.job import Job, prepare
from jaxrl.trainer.models import describe_reference
from jaxrl.trainer.saved_models import open_model


def run(config: Config, build_engine: BuildEngine, output: Path | None = None) -> dict[str, float]:
    """Evaluates the config's model as a run would, with no training and no run folder. `output` gets the records."""
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise InputError(f"Cannot write {output}. Name a file in a folder that exists and can be written to.")
    config, step = _fit_to_model(config)
    job = prepare(config, build_engine, task="evaluate")
    check_pass_reward(job)
    _log_summary(job)
    job.engine.load()
    metrics, records = evaluate(job, min(step, job.steps))
    if output:
        with as_input_error(f"Cannot write {output}", OSError):
            lines = as_lines({name: x for name, x in record.items() if name != THUMBNAILS} for record in records)
            output.write_text(lines, encoding="utf-8")
    return metrics


def stamp_of(model: Path) -> Record:
    """What jaxrl noted in a model or a checkpoint that it wrote: the step, and how its prompts were made."""
    return read_json_if_present((model / DESCRIPTION if (model / DESCRIPTION).is_dir() else model) / STAMP_FILE)


def _fit_to_model(config: Config) -> tuple[Config, int]:
    """The config with the reference that the model was trained against, and the model's step, or 0."""
    model = config.model
    if (start := _start_of(model.path)) and model.adapter and model.adapter == start.adapter:
        model = model.model_copy(update={"adapter": None})  # the run's model has it in it already
    name, settings = model.adapter or model.path, config.data.model_dump(mode="json")
    stamp = stamp_of(folder_of("model.path", name))
    if other := [f"data.{key}" for key, value in stamp.get("data", {}).items() if settings.get(key) != value]:
        log.warning(f"{name} was trained with another {' and '.join(other)} than this job has.")
    if REFERENCE in config.algorithm.roles and not model.reference:
        model = model.model_copy(update=_recorded_reference(name) or _base_of(model))
    changes: dict[str, Any] = {"model": model}
    if not config.rollout.temperature:  # no log-prob can be taken at 0
        changes["eval"] = config.eval.model_copy(update={"temperature": config.held_out_rollout.temperature})
        changes["rollout"] = config.rollout.model_copy(update={"temperature": 1.0})
    return config.model_copy(update=changes), stamp.get("step", 0)


def _log_summary(job: Job) -> None:
    model, samples, bad_rows = job.config.model, job.config.eval.samples, job.eval.bad_rows
    rows = f"{count:,} rows" if (count := len(job.eval.examples)) > 1 else "1 row"
    each = f", with {samples} samples of each" if samples > 1 else ""
    adapter = f" with {model.adapter}" if model.adapter else ""
    log.info(f"Evaluating {model.path}{adapter} on {rows}{each}.\n{job.engine.describe()}")
    if model.reference:
        log.info(describe_reference(model, job.engine.budget.footprint.specs))
    elif REFERENCE in job.config.algorithm.roles:
        figures = "its kl is 0" if job.config.algorithm.is_online else "its loss and accuracy are those of a tie"
        log.info(f"The model is its own reference, so {figures}. model.reference names another.")
    if bad_rows:
        log.warning(f"skipped {len(bad_rows)} of the rows. The first is {bad_rows[0]}: {bad_rows[0].problem}.")


def _start_of(name: str) -> ModelConfig | None:
    """The `model` section of the run that wrote a model, if it is a checkpoint or still lies in its run folder."""
    path = folder_of("model.path", name)
    with suppress(ValueError, LookupError):  # a damaged checkpoint is refused when it is opened
        if (path / MANIFEST).is_file():
            return Checkpoint(path).job.config.model
        if (path / STAMP_FILE).is_file() and is_url(name):
            record = Store("model.path", name.rstrip("/").rpartition("/")[0]).read(IDENTITY_FILE)
            return Identity.from_record(json.loads(record)).config.model if record else None
        if (path / STAMP_FILE).is_file() and (folder := RunFolder(str(path.resolve().parent))).holds_run:
            return folder.job().config.model
    return None


def _recorded_reference(model: str) -> dict[str, str | None]:
    if not (start := _start_of(model)):
        return {}
    own = start.reference, start.reference_revision, start.reference_adapter
    path, revision, adapter = own if start.reference else (start.path, start.revision, start.adapter)
    if gone := [name for name in (path, adapter) if name and Path(name).is_absolute() and not Path(name).exists()]:
        log.warning(f"{model} was trained against {gone[0]}, which is gone.")
        return {}
    return {"reference": path, "reference_revision": revision, "reference_adapter": adapter}


def _base_of(model: ModelConfig) -> dict[str, str | None]:
    """An adapter of unknown origin is compared with its base."""
    opened = open_model("model.path", model.path, model.revision, meta=True)
    is_adapter = model.adapter or opened.adapter
    return {"reference": opened.base.name, "reference_revision": opened.base.revision} if is_adapter else {}
