from types import SimpleNamespace

import pytest

from converters.errors import InputError
from jaxrl.core import devices
from jaxrl.core.devices import compute_dtype, find_devices


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_a_gpu_that_jax_cannot_use_is_no_reason_to_fall_back(monkeypatch, device):
    monkeypatch.setattr(devices, "installed_accelerator", lambda: "gpu")
    assert find_devices("auto")[0].platform == "cpu", "JAX_PLATFORMS hides it on purpose"
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(InputError, match=r"\[cuda\].*device=cpu"):
        find_devices(device)
    assert find_devices("cpu")[0].platform == "cpu"


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (SimpleNamespace(platform="cpu"), "float32"),
        (SimpleNamespace(platform="gpu", compute_capability="7.5"), "float32"),
        (SimpleNamespace(platform="gpu", compute_capability="10.0"), "bfloat16"),
        (SimpleNamespace(platform="tpu"), "bfloat16"),
    ],
)
def test_auto_picks_bfloat16_where_the_device_has_it(device, expected):
    assert compute_dtype("auto", device) == expected
