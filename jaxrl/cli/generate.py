"""`jaxrl generate`."""

from functools import partial
from itertools import chain

from jaxrl.api import run_on_backend
from jaxrl.cli import inference
from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import with_completion
from jaxrl.data.examples import as_prompt
from jaxrl.distributed.leader import BuildEngine
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.errors import InputError
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.rollout.worker import RolloutWorker
from jaxrl.trainer.models import check_weights, find_models, log_fallbacks

KEYS = (
    *inference.KEYS,
    *("model.adapter", "model.revision", "model.quantization"),
    *("data.max_prompt_tokens", "data.enable_thinking", "rollout.", "train.seed"),
)
UNUSED_REWARD = {"builtin": "length", "tokens": 1}  # the schema is that of a job, which must have one


def generate(model: str, data: str, overrides: list[str]) -> None:
    """Print each row with a model's completion of its prompt, as JSON lines."""
    if any(override.startswith(("rollout.tools", "rollout.environment")) for override in overrides):
        advice = "Name them in a config, and `jaxrl eval CONFIG --completions FILE` writes each episode"
        raise InputError(f"generate samples one turn, and runs no tools or environment. {advice}.")
    with inference.temporary_job("generate", KEYS, model, data, UNUSED_REWARD, overrides) as config:
        run_on_backend(config, _print_completions, "generate")


def _print_completions(config: Config, build_engine: BuildEngine) -> None:
    """Samples with the random numbers of an evaluation, so that it repeats a run's held-out completions."""
    setup = find_models(config, "generate")
    log_fallbacks(setup)
    encoder = PolicyEncoder.of(setup.policy, config)
    engine = build_engine(setup.within_vocabulary(encoder.tokenizer.inner.get_vocab().values()))
    batches = inference.read_batches(config, partial(as_prompt, config.data, encoder), bool(setup.policy.base.vision))
    examples = list(chain.from_iterable(batches))
    check_weights(setup)
    engine.load()
    worker = RolloutWorker(config.rollout, config.train.seed, EngineSampler.of(engine, encoder), encoder)
    slots = RolloutSizes.of(engine.budget, engine.budget.footprint.specs.roles[POLICY].network).slots
    # The host holds the pixels and features of every image in the queue.
    has_images = any(example.prompt_images.images for example in examples)
    queue = config.train.batch_size if has_images else 2 * slots * engine.budget.row_shards
    for completion, stopped in worker.complete(examples, queue):
        example = completion.example
        inference.print_records(
            [with_completion(example.row.content, example.dialogue, completion.text) | {"eos": stopped}]
        )
