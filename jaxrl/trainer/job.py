"""From a config to all the parts of a run. Whatever can be wrong with the input is found here, before weights load."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from jaxrl.algorithms.base import ALGORITHMS, Algorithm
from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.config.schedules import Clock, count_of, count_steps
from jaxrl.config.user_code.importing import forget_imported_files
from jaxrl.config.user_code.loaded import load_function
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.messages import PARTS
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.template_file import TemplateFile
from jaxrl.data.datasets import Dataset, LargeDataset, rows_drawn
from jaxrl.data.episode_rows import EpisodeRows
from jaxrl.data.examples import READINGS, Example, await_images, prefetch_images, token_limit
from jaxrl.data.reader import Reader
from jaxrl.data.row_sets import EVAL, TRAIN, Data, read_data, read_held_out
from jaxrl.data.sources.mixing import stream_rows
from jaxrl.data.sources.paths import find_sources
from jaxrl.engine.protocol import Engine
from jaxrl.engine.roles import trained_shapes
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import InputError, log
from jaxrl.models.listed import ListedArchitecture
from jaxrl.models.model import Model
from jaxrl.rewards.assemble import build_rewards
from jaxrl.rewards.base import Reward
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.rollout.environments.base import Environments
from jaxrl.rollout.environments.loading import load_environments
from jaxrl.rollout.episodes import Player
from jaxrl.rollout.vllm.command import model_length
from jaxrl.rollout.vllm.sampler import ServerSampler
from jaxrl.rollout.worker import RolloutWorker
from jaxrl.run.export import with_stop_tokens
from jaxrl.run.identity import Identity
from jaxrl.run.summary import Conditions
from jaxrl.trainer.models import check_inputs, check_weights, find_models, log_fallbacks


@dataclass(frozen=True)
class Job:
    identity: Identity
    policy: Model
    engine: Engine
    worker: RolloutWorker
    algorithm: Algorithm
    data: Data
    _upcoming: dict[int, list[Example]] = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.identity.config

    @property
    def train(self) -> Dataset:
        return self.data.train

    @property
    def eval(self) -> Dataset:
        return self.data.held_out

    @property
    def changed_eval_set(self) -> str | None:
        """A digest of the held-out rows, or None if they are those that the run started with."""
        digest = self.eval.fingerprint()
        return None if digest == self.identity.fingerprints[EVAL] else digest[:16]

    @property
    def eval_conditions(self) -> Conditions:
        """What two evaluations must share to be compared: their rows, their settings and their rewards."""
        return self.changed_eval_set, self.identity.eval_settings

    @property
    def steps(self) -> int:
        return count_steps(self.config.train, self.train.size or 0)

    def is_due(self, every: float | str, step: int) -> bool:
        """Whether train.save_every or train.eval_every falls on this step. The start and the end always do."""
        if step in (0, self.steps):
            return True
        if isinstance(every, str):
            return int(self.clock(step + 1).epoch) > int(self.clock(step).epoch)
        return step % count_of(every, self.steps) == 0

    def clock(self, step: int) -> Clock:
        return Clock(step, self.steps, max(step - 1, 0) * self.config.train.batch_size / (self.train.size or math.inf))

    def examples(self, step: int) -> Sequence[Example]:
        """A step's examples. The next step's images are decoded while these are in use."""
        size = self.config.train.batch_size
        start = rows_drawn(step - 1, size, self.algorithm.state)
        if lookahead := self.algorithm.lookahead:
            return lookahead.advance(step, start)
        examples = self._upcoming.get(start) or self._start(start, step)
        self._upcoming.clear()
        if step < self.steps:
            self._upcoming[start + size] = self._start(start + size, step + 1)
        return await_images(examples)

    def _start(self, start: int, step: int) -> list[Example]:
        places = partial(self.train.places, self.config.train.seed, count=self.config.train.batch_size)
        examples = prefetch_images([self.train[place] for place in places(start)])
        self.train.expect(places(start + len(examples)) if step < self.steps else ())
        return examples


def prepare(
    config: Config,
    build_engine: Callable[[Setup], Engine],
    keeps_tied: bool = False,
    as_first_release: bool = False,
    task: Task = "train",
) -> Job:
    forget_imported_files()
    settings = config.algorithm.user_functions if task == "train" else {}
    functions = {name: load_function(f"algorithm.{name}", setting) for name, setting in settings.items()}
    is_held_out_only = task == "evaluate" and bool(config.data.eval) and config.data.train == config.data.eval
    for key in [EVAL] if is_held_out_only else data_keys(config):  # a wrong path shows before a model is fetched
        find_sources(key, config.data)
    setup = find_models(config, task, keeps_tied=keeps_tied, as_first_release=as_first_release)
    log_fallbacks(setup)
    if task == "train":
        _require_classifier(setup)
    config, encoder = setup.config, PolicyEncoder.of(setup.policy, setup.config)
    setup = setup.within_vocabulary(encoder.tokenizer.inner.get_vocab().values())
    engine = build_engine(setup)

    check_inputs(setup, encoder.tokenizer)
    player = player_for(config, encoder)
    reader, environments = reader_for(setup, encoder, player), player.environments if player else None
    data = read_held_out(reader) if is_held_out_only else read_data(reader)
    if task == "evaluate" and not data.held_out.examples:
        log.info("The job holds out no rows, so all of data.train is evaluated.")
        data = replace(data, held_out=_all_training_rows(data, reader))
    train, held_out = data.train, data.held_out
    _require_positions(setup, train.longest(1) if task == "train" else ())
    _require_positions(setup, held_out.examples, is_held_out=True)
    examples, gives_rewards = train.examples + held_out.examples, bool(environments and environments.gives_rewards)
    rewards = build_rewards(setup, engine, encoder.tokenizer, examples, environment_reward=gives_rewards)
    consumers: list[Reward | Environments] = [*rewards, environments] if environments else [*rewards]
    reader.unread.name(lambda column: any(x.reads_column(column) for x in consumers))
    sampler = ServerSampler(setup, engine, encoder) if config.rollout.server else EngineSampler.of(engine, encoder)
    has_reward = config.algorithm.needs_rewards or any(reward.weight for reward in rewards)
    worker = RolloutWorker(config.rollout, config.train.seed, sampler, encoder, rewards, player, has_reward)
    kind = ALGORITHMS[config.algorithm.name]
    limit = min(token_limit(config.data, "max_tokens"), _positions(setup))
    algorithm = kind(config.algorithm, engine, worker, train, config.train.seed, functions=functions, max_tokens=limit)
    algorithm.check(config.train.batch_size)

    # Last, because it is where the weights are downloaded.
    check_weights(setup)
    fingerprints = data.fingerprints() | {function.key: function.fingerprint for function in functions.values()}
    for consumer in consumers:
        fingerprints |= consumer.fingerprints()
    fingerprints["model.path"] = setup.policy.base.fingerprint()
    if setup.policy.adapter:
        fingerprints["model.adapter"] = setup.policy.fingerprint()
    fingerprints |= {model.key: model.fingerprint() for model in setup.other_starts.values()}
    if template_file := encoder.template if isinstance(encoder.template, TemplateFile) else None:
        fingerprints["data.chat_template"] = template_file.fingerprint()
    # Changes are accepted for one start, and not by the config.yaml that the run writes.
    config = config.model_copy(update={"data": config.data.model_copy(update={"accept_changes": False})})
    base, shapes = setup.policy.base, trained_shapes(setup)
    identity = Identity(config, fingerprints, base.config, shapes, base.is_untied, as_first_release=as_first_release)
    policy = replace(setup.policy, new_template=template_file.source if template_file else None)
    if config.algorithm.trains_reward_model:
        template = "none" if not _has_turns(train) else "auto" if template_file else config.data.chat_template
        policy = replace(policy, chat_template=template)
    else:
        policy = with_stop_tokens(policy, encoder, _has_turns(train), is_adapter=bool(config.model.lora))
    return Job(identity, policy, engine, worker, algorithm, data)


def data_keys(config: Config) -> list[str]:
    return [TRAIN] * bool(config.data.train) + [EVAL] * bool(config.data.eval)


def player_for(config: Config, encoder: PolicyEncoder) -> Player | None:
    """Loads the job's tools and environments, if it has any."""
    if not (environments := load_environments(config.rollout, takes_images=bool(encoder.processor))):
        return None
    if config.algorithm.needs_rewards and not config.rewards and not environments.gives_rewards:
        raise InputError(
            f"rewards is required for {config.algorithm.name}, since rollout.environment has no `get_reward`. Add "
            "either, or if its `step` returns the rewards, set rollout.environment_api=gym."
        )
    return Player.of(encoder, environments, config)


def reader_for(setup: Setup, encoder: PolicyEncoder, player: Player | None) -> Reader[Example]:
    algorithm, data = setup.config.algorithm, setup.config.data
    as_example, parts = READINGS[algorithm.rows]
    encode = partial(as_example, data, encoder)
    if algorithm.trains_reward_model:
        untrained = replace(
            setup.policy, chat_template=data.chat_template, template_variables=data.chat_template_kwargs
        )
        parts = PARTS
        encode = partial(as_example, data, ScoreEncoder(untrained, encoder.tokenizer, LearnedReward(), "auto"))
    episodes = EpisodeRows(player.environments.schemas, bool(setup.config.rollout.environment)) if player else None
    if episodes and episodes.has_environment:
        encode = partial(encode, may_be_empty=True)
    return Reader(data, encode, bool(setup.policy.base.vision), parts, episodes)


def _all_training_rows(data: Data, reader: Reader[Example]) -> Dataset:
    """Every row of data.train, checked. Of a large set or a stream, training checks only a sample."""
    if not isinstance(data.train, LargeDataset):
        return data.train
    rows = data.sets[TRAIN].rows or stream_rows(TRAIN, reader.config)
    return Dataset(*reader.usable(TRAIN, rows))


def _require_classifier(setup: Setup) -> None:
    """Refuses to train a reward model that could not be loaded afterwards."""
    base = setup.policy.base
    if not isinstance(arch := base.architecture, ListedArchitecture) or base.as_first_release:
        return
    if setup.config.algorithm.trains_reward_model and not arch.has_classifier:
        raise InputError(f"transformers has no sequence classifier for {base}, so nothing could run that reward model.")


def _positions(setup: Setup) -> int:
    """The most tokens in a sequence, where a table of positions such as GPT-2's or a vLLM server limits them."""
    archs = (model.base.architecture for model in (setup.policy, *setup.other_starts.values()))
    tables = [x.longest for x in archs if isinstance(x, ListedArchitecture) and x.longest]
    served = model_length(setup.policy.base) if setup.config.rollout.server else None
    return min(filter(None, [*tables, served]), default=sys.maxsize)


def _require_positions(setup: Setup, examples: Sequence[Example], is_held_out: bool = False) -> None:
    """Refuses rows that would run past the models' last position."""
    config, rollout = setup.config, setup.config.held_out_rollout if is_held_out else setup.config.rollout
    positions = _positions(setup)
    section = "eval" if is_held_out and config.eval.max_new_tokens else "rollout"
    keys = f"data.max_prompt_tokens or {section}.max_new_tokens" if config.algorithm.is_online else "data.max_tokens"
    for example in examples:
        # What `reset` adds to a prompt is not known yet.
        limit = token_limit(config.data, "max_prompt_tokens", example.prompt_images.tokens)
        prompt = limit if rollout.environment else example.tokens
        length = prompt + rollout.max_new_tokens * config.algorithm.is_online
        if length > positions:
            raise InputError(f"{example.row} can reach {length} tokens, and the model has {positions}. Lower {keys}.")


def _has_turns(train: Dataset) -> bool:
    """Whether any row is in the chat format, and not all are raw text."""
    return any(example.dialogue.is_rendered or not example.dialogue.is_raw for example in train.examples)
