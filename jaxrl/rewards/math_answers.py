"""The built-in reward `math`. Workers compare the answers, since only a process can be stopped at any point."""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from jaxrl.config.rewards import BuiltinReward
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.errors import InputError, log
from jaxrl.rewards.base import Completion, Failure, Feedback, RewardError, rows_of
from jaxrl.rewards.columns import accepted_answers, require_column
from jaxrl.rewards.final_answer import as_words, final_answer

WORKERS = min(os.cpu_count() or 1, 8)


class MathReward:
    def __init__(self, key: str, settings: BuiltinReward, columns: Collection[str], tokenizer: Tokenizer) -> None:
        if not find_spec("math_verify"):
            raise InputError(f'{key}: math needs math-verify. Run `pip install ".[math]"` in the jaxrl checkout.')
        self._key, self._column, self._timeout = key, settings.column or "answer", settings.timeout
        self.columns = frozenset([require_column(key, settings.builtin, self._column, columns)])
        self._tokenizer, self._idle = tokenizer, SimpleQueue[Worker]()

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> list[float | Failure | None]:
        return [self._score(completion) for completion in completions]

    def check_references(self, examples: Sequence[Example]) -> None:
        """Names the rows whose reference cannot be parsed, and refuses data that has no other."""
        references = [(example, found) for example in examples if (found := self._references(example))]
        distinct = list({texts for _, texts in references if not texts[0].removeprefix("-").isdecimal()})
        with ThreadPoolExecutor(WORKERS) as pool:
            outcomes = pool.map(lambda texts: self.compare(texts, ""), distinct)
            unparsed = {texts for texts, x in zip(distinct, outcomes, strict=True) if isinstance(x, Failure)}
        if bad := [(example, texts) for example, texts in references if texts in unparsed]:
            rows, first = rows_of([Completion(example, [], "") for example, _ in bad]), bad[0][1][0]
            problem = f"{self._key}: math cannot parse `{self._column}` in {rows}. The first is {first!r:.100}"
            if len(bad) == len(references):
                raise InputError(f"{problem}. Set `column` to one that holds a number or LaTeX.")
            log.warning(f"{problem}. The completions of these rows get no score.")

    def _score(self, completion: Completion) -> float | Failure | None:
        if not (references := self._references(completion.example)):
            return None
        return self.compare(references, completion.answer(self._tokenizer))

    def compare(self, references: Sequence[str], text: str) -> float | Failure:
        """Words are compared as text, since as products of variables `no` and `on` are equal."""
        expected, answer = list(map(final_answer, references)), final_answer(text)
        if (words := as_words(answer)) and words in map(as_words, expected):
            return 1.0
        formulas = [reference for reference in expected if not as_words(reference)]
        return self._ask(formulas, answer) if formulas else 0.0

    def _references(self, example: Example) -> tuple[str, ...]:
        return tuple(str(value) for value in accepted_answers(example, self._column) or () if value is not None)

    def _ask(self, references: Sequence[str], answer: str) -> float | Failure:
        try:
            worker = self._idle.get_nowait()
        except Empty:
            worker = Worker()
        if not (reply := worker.ask([references, answer, self._timeout])):
            return Failure("lost its worker process")
        self._idle.put(worker)
        if "timed_out" in reply:
            return Failure(f"timed out after {self._timeout:g} s")
        return reply["score"] if "score" in reply else Failure(reply["failure"])


class Worker:
    """A process that runs math_worker.py. It ends with this object, and by itself once its input is closed."""

    def __init__(self) -> None:
        # -P, or the files beside the script would hide standard modules. In its own session, it gets no Ctrl-C.
        command = [sys.executable, "-P", "-W", "ignore", str(Path(__file__).with_name("math_worker.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        weakref.finalize(self, _end, self.process)
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout
        if not self._replies.readline():
            raise RewardError(f"The reward math could not start its worker. To see why, run: {' '.join(command)}")

    def ask(self, request: object) -> dict[str, Any]:
        """The reply, which is empty if the process has died."""
        with suppress(BrokenPipeError):
            self._requests.write(f"{json.dumps(request)}\n".encode())
            self._requests.flush()
        return json.loads(self._replies.readline() or "{}")


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        os.killpg(process.pid, signal.SIGKILL)
