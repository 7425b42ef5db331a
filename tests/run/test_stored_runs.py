"""Runs whose output_dir is on an object store."""

import itertools
import json
import os
import re
import shutil
import signal
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.formats.stores import Store, fetch
from jaxrl.run import checksums, lease
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.final import exported_step, has_readable_weights
from jaxrl.run.folder import RunFolder
from jaxrl.run.stored_folder import open_run
from jaxrl.trainer import loop
from tests import tiny, warm
from tests.stand_in_store import BUCKET, StandInFileSystem

URL = f"{BUCKET}/run"


@pytest.fixture(autouse=True)
def short_lease(monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "SILENT_BEATS", 0)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("stand-in:*"))


@pytest.fixture
def settings(configure, tmp_path):
    """A job that replaces its best model and removes checkpoints."""
    evaluation = [f"data.eval={tmp_path / 'pairs.jsonl'}", "train.eval_every=1", "train.keep_checkpoints=1"]
    return [*configure.using("sft"), *evaluation, "train.steps=5", "train.save_every=2", f"output_dir={URL}"]


@pytest.fixture
def train(configure, settings, store):
    return lambda *more: jaxrl.train(configure(*settings, *more))


@pytest.fixture
def on_request(monkeypatch):
    return lambda action: monkeypatch.setattr(StandInFileSystem, "on_request", staticmethod(action))


def outcome(run):
    """All that must be the same, bit for bit."""
    best = [file.read_bytes() for file in run.glob("best/*.safetensors")]
    return tiny.outcome(run), best, sorted(path.name for path in run.glob("checkpoints/*"))


def stored(store, name="run"):
    shutil.rmtree(copy := store.folder / "copy", ignore_errors=True)
    return store.get(name, copy)


def empty_disk(store):
    shutil.rmtree(store.folder / "cache")


@pytest.mark.system
def test_a_run_on_a_store_is_the_local_one_and_every_command_reads_it(train, store, tmp_path, capsys):
    local, copy = train(f"output_dir={tmp_path / 'local'}"), train("train.rehearse=true")
    assert f"The trained model is in {URL}/final" in capsys.readouterr().out
    assert outcome(stored(store)) == outcome(local) and tiny.outcome(copy) == tiny.outcome(local)
    theirs = {name for name in checksums.file_names(local) if "/d/" not in name} - {".lock"}
    assert {name for name in store.names("run") if "/d/" not in name} == theirs
    assert not (copy / "checkpoints").exists()

    empty_disk(store)
    assert main(["report", URL]) == 0 and "Loss" in (tmp_path / "report.html").read_text()
    assert main(["convert", "diff", URL, str(local)]) == 0
    assert main(["convert", "to-hf", URL, f"{BUCKET}/hf"]) == 2 and "must be a local path" in capsys.readouterr().err
    assert jaxrl.load_config(f"{store.put(local, 'moved')}/config.yaml").output_dir == f"{BUCKET}/moved"
    assert jaxrl.load_config(stored(store) / "config.yaml").output_dir == str(store.folder / "copy")


@pytest.mark.long
def test_a_run_on_a_store_is_evaluated_and_generated_from(train, store, tmp_path, capsys):
    local = train(f"output_dir={tmp_path / 'local'}")
    url, printed = store.put(local, "run"), []
    for run in (url, local):
        capsys.readouterr()
        assert main(["eval", str(run)]) == main(["eval", f"{run}/checkpoints/5"]) == 0
        assert main(["generate", f"{run}/best", str(tmp_path / "prompts.jsonl"), "rollout.max_new_tokens=4"]) == 0
        printed.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert printed[0] == printed[1]


@pytest.mark.long
def test_a_run_resumes_exactly_from_the_store_as_it_was_before_any_request(train, store, on_request):
    """An object appears whole or not at all, so these are the states that a kill can leave, but for those alike."""
    moments, objects = [], store.folder / "objects"

    def remember(verb, path):
        if verb in ("put", "delete") and not re.search("/(jax|description)/|tokenizer|generation|template", path):
            with turn:
                moments.append({})
                for file in objects.iterdir():
                    with suppress(FileNotFoundError):
                        moments[-1][file] = file.read_bytes()

    turn = threading.Lock()
    on_request(remember)
    train()
    on_request(lambda *_: None)
    expected = outcome(stored(store))
    assert len(moments) > 50 and exported_step(stored(store) / "best") == 5
    for number, files in enumerate(moments):
        for file in objects.iterdir():
            file.unlink()
        for file, content in files.items():
            file.write_bytes(content)
        for stamp in stored(store).glob("*/adapter_config.json"):  # what a loader takes for a model is a whole one
            assert has_readable_weights(stamp.parent), number
        empty_disk(store)
        train()
        *found, checkpoints = outcome(stored(store))
        # As on a disk, a kill just after the last save leaves the checkpoint that it was about to remove.
        assert tuple(found) == expected[:2] and checkpoints in (["5"], ["4", "5"]), number
        assert not [name for name in store.names("run") if name.endswith((".incomplete", ".lease", ".pending"))]


def connect(store, disk, dies_at=""):
    """Makes this rank a host with a disk of its own, which is killed in the request that matches `dies_at`."""
    rank = os.environ.get("TEST_RANK", "0")
    store.connect(disk / rank)
    lease.SILENT_BEATS = 0

    def die(verb, path):
        with (disk.parent / f"{disk.name}-requests-{rank}").open("a") as requests:
            requests.write(f"{verb} {path}\n")
        if dies_at and re.search(dies_at, f"{verb} {path}"):
            os.kill(os.getpid(), signal.SIGKILL)

    StandInFileSystem.on_request = staticmethod(die)


@pytest.mark.parametrize("algorithm", [pytest.param("sft", marks=pytest.mark.system), tiny.long("ppo")])
def test_a_run_killed_during_saves_resumes_exactly_from_an_empty_disk(configure, backend, algorithm, store, tmp_path):
    def launch(*more, dies_at=""):
        job = [*configure.using(algorithm), "train.steps=6", "train.save_every=2", "train.eval_every=3", *more]
        before = partial(connect, store, tmp_path / f"disk-{next(disks)}", dies_at)
        evaluation = f"data.eval={tmp_path / ('pairs.jsonl' if algorithm == 'sft' else 'prompts.jsonl')}"
        process = warm.start("train", configure.path, *job, evaluation, before=before)
        return warm.statuses(process)[0]

    disks = itertools.count()
    assert launch() == 0
    # Among a checkpoint's shards, just before its manifest, and among the files of final/.
    for request, saved in (
        (f"put .*/4/{backend}/", [2]),
        ("put .*/6/manifest", [2, 4]),
        ("put .*final/adapter_c", [2, 4, 6]),
    ):
        assert launch(f"output_dir={URL}", "train.keep_checkpoints=3", dies_at=request) == -signal.SIGKILL
        assert RunFolder(str(stored(store))).saved_steps() == saved
    assert launch(f"output_dir={URL}") == 0
    assert outcome(stored(store))[:2] == outcome(tmp_path / "run")[:2]


@pytest.mark.long
def test_two_hosts_with_no_shared_disk_each_upload_their_own_shards(configure, settings, backend, store, tmp_path):
    def launch(disk, *more):
        job = [configure.path, *settings, "mesh.fsdp=2", "train.schedule=constant", "train.eval_every=3", *more]
        before = partial(connect, store, tmp_path / disk)
        return warm.statuses(*warm.start_ranks(backend, 2, "train", *job, before=before))

    assert launch("first", "train.steps=2", "train.rehearse=true") == [0, 0] == launch("second")
    uploads = [x for x in (tmp_path / "second-requests-1").read_text().splitlines() if x.startswith("put")]
    assert uploads and all(f"/{backend}/" in x for x in uploads)
    assert not set(uploads) & set((tmp_path / "second-requests-0").read_text().splitlines())
    assert not [file for file in (tmp_path / "second" / "1").rglob("[!.]*") if file.is_file()]
    alone = jaxrl.train(configure(*settings, "train.schedule=constant", "train.eval_every=3", "output_dir=alone"))
    assert main(["convert", "diff", URL, str(alone), "--tolerance", "1e-4"]) == 0
    assert not [name for name in store.names("run") if ".dry-run" in name or ".fresh" in name]


@pytest.mark.long
def test_the_store_beats_a_stale_working_folder_and_a_damaged_checkpoint_is_passed_over(train, store, capsys):
    train("train.keep_checkpoints=3")
    expected = outcome(stored(store))
    train("train.keep_checkpoints=3")
    assert "All 5 steps are done already" in capsys.readouterr().err and outcome(stored(store)) == expected
    shard = max((store.file(f"run/{x}") for x in store.names("run") if "/5/jax/" in x), key=lambda x: x.stat().st_size)
    shard.write_bytes(shard.read_bytes()[::-1])
    train("train.keep_checkpoints=3")
    assert f"checkpoint 5 is passed over, because {URL}/checkpoints/5/jax/" in capsys.readouterr().err
    assert outcome(copy := stored(store)) == expected and has_readable_weights(copy / "earlier-1" / "final")
    assert not Checkpoint(copy / "checkpoints" / "5").damaged_file()


@pytest.mark.long
def test_overwrite_moves_the_run_aside_even_if_it_is_cut_short(train, store, on_request):
    def fail(verb, path):
        if verb == "delete" and path.endswith("run/metrics.jsonl"):
            raise PermissionError("denied")

    train("train.steps=1")
    first = tiny.snapshot(stored(store))
    with pytest.raises(InputError, match=f"{URL} holds another job"):
        train("train.seed=1")
    with pytest.raises(InputError, match="is in use there"), open_run(URL) as folder:
        folder.move_aside(jaxrl.load_config(f"{URL}/config.yaml", [f"model.adapter={URL}/final"]))
    on_request(fail)
    with pytest.raises(InputError, match="cannot delete"):
        train("train.seed=1", "overwrite=true")
    on_request(lambda *_: None)
    train("train.seed=1", "train.steps=2", "overwrite=true")
    assert tiny.snapshot(stored(store, "run.old-1")) == first and not store.names("run.old-2")
    assert RunFolder(str(stored(store))).saved_steps() == [2]


@pytest.mark.long
def test_overwrite_keeps_an_unfinished_run_whose_checkpoint_the_store_fails_to_serve(train, store, on_request):
    def fail(verb, path):
        if verb == "get" and "/jax/" in path:
            raise TimeoutError

    train("train.steps=1")
    Store("", URL).remove("final")
    on_request(fail)
    with pytest.raises(InputError, match="cannot download"):
        train("train.steps=1", "overwrite=true")
    assert not store.names("run.old-1") and RunFolder(str(stored(store))).newest_whole() == 1


def test_a_second_job_is_refused_and_one_that_was_taken_for_dead_stops(store, monkeypatch, tmp_path):
    with open_run(URL) as first:
        with pytest.raises(InputError, match="Another job is running"), open_run(URL):
            pass
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
        with open_run(URL), pytest.raises(InputError, match="Another job has taken over"):  # it waits for no heartbeat
            first.sync(is_needed=False)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "SILENT_BEATS", 1000)
    with open_run(URL):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "third"))
        with pytest.raises(InputError, match="Another job is running"), open_run(URL):
            pass
    assert not store.names("run")


def test_sigterm_waits_for_the_upload_through_passing_faults(train, store, on_request, monkeypatch):
    def flaky(verb, path):
        if (verb, path) not in seen:
            seen.add((verb, path))
            raise ConnectionError

    def take_step(job, step, take=loop.take_step):
        if step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(job, step)

    seen = set()
    on_request(flaky)
    monkeypatch.setattr(loop, "take_step", take_step)
    with pytest.raises(SystemExit, match="143"):
        train()
    assert RunFolder(str(copy := stored(store))).newest_whole() == 3 == len(tiny.metrics_of(copy))


def test_a_store_that_fails_twice_stops_the_run_and_costs_no_checkpoint(train, store, on_request, capsys):
    def fail(verb, path):
        if verb == "put" and re.search("checkpoints/[45]/jax", path):
            raise TimeoutError

    on_request(fail)
    with pytest.raises(InputError, match=r"step 5 could not be written to stand-in.*goes on from step 2"):
        train()
    assert "step 4 could not be written" in capsys.readouterr().err
    assert {name.split("/")[1] for name in store.names("run") if name.startswith("checkpoints")} == {"2"}


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("stand-in://missing/run", "cannot write stand-in://missing/run/.lease"),
        (BUCKET, "is a whole bucket"),
        (Path(URL), "has lost one of its two slashes"),
        (f"{URL}?token=k3y", "cannot hold credentials"),
        (f"{BUCKET}/theirs", "is not a run folder, and holds final"),
    ],
)
def test_a_bad_place_is_refused_before_any_model_is_opened(configure, store, monkeypatch, location, message):
    Store("", BUCKET).write("theirs/final/notes", b"mine")
    monkeypatch.setattr(loop, "prepare", None)
    with pytest.raises(InputError, match=message):
        jaxrl.train(jaxrl.load_config(configure.path, {"output_dir": location}))
    assert (fetch("", f"{BUCKET}/theirs") / "final" / "notes").exists() and store.names("theirs") == ["final/notes"]
