from types import SimpleNamespace

import pytest

from converters.errors import InputError
from jaxrl.core import devices
from jaxrl.core.devices import compute_dtype, find_devices, installed_accelerator

PCI = "sys/bus/pci/devices/0000:00:04.0"


@pytest.mark.parametrize(
    ("files", "environment", "expected"),
    [
        ({}, {}, None),
        ({"dev/nvidia3": ""}, {}, "gpu"),
        ({"dev/nvidia0": ""}, {"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"dev/nvidia0": ""}, {"JAX_PLATFORMS": "cpu"}, None),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0063\n"}, {}, "tpu"),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0042\n"}, {}, None),  # Google's network card
        ({"dev/davinci0": ""}, {}, "npu"),
    ],
)
def test_accelerators_are_found_by_their_device_files(tmp_path, monkeypatch, files, environment, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert installed_accelerator(tmp_path) == expected


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_a_gpu_that_jax_cannot_use_is_no_reason_to_fall_back(monkeypatch, device):
    monkeypatch.setattr(devices, "installed_accelerator", lambda: "gpu")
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
