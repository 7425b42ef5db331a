import pytest

from jaxrl.config import MeshConfig
from jaxrl.engine.mesh import Splits, meshes
from jaxrl.errors import InputError


def shapes(settings, devices, *splits):
    return [tuple(shape.values()) for shape in meshes(MeshConfig(**settings), devices, Splits(*splits))]


@pytest.mark.parametrize(
    ("settings", "shards_needed", "shape"),
    [
        ({}, 0.3, (8, 1, 1, 1)),
        ({}, 2.5, (2, 4, 1, 1)),
        ({}, 100, (1, 8, 1, 1)),
        ({"tensor": 2}, 2.5, (2, 2, 1, 2)),
        ({"sequence": 2}, 2.5, (2, 2, 2, 1)),
        ({"data": 2}, 0.3, (2, 4, 1, 1)),
        ({"fsdp": 2}, 0.3, (4, 2, 1, 1)),
        ({"data": 2, "fsdp": 2}, 0.3, (2, 2, 1, 2)),
    ],
)
def test_auto_uses_every_device_and_replicates_what_fits(settings, shards_needed, shape):
    assert shapes(settings, 8, shards_needed, 32)[0] == shape


def test_auto_shards_the_weights_further_and_then_the_sequences():
    assert shapes({}, 4, 1.5, 32) == [(2, 2, 1, 1), (1, 4, 1, 1), (2, 1, 2, 1), (1, 2, 2, 1), (1, 1, 4, 1)]
    assert shapes({"fsdp": 2}, 4, 1.5, 32) == [(2, 2, 1, 1), (1, 2, 2, 1)]
    assert shapes({"sequence": 1}, 4, 1.5, 32) == [(2, 2, 1, 1), (1, 4, 1, 1)]


@pytest.mark.parametrize(
    "settings", [{"fsdp": 3}, {"tensor": 16}, {"sequence": 3}, {"data": 2, "fsdp": 2, "tensor": 1}]
)
def test_a_mesh_that_does_not_match_the_devices_is_refused(settings):
    with pytest.raises(InputError, match="must multiply to 8"):
        shapes(settings, 8, 1, 32)


def test_fsdp_takes_no_size_that_would_leave_the_weights_whole():
    assert shapes({}, 6, 2.5, 32) == [(3, 2, 1, 1), (3, 1, 2, 1)]
    assert shapes({}, 6, 2.5, 32, True)[0] == (2, 3, 1, 1)
    with pytest.raises(InputError, match=r"mesh\.fsdp: 3 shards cannot split"):
        shapes({"fsdp": 3}, 6, 1, 32)
    with pytest.raises(InputError, match=r"mesh\.sequence: 3 shards cannot split"):
        shapes({"sequence": 3}, 6, 1, 32, True)
