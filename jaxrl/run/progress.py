"""The progress bars of a run and of a rollout, on standard error or in a notebook's cell."""

import io
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import Any, ClassVar

from tqdm import tqdm

from jaxrl.engine.arrays import Metrics
from jaxrl.errors import log

SECONDS_BEFORE_BAR, SECONDS_BETWEEN_LINES = 2, 60
CELL_WIDTH = 100  # characters


@contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[Metrics], None]]:
    """Yields the function to call after each step. A terminal or notebook gets a bar, and a log a line per step."""
    layout = "step {n}/{total} |{bar}| {desc}"
    with progress_bar(total=steps, initial=done, bar_format=layout, mininterval=0) as bar:
        seconds: deque[float] = deque(maxlen=9)

        def show(metrics: Metrics) -> None:
            seconds.append(metrics["seconds"])
            # The median, because a step that compiles is no guide.
            left = tqdm.format_interval((steps - metrics["step"]) * median_low(seconds))
            shown = ("reward", "kl", "teacher_kl") if "length" in metrics else ("loss", "accuracy")
            figures = "".join(f"{name} {metrics[name]:.3f}  " for name in shown if name in metrics)
            status = f"{figures}{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
            if bar.disable:
                log.info(f"step {metrics['step']}/{steps}  {status}")
            bar.set_description_str(status, refresh=False)
            bar.update()

        yield show


class RolloutProgress:
    """Shows that a long rollout moves. A terminal gets a bar that goes away at the end, and a log a line a minute."""

    def __init__(self, unit: str = "") -> None:
        layout, self._unit, self._tokens = "sampled {n}/{total}" + unit + " |{bar}| {desc}", unit, 0
        self._bar = progress_bar(total=1, bar_format=layout, leave=False, miniters=0, delay=SECONDS_BEFORE_BAR)
        self._started = self._logged = time.monotonic()

    def show(self, done: int, total: int, new_tokens: int) -> None:
        self._tokens, now = self._tokens + new_tokens, time.monotonic()
        status = f"{self._tokens:,} tokens  {self._tokens / (now - self._started):,.0f} tokens/s"
        status = status if self._tokens else ""  # a server tells of none until a completion ends
        if self._bar.disable and now - self._logged >= SECONDS_BETWEEN_LINES:
            log.info(f"sampled {done}/{total}{self._unit}  {status}")
            self._logged = now
        self._bar.total = total
        self._bar.set_description_str(status, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


def progress_bar(**settings: Any) -> "tqdm[Any]":
    """A bar with tqdm's `settings` in a terminal or a notebook, and elsewhere one that is disabled."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _CellBar(ipython.display.display, **settings)
    return tqdm(disable=None, dynamic_ncols=True, **settings)


class _CellBar(tqdm):  # type: ignore[type-arg]
    """A bar in a notebook. All open ones share an output that is updated in place, which needs no widgets.

    On standard error, a second bar would move the cursor up, and Jupyter would print a new line each time.
    """

    lines: ClassVar[dict[int, str]] = {}
    output: ClassVar[Any] = None

    def __init__(self, new_output: Callable[..., Any], **settings: Any) -> None:
        self._new_output = new_output
        super().__init__(file=io.StringIO(), ncols=CELL_WIDTH, ascii=False, **settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self.lines[id(self)] = str(self) if msg is None else msg
        text = {"text/plain": "\n".join(filter(None, self.lines.values()))}
        if _CellBar.output:
            _CellBar.output.update(text, raw=True)
        else:
            _CellBar.output = self._new_output(text, raw=True, display_id=True)

    def close(self) -> None:
        super().close()
        if self.lines.pop(id(self), None) is not None and not self.lines:
            _CellBar.output = None
