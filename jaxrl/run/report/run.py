"""What the report reads from one run folder."""

import base64
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from jaxrl.config.loading import config_to_yaml
from jaxrl.errors import InputError
from jaxrl.formats.files import Record
from jaxrl.run.eval_history import EvalHistory
from jaxrl.run.figures import HEADLINES, has_error, mean_and_error, metrics_of
from jaxrl.run.final import exported_step
from jaxrl.run.folder import COMPLETIONS_SHOWN, IDENTITY_FILE, THUMBNAILS, RunFolder
from jaxrl.run.health import Finding, HealthChecks
from jaxrl.run.identity import flat_settings
from jaxrl.run.report.completions import LabelledCompletion, before_and_after, best_and_worst
from jaxrl.run.summary import first_samples, paired_with_last, whole_evaluations

PHASES = ("rollout", "rewards", "forward", "update", "evaluation", "tools", "weights")
FAILURES = "reward_failures/"  # before a reward's name


class Results(NamedTuple):
    """The table of a run's main figures."""

    columns: list[str]
    rows: dict[str, list[str]]  # by metric


class Run:
    """What the page shows of one run folder."""

    def __init__(self, path: Path, name: str) -> None:
        self.folder, self.name = RunFolder(str(path)), name
        if not self.folder.holds_run:
            raise InputError(f"{path} is not a run folder: it has no {IDENTITY_FILE}.")
        self.config, self.rows = self.folder.job().config, list(self.folder.metrics.read())
        self.settings, self.yaml = flat_settings(self.config), config_to_yaml(self.config)
        self.evaluations = whole_evaluations(self.folder.eval_samples.read())
        self.held_out = _ends(record for one in paired_with_last(self.evaluations) for record in one.records)
        self.last_step = self.rows[-1]["step"] if self.rows else 0

    @property
    def findings(self) -> list[Finding]:
        """What the user should know, with the faults that still hold first."""
        checks = HealthChecks(self.config)
        for row in self.rows:
            checks.observe(row)
        if self.folder.final.exists():
            checks.conclude()
        found = [
            *checks.findings,
            *self._skipped_updates(),
            *self._reward_failures(),
            *self._changes(),
            *self._early_ending(),
        ]
        return sorted(found, key=lambda finding: (not finding.is_fault or bool(finding.ended), finding.step))

    @property
    def headline(self) -> str:
        """The held-out figure, before and after."""
        names = (self.config.eval.metric, *HEADLINES)
        name = next((name for name in names if self.held_out and name in self.held_out[0][0]), None)
        return f"{name} " + " → ".join(_figure(records, name) for records in self.held_out) if name else ""

    @property
    def results(self) -> Results:
        """Each reward and each other score, in the first and the latest step and in the evaluations that matter."""
        best = exported_step(self.folder.best)
        comparable = paired_with_last(self.evaluations)
        evaluations = [one for one in comparable if one.step in (comparable[0].step, best, comparable[-1].step)]
        steps = self.rows[:1] + self.rows[1:][-1:]
        lines = (*(one.records[0] for one in evaluations), *steps)
        names = dict.fromkeys(name for line in lines for name in line if self._is_result(name))
        rows = {
            name: [_figure(one.records, name) if name in one.records[0] else "" for one in evaluations]
            + [f"{row[name]:.3f}" if row.get(name) is not None else "" for row in steps]
            for name in sorted(names, key=lambda name: not name.startswith("reward"))
        }
        titles = {one.step: f"step {one.step}" if one.step else "before" for one in evaluations}
        columns = [f"Held out, {x} (best/)" if step == best else f"Held out, {x}" for step, x in titles.items()]
        return Results(columns + [f"Training, step {row['step']}" for row in steps], rows)

    @property
    def seconds(self) -> dict[str, float]:
        spent = {name: sum(row.get(f"seconds/{name}") or 0 for row in self.rows) for name in PHASES}
        other = sum(row["seconds"] or 0 for row in self.rows) + spent["evaluation"] - sum(spent.values())
        return spent | {"other": max(other, 0)}

    @property
    def extremes(self) -> list[list[LabelledCompletion]]:
        return best_and_worst(self.folder.samples.read(), self.last_step)

    @property
    def completions(self) -> list[list[LabelledCompletion]]:
        """Each prompt's first and latest completions. With no held-out rows, the prompts differ."""
        if self.held_out and self.config.algorithm.is_online:
            by_prompt = zip(*map(first_samples, self.held_out), strict=False)
            return list(map(before_and_after, islice(by_prompt, COMPLETIONS_SHOWN)))
        return [before_and_after([sample]) for samples in _ends(self.folder.samples.read()) for sample in samples]

    def images(self, sample: Record) -> Iterator[str]:
        return filter(None, map(self.image, dict.fromkeys(sample.get(THUMBNAILS, ()))))

    def image(self, name: str) -> str | None:
        """A thumbnail in base64, if the run folder has it."""
        if re.fullmatch(rf"{THUMBNAILS}/\w+\.jpg", name) and (self.folder.path / name).is_file():
            return base64.b64encode((self.folder.path / name).read_bytes()).decode()
        return None

    def points(self, x: str, y: str) -> list[tuple[float, float]]:
        points = [(row[x], row[y]) for row in (self._before_training, *self.rows) if x in row and y in row]
        # GRPO's policy loss is zero but for rounding, which would fill its chart.
        return [(at, round(value, 6) if value and y == "policy_loss" else value) for at, value in points]

    @cached_property
    def _before_training(self) -> Record:
        """The line that metrics.jsonl would have for step 0."""
        return {"step": 0} | (
            metrics_of(self.evaluations[0].records) if self.evaluations and not self.evaluations[0].step else {}
        )

    def _is_result(self, name: str) -> bool:
        if name == "loss":  # that of a run that samples says nothing of how good its policy is
            return not self.config.algorithm.is_online
        return has_error(name) and not name.startswith(("reward_std", FAILURES))

    def _skipped_updates(self) -> Iterator[Finding]:
        if skipped := [row["step"] for row in self.rows if row.get("skipped_updates")]:
            text = f"In {len(skipped)} of the steps a loss or gradient was not finite. Lower train.learning_rate."
            yield Finding(skipped[0], text)

    def _reward_failures(self) -> Iterator[Finding]:
        counts, first = Counter[str](), dict[str, int]()
        for row in self.rows:
            for key in (key for key in row if key.removeprefix("eval/").startswith(FAILURES) and row[key]):
                counts[key] += int(row[key])
                first.setdefault(key, row["step"])
        for key, count in counts.items():
            kind = "held-out completion" if key.startswith("eval/") else "completion"
            failed = f"{count:,} {kind}s" if count > 1 else f"1 {kind}"
            text = f"The reward {key.partition(FAILURES)[2]} timed out or failed on {failed}, which got no score."
            yield Finding(first[key], text)

    def _changes(self) -> Iterator[Finding]:
        consequence = "figures from here on cannot be compared with the earlier ones."
        for old, new in pairwise(self.evaluations):
            if old.changed_set != new.changed_set:
                yield Finding(new.step, f"The held-out set has changed, so its {consequence}")
            if old.settings != new.settings:
                yield Finding(new.step, f"A reward or the eval settings changed, so the {consequence}")

    def _early_ending(self) -> Iterator[Finding]:
        if exported_step(self.folder.final) != self.last_step or self.last_step == self.config.train.steps:
            return
        if self.folder.ended.exists():
            yield Finding(self.last_step, "A callback ended the run here.", is_fault=False)
        elif patience := self.config.eval.patience:
            history = EvalHistory.read(self.folder, self.config, any("reward" in row for row in self.rows))
            if history.without_gain >= patience:
                text = f"The run ended here, with no gain in {history.name} within eval.patience ({patience})."
                yield Finding(self.last_step, text, is_fault=False)


def _figure(records: list[Record], name: str) -> str:
    mean, error = mean_and_error(records, name)
    if math.isnan(mean):
        return "none"
    return f"{mean:.3f} ± {error:.3f}" if math.isfinite(error) else f"{mean:.3f}"


def _ends(records: Iterable[Record]) -> list[list[Record]]:
    """The records of the first step, and those of the last."""
    steps = (list(step) for _, step in groupby(records, lambda record: record["step"]))
    return [*islice(steps, 1), *deque(steps, maxlen=1)]
