import jax
import numpy as np
import pytest

from jaxrl.engine import sampling
from jaxrl.engine.sampling import Sampling, pick_tokens
from jaxrl.jax_backend.operations import OPERATIONS

LAST_UNIFORM = np.nextafter(np.float32(1), np.float32(0))
# Over three blocks, the last of them partly filled.
PROBABILITIES = {3: 0.1, 255: 0.4, 256: 0.25, 300: 0.05, 599: 0.2}


def pick(uniforms, **narrowing):
    logprobs = np.full((len(uniforms), 600), -np.inf, np.float32)
    logprobs[:, list(PROBABILITIES)] = np.log(list(PROBABILITIES.values()))
    return np.asarray(pick_tokens(OPERATIONS, logprobs, np.float32(uniforms), Sampling(**narrowing)))


def frequencies(**narrowing):
    grid = (np.arange(100) + 0.5) / 100
    tokens, counts = np.unique(
        pick(np.stack(np.meshgrid(grid, grid), -1).reshape(-1, 2), **narrowing), return_counts=True
    )
    return dict(zip(tokens.tolist(), counts / counts.sum(), strict=True))


@pytest.mark.parametrize(
    ("narrowing", "kept"),
    [
        ({}, list(PROBABILITIES)),
        ({"is_greedy": True}, [255]),
        ({"top_k": 1}, [255]),
        ({"top_k": 3}, [255, 256, 599]),
        ({"top_k": 5000}, list(PROBABILITIES)),
        ({"top_p": 0.01}, [255]),
        ({"top_p": 0.7}, [255, 256, 599]),
        ({"top_k": 3, "top_p": 0.7}, [255, 256]),  # top-p sees what top-k left, as in transformers
    ],
)
def test_tokens_follow_the_distribution(narrowing, kept):
    total = sum(PROBABILITIES[token] for token in kept)
    assert frequencies(**narrowing) == pytest.approx({token: PROBABILITIES[token] / total for token in kept}, abs=0.01)


def test_the_extreme_uniforms_pick_possible_tokens():
    corners = [[0, 0], [0, LAST_UNIFORM], [LAST_UNIFORM, 0], [LAST_UNIFORM, LAST_UNIFORM]]
    assert pick(corners).tolist() == [3, 255, 599, 599]


@pytest.mark.parametrize("spread", [6, 2, 0.1], ids=["among the first candidates", "among more", "among all"])
def test_top_p_keeps_what_a_full_sort_keeps(backend, monkeypatch, spread):
    random = np.random.default_rng(0)
    logprobs = np.array(jax.nn.log_softmax(random.normal(0, spread, (200, 1000)).astype(np.float32)))
    uniforms, ordered = random.random((200, 2), np.float32), -np.sort(-logprobs)
    lowest = ordered[np.arange(200), (np.exp(ordered).cumsum(-1) >= 0.9).argmax(-1), None]
    expected = pick_tokens(OPERATIONS, np.where(logprobs >= lowest, logprobs, -np.inf), uniforms, Sampling())
    monkeypatch.setattr(sampling, "CANDIDATES", (32, 512))
    if backend == "jax":
        found = jax.jit(lambda *arrays: pick_tokens(OPERATIONS, *arrays, Sampling(top_p=0.9)))(logprobs, uniforms)
    else:
        import torch

        from npu_backend import operations

        found = pick_tokens(operations.OPERATIONS, *map(torch.tensor, (logprobs, uniforms)), Sampling(top_p=0.9))
    np.testing.assert_array_equal(found, expected)
