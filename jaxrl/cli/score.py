"""`jaxrl score`."""

from pathlib import Path

from jaxrl.api import run_on_backend
from jaxrl.cli import inference
from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat.messages import Dialogue
from jaxrl.data.sources.row import Row
from jaxrl.distributed.leader import BuildEngine
from jaxrl.errors import InputError
from jaxrl.rewards.model import open_scorer
from jaxrl.trainer.models import check_weights, find_models, log_fallbacks

KEYS = (
    *inference.KEYS,
    "model.path",
    *(f"rewards.0.{key}" for key in ("label", "reads", "score_at", "revision", "base", "quantization")),
)
COLUMNS = {1: ("score",), 2: ("chosen_score", "rejected_score")}  # by the number of a row's completions


def score(model: str, data: str, overrides: list[str]) -> None:
    """Print each row with a reward model's score for its completion, or for both of a pair, as JSON lines."""
    if (model in ("math", "judge") or model.endswith((".yaml", ".yml"))) and not Path(model).is_dir():
        advice = "To try `math`, a judge or a function, name it in a config's `rewards` and run `jaxrl eval CONFIG`"
        raise InputError(f"score takes a reward model, and {model} is none. {advice}.")
    kind = "adapter" if any(override.startswith("model.path=") for override in overrides) else "model"
    with inference.temporary_job("score", KEYS, model, data, {kind: model}, overrides) as config:
        run_on_backend(config, _print_scores, "score")


def _print_scores(config: Config, build_engine: BuildEngine) -> None:
    setup = find_models(config, "score")
    log_fallbacks(setup)
    engine, settings = build_engine(setup) if setup.models else None, config.rewards[0]
    assert isinstance(settings, LearnedReward)
    scorer = open_scorer(setup, "rewards.0", settings, engine)

    def encode(row: Row, dialogue: Dialogue) -> tuple[Row, list[object]]:
        if not dialogue.completions:
            raise InputError("it has nothing to score, such as a `completion`")
        return row, [scorer.encode(dialogue, completion) for completion in dialogue.completions]

    batches = inference.read_batches(config, encode, scorer.takes_images)
    check_weights(setup)
    if engine:
        engine.load()
    for batch in batches:
        scores = iter(scorer.scores([text for _, texts in batch for text in texts]))
        records = [row.content | {name: next(scores) for name in COLUMNS[len(texts)]} for row, texts in batch]
        inference.print_records(records)
