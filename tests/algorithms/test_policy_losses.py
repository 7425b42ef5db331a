"""CISPO, the entropy bonus and a user's own loss and advantages."""

import traceback
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.base import ALGORITHMS
from jaxrl.algorithms.own_functions import OwnLoss, check_advantages, own_advantages
from jaxrl.api import run_on_backend
from jaxrl.config.algorithm import ALGORITHM_CONFIGS
from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.schedules import Clock
from jaxrl.config.user_code.loaded import load_function
from jaxrl.engine.objective import Segments, TokenOutputs
from jaxrl.errors import InputError
from jaxrl.rewards.base import Feedback
from jaxrl.rollout.rollout import Rollout
from jaxrl.trainer.job import prepare
from jaxrl.trainer.step import take_step
from tests import tiny

# The first group's scores differ, and the second's tie.
BATCH, SCORES = tiny.batch_of([[1], [2]], [[[0] * 2, [0]], [[0] * 3, [0] * 4]]), np.array([[3.0, 1], [2, 2]])
OLD, RATIOS = np.full(10, -3.0), np.array([6, 0.9, 0.1, *[1] * 7])
NEW, ENTROPY = OLD + np.log(RATIOS), np.arange(10.0)
ROLLOUT = Rollout(BATCH, [], ["policy"] * 2, OLD, np.ones((2, 2), bool), SCORES, SCORES, Feedback(Clock(1, 1, 0)))
GRPO = "algorithm={name: grpo, group_size: 2}"
HEAD = "def mine(xp, logprobs, old_logprobs, advantages):\n    "


def algorithm_of(name, engine, worker=None, **settings):
    settings = ALGORITHM_CONFIGS[name](**settings)
    functions = {key: load_function(f"algorithm.{key}", x) for key, x in settings.user_functions.items()}
    return ALGORITHMS[name](settings, engine, worker, None, seed=0, functions=functions)


def forward(role, batch):
    return TokenOutputs(*np.stack([OLD, ENTROPY, np.zeros(10)])[:, : batch.loss_lengths.sum()])


def objective_of(name, surplus=(), **settings):
    engine, rollout = SimpleNamespace(forward=forward), replace(ROLLOUT, surplus=list(surplus))
    worker = SimpleNamespace(settings=RolloutConfig(max_new_tokens=4))
    algorithm = algorithm_of(name, engine, worker, epochs=2, beta=0, **settings)
    return algorithm.learn_from(rollout, Clock(1, 1, 0)).objectives[0]


def loss_of(name, **settings):
    return objective_of(name, **settings).evaluate(TokenOutputs(NEW, ENTROPY, np.zeros(10)))["loss"]


def reinforce(xp, logprobs, old_logprobs, advantages):
    return -advantages * logprobs


def clipped(xp, logprobs, old_logprobs, advantages):
    logprobs -= old_logprobs  # which must not reach the other terms
    ratio = xp.exp(logprobs)
    return -xp.minimum(ratio * advantages, xp.clip(ratio, 0.8, 1.2) * advantages) * advantages / advantages


def test_cispo_weighs_each_log_prob_by_its_clipped_ratio():
    grpo = {"policy_loss": "cispo", "variant": "dapo", "scale_advantages": False}
    assert loss_of("grpo", **grpo) == pytest.approx(-(NEW[:3] @ [5, 0.9, -0.1]) / 3)
    narrow = {"clip_range": 0.5, "clip_range_high": 1}
    assert loss_of("grpo", **grpo, **narrow) == pytest.approx(-(NEW[:3] @ [2, 0.9, -0.5]) / 3)
    assert loss_of("rloo", policy_loss="cispo") == pytest.approx(-2 * (NEW[:3] @ [5, 5, -0.1]) / 4)
    advantages = objective_of("ppo").per_token["advantages"]
    expected = -np.mean(np.minimum(RATIOS, 5) * advantages * NEW)
    assert loss_of("ppo", policy_loss="cispo", value_weight=0) == pytest.approx(expected)


def test_a_clipped_token_keeps_its_gradient_under_cispo_and_a_users_ratio_has_one_tokens(configure):
    engine = run_on_backend(configure(GRPO), prepare).engine

    def gradient(name, **settings):
        objective = objective_of(name, **settings)
        targets, segments = objective.loss_inputs(np.arange(4), np.arange(10), BATCH.broadcast(np.arange(4)))

        def loss(xp, x):
            outputs = TokenOutputs(x["new"], x["new"])
            given = {key: x[key] for key in targets} | objective.scalars
            return objective.loss(xp, outputs, given, Segments(*map(xp.asarray, segments)))[0][None]

        return engine.differentiate(loss, targets | {"new": NEW.astype(np.float32)})[1]["new"][:3]

    found = gradient("grpo", policy_loss="cispo", variant="dapo", scale_advantages=False)
    assert found == pytest.approx(-np.array([5, 0.9, -0.1]) / 3)
    found = gradient("rloo", policy_loss=lambda xp, new, old, gains: -gains * xp.exp(new - old))
    assert found == pytest.approx(-2 * np.array([5.4, 5.4, -0.1]) / 4)


@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [("ppo", {}, 10), ("rloo", {}, 10), ("grpo", {}, 10), ("grpo", {"variant": "dapo"}, 3)],
)
def test_the_bonus_is_on_the_mean_entropy_of_the_tokens_that_count(name, settings, tokens):
    gain = loss_of(name, **settings) - loss_of(name, entropy_bonus=0.5, **settings)
    assert gain == pytest.approx(0.5 * ENTROPY[:tokens].mean())
    assert objective_of(name, entropy_bonus=0.5).trains_entropy and not objective_of(name).trains_entropy


def test_a_loss_gets_the_entropy_and_the_reference_by_naming_them():
    def mine(xp, logprobs, old_logprobs, advantages, *, entropy, reference_logprobs):
        return entropy * reference_logprobs + old_logprobs

    assert loss_of("ppo", policy_loss=mine, value_weight=0) == pytest.approx(-3 * ENTROPY.mean() - 3)
    assert objective_of("ppo", policy_loss=mine).trains_entropy
    assert not objective_of("ppo", policy_loss=reinforce).trains_entropy


def assert_built_in_gradient(job, name, loss, **settings):
    algorithms = [algorithm_of(name, job.engine, job.worker, **settings, policy_loss=x) for x in (loss, "clipped")]
    objectives = [algorithm.collect(job.examples(1), job.clock(1)).objectives[0] for algorithm in algorithms]
    if settings.get("epochs", 1) > 1:
        assert any(job.engine.update(objectives[1], 3e-3)["clip_fraction"] > 0.1 for _ in range(20))
    found, expected = map(job.engine.gradients, objectives)
    assert max(np.abs(gradient).max() for gradient in expected.values()) > 1e-3
    tiny.assert_same_tensors(found, expected, 1e-4)


def test_a_users_reinforce_gives_the_built_in_gradient(configure, backend):
    assert_built_in_gradient(configure.job(GRPO), "grpo", reinforce, group_size=2)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "loss", "settings"),
    [
        ("rloo", reinforce, {}),
        ("ppo", reinforce, {"epochs": 1}),
        ("grpo", "cispo", {}),
        ("ppo", clipped, {"epochs": 2}),
        ("grpo", clipped, {"epochs": 2, "group_size": 2, "skip_tied_groups": True, "ratio": "sequence"}),
        ("rloo", clipped, {"epochs": 2, "beta": 0.1}),
    ],
)
def test_so_do_other_losses_also_with_sequence_ratios(configure, backend, name, loss, settings):
    job = configure.job(f"algorithm.name={name}")
    if name == "rloo":  # no group is then tied, which `clipped` would make NaN of
        job.engine.update(tiny.likelihood(tiny.random_batch()), 1e-3)
    assert_built_in_gradient(job, name, loss, **settings)


def test_what_a_loss_makes_of_a_skipped_completion_does_not_count():
    settings = {"variant": "dapo", "clip_range_high": 0.2}
    with np.errstate(invalid="ignore"):
        assert loss_of("grpo", policy_loss=clipped, **settings) == pytest.approx(loss_of("grpo", **settings))


@pytest.fixture
def refusal(configure, tmp_path):
    """The message for a file's loss, which the engine tries without loading any weights."""
    engine = run_on_backend(configure(GRPO), prepare).engine

    def refusal(source, is_on_policy=True):
        (tmp_path / "mine.py").write_text(source)
        with pytest.raises(InputError) as error:
            loss = OwnLoss(load_function("algorithm.policy_loss", f"{tmp_path}/mine.py:mine"))
            loss.check(engine, has_reference=False, is_on_policy=is_on_policy)
        assert str(error.value).startswith("algorithm.policy_loss: ") and "\n" not in str(error.value)
        return str(error.value)

    return refusal


def test_a_broken_loss_is_refused_with_its_file_and_line(backend, refusal):
    for source, line, problem in [
        ("import nothing_of_the_kind", 1, "ModuleNotFoundError"),
        ("def mine(logprobs, advantages): ...", 1, "takes logprobs where it is given xp"),
        ("def mine(xp, a, b): ...", 1, "takes 3 positional arguments"),
        ("def mine(xp, a, b, c, reference_logprobs): ...", 1, "algorithm.reference=true"),
        (HEAD + "return 1 / 0", 2, "ZeroDivisionError"),
        (HEAD + "-advantages * logprobs", 1, "returned None"),
        (HEAD + "return xp.mean(logprobs)", 1, "a single number"),
        (HEAD + "return logprobs[:, None]", 1, "of shape (128, 1)"),
        ("import numpy as np\n" + HEAD + "return np.exp(logprobs)", 3, "functions of xp"),
        (HEAD + "if advantages > 0: return logprobs", 2, "xp.where"),
        (HEAD + "return -advantages * xp.stop_gradient(logprobs)", 1, "no gradient"),
        (HEAD + "return xp.log(advantages) * logprobs", 1, "a loss of nan"),
        (HEAD + "return xp.sqrt((logprobs - old_logprobs) ** 2)", 1, "a gradient of nan"),
        (HEAD + "return (advantages - advantages.mean()) * logprobs", 1, "depends on other tokens"),
        (HEAD + "return -advantages * xp.exp(xp.mean(logprobs - old_logprobs))", 1, "depends on other tokens"),
        (HEAD + "return logprobs + (m := xp.mean(logprobs)) - xp.stop_gradient(m)", 1, "depends on other tokens"),
    ]:
        message = refusal(source)
        assert f"mine.py, line {line})" in message and problem in message, message
    # JAX cannot trace this, and torch would take one branch for a whole micro-batch.
    assert "`if`" in refusal(HEAD + "return logprobs if advantages.sum() > 0 else -logprobs")
    # Only a shared critic would ever move the policy to where this has a gradient.
    assert "no gradient" in refusal(HEAD + "return (logprobs - old_logprobs) ** 2 - advantages * old_logprobs", False)


def test_a_loss_that_does_not_follow_the_advantages_is_warned_of(configure, backend, capsys):
    engine = run_on_backend(configure(GRPO), prepare).engine

    def warning(loss):
        OwnLoss(load_function("algorithm.policy_loss", loss)).check(engine, has_reference=False, is_on_policy=False)
        return capsys.readouterr().err

    assert "ignores the advantages" in warning(lambda xp, new, old, gains, entropy: -gains * old - entropy / 100)
    assert "check its sign" in warning(lambda xp, new, old, gains: -gains * xp.exp(old - new))
    assert not warning(clipped)


def test_steps_are_marked_until_the_users_functions_give_real_tokens_a_gradient(configure, backend):
    def above(least):
        return lambda xp, new, old, gains, entropy: xp.where(entropy > least, -gains * new, 0.0)

    def is_marked(name, **settings):
        algorithm = algorithm_of(name, engine, SimpleNamespace(settings=job.worker.settings), beta=0, **settings)
        algorithm.roll_out = lambda *_: ROLLOUT
        marks = [algorithm.collect([0], Clock(step, 2, 0)).metrics.get("no_policy_gradient") for step in (1, 2)]
        assert bool(algorithm.state.get("has_had_gradient")) != any(marks)
        return all(marks)

    job = run_on_backend(configure(GRPO), prepare)
    engine = SimpleNamespace(forward=forward, differentiate=job.engine.differentiate)
    assert is_marked("ppo", policy_loss=above(9)) and not is_marked("ppo", policy_loss=above(8))
    assert is_marked("rloo", policy_loss=above(3)) and not is_marked("rloo", policy_loss=above(1))  # then a tied group
    assert is_marked("grpo", advantages=np.zeros_like, dynamic_sampling=True, max_sampling_rounds=1)
    assert not is_marked("grpo", advantages=np.ones_like)


def test_a_loss_for_one_engine_is_warned_of_there_and_refused_on_the_other(configure, backend, tmp_path, capsys):
    for engine, code in {"jax": "logprobs.at[:].multiply(advantages)", "torch": "logprobs.mul(advantages)"}.items():
        (tmp_path / "mine.py").write_text(f"{HEAD}return {code}")
        config = configure(GRPO, f"algorithm.policy_loss={tmp_path}/mine.py:mine")
        if engine == backend:
            run_on_backend(config, prepare)
            assert f"mine.py, line 2) may work on the {backend} engine alone" in capsys.readouterr().err
        else:
            with pytest.raises(InputError, match=r"mine.py, line 2\) raised AttributeError"):
                jaxrl.train(config)
            assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.torch
def test_a_skipped_update_names_the_loss_and_the_token_at_fault(configure, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(HEAD + "return logprobs / advantages")
    job = configure.job(GRPO, f"algorithm.policy_loss={tmp_path}/mine.py:mine", "backend=torch")
    assert take_step(job, 1).is_lost
    warning = capsys.readouterr().err
    assert "mine.py, line 1) gives a loss of -inf" in warning and "advantages=0." in warning


@pytest.mark.slow
@pytest.mark.long
def test_a_loss_is_traced_once_in_a_run_and_anew_when_what_it_reads_has_changed(configure, tmp_path, capsys):
    in_updates = []

    def mine(xp, logprobs, old_logprobs, advantages):
        if any(frame.name == "grpo_loss" for frame in traceback.extract_stack()):  # the checks call it too
            in_updates.append(logprobs.shape)
        return -scale * advantages * logprobs

    def run(*settings):
        config = configure(GRPO, "train.rehearse=true", "algorithm.beta=0", *settings)
        algorithm = config.algorithm.model_copy(update={"policy_loss": mine})
        return tiny.metrics_of(jaxrl.train(config.model_copy(update={"algorithm": algorithm})))

    scale = 1
    first = run("train.steps=5")
    assert len(in_updates) == len(set(in_updates)) > 0
    scale = 2
    assert run(f"output_dir={tmp_path / 'other'}")[0]["grad_norm"] == pytest.approx(2 * first[0]["grad_norm"])
    run("train.steps=6")
    assert "the code of algorithm.policy_loss has changed" in capsys.readouterr().err


def test_own_advantages_reach_the_loss_and_may_change_their_input():
    def ranks(scores):
        scores[:] = scores.argsort().argsort()
        return scores

    assert objective_of("grpo", advantages=ranks).per_token["advantages"].tolist() == [1, 1, 0, 0, 0, 0, 1, 1, 1, 1]
    assert SCORES.tolist() == [[3, 1], [2, 2]]


def test_own_advantages_never_meet_a_missing_score():
    scores = np.array([[1, np.nan, 5], [0, 0, 3]])
    centred = load_function("algorithm.advantages", lambda scores: scores - scores.mean(-1, keepdims=True))
    assert own_advantages(centred, scores, ~np.isnan(scores)).tolist() == [[-2, 0, 2], [-1, -1, 2]]


def test_own_advantages_get_only_the_groups_that_are_trained_on():
    objective = objective_of("grpo", surplus=[1], advantages=lambda scores: scores - scores.max() + len(scores))
    assert objective.per_token["advantages"].tolist() == [1, 1, -1]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda scores, other: scores, "missing 1 required"),
        (lambda scores: scores.mean(dim=1), "TypeError"),
        (lambda scores: scores.ravel(), r"shape \(12,\) for scores of shape \(3, 4\)"),
        (lambda scores: None, "returned None"),
        (lambda scores: scores - scores.mean(1), "could not be broadcast"),
    ],
)
def test_broken_advantages_are_refused_with_their_file_and_line(function, problem):
    place = rf"test_policy_losses.py, line {function.__code__.co_firstlineno}\)"
    with pytest.raises(InputError, match=f"^algorithm.advantages: lambda .*{place} .*{problem}"):
        check_advantages(load_function("algorithm.advantages", function), 3, 4, uses_ties=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda scores: np.log(scores),
        lambda scores: scores / scores.std(-1, keepdims=True),
        lambda scores: np.vectorize({1: 0.0, 2: 1.0}.__getitem__)(scores),
    ],
)
def test_advantages_that_fail_on_some_scores_are_refused_on_real_ones_alone(function, capsys):
    function = load_function("algorithm.advantages", function)
    check_advantages(function, 3, 4, uses_ties=True)
    assert "made-up scores" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"test_policy_losses\.py, line"):
        own_advantages(function, np.zeros((3, 4)), np.ones((3, 4), bool))


def test_a_misspelt_loss_is_told_the_choices(configure):
    with pytest.raises(InputError, match=r"policy_loss.*clipped, cispo, or a function"):
        configure("algorithm.policy_loss=cspo")
