"""The progress bar of a run, on standard error."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median_low

from tqdm import tqdm

from jaxrl.engine.arrays import Metrics
from jaxrl.errors import log


@contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[Metrics], None]]:
    """Yields the function to call after each step. A terminal gets a bar, and a log file a line per step."""
    layout = "step {n}/{total} |{bar}| {desc}"
    with tqdm(total=steps, initial=done, bar_format=layout, disable=None, dynamic_ncols=True, mininterval=0) as bar:
        seconds: deque[float] = deque(maxlen=9)

        def show(metrics: Metrics) -> None:
            seconds.append(metrics["seconds"])
            # The median, because a step that compiles is no guide.
            left = tqdm.format_interval((steps - metrics["step"]) * median_low(seconds))
            shown = ("reward", "kl") if "reward" in metrics else ("loss", "accuracy")
            figures = "".join(f"{name} {metrics[name]:.3f}  " for name in shown if name in metrics)
            status = f"{figures}{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
            if bar.disable:
                log.info(f"step {metrics['step']}/{steps}  {status}")
            bar.set_description_str(status, refresh=False)
            bar.update()

        yield show
