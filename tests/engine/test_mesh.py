import pytest

from jaxrl.config import MeshConfig
from jaxrl.engine.memory import mesh_shape
from jaxrl.errors import InputError


@pytest.mark.parametrize(
    ("settings", "shards_needed", "shape"),
    [
        ({}, 0.3, (8, 1, 1)),
        ({}, 2.5, (2, 4, 1)),
        ({}, 100, (1, 8, 1)),
        ({"tensor": 2}, 2.5, (2, 2, 2)),
        ({"data": 2}, 0.3, (2, 4, 1)),
        ({"fsdp": 2}, 0.3, (4, 2, 1)),
        ({"data": 2, "fsdp": 2}, 0.3, (2, 2, 2)),
    ],
)
def test_auto_uses_every_device_and_replicates_what_fits(settings, shards_needed, shape):
    assert tuple(mesh_shape(MeshConfig(**settings), 8, shards_needed, hidden_size=32).values()) == shape


@pytest.mark.parametrize("settings", [{"fsdp": 3}, {"tensor": 16}, {"data": 2, "fsdp": 2, "tensor": 1}])
def test_a_mesh_that_does_not_match_the_devices_is_refused(settings):
    with pytest.raises(InputError, match="must multiply to 8"):
        mesh_shape(MeshConfig(**settings), 8, 1, hidden_size=32)


def test_fsdp_takes_no_size_that_would_leave_the_weights_whole():
    assert mesh_shape(MeshConfig(), 6, 2.5, hidden_size=32) == {"data": 3, "fsdp": 2, "tensor": 1}
    assert mesh_shape(MeshConfig(), 6, 2.5) == {"data": 2, "fsdp": 3, "tensor": 1}
    with pytest.raises(InputError, match=r"mesh\.fsdp: 3 shards cannot split"):
        mesh_shape(MeshConfig(fsdp=3), 6, 1, hidden_size=32)
