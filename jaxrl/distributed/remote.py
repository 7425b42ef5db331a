"""An engine whose ranks are other processes, for a loop that stays in the process that started them.

So the user's data, rewards and callbacks are never copied, and act on the user's own objects. That process joins no
collective: a rank that dies or stalls is an error there, which a notebook's kernel survives.
"""

import io
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from signal import raise_signal
from typing import Any, NamedTuple

from jaxrl.config import Config
from jaxrl.distributed import stopping
from jaxrl.distributed.leader import LOCAL, BuildEngine, FetchModels, SetupArguments, refuse_after_failure
from jaxrl.engine.phases import add_seconds, take_seconds
from jaxrl.engine.pools import writer
from jaxrl.engine.protocol import Engine
from jaxrl.engine.sequences import SizedImage
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError

ASK_TO_ABANDON = "abandon?"  # within a call, rank 0 asks this, or for the pixels of an image by its number
END = b"end"  # the caller's last message. Its end of the channel may stay open, in a reward's forked workers


class Channel(NamedTuple):
    """One end of the connections between the caller and rank 0."""

    calls: Connection
    writes: Connection  # says how each checkpoint's write has ended, while the calls go on


class Reply(NamedTuple):
    result: Any
    error: BaseException | None
    optimiser_steps: int
    seconds: dict[str, float]  # by phase
    signal: int  # a request to stop that one of the ranks got, or 0


class RemoteEngine:
    """The caller's side. `unloaded` is the same engine without weights, which answers what needs no device."""

    def __init__(self, unloaded: Engine, setup: Setup, channel: Channel, receive: Callable[[], Any]) -> None:
        self._unloaded, self._setup, self._channel, self._receive = unloaded, setup, channel, receive
        self.optimiser_steps, self.between_micro_batches = 0, unloaded.between_micro_batches
        self.failed_in = ""  # a call that the ranks may never leave

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unloaded, name) if name in LOCAL else partial(self._call, name)

    def load(self) -> None:
        self._call("load", SetupArguments.of(self._setup))

    def on_ranks(self, task: Callable[[int, int], Any]) -> Future[list[Any]]:
        return self._unloaded.on_ranks(task)  # the ranks share this host's disk and cores, so its threads do it all

    def save(self, *arguments: Any) -> Future[None]:
        def await_write() -> None:
            try:
                error = self._channel.writes.recv()
            except EOFError:
                raise OSError("the ranks have ended") from None
            if error:
                raise error

        self._call("save", *arguments)
        return writer.submit(await_write)

    def _call(self, name: str, *arguments: Any) -> Any:
        if self.failed_in:
            return refuse_after_failure(self.failed_in, name)
        (sender := _Sender(message := io.BytesIO())).dump((name, arguments))
        self.failed_in = name
        self._send(message.getvalue())
        while not isinstance(reply := self._receive(), Reply):
            self._send(
                pickle.dumps(self._should_abandon() if reply == ASK_TO_ABANDON else sender.images[reply].tiles())
            )
        if not reply.error or isinstance(reply.error, stopping.Abandoned):
            self.failed_in = ""
        self.optimiser_steps = reply.optimiser_steps
        add_seconds(reply.seconds)
        if reply.signal and not stopping.requested():
            raise_signal(reply.signal)
        if reply.error:
            raise reply.error
        return reply.result

    def _send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # rank 0 has ended, and `receive` says how
            self._channel.calls.send_bytes(message)

    def _should_abandon(self) -> bool:
        try:
            self.between_micro_batches()
        except stopping.Abandoned:
            return True
        return False


class _Sender(pickle.Pickler):
    """Numbers the images of a call. Their pixels follow only if rank 0 has not computed their features yet."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.images: list[SizedImage] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, SizedImage):
            return None
        self.images.append(value)
        return len(self.images) - 1, value.content, value.sizing, value.grids


class _Receiver(pickle.Unpickler):
    def __init__(self, message: bytes, ask: Callable[[int], Sequence[Any]]) -> None:
        super().__init__(io.BytesIO(message))
        self._ask = ask

    def persistent_load(self, image: Any) -> SizedImage:
        number, content, sizing, grids = image
        return SizedImage(content, sizing, grids, partial(self._ask, number))


class Server:
    """Rank 0's side: as the task of its program, it makes the caller's engine calls until it is sent END."""

    def __init__(self, channel: Channel, fetch_models: FetchModels) -> None:
        self._channel, self._fetch_models, self._asking = channel, fetch_models, threading.Lock()

    def serve(self, _: Config, build_engine: BuildEngine) -> None:
        engine: Any = None
        with stopping.handled(), suppress(EOFError, ConnectionError):
            while (message := self._channel.calls.recv_bytes()) != END:
                result, error = None, None
                try:
                    name, arguments = _Receiver(message, self._ask).load()
                    if name == "load":
                        engine, arguments = build_engine(arguments[0].build(self._fetch_models)), ()
                    result = getattr(engine, name)(*arguments)
                except (Exception, stopping.Abandoned) as raised:
                    error = _portable(raised)
                if isinstance(result, Future):
                    result.add_done_callback(lambda written: self._channel.writes.send(written.exception()))
                    result = None
                steps = engine.optimiser_steps if engine else 0
                self._channel.calls.send(Reply(result, error, steps, take_seconds(), stopping.requested()))

    def should_abandon(self) -> bool:
        return self._ask(ASK_TO_ABANDON)

    def _ask(self, question: str | int) -> Any:
        with self._asking:  # several threads ask for pixels
            self._channel.calls.send(question)
            return self._channel.calls.recv()


def _portable(error: BaseException) -> BaseException:
    """The error in a form that pickles. A fault that is not the input's brings its traceback as text."""
    if isinstance(error, InputError | stopping.Abandoned):
        return error
    text = "".join(traceback.format_exception(error))
    return error if isinstance(error, OSError) else RuntimeError(f"Rank 0 failed.\n{text}")
