"""Samples for the coming steps while this one trains."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property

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
    _step: int = 0
    _start: int = 0  # the position of that step's first row

    def advance(self, step: int, start: int) -> list[Example]:
        """Begins a step whose rows are those from `start`, and returns its examples."""
        self._step, self._start = step, start
        while self._started and self._started[0].end <= start:
            self._started.popleft()
        steps = min(self.worker.settings.max_staleness, self.clock(step).steps - step) + 1
        self._start_until(start + steps * self.batch_size)
        return [example for part, rows in self._parts(start, self.batch_size) for example in part.examples[rows]]

    def take(self, first_row: int, count: int) -> Rollout:
        """Waits for the groups of `count` rows, counted from the step's first. They may lie beyond its batch."""
        self._start_until(self._start + first_row + count)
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

    def _start_until(self, end: int) -> None:
        size, seed = self.batch_size, self.worker.seed
        while (start := self._started[-1].end if self._started else self._start) < end:
            steps_ahead, row = divmod(start - self._start, size)
            places = self.data.places(seed, start, min(size - row, end - start))
            examples = await_images(prefetch_images([self.data[place] for place in places]))
            clock = self.clock(min(self._step + steps_ahead, self.clock(self._step).steps))
            with ExitStack() as resources:
                started = self.worker.started(
                    examples, self.roles, clock, start - (clock.step - 1) * size, is_ahead=True
                )
                finish = resources.enter_context(started)
                self._started.append(_Started(start, examples, resources.pop_all(), finish))
