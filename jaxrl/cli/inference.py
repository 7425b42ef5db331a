"""`jaxrl generate` and `jaxrl score`: the rows of a file come back as JSON lines, with answers or scores added."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import with_completion
from jaxrl.data.examples import as_prompt
from jaxrl.data.reader import Reader
from jaxrl.data.sources.mixing import stream_rows
from jaxrl.data.sources.row import Row
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.rewards.model import open_scorer
from jaxrl.rollout.rollout import Sampler
from jaxrl.run.logs import Record, as_lines
from jaxrl.trainer.models import check_weights, find_models, log_fallbacks

log = logging.getLogger(__name__)

Item = TypeVar("Item")
SCORE_COLUMNS = {1: ("score",), 2: ("chosen_score", "rejected_score")}


def generate(config: Config, build_engine: Callable[[Setup], Engine]) -> None:
    """It draws the uniforms that an evaluation does, so it repeats a run's held-out answers."""
    setup = find_models(config, "generate")
    log_fallbacks(setup)
    engine, encoder = build_engine(setup), PolicyEncoder.of(setup.policy, config)
    examples = _read(config, partial(as_prompt, config.data, encoder), takes_images=bool(setup.policy.base.vision))
    check_weights(setup)
    engine.load()
    sampler = Sampler(config, engine, encoder, ())
    for start, part in _batches(examples, config.train.batch_size):
        uniforms = sampler.uniforms("evaluation", 0, range(start, start + len(part)))
        rollout = sampler.sample_with(part, [(POLICY, uniforms)], Clock(0, 0, 0))
        records = (
            with_completion(answer.example.row.content, answer.example.dialogue, answer.text) | {"eos": stopped}
            for answer, stopped in zip(rollout.completions, rollout.stopped[:, 0], strict=True)
        )
        _write(records)


def score(config: Config, build_engine: Callable[[Setup], Engine]) -> None:
    setup = find_models(config, "score")
    log_fallbacks(setup)
    engine, settings = build_engine(setup) if setup.models else None, config.rewards[0]
    assert isinstance(settings, LearnedReward)
    scorer = open_scorer(setup, "rewards.0", settings, engine)

    def encode(row: Row, dialogue: Dialogue) -> tuple[Row, list[object]]:
        if not dialogue.completions:
            raise InputError("it has no answer to score, such as a `completion`")
        return row, [scorer.encode(dialogue, answer) for answer in dialogue.completions]

    rows = _read(config, encode, scorer.takes_images)
    check_weights(setup)
    if engine:
        engine.load()
    for _, part in _batches(rows, config.train.batch_size):
        scores = iter(scorer.scores([text for _, texts in part for text in texts]))
        records = (row.content | {name: next(scores) for name in SCORE_COLUMNS[len(texts)]} for row, texts in part)
        _write(records)


def _read(config: Config, encode: Callable[[Row, Dialogue], Item], takes_images: bool) -> list[Item]:
    items, bad_rows = Reader(config.data, encode, takes_images).usable(
        "the data", stream_rows("data.train", config.data)
    )
    for row in bad_rows:
        log.warning(f"skipped {row}: {row.problem}.")
    return items


def _write(records: Iterable[Record]) -> None:
    """JSON is UTF-8, whatever the terminal's encoding."""
    sys.stdout.buffer.write(as_lines(records).encode())
    sys.stdout.buffer.flush()


def _batches(items: Sequence[Item], size: int) -> Iterator[tuple[int, Sequence[Item]]]:
    return ((start, items[start : start + size]) for start in range(0, len(items), size))
