"""Builds the rewards that the config's `rewards` lists."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from jaxrl.config.rewards import BuiltinReward, FunctionReward, JudgeReward, ModelReward, RewardConfig, UrlReward
from jaxrl.config.roles import REFERENCE
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError, log
from jaxrl.rewards.base import Reward
from jaxrl.rewards.builtin import Builtin, environment_scores
from jaxrl.rewards.function import ASYNC_CALLS, RewardFunction
from jaxrl.rewards.judge import Judge
from jaxrl.rewards.math_answers import WORKERS, MathReward
from jaxrl.rewards.model import RewardModel, open_scorer
from jaxrl.rewards.server import TEXTS_PER_REQUEST, RewardServer
from jaxrl.rewards.tool_caller import ToolCaller
from jaxrl.rewards.trl_caller import ENVIRONMENTS

ENVIRONMENT = Reward("environment", 1.0, environment_scores)


def build_rewards(
    setup: Setup, engine: Engine, tokenizer: Tokenizer, examples: Sequence[Example], *, environment_reward: bool = False
) -> list[Reward]:
    """The config's rewards in its order, and last, with `environment_reward`, what the environment gives."""
    columns = {name for example in examples for name in example.columns}
    has_images = any(example.dialogue.images for example in examples)
    columns |= {"images"} if has_images else set()

    rewards: list[Reward] = []
    implied = [ENVIRONMENT] if environment_reward else []

    def unique(name: str) -> str:
        return f"{name}_{len(rewards)}" if any(other.name == name for other in rewards + implied) else name

    def build(key: str, settings: RewardConfig) -> Reward:
        if isinstance(settings, FunctionReward):
            offered = columns | {ENVIRONMENTS} if setup.config.rollout.environment else columns
            function = RewardFunction(key, settings, offered, tokenizer, has_images)
            fingerprints, handed = {f"{key}.function": function.fingerprint}, function.caller.columns
            threads = (ASYNC_CALLS if function.is_async else 1) if settings.overlap else 0
            return Reward(function.name, settings.weight, function, lambda: fingerprints, threads, columns=handed)
        if isinstance(settings, BuiltinReward) and settings.builtin == "math":
            math = MathReward(key, settings, columns, tokenizer)
            math.check_references(examples)
            return Reward("math", settings.weight, math, threads=WORKERS, part_size=1, columns=math.columns)
        if isinstance(settings, BuiltinReward):
            threads = 0 if settings.builtin == "regex" else 1  # only the main thread can interrupt a pattern
            builtin = Builtin(key, settings, columns)
            return Reward(settings.builtin, settings.weight, builtin, threads=threads, columns=builtin.columns)
        if isinstance(settings, JudgeReward):
            judge = Judge(f"{key}.judge", unique("judge"), settings.judge, columns, tokenizer)
            judge.check(examples)
            threads, size = settings.judge.concurrency, 2 if settings.is_pairwise else 1
            return Reward("judge", settings.weight, judge, judge.fingerprints, threads, size, judge.rubric.columns)
        if isinstance(settings, UrlReward):
            server = RewardServer(key, settings, tokenizer)
            return Reward("server", settings.weight, server, threads=settings.concurrency, part_size=TEXTS_PER_REQUEST)
        path = settings.model if isinstance(settings, ModelReward) else settings.adapter
        # A run's model goes by the run's name.
        name = PurePath(re.sub(r"/(final|best|checkpoints/\d+)$", "", path)).name
        model = RewardModel(name, open_scorer(setup, key, settings, engine))
        model.check(examples, setup.config.rollout)
        return Reward(name, settings.weight, model, lambda: {key: model.scorer.fingerprint()})

    for index, settings in enumerate(setup.config.rewards):
        is_held_out_only = settings.is_pairwise and not setup.config.algorithm.couples_groups
        if is_held_out_only:
            _require_win_rate(f"rewards.{index}", settings.weight, setup)
        reward = build(f"rewards.{index}", settings)
        is_text_model = isinstance(reward.score, RewardModel) and not reward.score.scorer.takes_images
        if has_images and (is_text_model or isinstance(settings, UrlReward | JudgeReward)):
            log.warning(f"the reward {reward.name} reads text alone, and does not see the images.")
        name, is_pairwise = unique(reward.name), settings.is_pairwise
        rewards.append(replace(reward, name=name, is_pairwise=is_pairwise, is_held_out_only=is_held_out_only))
    _keep_logs_apart(rewards)
    return rewards + implied


def _require_win_rate(key: str, weight: float, setup: Setup) -> None:
    """Where the algorithm samples no pairs, a pairwise reward can only compare held-out completions."""
    algorithm = setup.config.algorithm
    if setup.task == "train" and weight:
        raise InputError(
            f"{key} is pairwise, and {algorithm.name} does not sample pairs. Give it `weight: 0` for a win rate on the "
            "held-out rows alone. To train on it, set `pairwise: false`, or set algorithm.name to xpo or online_dpo."
        )
    if REFERENCE not in algorithm.roles:
        advice = "Set algorithm.reference=true" if hasattr(algorithm, "reference") else f"{algorithm.name} has none"
        raise InputError(f"{key} is pairwise, and compares with the reference. {advice}.")


def _keep_logs_apart(rewards: Sequence[Reward]) -> None:
    """Where several functions may return a dict, each logs under its name, or their `acc`s would be averaged as one."""
    functions = {reward.name: reward.score for reward in rewards if isinstance(reward.score, RewardFunction)}
    names = [name for name, function in functions.items() if isinstance(function.caller, ToolCaller)]
    for name in names if len(names) > 1 else ():
        functions[name].log_prefix = f"{name}/"
