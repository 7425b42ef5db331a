"""Samples for the coming steps while this one trains."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example, await_images, prefetch_images
from jaxrl.distributed import stopping
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.worker import RolloutWorker


@dataclass
class _Started:
    """The rollout of the rows from a position in the run's order of its data."""

    start: int
    examples: Sequence[Example]
    resources: ExitStack
    finish: Callable[[], Rollout]

    @property
    def end(self) -> int:
        return self.start + len(self.examples)

    @cached_property
    def rollout(self) -> Rollout:
        with self.resources:
            return self.finish()


@dataclass
class Lookahead:
    """Each step starts the rollouts of the `max_staleness` steps after it, with its own weights or newer ones.

    Rows go by their position in the run's order, as in a synchronous run. So a checkpoint holds nothing of this, and a
    resume samples again for the rows that no step had trained on.
    """

    worker: RolloutWorker
    roles: Sequence[str]
    data: Dataset
    batch_size: int
    clock: Callable[[int], Clock]
    _started: deque[_Started] = field(default_factory=deque)
    _upcoming: list[Example] = field(default_factory=list)  # the rows after those, whose images are being decoded
    _step: int = 0
    _start: int = 0  # the position of that step's first row

    def advance(self, step: int, start: int) -> list[Example]:
        """Begins a step whose rows are those from `start`, and returns its examples."""
        self._step, self._start = step, start
        while self._started and self._started[0].end <= start:
            self._started.popleft()
        self._start_until(start + self.batch_size, step)
        self.run_ahead(self.batch_size)
        return [example for part, rows in self._parts(start, self.batch_size) for example in part.examples[rows]]

    def run_ahead(self, rows_used: int) -> None:
        """Starts the rollouts of the coming steps, whose rows follow the `rows_used` of this one."""
        steps_left = self.clock(self._step).steps - self._step
        for ahead in range(1, min(self.worker.settings.max_staleness, steps_left) + 1):
            self._start_until(self._start + rows_used + ahead * self.batch_size, self._step + ahead)

    def take(self, first_row: int, count: int) -> Rollout:
        """Waits for the groups of `count` rows, counted from the step's first. They may lie beyond its batch."""
        self._start_until(self._start + first_row + count, self._step)
        return Rollout.joined([part.rollout.part(rows) for part, rows in self._parts(self._start + first_row, count)])

    def close(self) -> None:
        """Gives up the rollouts that no step has taken."""
        with suppress(stopping.Abandoned), ExitStack() as resources:
            for part in self._started:
                resources.push(part.resources)
            raise stopping.Abandoned

    def _parts(self, start: int, count: int) -> Iterator[tuple[_Started, slice]]:
        for part in self._started:
            if part.start < start + count and start < part.end:
                yield part, slice(max(start - part.start, 0), start + count - part.start)

    def _start_until(self, end: int, step: int) -> None:
        """Starts a rollout for `step`, of the rows before `end` that have none yet."""
        start = self._started[-1].end if self._started else self._start
        if start >= end:
            return
        clock, first_row = self.clock(step), start - (step - 1) * self.batch_size
        examples = self._draw(start, end - start, clock)
        with ExitStack() as resources:
            finish = resources.enter_context(self.worker.started(examples, self.roles, clock, first_row, is_ahead=True))
            self._started.append(_Started(start, examples, resources.pop_all(), finish))

    def _draw(self, start: int, count: int, clock: Clock) -> Sequence[Example]:
        """The next batch's images are decoded meanwhile, and those of a large set's batch after that are read."""
        places, size = partial(self.data.places, self.worker.seed), self.batch_size
        missing = count + size * (clock.step < clock.steps) - len(self._upcoming)
        new = [self.data[place] for place in places(start + len(self._upcoming), missing)]
        examples = self._upcoming + prefetch_images(new)
        self._upcoming = examples[count:]
        self.data.expect(places(start + len(examples), size * (clock.step + 1 < clock.steps)))
        return await_images(examples[:count])
