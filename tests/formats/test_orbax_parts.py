"""An Orbax checkpoint that several processes write, each on a disk of its own."""

import shutil

import numpy as np
import orbax.checkpoint as ocp

from jaxrl.formats.orbax import Shards, open_orbax, write_orbax_part
from jaxrl.run.checksums import file_names


def test_the_parts_share_no_file_and_together_are_a_checkpoint(tmp_path):
    stack, count = np.arange(24, dtype=np.float32).reshape(3, 4, 2), np.array(0, np.int32)
    for rank in range(2):
        index = slice(None), slice(2 * rank, 2 * rank + 2), slice(None)
        arrays = {
            "weights/model.layers.*.w": Shards(stack.shape, (3, 2, 2), stack.dtype, [(index, stack[index])]),
            "count": Shards((), (), count.dtype, [((), count)] * rank),
        }
        write_orbax_part(tmp_path / str(rank), arrays, is_first=not rank)
        shutil.copytree(tmp_path / str(rank), whole := tmp_path / "whole", dirs_exist_ok=True)
    assert not set(file_names(tmp_path / "0")) & set(file_names(tmp_path / "1"))
    assert np.array_equal(open_orbax(whole)["weights/model.layers.1.w"].whole(), stack[1])
    like = {"weights": {"model.layers.*.w": np.zeros_like(stack)}, "count": np.ones_like(count)}
    restored = ocp.StandardCheckpointer().restore(whole, like)
    assert np.array_equal(restored["weights"]["model.layers.*.w"], stack) and restored["count"] == 0
