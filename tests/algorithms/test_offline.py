"""SFT, the reward model and DPO must reach the exact optimum of their data, through the real loop."""

import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from tests import tiny

pytestmark = pytest.mark.slow

LOGIT = np.log(3)  # of 3/4
A_WINS, B_WINS = ({"prompt": "c d", "chosen": first, "rejected": second} for first, second in ("ab", "ba"))
THREE_TO_ONE = [A_WINS] * 3 + [B_WINS]


@pytest.fixture
def fit(configure, tmp_path):
    """Returns the trained job, and the batch of the first row."""

    def fit(algorithm, rows, *overrides):
        data = f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
        train = "train={steps: 200, batch_size: 4, learning_rate: 5e-3, schedule: linear, save_every: 200}"
        config = configure(*configure.using(algorithm), data, train, *overrides)
        jaxrl.train(config)
        job = tiny.loaded_job(config, 200)
        return job, job.algorithm.batch_of(job.train.examples[:1])

    return fit


def test_sft_reaches_the_frequencies_of_completions_of_any_length(fit):
    """A mean within each completion would favour the short one. LoRA's frozen head could not be sure enough."""
    rows = [{"prompt": "c d", "completion": text} for text in ("a", "b e f", "b e f", "g h i")]
    job, _ = fit("sft", rows, "model.lora=null", "train.learning_rate=2e-2")
    batch = job.algorithm.batch_of(job.train.examples)
    found = np.exp(batch.sum(job.engine.forward(POLICY, batch).logprobs))
    print(f"SFT: {found}")
    np.testing.assert_allclose(found, [0.25, 0.5, 0.5, 0.25], atol=0.01)


@pytest.mark.parametrize(
    ("margin", "gap"),
    # With a margin m, the gap g solves 3 sigmoid(m - g) = sigmoid(m + g).
    [(0, LOGIT), tiny.long(1, np.log(np.e + np.sqrt(np.e**2 + 3)))],
)
def test_the_reward_model_reaches_the_log_odds_and_is_centred(fit, margin, gap):
    job, batch = fit(f"{{name: reward, centering: 0.1, margin: {margin}}}", THREE_TO_ONE)
    scores = job.engine.forward(POLICY, batch).values
    print(f"reward, margin {margin}: {scores} for {gap / 2}")
    np.testing.assert_allclose(scores, [gap / 2, -gap / 2], atol=0.01)


@pytest.mark.parametrize(
    ("settings", "rows", "expected"),
    [
        ("loss: sigmoid", THREE_TO_ONE, LOGIT / 0.5),
        tiny.long("label_smoothing: 0.1", [A_WINS], np.log(9) / 0.5),
        tiny.long("loss: ipo", THREE_TO_ONE, 2 * 0.5 / (2 * 0.5)),  # per token, and a completion is a word and its EOS
        tiny.long("loss: hinge", THREE_TO_ONE, 1 / 0.5),
    ],
    ids=["sigmoid", "smoothed", "ipo", "hinge"],
)
def test_dpo_reaches_the_margin_of_its_loss(fit, settings, rows, expected):
    job, batch = fit(f"{{name: dpo, beta: 0.5, {settings}}}", rows)
    chosen, rejected = batch.sum(
        np.subtract(*(job.engine.forward(role, batch).logprobs for role in (POLICY, REFERENCE)))
    )
    print(f"DPO, {settings}: {chosen - rejected:.4f} for {expected:.4f}")
    assert chosen - rejected == pytest.approx(expected, abs=0.02)
