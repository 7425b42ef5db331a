"""The ranks share the checksumming of a checkpoint."""

import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxrl.distributed import tasks
from jaxrl.run import checksums
from jaxrl.run.folder import RunFolder
from tests import warm

OLD_RUNS = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_each_rank_checksums_the_shards_that_it_wrote_in_several_threads(tmp_path, monkeypatch):
    names = ["jax/ocdbt.process_1/d/a", "torch/rank-00001-00002-of-00002.safetensors", "torch/rank-00000.safetensors"]
    for name in (*names, "torch/adam.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    together, checksum = threading.Barrier(2, timeout=60), checksums._checksum
    assert list(checksums.checksum_own_shards(tmp_path, 0, 2)) == names[2:]
    monkeypatch.setattr(checksums, "_checksum", lambda path: (together.wait(), checksum(path))[1])
    assert checksums.checksum_own_shards(tmp_path, 1, 2) == {name: zlib.crc32(name.encode()) for name in names[:2]}


@pytest.mark.parametrize("engine", ["jax", "torch"])
def test_three_ranks_verify_an_old_checkpoint_and_read_each_file_once(engine, monkeypatch):
    def on_ranks(task):
        shares[:] = [task(rank, 3) for rank in range(3)]
        return SimpleNamespace(result=lambda: shares)

    def checksum(path, real=checksums._checksum):
        read.append(path)
        return real(path) + (path == flipped)

    shares, read, flipped, folder = [], [], None, RunFolder(str(OLD_RUNS / engine))
    monkeypatch.setattr(checksums, "_checksum", checksum)
    folder.share_work(on_ranks)
    assert not folder.damaged_file(2) and all(shares)
    assert sorted(read) == sorted(folder.checkpoints / "2" / name for name in folder.checkpoint(2).manifest["crc32"])
    flipped = folder.checkpoints / "2" / min(shares[2])
    assert folder.damaged_file(2) == flipped


def test_a_task_that_fails_on_another_rank_fails_on_the_first(monkeypatch):
    monkeypatch.setattr(tasks, "writer", ThreadPoolExecutor(2))
    store = {}
    ranks = [SimpleNamespace(rank=rank, size=2, put=store.__setitem__, get=store.get) for rank in range(2)]
    first, _ = (tasks.start_task(peers, "a", lambda rank, size: [rank, size]) for peers in ranks)
    assert first.result() == [[0, 2], [1, 2]]
    first, _ = (tasks.start_task(peers, "b", lambda rank, _: 1 / (1 - rank)) for peers in ranks)
    with pytest.raises(OSError, match="rank 1: division by zero"):
        first.result()


def count_bytes(folder):
    def crc32(data, *start, real=zlib.crc32):
        with (folder / f"bytes-{os.environ['TEST_RANK']}").open("a") as counts:
            counts.write(f"{len(data)}\n")
        return real(data, *start)

    zlib.crc32 = crc32


@pytest.mark.long
def test_the_second_of_two_ranks_checksums_its_share_at_a_save_and_at_a_resume(configure, backend, tmp_path):
    job = ["train", configure.path, *configure.using("sft"), "model.lora=null", "mesh.fsdp=2", "train.steps=1"]
    for _ in ("save", "resume"):
        (counts := tmp_path / "bytes-1").write_text("")
        assert warm.statuses(*warm.start_ranks(backend, 2, *job, before=partial(count_bytes, tmp_path))) == [0, 0]
        size = sum(file.stat().st_size for file in (tmp_path / "run/checkpoints/1").rglob("*") if file.is_file())
        assert 0.3 * size < sum(map(int, counts.read_text().split())) < 0.6 * size
