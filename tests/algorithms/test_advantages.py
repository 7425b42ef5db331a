import numpy as np
import pytest

from jaxrl.algorithms.advantages import Moments, gae, whiten
from jaxrl.engine.sequences import Batch, TokenSequence


def test_gae_matches_a_hand_calculation_and_ends_with_each_sequence():
    rewards, values = np.array([-0.1, 0.05, 1, 7]), np.array([0.5, 0.4, 0.7, 9])
    advantages = gae(rewards, values, np.array([0, 3, 4]), gamma=1, gae_lambda=0.95)
    np.testing.assert_allclose(advantages, [0.40325, 0.635, 0.3, -2])


def test_gae_discounts_both_the_next_value_and_the_next_advantage():
    advantages = gae(np.array([0.0, 1]), np.array([0.2, 0.4]), np.array([0, 2]), gamma=0.5, gae_lambda=0.5)
    np.testing.assert_allclose(advantages, [0.5 * 0.4 - 0.2 + 0.25 * 0.6, 0.6])


def test_gae_steps_over_a_hole_in_the_loss_mask():
    """Two turns with a tool's three tokens between them. The reward reaches the first turn, discounted once a token."""
    batch = Batch.of([[TokenSequence(np.arange(8), np.array([0, 1, 1, 0, 0, 0, 1, 1], bool))]])
    advantages = gae(np.array([0, 0, 0, 1.0]), np.full(4, 0.5), batch.loss_offsets, gamma=0.9, gae_lambda=1)
    np.testing.assert_allclose(advantages, np.array([0.729, 0.81, 0.9, 1]) - 0.5)


def test_whitening_may_keep_the_mean():
    np.testing.assert_allclose(whiten(np.array([1.0, 5])), [-1, 1])
    np.testing.assert_allclose(whiten(np.array([1.0, 5]), keep_mean=True), [2, 4])


def test_whitening_one_token_gives_zero():
    assert whiten(np.array([3.0])).tolist() == [0]


def test_moments_cover_every_batch_so_far():
    first, second = np.array([1.0, 2, 6]), np.array([10.0, -3])
    moments, both = Moments().including(first).including(second), np.r_[first, second]
    assert moments == pytest.approx((5, both.mean(), both.var()))
    np.testing.assert_allclose(moments.normalize(second), (second - both.mean()) / both.std())
