"""Files of a run that are deleted, damaged or moved cost nothing else, and none of it passes in silence."""

import json
import random
import shutil
from pathlib import Path

import psutil
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.jax_backend import devices
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.folder import RunFolder
from jaxrl.run.logs import Log
from jaxrl.run.report.page import write_report
from jaxrl.run.summary import summarise
from tests import tiny
from tests.tiny import outcome

WEIGHTS = "final/adapter_model.safetensors"
LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "bad_rows.jsonl")


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    """A project's folder with its data and a run of three steps, which has then gone from where it trained."""
    project = tmp_path_factory.mktemp("project")
    configure = tiny.Configure(tiny.save_job(project, llama))
    held_out = tiny.write_rows(project / "held_out.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS[:8]])
    with (project / "prompts.jsonl").open("a") as rows:
        rows.write("not JSON\n")
    with pytest.MonkeyPatch.context() as patches:  # one device, as each test has
        patches.setattr(devices, "find_devices", lambda device, find=devices.find_devices: find(device)[:1])
        jaxrl.train(configure("train.steps=3", "train.save_every=1", "train.eval_every=2", f"data.eval={held_out}"))
    return project.rename(project.with_name("moved project"))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy") / "run"


def train(run, *overrides):
    return main(["train", str(run / "config.yaml"), *overrides])


def test_a_moved_runs_config_resumes_it_where_it_is_and_finds_the_inputs_that_moved_too(run, finished):
    old = Path(json.loads((run / "run.json").read_text())["config"]["output_dir"])
    shutil.rmtree(run / "checkpoints/3")
    shutil.rmtree(run / "final")
    assert train(run) == 0 and outcome(run) == outcome(finished / "run")
    assert not old.parent.exists() and not list(run.glob("earlier-*"))


def test_an_output_dir_that_was_edited_or_overridden_wins_over_the_folder_of_the_config(run):
    config = run / "config.yaml"
    assert jaxrl.load_config(config, ["output_dir=other"]).output_dir == "other"
    config.write_text(config.read_text().replace("output_dir: ", "output_dir: edited\n# "))
    assert jaxrl.load_config(config).output_dir == "edited"


def test_a_finished_run_without_its_checkpoints_is_refused_and_left_as_it_is(run, capsys):
    shutil.rmtree(run / "checkpoints")
    before = tiny.snapshot(run)
    assert train(run) == train(run, "train.steps=5") == 2 and tiny.snapshot(run) == before
    assert "finished run, but no checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(("deleted", "step"), [(["checkpoints", "final"], 1), (["checkpoints/3", "checkpoints/2"], 2)])
def test_a_run_that_must_go_back_says_so_and_keeps_what_it_had(run, finished, capsys, deleted, step):
    for name in deleted:
        shutil.rmtree(run / name)
    assert train(run, "train.steps=1") == 0
    assert (
        f"had reached step 3, but has no whole checkpoint of it, and goes on from step {step}"
        in capsys.readouterr().err
    )
    for name in (*LOGS, *[WEIGHTS] * ("final" not in deleted)):
        assert (run / "earlier-1" / name).read_bytes() == (finished / "run" / name).read_bytes()


@pytest.mark.parametrize("content", [None, "{}", '{"format": 1, "conf'])
def test_a_checkpoint_stands_in_for_a_lost_run_json(run, finished, capsys, content):
    (run / "run.json").unlink() if content is None else (run / "run.json").write_text(content)
    assert train(run, "train.seed=1") == 2 and "train.seed was 0" in capsys.readouterr().err
    assert main(["report", str(run)]) == 0
    if content is None:
        assert train(run) == 0 and outcome(run) == outcome(finished / "run") and (run / "run.json").exists()
    else:
        shutil.rmtree(run / "checkpoints")
        assert main(["report", str(run)]) == 2 and "run.json is missing or damaged" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["{}", "[]", "", '{"format": 1}', '{"format": 9}', '{"format": null, "crc32": {}}'])
def test_a_manifest_without_its_keys_is_damaged_and_not_of_a_newer_format(run, content):
    (manifest := run / "checkpoints/3/manifest.json").write_text(content)
    assert Checkpoint(manifest.parent).damaged_file() == manifest and RunFolder(str(run)).newest_whole() == 2


def test_a_damaged_final_is_written_anew_and_an_edited_one_is_left(run, capsys):
    def content():
        return {path.name: content for path, content in tiny.snapshot(run / "final").items()}

    whole, base = content(), tiny.loaded_job(jaxrl.load_config(run / "config.yaml")).policy.base
    (run / WEIGHTS).write_bytes(whole["adapter_model.safetensors"][:-9])
    assert train(run) == 0 and content() == whole
    assert (
        f"{run / WEIGHTS} is missing or damaged" in capsys.readouterr().err and (run / "earlier-1" / WEIGHTS).exists()
    )
    for name in whole:
        for damage in (Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:9])):
            damage(run / "final" / name)
            RunFolder(str(run)).export(3, base)
            assert content() == whole and "is missing or damaged" in capsys.readouterr().err
    (run / "final/tokenizer_config.json").write_text('{"edited": true}')
    RunFolder(str(run)).export(3, base)
    assert "edited" in (run / "final/tokenizer_config.json").read_text()


def test_a_damaged_line_in_any_log_is_named_and_set_aside(run, finished, capsys):
    damage = [b'{"step": 1, "rew\n', b"\0\xff\0\n", b"[1]\n", b"{}\n", b'{"step": "1"}\n']
    for name in LOGS:
        (run / name).write_bytes(b"".join([*damage, *(run / name).read_bytes().splitlines(True)]))
    for command in (["report", str(run)], ["train", str(run / "config.yaml")]):
        assert main(command) == 0
        printed = capsys.readouterr().err
        assert all(f"{run / name}, line 1 is damaged" in printed for name in LOGS)
    assert outcome(run) == outcome(finished / "run")
    assert all((run / name).with_suffix(".damaged").read_bytes() == b"".join(damage) for name in LOGS)


def test_no_changed_byte_of_a_log_breaks_the_report_or_the_summary(run):
    draws, folder = random.Random(0), RunFolder(str(run))
    whole = {name: (run / name).read_bytes() for name in LOGS}
    for _ in range(20):
        for name, content in whole.items():
            places = set(draws.sample(range(len(content)), 3))
            (run / name).write_bytes(bytes(byte ^ (place in places) for place, byte in enumerate(content)))
        write_report([run], folder.report)
        assert "Curves" in folder.report.read_text() and summarise(folder.eval_samples.read()).count("gain") <= 1


def test_an_evaluation_that_lost_a_row_is_not_paired_with_another(run):
    samples = tiny.read_rows(run / "eval_samples.jsonl")
    assert summarise(samples[:-1]) == summarise(samples[:16]) != summarise(samples)
    assert "after" in (alone := summarise(samples[1:])) and "before" not in alone and "gain" not in alone


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the kernel's counters")
def test_the_logs_are_written_once_and_never_read_while_a_run_goes_on(run):
    folder, process, costs = RunFolder(str(run)), psutil.Process(), []
    sample, read_new = {"prompt": "a" * 1000, "completion": "b", "reward": 1}, folder.metrics.follow()
    assert len(list(read_new())) == 3
    for steps in (range(100, 120), range(120, 140)):
        before = process.io_counters()
        for step in steps:
            folder.record_step({"step": step, "seconds": 1}, [sample], awaits_evaluation=True)
            folder.record_evaluation(step, {"eval/reward": 1}, [{"step": step, **sample}])
            assert list(read_new()) == [{"step": step, "seconds": 1, "eval/reward": 1}]
        after = process.io_counters()
        costs.append((after.write_chars - before.write_chars, after.read_chars - before.read_chars))
    assert max(written for written, _ in costs) < 20 * 2300 and max(read for _, read in costs) < 20 * 200


def test_a_kill_between_any_two_writes_of_an_evaluation_leaves_logs_that_resume_exactly(run, tmp_path, monkeypatch):
    """The step's checkpoint is written meanwhile, so it may be whole at each of these moments."""
    folder, moments = RunFolder(str(run)), []
    whole, job = {name: (run / name).read_bytes() for name in LOGS}, folder.job()
    *earlier, last = tiny.read_rows(run / "metrics.jsonl")
    evaluation = {name: last.pop(name) for name in list(last) if "eval" in name}
    samples = tiny.read_rows(run / "eval_samples.jsonl")
    tiny.write_rows(run / "metrics.jsonl", earlier)
    tiny.write_rows(run / "eval_samples.jsonl", samples[:-8])

    def append_in_halves(self, records, append=Log.append):
        start = self.path.stat().st_size
        moments.append(tiny.snapshot(run))
        append(self, records)
        moments.append(moments[-1] | {self.path: self.path.read_bytes()[: (start + self.path.stat().st_size) // 2 + 1]})
        moments.append(tiny.snapshot(run))

    folder.record_step(last, [], awaits_evaluation=True)
    with monkeypatch.context() as patches:
        patches.setattr(Log, "append", append_in_halves)
        folder.record_evaluation(3, evaluation, samples[-8:])
    assert len(moments) == 6
    for files in moments:
        for path, content in files.items():
            path.write_bytes(content)
        with folder.claim(job, 3) as done:
            if not folder.is_evaluated(done):
                folder.record_evaluation(done, evaluation, samples[-8:])
        assert {name: (run / name).read_bytes() for name in LOGS} == whole and not list(run.glob("*.pending"))
