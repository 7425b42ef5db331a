"""From a config to all the parts of a run. Whatever can be wrong with the input is found here, before weights load."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from converters.errors import InputError
from jaxrl.algorithms.ppo import Ppo
from jaxrl.algorithms.rollout import Algorithm, Sampler
from jaxrl.algorithms.xpo import Xpo
from jaxrl.config import Config, FunctionReward, PpoConfig
from jaxrl.data.examples import Dataset, Example, read_dataset
from jaxrl.data.order import rows_of_step
from jaxrl.data.sources import find_files
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import Engine, Setup
from jaxrl.hub import ModelFiles
from jaxrl.planning.models import check_weights, find_models
from jaxrl.rewards.base import Reward
from jaxrl.rewards.function import RewardFunction
from jaxrl.rewards.model import RewardModel
from jaxrl.run.identity import Identity
from jaxrl.schedules import Clock


@dataclass(frozen=True)
class Job:
    identity: Identity
    base: ModelFiles
    engine: Engine
    sampler: Sampler
    algorithm: Algorithm
    train: Dataset
    eval: Dataset

    @property
    def config(self) -> Config:
        return self.identity.config

    @property
    def steps(self) -> int:
        settings = self.config.train
        # Rounded first: 0.1 * 3 is a hair above 0.3.
        return settings.steps or math.ceil(round(settings.epochs * len(self.train.examples) / settings.batch_size, 9))

    def clock(self, step: int) -> Clock:
        return Clock(step, self.steps, max(step - 1, 0) * self.config.train.batch_size / len(self.train.examples))

    def examples(self, step: int) -> list[Example]:
        settings, examples = self.config.train, self.train.examples
        return [examples[row] for row in rows_of_step(settings.seed, step, settings.batch_size, len(examples))]


def prepare(config: Config, build_engine: Callable[[Setup], Engine]) -> Job:
    files = {"data.train": find_files("data.train", config.data.train)}
    if config.data.eval:
        files["data.eval"] = find_files("data.eval", config.data.eval)
    setup = find_models(config)
    engine = build_engine(setup)

    tokenizer = Tokenizer(setup.policy)
    datasets = {key: read_dataset(key, paths, config.data, tokenizer) for key, paths in files.items()}
    columns = {name for dataset in datasets.values() for example in dataset.examples for name in example.columns}
    rewards = _rewards(setup, engine, columns)
    sampler = Sampler(setup.config, engine, tokenizer, rewards, _stop_ids(setup, tokenizer))
    settings = config.algorithm
    algorithm = Ppo(settings, sampler) if isinstance(settings, PpoConfig) else Xpo(settings, sampler)

    # Last, because it is where the weights are downloaded.
    check_weights(setup)
    fingerprints = {key: dataset.fingerprint() for key, dataset in datasets.items()}
    fingerprints |= {model.key: model.fingerprint() for model in (setup.policy, *setup.reward_models.values())}
    fingerprints |= {
        each.score.key: each.score.fingerprint for each in rewards if isinstance(each.score, RewardFunction)
    }
    if setup.adapter:
        fingerprints["model.adapter"] = setup.adapter.fingerprint()
    held_out = datasets.get("data.eval", Dataset([], []))
    identity = Identity(setup.config, fingerprints, setup.policy.config)
    return Job(identity, setup.policy, engine, sampler, algorithm, datasets["data.train"], held_out)


def _rewards(setup: Setup, engine: Engine, columns: set[str]) -> list[Reward]:
    rewards: list[Reward] = []
    for index, settings in enumerate(setup.config.rewards):
        key = f"rewards.{index}"
        score: RewardFunction | RewardModel
        if isinstance(settings, FunctionReward):
            score = RewardFunction(f"{key}.function", settings.function, columns)
            name = score.name
        else:
            score = RewardModel(engine, key, setup.reward_models[key], setup.config.data.chat_template == "none")
            name = PurePath(settings.model).name
        is_taken = any(reward.name == name for reward in rewards)
        rewards.append(Reward(f"{name}_{index}" if is_taken else name, settings.weight, score))
    return rewards


def _stop_ids(setup: Setup, tokenizer: Tokenizer) -> tuple[int, ...]:
    extra, vocabulary = setup.config.rollout.stop_ids, tokenizer.size
    if max(extra, default=0) >= vocabulary:
        raise InputError(f"rollout.stop_ids: {max(extra)} is not among the {vocabulary} ids of {setup.policy}.")
    return tuple(sorted(number for number in {*setup.policy.eos_ids(), tokenizer.eos_id, *extra} if number is not None))
