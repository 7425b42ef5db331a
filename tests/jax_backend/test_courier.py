"""The programs that carry shares between JAX processes. A row of simulated devices stands for each process."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxrl.jax_backend import courier
from jaxrl.jax_backend.courier import BLOCKS, LOCAL, PROCESS, block_size, block_sizes, collect, deal


def test_each_process_gets_its_own_block_and_the_first_gets_them_back():
    mesh = Mesh(np.reshape(jax.devices("cpu"), (4, 2)), (PROCESS, LOCAL))
    blocks = np.random.default_rng(0).integers(2**32, size=(4, 3, 8), dtype=np.uint32)
    dealt = deal(jax.device_put(blocks, NamedSharding(mesh, BLOCKS)), mesh)
    np.testing.assert_array_equal(np.asarray(dealt)[1:, 0], blocks[0])
    collected = np.asarray(collect(dealt, mesh))
    np.testing.assert_array_equal(collected[0], blocks[0])
    assert not collected[1:].any()


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("program", [deal, collect])
def test_a_process_takes_part_in_one_transfer_of_one_block_among_many(platform, program):
    mesh = AbstractMesh((64, 4), (PROCESS, LOCAL))
    shape = 64, 63 if program is deal else 1, 512
    blocks = jax.ShapeDtypeStruct(shape, np.uint32, sharding=NamedSharding(mesh, BLOCKS))
    text = program.trace(blocks, mesh).lower(lowering_platforms=(platform,)).as_text()
    transfers = re.findall(r"source_target_pairs = dense<(.*?)>.*-> tensor<(\w+)>", text)
    pairs = [[int(device) // 4 for device in re.findall(r"\d+", devices)] for devices, _ in transfers]
    assert pairs == [([0, n] if program is deal else [n, 0]) * 4 for n in range(1, 64)]
    assert {size for _, size in transfers} == {"1x1x128xui32"} and not re.search("callback|stablehlo.all_", text)


@pytest.mark.parametrize("processes", [2, 64, 1024])
def test_a_few_block_sizes_carry_any_message_with_little_padding(processes):
    sizes = block_sizes(processes - 1, local=4)
    assert len(sizes) <= 6 and (processes - 1) * sizes[-1] / 4 <= courier.MOST_BYTES
    for length in np.geomspace(1, 2**32, 500).astype(int):
        size = block_size(sizes, length)
        assert -length % size < max(length / 2, sizes[0]) and (length / size < 16 or size == sizes[-1])
