"""The real loop and a tiny transformer must reach the distribution that the maths says, not just a higher reward.

Each problem has few enough completions to list. The reference is a transformer fitted to the problem's probabilities.
"""

import itertools
import shutil
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.formats.tensors import write_tensors
from jaxrl.jax_backend import devices
from jaxrl.rollout.lookahead import Lookahead
from tests import tiny
from tests.vllm.stand_in import StandIn

pytestmark = pytest.mark.slow

TORCH = pytest.mark.torch
TOLERANCE = 0.03  # total variation
BETA = 0.5
# The prompt's tokens are among those that a completion can hold, so the vocabulary is the problem's own.
PROMPT = "a b"

# A: one token, out of four.
ARMS = ("<end>", "a", "b", "c")
ARM_REFERENCE = np.array([0.5, 0.3, 0.15, 0.05])
ARM_OPTIMUM = np.array([0.09702, 0.15823, 0.21506, 0.52969])
ARM_OPTIMISTIC = np.array([0.00665, 0.03855, 0.09346, 0.86134])  # XPO's stationary point at alpha = 0.05

# B: up to three tokens out of a, b and the end, E. The missing-EOS penalty is part of the reward.
LETTERS = "Eab"
NEXT_LETTER = {"": (0.2, 0.5, 0.3), "a": (0.3, 0.2, 0.5), "b": (0.4, 0.4, 0.2)}
TEXT_OPTIMUM = {
    "E": 0.08028, "aE": 0.06021, "bE": 0.07942, "aaE": 0.01204, "abE": 0.48903,
    "baE": 0.02383, "bbE": 0.02619, "aaa": 0.00109, "aab": 0.03309, "aba": 0.06618,
    "abb": 0.05456, "baa": 0.00215, "bab": 0.06547, "bba": 0.00354, "bbb": 0.00292,
}  # fmt: skip
TEXT_OPTIMAL_VALUE = 0.45638

REWARDS = """
def arm(completion_ids):
    return [(0, 0.5, 1, 2)[ids[0]] for ids in completion_ids]

def text(completions):
    return [("a b" in text) + 0.25 * text.count("b") for text in completions]
"""


def every_completion(completions):
    return tiny.batch_of([[1, 2]], [completions])


ARM_COMPLETIONS = every_completion([[arm] for arm in range(4)])
TEXT_COMPLETIONS = every_completion([[LETTERS.index(letter) for letter in text] for text in TEXT_OPTIMUM])


def text_reference():
    steps = [itertools.pairwise(["", *text]) for text in TEXT_OPTIMUM]
    return np.array([np.prod([NEXT_LETTER[last][LETTERS.index(new)] for last, new in pairs]) for pairs in steps])


def distribution(engine, completions):
    return np.exp(completions.sum(engine.forward(POLICY, completions).logprobs))


def total_variation(first, second):
    return np.abs(first - np.array(second)).sum() / 2


def fit_reference(folder, words, completions, probabilities):
    model = tiny.save_model(folder / "random", words=words, controls=("<end>",))
    configure = tiny.Configure(tiny.save_job(folder, model))
    tiny.write_rows(folder / "prompts.jsonl", [{"prompt": PROMPT}])
    (folder / "rewards.py").write_text(tiny.REWARDS + REWARDS)
    with mock.patch.object(devices, "find_devices", lambda _: jax.devices()[:1]):
        engine = configure.job("data.chat_template=none", "model.lora=null", "algorithm.name=xpo").engine
    for rate in np.linspace(3e-3, 0, 800):
        engine.update(tiny.likelihood(completions, probabilities), rate)
    # Adam leaves about 1e-4. The targets are those of the exact reference, so any misfit counts against the tests.
    assert total_variation(distribution(engine, completions), probabilities) < TOLERANCE / 30
    fitted = {name.removeprefix("policy/"): weight for name, weight in engine.weights().items()}
    write_tensors(shutil.copytree(model, folder / "reference") / "model.safetensors", fitted)
    return configure


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    return fit_reference(tmp_path_factory.mktemp("arms"), ARMS[1:], ARM_COMPLETIONS, ARM_REFERENCE)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return fit_reference(tmp_path_factory.mktemp("texts"), ("a", "b"), TEXT_COMPLETIONS, text_reference())


def trained_engine(configure, reward, steps, *overrides, callbacks=(), algorithm=f"algorithm.beta={BETA}"):
    folder = configure.path.parent
    config = configure(
        f"model.path={folder / 'reference'}",
        f"rewards.0.function={folder / 'rewards.py'}:{reward}",
        "data.chat_template=none",
        algorithm,
        f"train.steps={steps}",
        f"train.save_every={steps}",
        "train.batch_size=64",
        "train.micro_batch_size=256",
        "train.schedule=linear",
        f"output_dir={tempfile.mkdtemp(dir=folder)}",
        *overrides,
    )
    jaxrl.train(config, callbacks=callbacks)
    return tiny.loaded_job(config, steps).engine


@pytest.mark.parametrize(
    ("engine", "critic"),
    [tiny.long("jax", "shared"), ("jax", "separate"), pytest.param("torch", "shared", marks=[TORCH, pytest.mark.long])],
)
def test_ppo_reaches_the_optimum_of_a_three_token_language(texts, engine, critic):
    settings = [f"backend={engine}", "model.lora=null", "rollout.max_new_tokens=3", "rollout.missing_eos_penalty=1"]
    engine = trained_engine(texts, "text", 200, *settings, "train.learning_rate=1e-3", f"algorithm.critic={critic}")
    distance = total_variation(distribution(engine, TEXT_COMPLETIONS), list(TEXT_OPTIMUM.values()))
    first_value = engine.forward(POLICY, TEXT_COMPLETIONS).values[0]
    print(f"PPO, {critic} critic: total variation {distance:.4f}, value {first_value:.4f}")
    assert distance < TOLERANCE
    assert first_value == pytest.approx(TEXT_OPTIMAL_VALUE, abs=0.02)


@pytest.mark.long
@pytest.mark.parametrize("cap", ["auto", "null"])
def test_ppo_reaches_the_optimum_at_a_staleness_of_four(texts, backend, cap):
    """Without importance weights too, since the old weights catch up once the policy has settled."""
    advance, rows = Lookahead.advance, []

    def sample_at_once(self, step, start):
        """Left to itself, the server would write some tokens with newer weights, as the timing fell."""
        examples = advance(self, step, start)
        self.take(0, len(examples) * min(5, self.clock(step).steps - step + 1))
        return examples

    with StandIn(texts.path.parent / "reference") as server, mock.patch.object(Lookahead, "advance", sample_at_once):
        language = ["model.lora=null", "rollout.max_new_tokens=3", "rollout.missing_eos_penalty=1"]
        stale = [f"rollout.server={server.url}", "rollout.max_staleness=4"]
        settings = [f"backend={backend}", "train.learning_rate=1e-3", f"algorithm.importance_cap={cap}"]
        engine = trained_engine(texts, "text", 200, *language, *stale, *settings, callbacks=[rows.append])
    assert [row["staleness"] for row in rows] == [0, 1, 2, 3] + [4] * 196
    distance = total_variation(distribution(engine, TEXT_COMPLETIONS), list(TEXT_OPTIMUM.values()))
    print(f"PPO at a staleness of 4, {' '.join(settings)}: total variation {distance:.4f}")
    assert distance < TOLERANCE and ("importance_weight" in rows[-1]) == (cap == "auto")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        tiny.long(["algorithm.alpha=0", "model.lora=null"], ARM_OPTIMUM),
        # Had the second sample come from the adapted model, this would end at ARM_OPTIMUM, 0.33 away.
        tiny.long(["algorithm.alpha=0.05", "train.learning_rate=5e-3"], ARM_OPTIMISTIC),
        pytest.param(
            ["algorithm.alpha=0.05", "train.learning_rate=5e-3", "backend=torch"], ARM_OPTIMISTIC, marks=TORCH
        ),
        tiny.long(
            ["algorithm.alpha=0", "algorithm.labels=hard", "algorithm.loss=ipo"], [0.27329, 0.32917, 0.27776, 0.11978]
        ),
        tiny.long(["algorithm.alpha=0", "algorithm.replay_updates=1"], ARM_OPTIMUM),
    ],
    ids=["alpha 0", "alpha 0.05 under LoRA", "the same in torch", "IPO on hard labels", "replay"],
)
def test_xpo_reaches_its_stationary_point_on_a_bandit(arms, settings, expected):
    xpo = ["algorithm.name=xpo", "algorithm.labels=bradley_terry", "rollout.max_new_tokens=1"]
    engine = trained_engine(arms, "arm", 120, *xpo, "train.learning_rate=1e-3", *settings)
    distance = total_variation(distribution(engine, ARM_COMPLETIONS), expected)
    print(f"XPO, {settings}: total variation {distance:.4f}")
    assert distance < TOLERANCE


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        tiny.long("name=online_dpo", ARM_OPTIMUM),
        tiny.long("name=online_dpo loss=ipo labels=hard", [0.28310, 0.30621, 0.27332, 0.13738]),
        # A correct GRPO does not reach the optimum. The nearest of these to it, or to another, is 0.064 away.
        ("name=grpo group_size=4", [0.15037, 0.16883, 0.20061, 0.48019]),
        tiny.long("name=grpo group_size=4 kl_correction=false", [0.15709, 0.10920, 0.06844, 0.66527]),
        tiny.long("name=grpo group_size=4 variant=dr_grpo", [0.17783, 0.22588, 0.23910, 0.35719]),
    ],
)
def test_online_dpo_and_grpo_reach_their_own_limits_on_a_bandit(arms, algorithm, expected):
    settings = [f"algorithm.{setting}" for setting in algorithm.split()]
    settings += ["rollout.max_new_tokens=1", "model.lora=null", "train.learning_rate=1e-3"]
    engine = trained_engine(arms, "arm", 120, *settings, *["train.batch_size=48"] * ("grpo" in algorithm))
    distance = total_variation(distribution(engine, ARM_COMPLETIONS), expected)
    print(f"{algorithm}: total variation {distance:.4f}")
    assert distance < TOLERANCE


@pytest.mark.long
def test_rloo_reaches_the_optimum_of_a_three_token_language(texts):
    """With the KL as a per-token loss, it would settle 0.106 away, at a higher reward."""
    settings = ["algorithm.name=rloo", "model.lora=null", "rollout.max_new_tokens=3", "rollout.missing_eos_penalty=1"]
    engine = trained_engine(texts, "text", 200, *settings, "train.learning_rate=1e-3", "train.batch_size=24")
    distance = total_variation(distribution(engine, TEXT_COMPLETIONS), list(TEXT_OPTIMUM.values()))
    print(f"RLOO: total variation {distance:.4f}")
    assert distance < TOLERANCE


def distilled(configure, reward, steps, *overrides):
    """A random policy, with the problem's reference as its teacher."""
    folder = configure.path.parent
    algorithm = f"algorithm={{name: distill, teacher: {folder / 'reference'}}}"
    policy = f"model.path={folder / 'random'}", "model.lora=null", "train.learning_rate=3e-3"
    return trained_engine(configure, reward, steps, *policy, *overrides, algorithm=algorithm)


@pytest.mark.parametrize("engine", ["jax", pytest.param("torch", marks=[TORCH, pytest.mark.long])])
def test_distillation_reaches_its_teacher(texts, engine):
    engine = distilled(texts, "text", 100, f"backend={engine}", "rewards=[]", "rollout.max_new_tokens=3")
    distance = total_variation(distribution(engine, TEXT_COMPLETIONS), text_reference())
    print(f"distillation: total variation {distance:.4f}")
    assert distance < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("group_size", [1, 2])
def test_distillation_with_a_reward_reaches_the_optimum_around_its_teacher(arms, backend, group_size):
    settings = f"algorithm.teacher_weight={BETA}", f"algorithm.group_size={group_size}", "rollout.max_new_tokens=1"
    settings += ("train.learning_rate=1e-3", "train.batch_size=256")  # here the gradient stays noisy at the optimum
    engine = distilled(arms, "arm", 120, f"backend={backend}", *settings)
    distance = total_variation(distribution(engine, ARM_COMPLETIONS), ARM_OPTIMUM)
    print(f"distillation with a reward: total variation {distance:.4f}")
    assert distance < TOLERANCE
