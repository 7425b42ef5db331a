"""The settings of tools and environments, from a file, a command line and Python."""

import pickle
import threading

import pytest

import jaxrl
from converters.command_line import read_command_line
from jaxrl.config.arguments import with_arguments, with_episodes, with_evaluated_data
from jaxrl.config.loading import read_config
from jaxrl.distributed.leader import without_objects
from jaxrl.run.identity import Identity

BARE = {"model.path": "some/model", "train.steps": 2}
GAME = ("rollout.environment=game.py:Game", "data={}")


def whole(settings, data=None, rewards=None, tools=None, environment=None):
    return with_arguments(with_episodes(jaxrl.load_config(settings), tools, environment), data, None, rewards)


def test_files_start_from_the_config_and_in_an_override_from_the_working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "job").mkdir()
    for file in (folder / "mine.py", tmp_path / "mine.py"):
        file.touch()
    rollout = "{tools: mine.py:add, environment: {path: mine.py:Maze, shop: some.module:Shop}}"
    (folder / "job.yaml").write_text(f"model: {{path: a/b}}\ndata: {{train: a/c}}\nrollout: {rollout}")
    monkeypatch.chdir(tmp_path)
    found = read_config("job/job.yaml", ()).rollout
    assert found.tools == [f"{folder}/mine.py:add"]
    assert found.environment == {"path": f"{folder}/mine.py:Maze", "shop": "some.module:Shop"}
    found = read_config("job/job.yaml", ["rollout.tools=[mine.py:add]", "rollout.environment=mine.py:Maze"]).rollout
    assert (found.tools, found.environment) == ([f"{tmp_path}/mine.py:add"], f"{tmp_path}/mine.py:Maze")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.max_turns=3"], "rollout.max_turns applies only with rollout.tools or rollout.environment"),
        (["rollout.environment_api=gym", "rollout.tools=a.py:f"], "is gym, and there is no rollout.environment"),
        (["rollout.tools=a.py:f", "rollout.max_turn_tokens=9"], r"max_turn_tokens is above max_new_tokens \(8\)"),
        (["rollout.tools=a.py:f", "data.chat_template=none"], "rollout.tools needs a chat template"),
        (["rollout.tools=a.py"], "rollout.tools.*should look like my_file.py:name"),
        (["rollout.tools=a.py:f", "rewards=[]"], "rewards is required for ppo"),
        (["rollout.tools=a.py:f", "data={}"], "data.train is required"),
        (["algorithm.name=sft", "rewards=[]", "rollout={tools: a.py:f}"], "rollout.tools does not apply to sft"),
        ([*GAME, "rollout.environment={a: a.py:A}"], "a row's `environment` column"),
        ([*GAME, "data.streaming=true"], "data.streaming needs data.train"),
        ([*GAME, "data.eval_size=0.1"], "must be a number of episodes"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(configure, overrides, message):
    with pytest.raises(ValueError, match=message):
        read_config(str(configure.path), overrides)


def test_python_gives_what_the_config_leaves_out_and_other_ranks_get_only_names():
    lock = threading.Lock()

    class Game:
        def reset(self):
            return str(lock)

    assert whole(BARE | {"rollout.max_turns": 3}, [{}], [len], tools=max).rollout.tools == [max]
    config = whole(BARE | {"rollout.environment_api": "gym"}, environment=Game)
    assert not config.data.train and with_evaluated_data(config).data.eval_size == 100
    several = whole(BARE, [{}], environment={"game": Game})
    assert pickle.loads(pickle.dumps(without_objects(several))).rollout.environment == {"game": "<python>:Game"}
    with pytest.raises(ValueError, match=r"rollout\.max_turns applies only with"):
        whole(BARE | {"rollout.max_turns": 3}, [{}], [len])
    with pytest.raises(ValueError, match="Give rows as the argument `data`"):
        whole(BARE, rewards=[len], tools=[max])
    for settings, environment in (({}, Game()), ({}, {"game": Game()}), ({"rollout.environment": Game()}, None)):
        with pytest.raises(ValueError, match=r"rollout\.environment.* is an instance of Game"):
            whole(BARE | settings, environment=environment)
    with pytest.raises(ValueError, match=r"train\.steps is required"):
        jaxrl.train({"model.path": "some/model"}, environment=Game)


def test_a_resume_compares_tools_by_name_and_may_wait_longer(configure):
    run = Identity(configure("rollout.tools=[a.py:add]", "rollout.environment={x: a.py:Shop}"), {}, {}, {})
    moved = ["rollout.tools=[b.py:add]", "rollout.environment={x: b.py:Shop}"]
    waiting = ["rollout.tool_timeout=1", "rollout.environment_timeout=1", "rollout.tool_concurrency=1"]
    assert not run.changed_settings(configure(*moved, *waiting))
    assert run.changed_settings(configure(*moved, "rollout.tools.0=a.py:sub", "rollout.max_turns=2")) == [
        "rollout.tools.0 was add, and is now sub",
        "rollout.max_turns was 8, and is now 2",
    ]


def test_trls_limit_on_calls_applies_where_an_override_gives_tools():
    flags = "grpo --model_name_or_path a/b --dataset_name a/c --reward_funcs a.f --output_dir out"
    words = [*flags.split(), "--max_tool_calling_iterations", "3"]
    assert read_command_line([*words, "rollout.tools=a.py:f"], 1)[0].rollout.max_turns == 4
    assert "max_tool_calling_iterations has no effect" in read_command_line(words, 1)[1]


def test_trls_name_for_a_setting_leads_to_ours(configure):
    with pytest.raises(ValueError, match=r"(?s)mean rollout\.environment\?.*mean rollout\.max_turns\?"):
        configure("rollout.environment_factory=a.py:Shop", "rollout.max_tool_calling_iterations=3")
