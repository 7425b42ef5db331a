from dataclasses import replace

import pytest

from jaxrl.engine.rollout_sizes import RolloutSizes


@pytest.fixture
def resize(monkeypatch):
    """Overrides some of the sizes that a rollout would choose."""
    chosen = RolloutSizes.of

    def resize(**sizes):
        monkeypatch.setattr(RolloutSizes, "of", lambda *arguments: replace(chosen(*arguments), **sizes))

    return resize


@pytest.fixture
def settings(tmp_path):
    """The overrides for a job with episodes of ten turns."""
    (tmp_path / "game.py").write_text("class Game:\n    def reset(self): ...\n    def step(self, text): ...\n")
    game = f"environment: {tmp_path / 'game.py'}:Game, environment_api: gym"
    return "algorithm.name=xpo", f"rollout={{{game}, max_turns: 10, max_new_tokens: 1000}}"
