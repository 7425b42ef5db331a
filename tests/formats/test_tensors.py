import ml_dtypes
import numpy as np
import pytest

from jaxrl.formats.files import whole_folder
from jaxrl.formats.tensors import Stored, open_tensors, write_shards


def test_shards_read_back_whole_or_by_slice(tmp_path):
    matrix = np.arange(24, dtype=np.float32).reshape(4, 6)
    tensors = {"plain": matrix, "transposed": matrix.T, "half": matrix.astype(ml_dtypes.bfloat16)}
    stored = {name: Stored(x.shape, x.dtype, x.__getitem__) for name, x in tensors.items()}
    names = sorted(set(write_shards(tmp_path, "model", stored, shard_bytes=150).tensor_to_filename.values()))
    assert names == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    reader, part = open_tensors(*(tmp_path / name for name in names)), (slice(1, 3), slice(2, None))
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(reader[name].whole(), tensor, strict=True)
        np.testing.assert_array_equal(reader[name].read(part), tensor[part])


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(tmp_path):
    with whole_folder(tmp_path / "out") as folder:
        (folder / "old").touch()
    with pytest.raises(OSError, match="full"), whole_folder(tmp_path / "out") as folder:
        (folder / "new").touch()
        raise OSError("the disk is full")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["old", "out"]
