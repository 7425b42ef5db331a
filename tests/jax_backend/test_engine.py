import jax
import numpy as np
import pytest

from jaxrl.jax_backend.update import OptimiserSettings, TrainState, apply_gradients, zeros_like
from tests import tiny


@pytest.fixture
def engine(configure):
    return configure.job("algorithm.name=xpo", "rollout.temperature=0.6").engine


def test_an_update_donates_the_old_state(engine):
    engine.weights()
    old = jax.tree.leaves(engine.state[:3])
    engine.update(tiny.likelihood(tiny.random_batch()), 1e-3)
    assert all(array.is_deleted() for array in old)


def test_adamw_matches_a_hand_calculation_and_clips_each_role_apart():
    weights = {"policy": {"a.weight": np.ones(2), "a.bias": np.ones(1)}, "critic": {"norm.weight": np.ones(1)}}
    gradients = {"policy": {"a.weight": [0.3, -0.4], "a.bias": [0.0]}, "critic": {"norm.weight": [100.0]}}
    gradients = {owner: {name: np.array(x) for name, x in tree.items()} for owner, tree in gradients.items()}
    weights, gradients = jax.device_put(jax.tree.map(np.float32, (weights, gradients)))
    state = TrainState(weights, zeros_like(weights), zeros_like(weights), jax.device_put(np.int32(0)))
    settings = OptimiserSettings(adam_eps=0.1, weight_decay=0.5, max_grad_norm=1.0)
    state, metrics = apply_gradients(state, gradients, 0.1, settings)

    # Adam's first step is g / (|g| + eps). Only the matrix decays.
    np.testing.assert_allclose(state.weights["policy"]["a.weight"], [0.95 - 0.075, 0.95 + 0.08], rtol=1e-5)
    np.testing.assert_allclose(state.weights["policy"]["a.bias"], [1])
    np.testing.assert_allclose(state.weights["critic"]["norm.weight"], [1 - 0.1 / 1.1], rtol=1e-5)
    assert metrics == pytest.approx({"grad_norm": 0.5, "critic_grad_norm": 100})
