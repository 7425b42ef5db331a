"""Scores a rollout. The rewards that allow it work on other threads, while the rest of it is being sampled."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np

from jaxrl.config.schedules import Clock
from jaxrl.engine.arrays import Floats
from jaxrl.engine.phases import phase
from jaxrl.errors import log
from jaxrl.rewards.base import Completion, Feedback, Reward
from jaxrl.rewards.deadline import POLL_SECONDS


class Scoring:
    """Takes the completions of a rollout in any order, and sums their rewards. Close it, also after an error."""

    def __init__(self, rewards: Sequence[Reward], groups: int, group_size: int, clock: Clock) -> None:
        self._rewards, self._clock = rewards, clock
        self._completions: dict[int, Completion] = {}
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()  # one for each call on another thread
        self._pending = 0
        self._overlapped = {
            number: _Overlapped(reward, groups * group_size, reward.part_size or group_size, clock, self._outcomes)
            for number, reward in enumerate(rewards)
            if reward.threads
        }

    @property
    def completions(self) -> list[Completion]:
        return [self._completions[index] for index in sorted(self._completions)]

    def add(self, index: int, completion: Completion) -> None:
        """Starts the calls that waited for this completion. It raises the error of any call that has failed so far."""
        while not self._outcomes.empty():
            self._await_call()
        self._completions[index] = completion
        for overlapped in self._overlapped.values():
            if part := overlapped.part_completed_by(index):
                overlapped.submit(part, [self._completions[member] for member in part])
                self._pending += 1

    @phase("rewards")
    def total(self) -> tuple[Floats, Feedback]:
        """Waits for the calls under way, and calls the other rewards.

        Returns each completion's weighted sum, and NaN where no reward scored it or one has failed on it.
        """
        while self._pending:
            self._await_call()
        completions, feedback = self.completions, Feedback(self._clock)
        total = np.zeros(len(completions))
        for number, reward in enumerate(self._rewards):
            overlapped = self._overlapped.get(number)
            scores = overlapped.gather(feedback) if overlapped else reward.checked_scores(completions, feedback)
            feedback.rewards[reward.name] = scores
            total += reward.weight * np.nan_to_num(scores)
        # A reward of weight 0 is only watched. Its score would turn a completion that the others left out into a 0.
        if summed := [reward for reward in self._rewards if reward.weight] or self._rewards:
            total[np.isnan([feedback.rewards[reward.name] for reward in summed]).all(axis=0)] = np.nan
        for name, reasons in feedback.failures.items():
            failed = [index for index, reason in enumerate(reasons) if reason]
            first = f"On one to {completions[failed[0]].example.row}, it {reasons[failed[0]]}"
            log.warning(f"the reward {name} gave no score to {len(failed)} of {len(total)} completions. {first}.")
            if any(reward.name == name for reward in summed):
                total[failed] = np.nan
        return total, feedback

    def close(self) -> None:
        """Drops the calls that have not started. It does not wait for the others, which may hang."""
        for overlapped in self._overlapped.values():
            overlapped.close()

    def _await_call(self) -> None:
        self._pending -= 1
        while True:
            with suppress(Empty):  # Python misses a Ctrl-C that comes just as a wait starts, until that wait ends
                error = self._outcomes.get(timeout=POLL_SECONDS)
                break
        if error is not None:
            raise error


class _Overlapped:
    """Calls one reward on the parts of a rollout.

    A part is a fixed range of completions, so the order in which they finish changes no call's arguments.
    """

    def __init__(
        self, reward: Reward, count: int, size: int, clock: Clock, outcomes: SimpleQueue[BaseException | None]
    ) -> None:
        self._reward, self._count, self._size, self._clock, self._outcomes = reward, count, size, clock, outcomes
        self._arrived: Counter[range] = Counter()
        self._waiting: SimpleQueue[tuple[range, list[Completion]] | None] = SimpleQueue()
        self._results: dict[range, tuple[Floats, Feedback]] = {}
        self._threads, self._free_threads, self._stopped = 0, reward.free_threads, threading.Event()

    def part_completed_by(self, index: int) -> range | None:
        """Counts a completion in, and returns its part if it was the last of it."""
        start = index - index % self._size
        part = range(start, min(start + self._size, self._count))
        self._arrived[part] += 1
        return part if self._arrived[part] == len(part) else None

    def submit(self, part: range, completions: list[Completion]) -> None:
        self._waiting.put((part, completions))
        if self._threads < self._reward.threads:
            self._threads += 1
            # Python would wait for a ThreadPoolExecutor's threads at exit, and so after a second Ctrl-C.
            threading.Thread(target=self._work, name=f"reward {self._reward.name}", daemon=True).start()

    def gather(self, feedback: Feedback) -> Floats:
        """Joins the parts' scores, and adds what their calls logged to `feedback`, in the order of the rollout."""
        parts = sorted(self._results, key=lambda part: part.start)
        scores, logs = zip(*(self._results[part] for part in parts), strict=True)
        logged = Feedback.joined(logs, [len(part) for part in parts])
        for name, values in logged.metrics.items():
            feedback.metrics.setdefault(name, []).extend(values)
        feedback.columns |= logged.columns
        return np.concatenate(scores)

    def close(self) -> None:
        self._stopped.set()
        for _ in range(self._threads):
            self._waiting.put(None)

    def _work(self) -> None:
        while call := self._waiting.get():
            (part, completions), feedback = call, Feedback(self._clock)
            try:
                with self._free_threads:  # another rollout's calls may hold it for long
                    if self._stopped.is_set():
                        return
                    self._results[part] = self._reward.checked_scores(completions, feedback), feedback
            except BaseException as error:  # the main thread raises it
                self._stopped.set()
                self._outcomes.put(error)
                return
            self._outcomes.put(None)
