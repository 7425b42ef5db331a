"""From the records of an evaluation to its metrics: their means, and standard errors over prompts."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl.engine.arrays import Floats, Metrics
from jaxrl.formats.files import Record

HEADLINES = ("reward", "teacher_kl", "loss", "accuracy")
LOSSES = ("loss", "teacher_kl")  # the headlines that should fall
# The starts of names. A completion may lack one of these figures, and is then left out of its mean.
SCORES = ("reward", "pass@", "win_rate")
PER_TOKEN = ("teacher_kl",)  # a record has its completion's mean, and the metric is the mean over all tokens
NOT_AVERAGED = ("step", "sample", "weight")


def has_error(field: str) -> bool:
    """Whether a field's metric comes with a standard error."""
    return field in HEADLINES or field.startswith(SCORES)


def shown_fields(fields: Iterable[str]) -> list[str]:
    """Those of the fields that a run prints. A single reward would only repeat the sum."""
    shown = list(filter(has_error, fields))
    parts = [field for field in shown if field.startswith("rewards/")]
    return sorted((x for x in shown if [x] != parts or "reward" not in shown), key=lambda x: x != "loss")


def metrics_of(records: Sequence[Record]) -> Metrics:
    """The `eval/` metrics: the mean of each field that holds a number."""
    metrics = {}
    for field, first in records[0].items():
        is_figure = isinstance(first, int | float | np.number | np.bool_ | None)
        if is_figure and field not in NOT_AVERAGED and not field.startswith("logged/"):
            name = f"eval/{'eos_rate' if field == 'eos' else field}"
            metrics[name], error = mean_and_error(records, field)
            if has_error(field):
                metrics[f"{name}_stderr"] = error
    if unscored := np.isnan(np.array([record.get("reward", 0) for record in records], float)).sum():
        metrics["eval/unscored"] = int(unscored)
    return metrics


def mean_and_error(records: Sequence[Record], field: str) -> tuple[float, float]:
    """The mean by each record's `weight`, and its standard error.

    The samples of one prompt are not independent, so their deviations are summed before they are squared.
    """
    values = _values(records, field)
    weights = np.array([record.get("weight", 1) for record in records], float)
    prompts = np.cumsum([not record.get("sample") for record in records])
    if field.startswith(SCORES):
        values, weights, prompts = (x[~np.isnan(values)] for x in (values, weights, prompts))
    if not len(values):
        return float("nan"), float("nan")
    mean, count = np.average(values, weights=weights), len(np.unique(prompts))
    deviations = np.bincount(prompts - prompts[0], weights * (values - mean))
    spread = np.sum(deviations**2) / weights.sum() ** 2
    return float(mean), float(np.sqrt(spread * count / (count - 1))) if count > 1 else float("nan")


def paired_changes(before: Sequence[Record], after: Sequence[Record], field: str) -> list[Record]:
    """Records whose mean and error are those of the change between two evaluations of the same rows."""
    changes = zip(after, _values(after, field) - _values(before, field), strict=True)
    return [{field: x, "sample": record.get("sample"), "weight": record.get("weight", 1)} for record, x in changes]


def _values(records: Sequence[Record], field: str) -> Floats:
    """Each record's figure. One that is per token lies further from the mean, the longer its completion is."""
    values = np.array([record.get(field) for record in records], float)
    if field not in PER_TOKEN:
        return values
    lengths = np.array([record.get("length", 1) for record in records], float)
    mean = np.average(values, weights=lengths)
    return mean + lengths / lengths.mean() * (values - mean)
