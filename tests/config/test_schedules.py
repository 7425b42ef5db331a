import pytest

from jaxrl.config import TrainConfig
from jaxrl.config.schedules import Clock, learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0, 1, 2, 2, 2]), ("linear", [0, 1, 2, 4 / 3, 2 / 3]), ("cosine", [0, 1, 2, 1.5, 0.5])],
)
def test_the_rate_warms_up_and_then_decays_towards_zero(schedule, expected):
    train = TrainConfig(learning_rate=2, schedule=schedule, warmup_steps=2)
    assert [learning_rate(train, Clock(step, 5, 0)) for step in range(1, 6)] == pytest.approx(expected)
