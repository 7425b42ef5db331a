"""Jobs with tools or an environment: their rows, `jaxrl check`, and a resume after their code is edited."""

import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.run.eval_history import followed_metric
from jaxrl.trainer.eval_settings import check_eval_settings
from jaxrl.trainer.job import prepare
from jaxrl.trainer.replayed_episodes import replayed
from tests import scripted, tiny

CODE = '''
calls = []

def order(item: str, count: int, note: str = ""):
    """Orders an item.

    Args:
        item: What to order.
        count: How many.
        note: Anything else.
    """
    open("ordered", "w").close()

class Game:
    def reset(self, seed, word="a"):
        self.word, self.turns = word, 0
        return " " + "bcdefghijk"[seed % 10]

    def step(self, text):
        self.turns += 1
        calls.append(text)
        return "c", text.split().count(self.word), self.turns == 2

class Unpaid:
    def reset(self): ...
'''
GAME = ("rollout.environment=mine.py:Game", "rollout.environment_api=gym", "rollout.max_new_tokens=30", "rewards=[]")
TOOLS = ("rollout.tools=mine.py:order", "rollout.max_new_tokens=500", "data.max_prompt_tokens=2000")


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return cache(lambda name: f"model.path={scripted.save_agent(tmp_path_factory.mktemp('agent'), name)}")


def rows(folder, *contents):
    return f"data.train={tiny.write_rows(folder / 'rows.jsonl', contents)}"


@pytest.mark.torch
def test_a_prompt_shows_the_jobs_tools_and_its_limit_counts_them(configure, agent, tmp_path, capsys):
    settings = (agent("qwen2_5"), *TOOLS, rows(tmp_path, {"prompt": "Hi", "tools": ["theirs"]}))
    job = run_on_backend(configure(*settings), prepare)
    text = job.worker.encoder.tokenizer.decode(job.train.examples[0].ids)
    assert "Orders an item." in text and "theirs" not in text
    assert "the rows have tools of their own" in (said := capsys.readouterr().err) and "does not use" not in said
    with pytest.raises(ValueError, match=r"data\.max_prompt_tokens \(300\)"):
        run_on_backend(configure(*settings, "data.max_prompt_tokens=300"), prepare)


def test_an_environments_rows_need_no_prompt_and_are_told_apart_by_their_columns(configure, tmp_path, capsys):
    blank = [{"word": "a", "spare": 1}, {"prompt": ""}, {"prompt": [{"role": "user", "content": ""}]}, {}, {}]
    for template in ("auto", "none"):
        job = run_on_backend(configure(*GAME, rows(tmp_path, *blank), f"data.chat_template={template}"), prepare)
        assert [x.dialogue.prompt for x in job.train.examples] == [[{"role": "user", "content": ""}]] * 5
    assert "rows hold: `spare`." in capsys.readouterr().err
    for same_prompt in ([{"prompt": "a", "word": word} for word in tiny.WORDS], [{}] * 12):
        job = run_on_backend(configure(*GAME, rows(tmp_path, *same_prompt), "data.eval_size=3"), prepare)
        assert (job.train.size, job.eval.size) == (9, 3)
    with pytest.raises(ValueError, match=r"rewards is required for ppo, since .* has no `get_reward`"):
        run_on_backend(configure("rollout.environment=mine.py:Unpaid", "rewards=[]"), prepare)


@pytest.mark.torch
def test_check_shows_a_scripted_call_without_running_it_and_what_the_template_does(configure, agent, capsys):
    def shown(*overrides):
        assert main(["check", str(configure.path), *TOOLS, *overrides]) == 0
        return capsys.readouterr().out.partition("A scripted episode")[2]

    lines = shown(agent("qwen2_5")).splitlines()
    assert [line.split()[0] for line in lines[1:5]] == ["read", "TRAINED", "read", "TRAINED"]
    assert "<tool_call>" in lines[2] and lines[2].split()[-1].startswith("'<|im_end|>'")
    assert "the tool was not run" in lines[5] and "shows the tools" in lines[6] and "keeps earlier turns" in lines[7]
    assert not Path("ordered").exists()
    assert "max_new_tokens (20) cut" in (text := shown(agent("qwen2_5"), "rollout.max_new_tokens=20"))
    assert "together. Raise it" in text
    assert "rewrites earlier turns after a tool's result" in (text := shown(agent("qwen3"))) and "history is" in text
    assert "a new sequence, since" in shown(agent("qwen3"), *GAME[:2], "rollout.history=rerender")


def test_check_plays_a_game_without_data_and_names_the_line_of_its_fault(configure, code, capsys):
    assert main(words := ["check", str(configure.path), *GAME, "data={}"]) == 0
    assert (out := capsys.readouterr().out).count("TRAINED") == 2 and "rewards for the turns: 0, 0." in out
    code.write_text(CODE.replace("calls.append(text)", "int(text)"))
    assert main(words) == 2 and "mine.py, line 21" in capsys.readouterr().err
    assert main(["plan", *words[1:]]) == 0 and "8 rows, from the environment" in capsys.readouterr().out
    assert main(["generate", "a/b", "c.jsonl", "rollout.tools=mine.py:order"]) == 2
    assert "jaxrl eval CONFIG --completions" in capsys.readouterr().err


@pytest.mark.torch
def test_a_replay_gives_the_logged_episode_until_a_tool_or_a_reward_answers_otherwise(configure, agent, monkeypatch):
    answers = {"price": 3, "reward": 1}

    class Shop:
        def reset(self):
            return " Buy."

        def price(self):
            """Gives the price."""
            return answers["price"]

        def get_reward(self):
            return answers["reward"]

    config = jaxrl.load_config(configure(agent("qwen2_5"), *TOOLS), {"rollout.environment": Shop})
    worker = (job := run_on_backend(config, prepare)).worker
    turns = [scripted.call("price"), "<tool_call>{broken</tool_call>", "Done."]
    ids = [worker.encoder.tokenizer.inner.encode(f"{turn}<|im_end|>") for turn in turns]
    scripted.answer_with(monkeypatch, lambda request: ids[scripted.turn_of(request)])
    rollout = worker.roll_out_held_out(job.train.examples[:1], 0, 1, job.clock(0))
    (played,), last_turn = rollout.completions, tiny.completion({"prompt": "a"}, "Done.")
    last_turn = replace(last_turn, example=job.train.examples[0])

    def replay(**changes):
        answers.update({"price": 3, "reward": 1} | changes)
        with replayed(worker.player.environments, [last_turn], rollout.records(), [0]) as episodes:
            return episodes and (episodes[0].example.prompt, episodes[0].messages, type(episodes[0].environment))

    assert replay() == ("a Buy.", played.messages, Shop) and len(played.messages) == 5
    assert replay(price=4) is None and replay(reward=0) is None


@pytest.mark.long
def test_a_mended_environment_resumes_and_only_other_rewards_end_the_comparison(configure, backend, code, capsys):
    settings = (*GAME, "data={eval_size: 4}", "rollout.max_turn_tokens=6", "train.steps=3", "train.save_every=1")
    expected = jaxrl.train(configure(*settings, "output_dir=undisturbed"))
    assert len({x["prompt"] for x in tiny.read_rows(expected / "samples.jsonl")}) > 2
    code.write_text(CODE.replace("calls.append(text)", "calls.append(text); assert len(calls) < 30"))
    with pytest.raises(ValueError, match=r"mine\.py, line 21"):
        jaxrl.train(configure(*settings))

    (moved := code.with_name("moved.py")).write_text(CODE)
    settings += (f"rollout.environment={moved}:Game", "rollout.environment_timeout=99")
    capsys.readouterr()
    run = jaxrl.train(configure(*settings))
    said = capsys.readouterr()
    assert "the code of rollout.environment has changed" in said.err and "checkpoint of step 1" in said.err
    tiny.assert_same_run(run, expected)
    assert "gain" in said.out
    assert jaxrl.evaluate(run)["eval/reward"] == tiny.read_rows(run / "metrics.jsonl")[-1]["eval/reward"]

    moved.write_text(CODE.replace("count(self.word),", "count(self.word) + 1,"))
    jaxrl.train(configure(*settings, "train.steps=4"))
    assert "no such figure from before training" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.torch
def test_an_environment_from_python_stays_in_the_callers_process(llama, tmp_path):
    lock, seeds = threading.Lock(), []

    class Game:
        def reset(self, seed):
            with lock:
                seeds.append(seed)
            return "a"

        def step(self, text):
            return "b", len(text), False

    settings = {"model.path": llama, "backend": "torch", "device": "cpu", "mesh.data": 2, "train.steps": 1}
    settings["rollout"] = {"environment_api": "gym", "max_turns": 2, "max_turn_tokens": 4}
    run = jaxrl.train(settings, data=[{"environment": "game"}], environment={"game": Game})
    assert seeds and tiny.read_rows(run / "metrics.jsonl")[0]["turns"] == 2
    with pytest.raises(ValueError, match="Give it again from Python as the argument `environment`"):
        jaxrl.evaluate(jaxrl.load_config(run / "config.yaml", {"mesh": {}}), data=[{"environment": "game"}])


def test_the_best_model_may_be_the_one_with_the_fewest_turns(configure):
    job = run_on_backend(configure(*GAME, "data.eval_size=2", "eval.metric=turns"), prepare)
    check_eval_settings(job)
    assert followed_metric(job.config, has_reward=True) == ("turns", -1)
