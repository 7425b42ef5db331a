import pytest

from jaxrl.engine import machine
from jaxrl.engine.machine import installed_accelerator

PCI = "sys/bus/pci/devices/0000:00:04.0"


@pytest.mark.parametrize(
    ("files", "environment", "expected"),
    [
        ({}, {}, None),
        ({"dev/nvidia3": ""}, {}, "gpu"),
        ({"dev/nvidia0": ""}, {"CUDA_VISIBLE_DEVICES": ""}, None),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0063\n"}, {}, "tpu"),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0042\n"}, {}, None),  # Google's network card
        ({"dev/davinci0": ""}, {}, "npu"),
    ],
)
def test_accelerators_are_found_by_their_device_files(tmp_path, monkeypatch, files, environment, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert installed_accelerator(tmp_path) == expected


@pytest.mark.parametrize(
    ("installed", "backend", "device", "expected"),
    [
        ("npu", "auto", "auto", "torch"),
        ("npu", "auto", "cpu", "jax"),
        ("gpu", "auto", "auto", "jax"),
        (None, "auto", "npu", "torch"),
        ("gpu", "torch", "auto", "torch"),
    ],
)
def test_auto_is_torch_on_ascend_and_jax_elsewhere(monkeypatch, installed, backend, device, expected):
    monkeypatch.setattr(machine, "installed_accelerator", lambda: installed)
    assert machine.choose_backend(backend, device) == expected
