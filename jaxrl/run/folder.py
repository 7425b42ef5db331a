"""The run folder. It belongs to one job, and to one process at a time."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, count, filterfalse
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from jaxrl.config import ClusterConfig, Config
from jaxrl.config.loading import config_to_yaml
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Metrics
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import (
    Log,
    Record,
    read_json_if_present,
    read_json_object,
    whole_folder,
    write_json,
    write_text,
)
from jaxrl.formats.huggingface import STAMP_FILE, prefer_tokenizer
from jaxrl.models.model import ModelFiles
from jaxrl.run.checkpoints import Checkpoint, require_known_format
from jaxrl.run.identity import Identity, flat_settings

FORMAT = 1
# The scratch folders that a killed run leaves behind.
SCRATCH = ("checkpoints/.*.partial", "checkpoints/.*.replaced", "checkpoints/.*.removed", ".dry-run")
OLD_SCRATCH = ("checkpoints/.converted", ".rehearsal")  # as the first release named two of them
IDENTITY_FILE, CONFIG_FILE = "run.json", "config.yaml"
THUMBNAILS, THUMBNAIL_SIDE = "thumbnails", 256
SAMPLES_LOGGED = 4  # of each step
COMPLETIONS_SHOWN = 8  # of an evaluation, in the report


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.metrics = Log(self.path / "metrics.jsonl")
        self.samples = Log(self.path / "samples.jsonl")
        self.eval_samples = Log(self.path / "eval_samples.jsonl")
        self.bad_rows = Log(self.path / "bad_rows.jsonl")
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.report = self.path / "report.html"
        self._identity_file = self.path / IDENTITY_FILE  # apart from config.yaml, which people edit and run again
        self.step_logs = (self.metrics, self.samples, self.eval_samples)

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
            if earlier := self.earlier_job():
                self._require_same(earlier, job)
            done = self.newest_whole()
            if done > steps:
                raise InputError(f"{self.path} is at step {done} already. train.steps cannot be lowered to {steps}.")

            for path in (path for pattern in SCRATCH + OLD_SCRATCH for path in self.path.glob(pattern)):
                shutil.rmtree(path, ignore_errors=True)
            with self._writing():
                write_json(self._identity_file, {"format": FORMAT, **job.record()})
                write_text(self.path / CONFIG_FILE, config_to_yaml(_portable(job.config)))
                for file in self.step_logs:
                    file.replace(record for record in file.read() if done and record["step"] <= done)
                self.bad_rows.replace(list(self.bad_rows.read()) if done else ())
            self._listed = {(row["file"], row["row"]) for row in self.bad_rows.read()}
            yield done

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
        with suppress(InputError):
            earlier = self.job()
            if earlier.fingerprints == job.fingerprints and _portable(earlier.config) == _portable(job.config):
                return not self.final.exists() and self.newest_whole() > 0
        return False

    def move_aside(self, config: Config) -> None:
        """Renames the folder to `<name>.old-N`, for `overwrite`. Nothing is deleted."""
        if not self.path.is_dir() or not any(self.path.iterdir()):
            return
        given = (value for key, value in flat_settings(config).items() if key != "output_dir")
        for path in (Path.cwd(), *(Path(text) for text in given if isinstance(text, str) and text.startswith("/"))):
            if path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(f"overwrite would move {self.path}, and {path} is in use there. Change output_dir.")
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in count(1))
        with self._locked(), self._writing():
            moved = self.path.rename(next(filterfalse(Path.exists, names)))
        log.info(f"What was in {self.path} is now in {moved}.")

    def record_step(self, metrics: Metrics, samples: list[Record]) -> None:
        with self._writing():
            self.samples.append({"step": metrics["step"], **self._logged(row)} for row in samples[:SAMPLES_LOGGED])
            self.metrics.append([metrics])

    def is_evaluated(self, step: int) -> bool:
        return any(row["step"] == step and any(name.startswith("eval/") for name in row) for row in self.metrics.read())

    def record_evaluation(self, step: int, metrics: Metrics, samples: list[Record]) -> None:
        """Logs an evaluation, with its metrics on the step's line. After a kill, a second try does no harm."""
        with self._writing():
            samples = [self._logged(sample, is_shown=row < COMPLETIONS_SHOWN) for row, sample in enumerate(samples)]
            self.eval_samples.replace(chain((row for row in self.eval_samples.read() if row["step"] < step), samples))
            self.metrics.replace(row | metrics if row["step"] == step else row for row in self.metrics.read())

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.checkpoints / str(step))

    def newest_whole(self) -> int:
        """The step to resume from, or 0 for a run that has saved nothing."""
        for step in reversed(self.saved_steps()):
            if not (damaged := self.checkpoint(step).damaged_file()):
                return step
            log.warning(f"checkpoint {step} is passed over, because {damaged} is missing or damaged.")
        if self.saved_steps():
            raise InputError(f"No checkpoint in {self.checkpoints} is whole. Restore one, or change output_dir.")
        return 0

    def export(self, step: int, base: ModelFiles) -> None:
        """Writes final/ from the checkpoint of `step`, unless it holds that step already."""
        if read_json_if_present(self.final / STAMP_FILE).get("step") != step:
            with self._writing(), whole_folder(self.final) as folder:
                checkpoint = self.checkpoint(step)
                checkpoint.policy().write(folder, base)
                prefer_tokenizer(checkpoint.description, folder)

    def job(self) -> Identity:
        record = read_json_object(self._identity_file)
        require_known_format(self._identity_file, record.get("format"), FORMAT)
        return Identity.from_record(record)

    def _logged(self, sample: Record, is_shown: bool = True) -> Record:
        """A sample as it is logged: its images become the paths of thumbnails, which are written here."""
        files = {f"{THUMBNAILS}/{image.digest[:16]}.jpg": image for image in sample.get(THUMBNAILS, ()) if is_shown}
        for name, image in files.items():
            if not (self.path / name).exists():
                (self.path / THUMBNAILS).mkdir(exist_ok=True)
                (small := image.open()).thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                small.save(self.path / THUMBNAILS / ".partial", "JPEG")
                (self.path / THUMBNAILS / ".partial").rename(self.path / name)
        logged = {key: value for key, value in sample.items() if key != THUMBNAILS}
        return logged | {THUMBNAILS: list(files)} if files else logged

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
        if not self._identity_file.is_file():
            logs = [file.path for file in (*self.step_logs, self.bad_rows)]
            for path in (self.path / CONFIG_FILE, self.checkpoints, self.final, self.report, *logs):
                if path.exists():
                    raise InputError(f"{self.path} is not a run folder, and holds {path.name}. Change output_dir.")
            return None
        job = self.job()
        return job if self.saved_steps() or self.final.exists() or any(self.metrics.read()) else None

    def _require_same(self, earlier: Identity, job: Identity) -> None:
        old, new = earlier.fingerprints, job.fingerprints
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        code = [key for key in changed if key.endswith(".function")]
        contents = [f"the content of {key} differs" for key in changed if key not in code]
        self._refuse(earlier.changed_settings(job.config) + contents)
        for key in code:
            log.warning(f"the code of {key} has changed. The run goes on with it; to start anew, change output_dir.")

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            listed = "".join(f"\n  {difference}" for difference in differences)
            raise InputError(f"{self.path} holds another job. Undo these changes, or change output_dir:{listed}")


def _portable(config: Config) -> Config:
    """`config` without this process's place in a cluster, which differs on each host and at each start."""
    return config.model_copy(update={"cluster": ClusterConfig(timeout=config.cluster.timeout)})
