import numpy as np
import pytest

from jaxrl.algorithms.advantages import Moments, gae, whiten


def test_gae_matches_a_hand_calculation_whatever_the_padding_holds():
    rewards, values = np.array([[-0.1, 0.05, 1, np.nan]]), np.array([[0.5, 0.4, 0.7, np.inf]])
    advantages = gae(rewards, values, np.array([[True, True, True, False]]), gamma=1, gae_lambda=0.95)
    np.testing.assert_allclose(advantages, [[0.40325, 0.635, 0.3, 0]])


def test_gae_discounts_both_the_next_value_and_the_next_advantage():
    advantages = gae(np.array([0.0, 1]), np.array([0.2, 0.4]), np.array([True, True]), gamma=0.5, gae_lambda=0.5)
    np.testing.assert_allclose(advantages, [0.5 * 0.4 - 0.2 + 0.25 * 0.6, 0.6])


def test_whitening_sees_real_tokens_only_and_masks_again():
    x, mask = np.array([1.0, 5, 99]), np.array([True, True, False])
    np.testing.assert_allclose(whiten(x, mask), [-1, 1, 0])
    np.testing.assert_allclose(whiten(x, mask, keep_mean=True), [2, 4, 0])


def test_whitening_one_token_gives_zero():
    assert whiten(np.array([3.0]), np.array([True])).tolist() == [0]


def test_moments_cover_every_batch_so_far():
    first, second = np.array([1.0, 2, 6]), np.array([10.0, -3])
    moments, both = Moments().including(first).including(second), np.r_[first, second]
    assert moments == pytest.approx((5, both.mean(), both.var()))
    np.testing.assert_allclose(moments.normalize(second), (second - both.mean()) / both.std())
