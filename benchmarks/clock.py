"""A clock that stands still while JAX compiles. It uses nothing of jaxrl, so it serves every checkout alike."""

import time


class CompileClock:
    """Replaces `time.perf_counter`, from which jaxrl takes the seconds of a step and of its phases."""

    def __init__(self, engine: str) -> None:
        self.compiling = 0.0  # seconds of tracing, lowering and compiling
        self._real, self._started, self._depth = time.perf_counter, 0.0, 0
        if engine == "jax":
            import jax

            self._wait = lambda: jax.block_until_ready(jax.live_arrays())
            jax.monitoring.register_scalar_listener(self._enter)
            jax.monitoring.register_event_time_span_listener(self._exit)
            time.perf_counter = lambda: (self._started if self._depth else self._real()) - self.compiling

    def _enter(self, event: str, *_: object, **__: object) -> None:
        if "/compile/" in event:
            if not self._depth:
                self._wait()  # or queued work would run while the clock stands
                self._started = self._real()
            self._depth += 1

    def _exit(self, event: str, *_: object, **__: object) -> None:
        if "/compile/" in event:
            self._depth -= 1
            if not self._depth:
                self.compiling += self._real() - self._started
