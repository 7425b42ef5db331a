"""Whole runs that sample on the stand-in for a vLLM server, in step with training or ahead of it."""

import signal
import threading
import time

import numpy as np
import pytest

import jaxrl
from jaxrl.errors import InputError
from jaxrl.trainer import loop
from tests import tiny, warm
from tests.run.test_faults import saved
from tests.run.test_stopping import heed_signals  # noqa: F401  (a fixture)
from tests.served import ADAPTERS, WHOLE, cases, on, rows_of, wait_until
from tests.vllm.stand_in import COMPLETIONS, TOKEN

BACKENDS, MODES = ("jax", "torch"), (ADAPTERS, WHOLE)
GRPO = "algorithm={name: grpo, group_size: 2}"
DAPO = "algorithm={name: grpo, group_size: 2, dynamic_sampling: true}"
SIZE = ("train.steps=6", "train.batch_size=4")
ONLINE = ("ppo", "grpo", "rloo", "xpo", "online_dpo")


def before_step(monkeypatch, step, action):
    take_step = loop.take_step
    monkeypatch.setattr(loop, "take_step", lambda job, n: (n == step and action(job), take_step(job, n))[1])


def assert_tidy(run, *servers):
    wait_until(lambda: not any(server.running for server in servers))
    assert not (run / ".weights").exists() and not any(server.adapters for server in servers)


@pytest.mark.parametrize(
    "backend, name, mode, staleness",
    cases([("torch", "ppo", ADAPTERS, 0), ("torch", "xpo", WHOLE, 2)], BACKENDS, ONLINE, MODES, (0, 2)),
)
def test_every_online_algorithm_trains_on_tokens_of_the_right_weights(
    configure, backend, serve, audit, tmp_path, name, mode, staleness
):
    server, held = serve(), []

    def count_versions(_):
        held.append(max(len(server.adapters), len(list(tmp_path.glob("shared/*/*policy*")))))

    settings = [on(server), mode, f"rollout.max_staleness={staleness}", f"rollout.weights_dir={tmp_path / 'shared'}"]
    config = configure(f"algorithm={{name: {name}}}", *settings, "rollout.temperature=0.8", *SIZE)
    rows = rows_of(run := jaxrl.train(config, callbacks=[count_versions]))
    audit.check(temperature=0.8)
    assert len(rows) == 6 and all(row["staleness_max"] <= min(staleness, n) for n, row in enumerate(rows))
    assert max(row["staleness_max"] for row in rows) > 0 if staleness else max(x["sampler_gap"] for x in rows) < 1e-4
    first, last = (audit.policies[pick(audit.policies)].logprobs([2], range(16)) for pick in (min, max))
    assert np.abs(first - last).max() > 0.1
    assert 1 <= max(held) <= staleness + 3 and not list((tmp_path / "shared").iterdir())
    assert_tidy(run, server)


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["{name: ppo, epochs: 2, minibatches: 2}", "{name: xpo, replay_updates: 2}"])
def test_staleness_is_counted_in_steps_however_many_updates_a_step_makes(configure, serve, algorithm):
    def let_sampling_finish(_):
        time.sleep(0.5)
        wait_until(lambda: not server.running)

    config = configure(f"algorithm={algorithm}", on(server := serve()), "rollout.max_staleness=2", *SIZE)
    staleness = [row["staleness_max"] for row in rows_of(jaxrl.train(config, callbacks=[let_sampling_finish]))]
    assert staleness[0] == 0 and max(staleness) == 2


@pytest.mark.parametrize("backend, mode", cases([("torch", WHOLE)], BACKENDS, MODES))
def test_evaluation_gets_the_newest_weights_while_rollouts_lag_and_the_dry_run_disturbs_neither(
    configure, backend, serve, audit, tmp_path, monkeypatch, mode
):
    (server := serve(max_num_seqs=8)).token_seconds, evaluated = 0.0003, {}
    roll_out = jaxrl.rollout.worker.RolloutWorker.roll_out_held_out

    def spy(*arguments):
        evaluated[arguments[-1].step] = rollout = roll_out(*arguments)
        return rollout

    monkeypatch.setattr("jaxrl.rollout.worker.RolloutWorker.roll_out_held_out", spy)
    settings = [GRPO, on(server), mode, "rollout.max_staleness=2", f"data.eval={tmp_path / 'prompts.jsonl'}"]
    jaxrl.train(configure(*settings, "train.steps=4", "train.eval_every=2", "train.rehearse=true"))
    assert {step: set(x.versions) for step, x in evaluated.items()} == {0: {0}, 2: {2}, 4: {4}}
    audit.rollouts += evaluated.values()
    audit.check()


@pytest.mark.parametrize(
    "backend, ending, kind, streams",
    cases(
        [("jax", "signal", GRPO, False), ("torch", "error", DAPO, True)],
        BACKENDS,
        ("signal", "error"),
        (GRPO, DAPO),
        (False, True),
    ),
)
def test_a_resume_at_a_staleness_of_2_loses_and_repeats_no_prompt(
    configure, backend, serve, audit, tmp_path, monkeypatch, ending, kind, streams
):
    rows = [{"prompt": tiny.PROMPTS[n % 12], "number": n} for n in range(200)]
    settings = [kind, f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", f"data.streaming={streams}"]
    config = configure(*settings, on(server := serve()), "rollout.max_staleness=2", *SIZE)

    def reward(number):  # every third group is tied, whatever is sampled
        return [n % 3 and index % 2 for index, n in enumerate(number)]

    def stop(job):
        if ending == "error":
            raise RuntimeError("A fault.")
        signal.raise_signal(signal.SIGTERM)

    def trained_rows(**changes):
        audit.rollouts.clear()
        jaxrl.train(jaxrl.load_config(config, changes), rewards=[reward])
        return numbers()

    def numbers():
        return [[x.completions[n].example.place for n in np.flatnonzero(x.kept)] for x in audit.rollouts]

    expected = trained_rows(**{"output_dir": tmp_path / "in-step", "rollout.max_staleness": 0})
    with monkeypatch.context() as patches, pytest.raises(RuntimeError if ending == "error" else SystemExit):
        before_step(patches, 4, stop)
        trained_rows()
    assert saved(tmp_path / "run")[-1] == 3
    assert_tidy(tmp_path / "run", server)
    assert numbers()[:3] + trained_rows() == expected and len({n for step in expected for n in step}) == 6 * 4
    assert [row["step"] for row in rows_of(tmp_path / "run") if row["staleness_max"] <= 2] == [1, 2, 3, 4, 5, 6]


FAULTS = {
    "dies": ("does not answer", lambda server: server.kill()),
    "stalls": ("has stalled", lambda server: setattr(server, "is_stalled", True)),
    "freezes": ("has stalled", lambda server: setattr(server, "is_frozen", True)),
    "loses its flags": ("ignore the temperature", lambda server: server.restart(raw_logprobs=True)),
    "loses its routes": ("status 404", lambda server: server.restart(dev_mode=False, lora_updates=False)),
}


@pytest.mark.parametrize("fault, mode, staleness", cases([("dies", ADAPTERS, 2)], FAULTS, MODES, (0, 2)))
def test_a_run_whose_server_fails_for_good_stops_with_its_steps_saved_and_resumes(
    configure, serve, audit, tmp_path, monkeypatch, fault, mode, staleness
):
    (problem, fail), server = FAULTS[fault], serve()
    settings = [GRPO, mode, f"rollout.max_staleness={staleness}", "rollout.temperature=0.8", *SIZE]

    def fail_and_shorten_timeouts(job):
        """None is short before the fault, since any pause of this process stalls the stand-in too."""
        fail(server)
        patches.setattr(pool := job.worker.sampler.connect(), "_timeout", 1)
        if problem == "has stalled":
            patches.setattr(pool.servers[0], "_timeout", 1)
            patches.setattr("jaxrl.rollout.vllm.client.QUICK_SECONDS", 2)

    with monkeypatch.context() as patches, pytest.raises(InputError, match=rf"(?s){problem}.*vllm serve"):
        before_step(patches, 3, fail_and_shorten_timeouts)
        jaxrl.train(configure(*settings, on(server)))
    assert 2 <= len(rows_of(run := tmp_path / "run")) == saved(run)[-1] <= 2 + staleness
    assert [row["step"] for row in rows_of(jaxrl.train(configure(*settings, on(serve()))))] == [1, 2, 3, 4, 5, 6]
    audit.check(temperature=0.8)


@pytest.mark.parametrize("name, mode, staleness", cases([], ("grpo", "xpo"), MODES, (0, 2)))
def test_a_run_waits_for_a_server_that_dies_in_a_rollout_and_comes_back(
    configure, serve, audit, monkeypatch, capsys, name, mode, staleness
):
    def crash():
        server.kill()
        time.sleep(0.1)
        server.restart()

    server, settings = serve(), [mode, f"rollout.max_staleness={staleness}", *SIZE]
    before_step(monkeypatch, 3, lambda job: server.when(TOKEN, crash, 20))
    run = jaxrl.train(configure(GRPO if name == "grpo" else "algorithm={name: xpo}", on(server), *settings))
    assert len(rows_of(run)) == 6 and capsys.readouterr().err.count("gives the trainer's log-probs") == 2
    audit.check()
    assert_tidy(run, server)


@pytest.mark.parametrize("staleness", [tiny.long(0), tiny.long(2)])
def test_a_signal_ends_the_wait_for_a_server_and_a_finished_run_needs_none(configure, serve, monkeypatch, staleness):
    config = configure(GRPO, on(server := serve()), f"rollout.max_staleness={staleness}", "train.steps=5")

    def stall_and_signal():
        server.is_stalled = True
        threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGTERM)).start()

    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="143"):
        before_step(patches, 2, lambda job: server.when(COMPLETIONS, stall_and_signal))
        jaxrl.train(config)
    assert_tidy(configure.path.parent / "run", server)
    server.is_stalled = False
    run = jaxrl.train(config)
    server.kill()
    assert jaxrl.train(config) == run and len(rows_of(run)) == 5


@pytest.mark.parametrize(
    "backend, ending, mode, staleness",
    cases([("torch", "early", WHOLE, 2)], BACKENDS, ("last step", "early", "error"), MODES, (0, 2)),
)
def test_episodes_are_played_on_a_server_and_every_environment_is_closed_however_the_run_ends(
    configure, backend, serve, audit, tmp_path, ending, mode, staleness
):
    made, closed, finished = [], [], []

    class Game:
        def __init__(self):
            made.append(self)

        def reset(self):
            self.turns = 0

        def step(self, text):
            if ending == "error" and len(finished) >= 2:
                raise ValueError("A fault.")
            self.turns += 1
            return "b c", text.count("a"), self.turns == 3

        def close(self):
            closed.append(self)

    def train():
        rollout = "rollout={max_turn_tokens: 3, max_new_tokens: 40, environment_api: gym}"
        settings = [GRPO, rollout, on(server), mode, f"rollout.max_staleness={staleness}", *SIZE]
        config = jaxrl.load_config(configure.path, settings)
        jaxrl.train(
            config, environment=Game, callbacks=[finished.append, lambda x: (ending, x["step"]) == ("early", 2)]
        )

    server = serve()
    if ending == "error":
        with pytest.raises(InputError, match="A fault"):
            train()
    else:
        train()
    assert saved(tmp_path / "run")[-1] == len(finished) in {"last step": [6], "early": [2], "error": [2, 3, 4]}[ending]
    assert all(row["turns"] == 3 and row["staleness_max"] <= staleness for row in finished)
    audit.check()
    wait_until(lambda: sorted(map(id, closed)) == sorted(map(id, made)))
    assert_tidy(tmp_path / "run", server)


@pytest.mark.parametrize(
    "backend, mode, staleness", [*cases([], BACKENDS, [WHOLE], [0]), *cases([], BACKENDS, [ADAPTERS], [2])]
)
def test_only_the_first_of_several_ranks_talks_to_the_server(configure, backend, serve, tmp_path, mode, staleness):
    settings = [GRPO, on(server := serve()), mode, f"rollout.max_staleness={staleness}", "train.steps=4", "mesh.fsdp=2"]
    assert warm.statuses(*warm.start_ranks(backend, 2, "train", configure.path, *settings)) == [0, 0]
    rows = rows_of(run := tmp_path / "run")
    assert len(rows) == 4 and all(row["staleness_max"] <= staleness for row in rows)
    assert_tidy(run, server)
    if not staleness:
        assert max(row["sampler_gap"] for row in rows) < 1e-4
        tiny.assert_same_run(run, jaxrl.train(configure(*settings, "mesh.fsdp=1", f"output_dir={run}-alone")))
