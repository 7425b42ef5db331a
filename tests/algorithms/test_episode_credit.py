"""Over several turns too, each algorithm must learn what the maths says, from what the environment shows it."""

import itertools

import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.engine.sequences import Batch, TokenSequence
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.long]

TORCH = pytest.mark.torch
WORDS = ("<end>", "a", "b", "c")
BETA = 0.5
FIRST_REWARDS = np.array([0, 1, 0.25, -0.5])
HEADS = np.array([0.5, 0.1, 0.5, 0.9])  # the chance of the first observation, after each first turn
OBSERVATIONS = ([1, 1], [2, 3])
SECOND_REWARDS = np.array([[0, 0, 1, 2], [0.5, -1, 0, -1]])


def token(text):
    return WORDS.index(text or "<end>")


class Gamble:
    """The first turn that pays most at once makes the better observation unlikely."""

    def reset(self, seed):
        self.random, self.shown = np.random.default_rng(seed), None

    def step(self, text):
        if self.shown is not None:
            return "", SECOND_REWARDS[self.shown, token(text)], True
        self.shown = int(self.random.random() >= HEADS[token(text)])
        return " ".join(WORDS[n] for n in OBSERVATIONS[self.shown]), FIRST_REWARDS[token(text)], False


class Echo:
    """Whatever the first turn is, it shows a word, and pays if the second turn repeats it."""

    def reset(self, seed):
        (self.word, self.other), self.has_shown = np.random.default_rng(seed).choice(WORDS[1:], 2), False

    def step(self, text):
        if self.has_shown:
            return "", float(text == self.word), True
        self.has_shown = True
        return self.shown(), 0, False

    def shown(self):
        return str(self.word)


class ShuffledEcho(Echo):
    def shown(self):
        return str(self.other)


@pytest.fixture
def two_turns(tmp_path):
    model = tiny.save_model(tmp_path / "model", words=WORDS[1:], controls=WORDS[:1])
    configure = tiny.Configure(tiny.save_job(tmp_path, model))
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "a b"}])

    def two_turns(environment, steps, *overrides):
        settings = {
            "rewards": [],
            "data.chat_template": "none",
            "model.lora": None,
            "rollout": {"environment": environment, "environment_api": "gym", "max_turn_tokens": 1},
            "train": {"steps": steps, "save_every": steps, "batch_size": 64, "micro_batch_size": 256},
            "train.schedule": "linear",
            "train.learning_rate": 1e-3,
            "train.rehearse": False,
        }
        return jaxrl.load_config(jaxrl.load_config(configure(), settings), overrides)

    return two_turns


def every_episode():
    """In the order [first turn, observation, second turn]."""
    mask = np.array([0, 0, 1, 0, 0, 1], bool)
    turns = itertools.product(range(4), OBSERVATIONS, range(4))
    return Batch.of([[TokenSequence(np.array([1, 2, x, *shown, y], np.int32), mask) for x, shown, y in turns]])


def chances(first, second):
    return first[:, None, None] * np.stack([HEADS, 1 - HEADS], 1)[..., None] * second


def policy_of(outputs):
    probabilities = np.exp(outputs.logprobs.reshape(4, 2, 4, 2))
    return probabilities[:, 0, 0, 0], probabilities[..., 1]


def soft_optimum(reference, rewards):
    """The best policy for one decision under the KL term, and its value."""
    weights = reference * np.exp(rewards / BETA)
    return weights / weights.sum(-1, keepdims=True), BETA * np.log(weights.sum(-1))


@pytest.mark.parametrize(
    ("engine", "critic"),
    [("jax", "separate"), ("jax", "shared"), pytest.param("torch", "separate", marks=TORCH)],
)
def test_ppo_reaches_the_optimum_of_two_turns_and_its_critic_places_their_rewards(two_turns, engine, critic):
    config = two_turns(Gamble, 150, f"backend={engine}", f"algorithm.beta={BETA}", f"algorithm.critic={critic}")
    first, second = reference = policy_of(tiny.loaded_job(config).engine.forward(POLICY, every_episode()))
    second, second_values = soft_optimum(second, SECOND_REWARDS)
    first, value = soft_optimum(first, FIRST_REWARDS + HEADS * second_values[:, 0] + (1 - HEADS) * second_values[:, 1])
    optimum = chances(first, second)
    assert np.abs(chances(*reference) - optimum).sum() / 2 > 0.3

    jaxrl.train(config)
    outputs = tiny.loaded_job(config, 150).engine.forward(POLICY, every_episode())
    distance, values = np.abs(chances(*policy_of(outputs)) - optimum).sum() / 2, outputs.values.reshape(4, 2, 4, 2)
    # Had the first turn's reward been left to the end, the second turn's value would count it too.
    value_error = np.sum(optimum.sum(-1) * np.abs(values[:, :, 0, 1] - second_values))
    print(f"total variation {distance:.4f}, value {values.flat[0]:.3f} of {value:.3f}, later off by {value_error:.3f}")
    assert distance < 0.03
    assert values.flat[0] == pytest.approx(value, abs=0.05) and value_error < 0.1


GRPO, XPO = "{name: grpo, group_size: 4, beta: 0.01}", "{name: xpo, labels: hard}"
OTHERS = ["{name: rloo, beta: 0.01}", "{name: online_dpo, labels: hard}"]


@pytest.mark.parametrize(
    ("engine", "algorithm", "environment"),
    [
        *(("jax", algorithm, Echo) for algorithm in (GRPO, XPO, *OTHERS)),
        *(("jax", algorithm, ShuffledEcho) for algorithm in (GRPO, XPO)),
        *(pytest.param("torch", x, task, marks=TORCH) for x in (GRPO, XPO) for task in (Echo, ShuffledEcho)),
    ],
)
def test_a_task_is_learnt_from_its_observation_and_not_without(two_turns, engine, algorithm, environment):
    config = two_turns(environment, 60, f"backend={engine}", f"algorithm={algorithm}", "train.batch_size=24")
    trained = jaxrl.load_config(config, {"model.path": jaxrl.train(config) / "final", "eval.temperature": 0})
    figures = jaxrl.evaluate(trained, data=[{"prompt": "a b"}] * 240)
    reward, error = figures["eval/reward"], figures["eval/reward_stderr"]
    print(f"{algorithm} on {environment.__name__}: {reward:.3f} +/- {error:.3f}")
    assert reward > 0.95 if environment is Echo else abs(reward - 1 / 3) < 3 * error
