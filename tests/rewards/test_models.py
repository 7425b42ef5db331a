"""What a reward model reads. tests/core/test_against_transformers.py checks the score itself."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.data.examples import Example
from jaxrl.data.sources import Row
from jaxrl.engine import TokenOutputs
from jaxrl.hub import find_model
from jaxrl.rewards.base import Answer
from jaxrl.rewards.model import RewardModel

END, USER, A, B = 1, 2, 15, 14  # in the reward model's own vocabulary


@pytest.mark.parametrize(("raw_text", "expected"), [(False, [A, END, B, END, USER]), (True, [A, B, END])])
def test_it_reads_the_text_in_its_own_ids_and_template(reward_model, raw_text, expected):
    read = []
    engine = SimpleNamespace(
        forward=lambda _, batch: read.extend(batch.prompts) or TokenOutputs(values=batch.responses)
    )
    answer = Answer(Example(Row("rows.jsonl", 1), "a", ids=np.array([4])), ids=[5], text=" b")
    RewardModel(engine, "reward", find_model("rewards.0.model", str(reward_model)), raw_text)([answer], None)
    assert [ids.tolist() for ids in read] == [expected]
