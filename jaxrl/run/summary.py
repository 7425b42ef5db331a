"""What a run prints at its end: the held-out figures and a few completions, before and after."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from jaxrl.formats.files import Record

HEADLINES = ("reward", "loss", "accuracy")
PAIRED = (*HEADLINES, "completion")
COMPLETIONS_SHOWN = 4
SHOWN_CHARACTERS = 300


def mean_and_error(records: Sequence[Record], field: str) -> tuple[float, float]:
    """The mean by each record's `weight`, and its standard error over records. A missing reward is left out."""
    if field == "reward":
        records = [record for record in records if record[field] is not None and not np.isnan(record[field])]
    if not records:
        return float("nan"), float("nan")
    values, weights = np.array([(record.get(field), record.get("weight", 1)) for record in records], float).T
    mean, count = np.average(values, weights=weights), len(records)
    spread = np.sum((weights * (values - mean)) ** 2) / weights.sum() ** 2
    return float(mean), float(np.sqrt(spread * count / (count - 1))) if count > 1 else float("nan")


def whole_evaluations(eval_samples: Iterable[Record]) -> Iterator[Record]:
    """The records of the evaluations that can be paired row by row with the one before training.

    One that lacks a row or a figure has lost it to a damaged line.
    """
    first: list[set[str]] = []
    for step, group in groupby(eval_samples, lambda record: record["step"]):
        records = list(group)
        fields = [{name for name in record if name in PAIRED} for record in records]
        if not first and step == 0 and all(names == fields[0] for names in fields):
            first = fields
        if fields == first:
            yield from records


def summarise(eval_samples: Iterable[Record]) -> str:
    by_step: dict[int, list[Record]] = defaultdict(list)
    for record in whole_evaluations(eval_samples):
        by_step[record["step"]].append({name: np.nan if value is None else value for name, value in record.items()})
    last = by_step[max(by_step)] if by_step else []
    by_step = {step: rows for step, rows in by_step.items() if len(rows) == len(last)}  # the set may have been changed
    if len(by_step) < 2:
        return ""
    first = by_step[min(by_step)]
    lines = _completions(first, by_step[max(by_step)]) if "completion" in first[0] else []
    for field in filter(first[0].__contains__, HEADLINES):
        lines += _figures(by_step, field)
    return "\n".join(lines) + "\n"


def _completions(first: list[Record], last: list[Record]) -> list[str]:
    lines = []
    for before, after in list(zip(first, last, strict=True))[:COMPLETIONS_SHOWN]:
        prompt = before["prompt"] if isinstance(before["prompt"], str) else str(before["prompt"][-1].get("content"))
        lines += ["", _quote("", prompt)]
        lines += [_quote(f"  before {before['reward']:5.2f}  ", before["completion"])]
        lines += [_quote(f"  after  {after['reward']:5.2f}  ", after["completion"])]
    return lines


def _figures(by_step: dict[int, list[Record]], field: str) -> list[str]:
    first, last = min(by_step), max(by_step)
    changes = [new | {field: new[field] - old[field]} for old, new in zip(by_step[first], by_step[last], strict=True)]
    lines = ["", f"Held-out {field} on {len(changes)} rows (mean and standard error)"]
    sign, change, superlative = (-1, "change", "lowest") if field == "loss" else (1, "gain", "highest")
    for label, records in (("before", by_step[first]), ("after", by_step[last]), (change, changes)):
        mean, error = mean_and_error(records, field)
        lines.append(f"  {label:6} {mean:7.3f} +/- {error:.3f}")
    means = {step: mean_and_error(records, field)[0] for step, records in by_step.items()}
    best = max(reversed(means), key=lambda step: sign * means[step])
    if best not in (first, last):
        lines.append(f"  It was {superlative} at step {best}: {means[best]:.3f}")
    return lines


def _quote(label: str, text: str) -> str:
    """`text` wrapped beside its label, without the escape codes that a model can write."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    plain = " ".join(plain.split()) or "(empty)"
    cut = plain if len(plain) <= SHOWN_CHARACTERS else plain[:SHOWN_CHARACTERS] + " [...]"
    return textwrap.fill(cut, 100, initial_indent=label, subsequent_indent=" " * len(label))
