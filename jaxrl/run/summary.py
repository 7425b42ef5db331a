"""What a run prints at its end: the held-out figures and a few completions, before and after."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jaxrl.formats.files import Record
from jaxrl.run.figures import HEADLINES, LOSSES, mean_and_error, paired_changes, shown_fields

PAIRED = (*HEADLINES, "completion")
CHANGED_SET = "changed_set"  # in a record, a digest of the held-out rows if they are not those of the start
SETTINGS = "settings"  # in a record, the job's `Identity.eval_settings`
COMPLETIONS_SHOWN = 4
SHOWN_CHARACTERS = 300
Conditions = tuple[str | None, str | None]  # two evaluations can be compared if theirs are the same


class Evaluation(NamedTuple):
    step: int
    changed_set: str | None  # two evaluations are of the same rows if this is the same
    settings: str | None
    records: list[Record]

    @property
    def conditions(self) -> Conditions:
        return self.changed_set, self.settings


def conditions_of(record: Record) -> Conditions:
    return record.get(CHANGED_SET), record.get(SETTINGS)


def whole_evaluations(eval_samples: Iterable[Record]) -> list[Evaluation]:
    """The logged evaluations. One that lacks a row or a figure has lost it to a damaged line, and is left out."""
    found, most_rows = [], dict[Conditions, int]()
    for step, group in groupby(eval_samples, lambda record: record["step"]):
        records = list(group)
        kinds = [(conditions_of(record), [name for name in PAIRED if name in record]) for record in records]
        conditions = kinds[0][0]
        if all(isinstance(x, str | None) for x in conditions) and all(kind == kinds[0] for kind in kinds):
            found.append(Evaluation(step, *conditions, records))
            most_rows[conditions] = max(most_rows.get(conditions, 0), len(records))
    return [evaluation for evaluation in found if len(evaluation.records) == most_rows[evaluation.conditions]]


def paired_with_last(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The evaluations that are like the last, from the one before training. Without that, the last is alone."""
    same = [evaluation for evaluation in evaluations if evaluation.conditions == evaluations[-1].conditions]
    return same if same and same[0].step == 0 else same[-1:]


def summarise(eval_samples: Iterable[Record]) -> str:
    evaluations = paired_with_last(logged := whole_evaluations(eval_samples))
    if not evaluations or evaluations[-1].step == 0:
        return ""
    by_step = {
        step: [{name: np.nan if value is None else value for name, value in record.items()} for record in records]
        for step, *_, records in evaluations
    }
    step, changed_set, settings, _ = evaluations[-1]
    last, is_paired = by_step[step], len(by_step) > 1
    shown = {"before": by_step[0], "after": last} if is_paired else {"after": last}
    lines = _completions(shown) if "completion" in last[0] else []
    for field in shown_fields(name for name in last[0] if name in by_step[min(by_step)][0]):
        lines += ["", f"Held-out {field} on {len(first_samples(last))} rows (mean and standard error)"]
        lines += [_figure(label, records, field) for label, records in shown.items()]
        lines += _progress(by_step, field) if is_paired else []
    if changed_set and not is_paired:
        lines.append("The held-out set has changed, so there is no figure of these rows from before training.")
    elif settings != logged[0].settings:
        lines.append("A reward or the eval settings changed, so there is no such figure from before training.")
    return "\n".join(lines) + "\n"


def first_samples(records: Iterable[Record]) -> list[Record]:
    """A record for each prompt."""
    return [record for record in records if not record.get("sample")]


def _completions(shown: dict[str, list[Record]]) -> list[str]:
    """The first rows whose completion has changed, for better or worse, and then the others."""
    lines, shown = [], {label: first_samples(records) for label, records in shown.items()}
    is_same = [len({record["completion"] for record in row}) == 1 for row in zip(*shown.values(), strict=True)]
    for row in sorted(range(len(is_same)), key=is_same.__getitem__)[:COMPLETIONS_SHOWN]:
        record = shown["after"][row]
        prompt = record["prompt"] if isinstance(record["prompt"], str) else str(record["prompt"][-1].get("content"))
        lines += ["", _quote("", prompt)]
        for label, records in shown.items():
            reward = f" {records[row]['reward']:5.2f}" if "reward" in records[row] else ""
            lines.append(_quote(f"  {label:6}{reward}  ", records[row]["completion"]))
    return lines


def _figure(label: str, records: list[Record], field: str) -> str:
    mean, error = mean_and_error(records, field)
    if not np.isfinite(mean):
        return f"  {label:6} no row has a figure"
    scored = sum(np.isfinite(record.get(field, np.nan)) for record in records)
    share = f"  over the {scored} of {len(records)} completions with a score" if scored < len(records) else ""
    return f"  {label:6} {mean:7.3f} +/- {error:.3f}{share}"


def _progress(by_step: dict[int, list[Record]], field: str) -> list[str]:
    """The paired change from the first evaluation to the last, and the best one between them."""
    first, last = min(by_step), max(by_step)
    sign, change, superlative = (-1, "change", "lowest") if field in LOSSES else (1, "gain", "highest")
    lines = [_figure(change, paired_changes(by_step[first], by_step[last], field), field)]
    means = {step: mean_and_error(records, field)[0] for step, records in by_step.items()}
    best = max(means, key=lambda step: sign * means[step])
    if best != first and not math.isclose(means[best], means[last]):
        lines.append(f"  It was {superlative} at step {best}: {means[best]:.3f}")
    return lines


def _quote(label: str, text: str) -> str:
    """`text` wrapped beside its label, without the escape codes that a model can write."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    plain = " ".join(plain.split()) or "(empty)"
    cut = plain if len(plain) <= SHOWN_CHARACTERS else plain[:SHOWN_CHARACTERS] + " [...]"
    return textwrap.fill(cut, 100, initial_indent=label, subsequent_indent=" " * len(label))
