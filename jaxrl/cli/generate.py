"""`jaxrl generate`."""

from functools import partial

from jaxrl.api import run_on_backend
from jaxrl.cli import inference
from jaxrl.config import Config
from jaxrl.config.schedules import Clock
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import with_completion
from jaxrl.data.examples import as_prompt
from jaxrl.distributed.leader import BuildEngine
from jaxrl.rollout.rollout import RolloutWorker
from jaxrl.rollout.sampler import EngineSampler
from jaxrl.trainer.models import check_weights, find_models, log_fallbacks

KEYS = (
    *inference.KEYS,
    *("model.adapter", "model.revision", "model.quantization"),
    *("data.max_prompt_tokens", "data.enable_thinking", "rollout.", "train.seed"),
)
UNUSED_REWARD = {"builtin": "length", "tokens": 1}  # the schema is that of a job, which must have one


def generate(model: str, data: str, overrides: list[str]) -> None:
    """Print each row with a model's completion of its prompt, as JSON lines."""
    with inference.temporary_job("generate", KEYS, model, data, UNUSED_REWARD, overrides) as config:
        run_on_backend(config, _print_completions)


def _print_completions(config: Config, build_engine: BuildEngine) -> None:
    """Samples with the random numbers of an evaluation, so that it repeats a run's held-out completions."""
    setup = find_models(config, "generate")
    log_fallbacks(setup)
    engine, encoder = build_engine(setup), PolicyEncoder.of(setup.policy, config)
    batches = inference.read_batches(config, partial(as_prompt, config.data, encoder), bool(setup.policy.base.vision))
    check_weights(setup)
    engine.load()
    worker = RolloutWorker(config.rollout, config.train.seed, EngineSampler(engine), encoder)
    for number, examples in enumerate(batches):
        rollout = worker.roll_out_held_out(examples, number * config.train.batch_size, Clock(0, 0, 0))
        inference.print_records(
            with_completion(example.row.content, example.dialogue, completion.text) | {"eos": stopped}
            for example, completion, stopped in zip(examples, rollout.completions, rollout.stopped[:, 0], strict=True)
        )
