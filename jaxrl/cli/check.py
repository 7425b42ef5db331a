"""`jaxrl check`: every row and image of a job, with no weight loaded."""

import io
import multiprocessing
import os
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from converters.commands.dispatch import read_job
from jaxrl.cli.scripted_episode import describe_episode
from jaxrl.cli.shown_tokens import masked_lines, shown
from jaxrl.config import Config
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.episode_rows import blank_rows
from jaxrl.data.examples import Example
from jaxrl.data.reader import MAX_BAD_SHARE, Reader
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.data.sources.row import Row
from jaxrl.data.unread import UNUSED
from jaxrl.errors import BAD_INPUT, printable
from jaxrl.rollout.episodes import Player
from jaxrl.rollout.vllm.served_roles import ServedRoles
from jaxrl.trainer.engine_choice import with_backend
from jaxrl.trainer.job import data_keys, player_for, reader_for
from jaxrl.trainer.models import check_inputs, find_models, log_fallbacks

ROWS_AT_ONCE = 128
WORTH_PROCESSES = 2000  # rows. Each process takes a few seconds to start
SHOWN = 3

Outcome = tuple[int, int, int] | Row  # the tokens that are read and trained and the images, or else a bad row
_readers: list[Reader[Example]] = []  # in a worker process, its one reader


def check(job: list[str]) -> int:
    """Read every row and image of a job, list the bad ones, and show the tokens of a few.

    With tools or an environment, it also plays a scripted episode. The exit status is 0 if training would start.
    """
    config = with_backend(read_job(job))
    reader, encoder, player = _open(config)
    status, examples = 0, [] if config.data.train else reader.usable("data.train", blank_rows(1))[0]
    for key in data_keys(config):
        rows = None if config.data.streaming else open_rows(key, config.data)
        every_row = partial(stream_rows, key, config.data) if rows is None else partial(iter, rows)
        sizes, bad = array("q"), 0
        outcomes = _measure_all(config, reader, every_row())
        for outcome in tqdm(outcomes, key, len(rows) if rows else None, unit=" rows", disable=None, leave=False):
            if isinstance(outcome, Row):
                bad += 1
                tqdm.write(printable(f"{outcome}: {outcome.problem}"))
            else:
                sizes.extend(outcome)
        print(_statistics(key, np.reshape(sizes, (-1, 3)), bad))
        usable = (item for item in reader.read(islice(every_row(), 64)) if isinstance(item, Example))
        for example in islice(usable, SHOWN * (key == "data.train")):
            examples.append(example)
            print(_tokens(example, encoder, is_scored=config.algorithm.trains_reward_model))
        allowed = 0 if config.data.on_bad_row == "error" else MAX_BAD_SHARE * (bad + len(sizes) // 3)
        if bad > allowed or not sizes:
            print(f"\nTraining would not start: {key} has too many bad rows, or no others.")
            status = BAD_INPUT
    if config.algorithm.trains_prompts:
        print("\nThe SFT loss also trains the prompt of each chosen completion, which is shown as read.")
    if player and examples:
        print(*describe_episode(player, config.rollout, examples[0]), sep="\n")
    return status


def _open(config: Config) -> tuple[Reader[Example], PolicyEncoder, Player | None]:
    setup = find_models(config.model_copy(update={"rewards": []}), reads_weights=False)
    log_fallbacks(setup)
    encoder = PolicyEncoder.of(setup.policy, setup.config)
    check_inputs(setup, encoder.tokenizer)
    if config.rollout.server:  # the rewards tell whether the reference is sampled
        ServedRoles.of(replace(setup, config=setup.config.model_copy(update={"rewards": config.rewards})))
    player = player_for(config, encoder)
    reader = reader_for(setup, encoder, player)
    lead = "only a reward can use the rest of the rows" if config.rewards else UNUSED
    reader.unread.name(lambda column: bool(player and player.environments.reads_column(column)), lead)
    return reader, encoder, player


def _measure_all(config: Config, reader: Reader[Example], rows: Iterator[Row]) -> Iterator[Outcome]:
    """Yields each row's outcome, in order. A large set goes to processes, since threads cannot share out templates."""
    yield from _measure(islice(rows, WORTH_PROCESSES), reader)
    workers, waiting = min(os.cpu_count() or 1, 32), deque[Future[tuple[list[Outcome], list[Row]]]]()

    def oldest() -> list[Outcome]:
        outcomes, warned_of = waiting.popleft().result()
        list(reader.read(warned_of))  # here, where each warning is given once for all the workers
        return outcomes

    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        while part := list(islice(rows, ROWS_AT_ONCE)):
            waiting.append(pool.submit(_measure_in_worker, config, part))
            if len(waiting) > 2 * workers:
                yield from oldest()
        while waiting:
            yield from oldest()


def _measure_in_worker(config: Config, rows: list[Row]) -> tuple[list[Outcome], list[Row]]:
    """The rows' outcomes, and the rows again if they led to a warning, which is held back."""
    with redirect_stderr(io.StringIO()) as warnings:
        if not _readers:
            _readers.append(_open(config)[0])
        outcomes = list(_measure(rows, _readers[0]))
    return outcomes, rows if warnings.getvalue() else []


def _measure(rows: Iterable[Row], reader: Reader[Example]) -> Iterator[Outcome]:
    for item in reader.read(rows):
        if isinstance(item, Row):
            yield item
        else:
            trained = max((int(sequence.loss_mask.sum()) for sequence in item.sequences), default=0)
            yield item.tokens, trained, len(item.dialogue.images)


def _statistics(key: str, sizes: NDArray[Any], bad: int) -> str:
    lines = [f"\n{key}: {len(sizes):,} usable rows, and {bad:,} bad."]
    if len(sizes):
        lines.append(f"  {'':16}" + "".join(f"{name:>9}" for name in ("least", "median", "90%", "99%", "most")))
    for name, column in zip(("tokens", "trained tokens", "images"), sizes.T, strict=True):
        if column.any():
            lines.append(f"  {name:16}" + "".join(f"{n:9,.0f}" for n in np.percentile(column, (0, 50, 90, 99, 100))))
    return "\n".join(lines)


def _tokens(example: Example, encoder: PolicyEncoder, is_scored: bool) -> str:
    """Shows each token of an example with its id, in runs that are read or trained."""
    lines = [f"\n{printable(str(example.row))}", f"  read     {shown(example.ids, encoder.tokenizer)}"]
    labels = tuple("desirable" if label else "undesirable" for label in example.dialogue.labels)
    sides = labels or (("chosen", "rejected") if len(example.sequences) == 2 else ("",))
    for side, sequence in zip(sides, example.sequences, strict=False):
        lines += [f"  {side}:"] if side else []
        lines += masked_lines(sequence, encoder.tokenizer, len(example.ids), is_scored)
    return "\n".join(lines + ["  TRAINED  the completion that the model samples"] * (not example.sequences))
