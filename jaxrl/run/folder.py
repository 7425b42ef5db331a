"""The run folder. It belongs to one job, and to one process at a time."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count, filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from pydantic import ValidationError
from safetensors import SafetensorError

from jaxrl.config import ClusterConfig, Config
from jaxrl.config.fields import leaves
from jaxrl.config.loading import config_to_yaml
from jaxrl.config.user_code.digest import INCOMPLETE
from jaxrl.data.images.files import ImageFile
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import AlgorithmState, Metrics
from jaxrl.engine.protocol import Engine
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import (
    Record,
    copy_files,
    flush_to_disk,
    read_json_object,
    whole_folder,
    write_json,
    write_text,
)
from jaxrl.formats.huggingface import prefer_tokenizer
from jaxrl.formats.stores import INCOMPLETE as UNFINISHED
from jaxrl.formats.stores import local_path, suppress_refusals
from jaxrl.models.model import ModelFiles
from jaxrl.run.checkpoints import MANIFEST, Checkpoint, require_known_format
from jaxrl.run.checksums import Checksums, OnRanks, alone, checksum_own_shards, checksum_share
from jaxrl.run.final import damaged_file, exported_step
from jaxrl.run.identity import FUNCTIONS, Identity, flat_settings, is_among
from jaxrl.run.logs import Log, MetricsLog, is_bad_row, is_sample, shortened_message

FORMAT = 1
# The scratch folders that a killed run leaves behind.
SCRATCH = (*(f"checkpoints/.*.{x}" for x in ("partial", "replaced", "removed")), ".dry-run", ".*.fresh", ".weights")
OLD_SCRATCH = ("checkpoints/.converted", ".rehearsal")  # as the first release named two of them
IDENTITY_FILE, CONFIG_FILE = "run.json", "config.yaml"
THUMBNAILS, THUMBNAIL_SIDE = "thumbnails", 256
COMPLETIONS_SHOWN = 8  # of an evaluation, in the report


class RunFolder:
    """A run's files at a local `path`. Where that stands for a folder on an object store, `location` is its URL."""

    remedy = "Make room there"  # for a write that has failed

    def __init__(self, path: str, location: str | None = None) -> None:
        self.path = local_path("output_dir", path).absolute()
        self.location = location or str(self.path)
        self._on_ranks: OnRanks = alone
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.samples = Log(self.path / "samples.jsonl", is_sample)
        self.eval_samples = Log(self.path / "eval_samples.jsonl", is_sample)
        self.bad_rows = Log(self.path / "bad_rows.jsonl", is_bad_row)
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.best = self.path / "best"
        self.ended = self.path / ".ended"  # has the step at which a callback ended the run
        self.report = self.path / "report.html"
        self._identity_file = self.path / IDENTITY_FILE  # apart from config.yaml, which people edit and run again
        self.step_logs = (self.metrics, self.samples, self.eval_samples)
        self.logs = (*self.step_logs, self.bad_rows)

    def shown(self, path: Path) -> str:
        """A path in the folder, as the user knows it."""
        return f"{self.location}/{path.relative_to(self.path)}"

    def share_work(self, on_ranks: OnRanks) -> None:
        """From now on, an engine's ranks share the work on checkpoints."""
        self._on_ranks = on_ranks

    def sync(self, is_needed: bool = True) -> None:
        """Brings the logs and models on an object store up to date. Unless that `is_needed`, a failure only warns."""

    def sync_if_due(self) -> None:
        """Does so now and then, for those who watch the run."""

    def continuing(self, config: Config) -> Config:
        """`config`, pinned to the commits that the job here started from. The settings of another job are refused."""
        if not (earlier := self.earlier_job()):
            return config
        self._refuse(earlier.changed_settings(config))
        return earlier.pin_revisions(config)

    @contextmanager
    def claim(self, job: Identity, steps: int) -> Iterator[int]:
        """Holds the folder for `job`. Yields the step of the checkpoint to resume from, with the logs cut to it."""
        with self._locked():
            self._edited = self._require_same(earlier, job) if (earlier := self.earlier_job()) else {}
            done = self.newest_whole()
            if done > steps:
                raise InputError(
                    f"{self.location} is at step {done} already. train.steps cannot be lowered to {steps}."
                )
            if self.final.exists() and not done:
                raise InputError(
                    f"{self.location} holds a finished run, but no checkpoint to resume from. Its model, "
                    f"{self.shown(self.final)}, can be the model.path of a new run. To start anew, change output_dir "
                    "or set overwrite=true."
                )

            for path in (path for pattern in SCRATCH + OLD_SCRATCH for path in self.path.glob(pattern)):
                shutil.rmtree(path, ignore_errors=True)
            with self._writing():
                self._keep_what_no_checkpoint_holds(done)
                self.describe(replace(job, fingerprints=job.fingerprints | self._edited), into=self.path)
                self._cut_logs(done)
            self._listed = {(row["file"], row["row"]) for row in self.bad_rows.read()}
            yield done

    def take_edits(self, job: Identity, goes_on: bool) -> None:
        """Warns of each edited function. A finished run keeps the record of the code that trained it."""
        is_finished = self.final.exists() and not goes_on
        outcome = "The run goes on with it; to start anew, change output_dir."
        if is_finished:
            outcome = "The run had finished, so nothing is trained with it. Change output_dir, or set overwrite=true."
        for key in self._edited:
            log.warning(f"the code of {key} has changed. {outcome}")
        if self._edited and not is_finished:
            with self._writing():
                self.describe(job, into=self.path)

    def describe(self, job: Identity, into: Path) -> None:
        """Writes run.json and config.yaml, into this folder or one that will take its place."""
        config = self._portable(job.config)
        write_json(into / IDENTITY_FILE, {"format": FORMAT, **replace(job, config=config).record()})
        write_text(into / CONFIG_FILE, config_to_yaml(config))

    def record_bad_rows(self, rows: Iterable[Row]) -> int:
        """Lists each row in bad_rows.jsonl once, however often it is met. Returns how many are new."""
        new = {(row.file, row.number): row.problem for row in rows if (row.file, row.number) not in self._listed}
        with self._writing():
            self.bad_rows.append({"file": file, "row": row, "reason": reason} for (file, row), reason in new.items())
        self._listed |= new.keys()
        return len(new)

    def overwriting(self, config: Config) -> Config:
        """`config` as the run records it, so that its config.yaml resumes it."""
        config = config.model_copy(update={"overwrite": False})
        with suppress(InputError):
            return config if self.final.exists() else self.continuing(config)
        return config

    def holds_unfinished(self, job: Identity) -> bool:
        """Whether this very job was cut short here. A scheduler that starts it again does not mean to overwrite it."""
        with suppress_refusals():
            earlier = self.job()
            old, new = (flat_settings(self._portable(one.config)) for one in (earlier, job))
            may_be_edited = any(fingerprint.startswith(INCOMPLETE) for fingerprint in job.fingerprints.values())
            if earlier.fingerprints == job.fingerprints and old == new and not may_be_edited:
                return not self.final.exists() and self.newest_whole() > 0
        return False

    def move_aside(self, config: Config) -> None:
        """Renames the folder to `<name>.old-N`, for `overwrite`. Nothing is deleted."""
        if not self.path.is_dir() or not any(self.path.iterdir()):
            return
        given = (value for key, value in leaves("", flat_settings(config)) if key != ".output_dir")
        for path in (Path.cwd(), *(Path(text) for text in given if isinstance(text, str) and text.startswith("/"))):
            if path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(f"overwrite would move {self.path}, and {path} is in use there. Change output_dir.")
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in count(1))
        with self._locked(), self._writing():
            moved = self.path.rename(next(filterfalse(Path.exists, names)))
        log.info(f"What was in {self.path} is now in {moved}.")

    def record_step(self, metrics: Metrics, samples: list[Record], awaits_evaluation: bool = False) -> None:
        """Logs a step. The line of one that awaits an evaluation is added with that, or by `forgo_evaluation`."""
        with self._writing():
            self.samples.append({"step": metrics["step"], **self._logged(row)} for row in samples)
            if awaits_evaluation:
                self.metrics.hold(metrics)
            else:
                self.metrics.append([metrics])

    def is_evaluated(self, step: int) -> bool:
        return any(row["step"] == step and any(name.startswith("eval/") for name in row) for row in self.metrics.read())

    def record_evaluation(self, step: int, metrics: Metrics, samples: list[Record]) -> None:
        """Logs an evaluation. Its metrics go on the step's line, and last, since they vouch for its samples."""
        shown = COMPLETIONS_SHOWN * (1 + samples[-1].get("sample", 0))  # as many prompts, with all their samples
        with self._writing():
            self.eval_samples.append(self._logged(x, is_shown=row < shown) for row, x in enumerate(samples))
            flush_to_disk(self.eval_samples.path)
            self.metrics.add_evaluation(step, metrics)

    def forgo_evaluation(self) -> None:
        with self._writing():
            self.metrics.release()

    def saved_steps(self) -> list[int]:
        folders = (path for path in self.checkpoints.glob("*") if path.name.isdecimal())
        return sorted(int(path.name) for path in folders if not (path / UNFINISHED).exists())  # in a copy of a store's

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.checkpoints / str(step))

    def damaged_file(self, step: int) -> Path | None:
        checkpoint = self.checkpoint(step)
        task = partial(checksum_share, checkpoint.folder)
        return checkpoint.damaged_file(lambda expected: self._on_ranks(partial(task, list(expected))).result())

    def restore(self, step: int, engine: Engine) -> AlgorithmState:
        return self.checkpoint(step).restore(engine)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """Yields a scratch folder, which becomes the checkpoint of `step` once the block ends without an error."""
        for file in self.step_logs:  # first, so that no power cut leaves a checkpoint ahead of them
            flush_to_disk(file.path)
        with whole_folder(self.checkpoint(step).folder) as scratch:
            yield scratch

    def save_shards(self, step: int, scratch: Path, engine: Engine) -> tuple[Future[None], Future[list[Checksums]]]:
        """Has each rank write its shards in the background, and then checksum them."""
        return engine.save(scratch), engine.on_ranks(partial(checksum_own_shards, scratch))

    def remove_checkpoint(self, step: int) -> None:
        """Renames it first, so that a kill cannot leave half of it under its name."""
        shutil.rmtree(self.checkpoint(step).folder.rename(self.checkpoints / f".{step}.removed"), ignore_errors=True)

    @contextmanager
    def scratch_run(self, name: str) -> Iterator["RunFolder"]:
        """Yields a run folder within this one, which is gone after the block. `name` is one of SCRATCH."""
        (scratch := RunFolder(str(self.path / name))).path.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch.path, ignore_errors=True)

    def newest_whole(self) -> int:
        """The step to resume from, or 0 for a run that has saved nothing."""
        for step in reversed(self.saved_steps()):
            if not (damaged := self.damaged_file(step)):
                return step
            log.warning(f"checkpoint {step} is passed over, because {self.shown(damaged)} is missing or damaged.")
        if self.saved_steps():
            place = self.shown(self.checkpoints)
            raise InputError(f"No checkpoint in {place} is whole. Restore one, or change output_dir.")
        return 0

    def export(self, step: int, base: ModelFiles) -> None:
        """Writes final/ from the checkpoint of `step`, unless it holds that step already and is whole."""
        with self._writing():
            if self.final.exists() and exported_step(self.final) in (step, None):
                with TemporaryDirectory(".fresh", ".", self.path) as fresh:
                    self.write_model(step, base, Path(fresh))
                    if not (damaged := damaged_file(self.final, Path(fresh))):
                        return
                kept = self.final.rename(self.new_earlier_folder() / self.final.name)
                log.warning(
                    f"{self.shown(damaged)} is missing or damaged, so final/ is written anew. "
                    f"The old one is now {self.shown(kept)}."
                )
            with whole_folder(self.final) as folder:
                self.write_model(step, base, folder)

    def job(self) -> Identity:
        """The job that run.json records, or where that is missing or damaged, the newest whole checkpoint."""
        record: Record = {}
        with suppress(InputError):
            record = read_json_object(self._identity_file)
        require_known_format(self._identity_file, record.get("format"), FORMAT)
        with suppress(ValidationError):
            return Identity.from_record(record)
        for step in reversed(self.saved_steps()):
            if not self.damaged_file(step):
                return self.checkpoint(step).job
        raise InputError(f"{self.shown(self._identity_file)} is missing or damaged. Restore it, or change output_dir.")

    @property
    def holds_run(self) -> bool:
        return self._identity_file.is_file() or any(self.checkpoints.glob(f"*/{MANIFEST}"))

    def write_model(self, step: int, base: ModelFiles, folder: Path) -> None:
        checkpoint = self.checkpoint(step)
        checkpoint.policy().write(folder, base)
        prefer_tokenizer(checkpoint.description, folder)

    def _keep_what_no_checkpoint_holds(self, done: int) -> None:
        """Before a run goes back to step `done`, it sets aside a later model, or logs that it would wipe out."""
        exported, logged = exported_step(self.final) or 0, max((row["step"] for row in self.metrics.read()), default=0)
        logged = max(logged, exported_step(self.best) or 0)
        if exported > done or (logged and not done):
            earlier = self.new_earlier_folder()
            copy_files(self.path, earlier, (file.path.name for file in self.logs))
            if exported:
                self.final.rename(earlier / self.final.name)
            if has_best := (exported_step(self.best) or 0) > done:
                self.best.rename(earlier / self.best.name)
            models = "final/ and " * bool(exported) + "best/ and " * has_best
            log.warning(
                f"the run had reached step {exported or logged}, but has no whole checkpoint of it, and goes on from "
                f"step {done + 1}. Its {models}logs so far are kept in {self.shown(earlier)}."
            )

    def new_earlier_folder(self) -> Path:
        folder = next(filterfalse(Path.exists, (self.path / f"earlier-{number}" for number in count(1))))
        folder.mkdir()
        return folder

    def _cut_logs(self, done: int) -> None:
        self.metrics.cut(done)
        evaluated = done if self.is_evaluated(done) else done - 1  # or a kill may have left half of its samples
        self.samples.keep(lambda sample: sample["step"] <= done)
        self.eval_samples.keep(lambda sample: sample["step"] <= evaluated)
        self.bad_rows.keep(lambda _: done > 0)
        if missing := done - sum(1 for _ in self.metrics.read()):
            log.warning(f"{self.shown(self.metrics.path)} lacks {missing} of the {done} steps so far. The run goes on.")

    def _logged(self, sample: Record, is_shown: bool = True) -> Record:
        """A sample as it is logged: its images become the paths of thumbnails, which are written here."""
        files = [(f"{THUMBNAILS}/{image.digest[:16]}.jpg", image) for image in sample.get(THUMBNAILS, ()) if is_shown]
        for name, image in files:
            if not (self.path / name).exists():
                self._write_thumbnail(image, self.path / name)
        logged = {key: value for key, value in sample.items() if key != THUMBNAILS}
        for side in ("best", "worst"):
            if messages := sample.get(side, {}).get("messages"):
                logged[side] = self._logged(sample[side]) | {"messages": list(map(shortened_message, messages))}
        return logged | {THUMBNAILS: [name for name, _ in files]} if files else logged

    def _write_thumbnail(self, image: ImageFile, path: Path) -> None:
        try:
            (small := image.open()).thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        except InputError as error:  # the step has used it already, and must not be lost for a picture in the report
            log.warning(f"{error}, so it gets no thumbnail.")
            return
        path.parent.mkdir(exist_ok=True)
        small.save(path.with_name(".partial"), "JPEG")
        path.with_name(".partial").rename(path)

    def _locked(self) -> AbstractContextManager[object]:
        """Takes the folder's lock, which is released when the result's block ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another job is running in {self.path}. Wait, or change output_dir.") from None
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None

    def _writing(self) -> AbstractContextManager[None]:
        advice = "Make room there. The same command then resumes"
        return as_input_error(f"Cannot write to {self.path}", OSError, SafetensorError, advice=advice)

    def earlier_job(self) -> Identity | None:
        """The job that the folder holds, if any. One that never finished a step has left nothing to protect."""
        if not self.holds_run:
            logs = [file.path for file in self.logs]
            for path in (self.path / CONFIG_FILE, self.checkpoints, self.final, self.best, self.report, *logs):
                if path.exists():
                    raise InputError(f"{self.location} is not a run folder, and holds {path.name}. Change output_dir.")
            return None
        job = self.job()
        return job if self.saved_steps() or self.final.exists() or any(self.metrics.read()) else None

    def _require_same(self, earlier: Identity, job: Identity) -> dict[str, str]:
        """Refuses another job. A function may have needed mending: returns the old fingerprint of each edited one."""
        old, new = earlier.fingerprints, job.fingerprints
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        code = [key for key in changed if is_among(key, FUNCTIONS)]
        contents = [f"the content of {key} differs" for key in changed if key not in code]
        self._refuse(earlier.changed_settings(job.config) + contents)
        self._refuse(_changed_network(earlier, job))
        return {key: old.get(key, "") for key in code}

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            listed = "".join(f"\n  {difference}" for difference in differences)
            raise InputError(f"{self.location} holds another job. Undo these changes, or change output_dir:{listed}")

    def _portable(self, config: Config) -> Config:
        """`config` as it serves from any working folder, and without this process's place in a cluster."""
        cluster = ClusterConfig(timeout=config.cluster.timeout)
        return config.model_copy(update={"cluster": cluster, "output_dir": self.location})


def _changed_network(earlier: Identity, job: Identity) -> list[str]:
    """How the networks of two jobs differ, which their settings and their fingerprints may not show."""
    if earlier.is_untied != job.is_untied:
        return ["the head was untied, and is now tied" if earlier.is_untied else "the head was tied, and is now untied"]
    old, new = earlier.shapes, job.shapes
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    lines = [f"the trained tensor {x} was {old.get(x, 'absent')}, and is now {new.get(x, 'absent')}" for x in changed]
    return lines[:1] + [f"{len(lines) - 1} more of the trained tensors differ"] * (len(lines) > 1)
