import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.engine.sampling import pick_tokens

LAST_UNIFORM = np.nextafter(np.float32(1), np.float32(0))
# Over three blocks, the last of them partly filled.
PROBABILITIES = {3: 0.1, 255: 0.4, 256: 0.25, 300: 0.05, 599: 0.2}


def pick(uniforms, xp=np, **narrowing):
    logprobs = np.full((len(uniforms), 600), -np.inf, np.float32)
    logprobs[:, list(PROBABILITIES)] = np.log(list(PROBABILITIES.values()))
    return np.asarray(pick_tokens(xp, xp.asarray(logprobs), xp.asarray(uniforms, xp.float32), **narrowing))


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


@pytest.mark.parametrize("xp", [np, jnp])
def test_the_extreme_uniforms_pick_possible_tokens(xp):
    corners = [[0, 0], [0, LAST_UNIFORM], [LAST_UNIFORM, 0], [LAST_UNIFORM, LAST_UNIFORM]]
    assert pick(corners, xp).tolist() == [3, 255, 599, 599]


def test_numpy_and_jax_pick_the_same_tokens():
    random = np.random.default_rng(0)
    logprobs = np.asarray(jax.nn.log_softmax(random.normal(0, 3, (200, 1000)).astype(np.float32)))
    uniforms = random.random((200, 2), np.float32)
    compiled = jax.jit(lambda *arrays: pick_tokens(jnp, *arrays, top_k=50, top_p=0.9))
    np.testing.assert_array_equal(compiled(logprobs, uniforms), pick_tokens(np, logprobs, uniforms, 50, 0.9))
