"""How a run's evaluations rank by `eval.metric`. It follows from the logs, so a resume has nothing to restore."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from jaxrl.config import Config
from jaxrl.run.figures import LOSSES, metrics_of
from jaxrl.run.folder import RunFolder
from jaxrl.run.logs import COUNTS
from jaxrl.run.summary import Conditions, conditions_of

LOWER_IS_BETTER = (*LOSSES, "sft_loss", "preference_loss", "kl", "length", *COUNTS)


def followed_metric(config: Config, has_reward: bool) -> tuple[str, int]:
    """The name that eval.metric stands for, with 1 if higher is better and -1 if lower is."""
    name = config.algorithm.headline if config.eval.metric == "reward" and not has_reward else config.eval.metric
    return name, -1 if name in LOWER_IS_BETTER else 1


@dataclass
class EvalHistory:
    name: str
    sign: int
    latest: Conditions | None = None  # those of the last evaluation
    _values: dict[Conditions | None, dict[int, float]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: RunFolder, config: Config, has_reward: bool) -> Self:
        history, conditions, start = cls(*followed_metric(config, has_reward)), dict[int, Conditions](), []
        for record in folder.eval_samples.read():
            conditions[record["step"]] = conditions_of(record)
            start += [record] * (record["step"] == 0)
        if start:  # metrics.jsonl has no line for it
            history.add(0, metrics_of(start), conditions[0])
        for row in folder.metrics.read():
            if any(name.startswith("eval/") for name in row):
                history.add(row["step"], row, conditions.get(row["step"], history.latest or (None, None)))
        return history

    def add(self, step: int, metrics: Mapping[str, float | None], conditions: Conditions) -> None:
        self.latest = conditions
        if (key := f"eval/{self.name}") in metrics:
            self._values.setdefault(conditions, {})[step] = math.nan if (value := metrics[key]) is None else value

    @property
    def values(self) -> dict[int, float]:
        """The figure of each step whose evaluation can be compared with the last."""
        return self._values.get(self.latest, {})

    def ranked(self, steps: Iterable[int]) -> list[int]:
        """Those of the steps that have a figure, with the best first. Of equal ones the earliest wins."""
        scored = [step for step in steps if math.isfinite(self.values.get(step, math.nan))]
        # Rounded, since equal means of the same scores in another order may differ in their last bit.
        return sorted(scored, key=lambda step: (-self.sign * round(self.values[step], 12), step))

    @property
    def without_gain(self) -> int:
        """The number of evaluations since the best one, which may be that before training."""
        best = next(iter(self.ranked(self.values)), 0)
        return sum(step > best for step in self.values)
