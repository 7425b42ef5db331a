import numpy as np
import pytest

from jaxrl.config.rollout import RolloutConfig
from jaxrl.data.chat.messages import Dialogue, user
from jaxrl.data.examples import Example
from jaxrl.data.sources.row import Row
from jaxrl.rollout.environments.loading import load_environments


class Job:
    """A job's environments, with short ways to play them."""

    def __init__(self, takes_images=False, **settings):
        self.environments = load_environments(RolloutConfig(**settings), takes_images)
        self.opened = []

    def open(self, row=None, images=()):
        row = Row("rows.jsonl", 3, {"prompt": "Hi"} if row is None else row)
        example = Example(row, Dialogue([user("Hi")], images=images), np.zeros(1, int))
        self.opened.append(self.environments.open(example, seed=7))
        return self.opened[-1]

    def start(self, row=None):
        self.open(row).reset().result(20)
        return self.opened[-1]

    @staticmethod
    def submit(episode, name, /, **arguments):
        return episode.call([{"type": "function", "function": {"name": name, "arguments": arguments}}])

    def call(self, name, /, **arguments):
        """The result of a call in the latest episode."""
        return self.submit(self.opened[-1] if self.opened else self.start(), name, **arguments).result(20)[0]

    def release(self):
        opened, self.opened = self.opened, []
        self.environments.release(opened)


@pytest.fixture
def job():
    return Job


@pytest.fixture(params=[1, 8], ids=["main_thread", "threads"])
def either_job(request):
    return lambda **settings: Job(tool_concurrency=request.param, **settings)
