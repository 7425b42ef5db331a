import io

import numpy as np
import pytest
from PIL import Image

from jaxrl.data.images.files import inspect_image
from jaxrl.errors import InputError
from jaxrl.rollout.environments.base import EnvironmentFault, Observation, Transition

GYM = {"environment_api": "gym"}


def clock():
    """Tells the time."""
    return 12


class Shop:
    def reset(self, **row):
        self.row, self.count = row, 0
        return " Welcome."

    def sell(self):
        """Sells."""

    async def buy(self):
        """Buys."""
        self.count += 1

    async def get_reward(self):
        return np.float32(self.count)

    def _restock(self): ...

    @property
    def total(self):
        raise AssertionError


class Plain:
    def reset(self, word, seed, extra=None):
        self.row = {"word": word, "seed": seed}


def game(**methods):
    defaults = {"reset": lambda self: None, "step": lambda self, text: (text, 1, True)}
    return type("Game", (), defaults | methods)


def test_trls_form(either_job):
    from transformers.utils import get_json_schema

    job, row = either_job(tools=[clock], environment=lambda: Shop()), {"prompt": [{"role": "user"}], "environment": "x"}
    assert job.environments.schemas(row) == [get_json_schema(x) for x in (clock, Shop().buy, Shop().sell)]
    assert job.environments.gives_rewards and job.environments.has_tools
    episode = job.open(row)
    assert episode.reset().result(20) == Observation(" Welcome.")
    assert episode.instance.row == row and episode.instance.row["prompt"] is not row["prompt"]
    assert [job.call(x).is_error for x in ("buy", "buy", "clock", "_restock", "reset")] == [0, 0, 0, 1, 1]
    assert episode.step("Bye").result(20) is None
    assert episode.final_reward().result(20) == 2.0


def test_each_episode_has_its_own_instance_and_later_steps_reuse_them(job):
    job = job(environment=Shop)
    first = [job.start().instance for _ in range(3)]
    episodes = job.opened
    job.release()
    job.environments.release(episodes)
    second = [job.start().instance for _ in range(4)]
    assert second[:3] == first and len(set(second)) == 4


def test_a_rows_column_picks_among_several(job):
    job = job(environment={"shop": Shop, "plain": Plain})
    assert job.start({"environment": "shop", "word": "a"}).instance.row == {"word": "a"}
    assert job.start({"environment": "plain", "word": "a"}).final_reward().result(20) is None
    assert job.environments.schemas({"environment": "plain"}) is None
    assert list(job.environments.fingerprints()) == ["rollout.environment.shop", "rollout.environment.plain"]
    for row in {}, {"environment": "other"}, {"environment": ["shop"]}:
        with pytest.raises(InputError, match=r"`environment`.*has shop, plain"):
            job.environments.schemas(row)


def test_reset_gets_what_it_names_and_the_seed_unless_the_row_has_one(job):
    plain = job(environment=Plain)
    assert plain.start({"word": "a", "other": 1}).instance.row == {"word": "a", "seed": 7}
    assert plain.start({"word": "a", "seed": 0}).instance.row["seed"] == 0
    assert plain.environments.reads_column("word") and not plain.environments.reads_column("other")
    assert not plain.environments.gives_rewards and not plain.environments.has_tools
    gym = job(environment=game(reset=lambda self, prompt, **row: f"{prompt} {row}"), **GYM)
    assert gym.open({"question": "Hi"}).reset().result(20).text == "Hi {'question': 'Hi', 'seed': 7}"


def test_reset_gets_and_returns_pillows_images(job):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    job = job(environment=game(reset=lambda self, image: image.rotate(90, expand=True)), takes_images=True, **GYM)
    shown = job.open({"image": "a.png"}, images=(inspect_image("a.png", file.getvalue()),)).reset().result(20)
    assert shown.text == "<image>" and shown.images[0].size == (2, 3)


def test_the_gym_form(either_job):
    closed = []

    async def step(self, text):
        return np.str_(text * 9), np.float32(0.5), np.bool_(False)

    kind = game(step=step, close=lambda self: closed.append(self))
    job = either_job(environment=kind, tools=[clock], max_tool_output=2, **GYM)
    first = job.start()
    assert first.step("a").result(20) == Transition(Observation("a" * 9), 0.5, False)
    assert job.call("clock").text == "12" and first.final_reward().result(20) is None
    job.open()  # never reset, so there is nothing to close
    job.release()
    assert closed == [first.instance] and job.start().instance is not first.instance


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        (None, r"None. Return \(observation, reward, done\)"),
        (("a", 1, False, False, {}), "terminated or truncated"),
        (("a", 1, False, {}), "without `info`"),
        (("a", float("nan"), False), "nan as a reward"),
        (("a", "1", False), "'1' as a reward"),
        (("a", True, 0.0), "0.0 as `done`"),
        (({"board": 1}, 1, False), "the dict .* as an observation. Return text"),
        ((None, 1, False), "None as an observation"),
    ],
)
def test_what_step_returns_is_checked(job, result, problem):
    episode = job(environment=game(step=lambda self, text: result), **GYM).start()
    with pytest.raises(EnvironmentFault, match=rf"Game.step \(.*, line \d+\), for rows.jsonl, row 3, .*{problem}"):
        episode.step("a").result(20)


def test_a_last_step_needs_no_observation_or_reward(job):
    episode = job(environment=game(step=lambda self, text: [None, None, 1]), **GYM).start()
    assert episode.step("a").result(20) == Transition(Observation(), None, True)


def fail(*_):
    raise SystemExit("broken")


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close", "get_reward"])
def test_a_fault_names_the_method_the_line_and_the_row(either_job, method):
    if method == "get_reward":
        job = either_job(environment=type("Game", (Shop,), {method: fail}))
    else:
        job = either_job(environment=game(**{method: fail}), **GYM)
    with pytest.raises(EnvironmentFault) as caught:
        job.start().step("a").result(20)
        job.opened[0].final_reward().result(20)
        job.release()
    named = "constructor Game()" if method == "__init__" else f"Game.{method}"
    place = f"({__file__}, line {fail.__code__.co_firstlineno + 1})"
    assert str(caught.value) == f"The environment's {named} raised SystemExit: broken {place}, for rows.jsonl, row 3."


def test_a_fault_in_close_hides_no_earlier_error(job, capsys):
    job = job(environment=game(close=fail), **GYM)
    job.start()
    with pytest.raises(KeyError):
        try:
            raise KeyError
        finally:
            job.release()
    assert "Game.close raised" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"environment": game()}, "step .* cannot be a tool .* set rollout.environment_api=gym"),
        ({"environment": Shop, **GYM}, "no method `step`.* set rollout.environment_api=trl"),
        ({"environment": dict}, "no method `reset`"),
        ({"environment": lambda: Shop}, "returned a class"),
        ({"environment": game(__call__=fail)()}, "is an instance of Game, .* Give the class"),
        ({"environment": type("Needy", (Shop,), {"__init__": lambda self, x: None})}, r"Needy\(\) raised TypeError"),
        ({"environment": Shop, "tools": [Shop().buy]}, "Two tools are named buy"),
    ],
)
def test_an_environment_of_the_wrong_form_is_refused_at_load(job, settings, problem):
    with pytest.raises(InputError, match=problem):
        job(**settings)


def test_a_method_of_the_other_form_gets_a_warning(job, capsys):
    class Both(Shop):
        def step(self):
            """Steps."""

    job(environment=Both)
    job(environment=Both, **GYM)
    as_tool, uncalled = capsys.readouterr().err.splitlines()
    assert "environment_api=gym" in as_tool and "`get_reward`, which the gym form does not call" in uncalled


def test_a_name_in_a_file_must_be_that_of_a_class(job, tmp_path):
    (file := tmp_path / "env.py").write_text("class Shop:\n    def reset(self): ...\nshop = Shop()\nshops = [Shop]")
    problems = {"shop": "is an instance of Shop, .* Give the class", "shops": "of type list", "Shoe": "no class Shoe"}
    for name, problem in problems.items():
        with pytest.raises(InputError, match=problem):
            job(environment=f"{file}:{name}")


def test_a_factory_that_returns_one_instance_to_every_episode_gets_a_warning(job, capsys):
    shop = Shop()
    for factory, is_shared in ((Shop, False), (lambda: shop, True)):
        played = job(environment=factory)
        played.start(), played.start()
        assert ("the same instance each time" in capsys.readouterr().err) == is_shared


def test_a_column_that_reset_needs_is_named(job):
    needy = type("Needy", (Shop,), {"reset": lambda self, target, seed, level=1, **row: None})
    with pytest.raises(EnvironmentFault, match=r"`reset` .* needs `target`, which is not a column of rows.jsonl"):
        job(environment=needy).start()
