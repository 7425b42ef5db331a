"""Health checks: the ways in which a run fails quietly, as its metrics show them, and what to try for each."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.formats.files import Record
from jaxrl.run.health import drift
from jaxrl.run.health.diagnosis import Diagnosis, Topic
from jaxrl.run.health.history import History
from jaxrl.run.health.stalls import StallChecks


class Finding(NamedTuple):
    step: int
    text: str
    is_fault: bool = True  # and not only a note
    ended: int | None = None  # the step from which it no longer held


class HealthChecks:
    """Follows a run's metrics, and names each fault once, at the step where it first shows."""

    def __init__(self, config: Config) -> None:
        self._config, self._history = config, History()
        self._found: dict[tuple[Topic, str], Finding] = {}
        self._stalls = StallChecks(config, self._history, self._has_said)

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def observe(self, row: Record) -> list[Finding]:
        """Returns what is new at this step."""
        if "loss" not in row or row.get("skipped_updates"):  # a step with no scored completion has no loss
            return []
        self._history.add(row)
        return self._update()

    def conclude(self) -> list[Finding]:
        """Judges a short run on the steps that it had."""
        self._history.is_over = True
        return self._update() if self._history.count else []

    def _update(self) -> list[Finding]:
        step, holding = self._history.latest["step"], {(x.topic, x.reward): x for x in self._diagnoses() if x}
        for key, found in self._found.items():
            self._found[key] = found._replace(ended=None if key in holding else found.ended or step)
        new = {key: Finding(step, x.text, x.is_fault) for key, x in holding.items() if key not in self._found}
        self._found |= new
        return list(new.values())

    def _diagnoses(self) -> Iterator[Diagnosis | None]:
        config, history, cause = self._config, self._history, self._stalls.cause()
        yield cause
        if not config.algorithm.is_online:
            return
        yield from self._stalls.partial_faults(cause)
        yield drift.high_kl(config, history)
        if config.algorithm.needs_rewards and not (self._has_said("solved") or (cause and cause.topic == "solved")):
            yield drift.low_entropy(config, history, self._has_said("converged"))
        yield drift.sampler_gap(config.rollout, history)
        yield drift.truncated_weights(config, history)

    def _has_said(self, topic: Topic, reward: str = "") -> bool:
        return (topic, reward) in self._found
