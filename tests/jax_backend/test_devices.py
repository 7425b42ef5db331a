from types import SimpleNamespace
from unittest import mock

import pytest

from jaxrl.config import ClusterConfig
from jaxrl.engine.machine import nvidia_driver
from jaxrl.errors import InputError
from jaxrl.jax_backend import cluster, devices
from jaxrl.jax_backend.devices import compute_dtype, find_devices


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_a_gpu_that_jax_cannot_use_is_no_reason_to_fall_back(monkeypatch, device):
    monkeypatch.setattr(devices, "installed_accelerator", lambda: "gpu")
    assert find_devices("auto")[0].platform == "cpu", "JAX_PLATFORMS hides it on purpose"
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(InputError, match=r"\[cuda\].*device=cpu"):
        find_devices(device)
    assert find_devices("cpu")[0].platform == "cpu"


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("x86_64 Kernel Module  470.256.02  Thu May  2", "driver is 470. Update it to 525"),
        ("x86_64 Kernel Module  535.104.05  Sat Aug 19", r"driver is 535, and CUDA 13 needs 580.*\[cuda12\]"),
        ("Open Kernel Module for x86_64  570.86.10  Release Build", r"\[cuda12\]"),
        ("Open Kernel Module for aarch64  580.65.06  Release Build", r"\[cuda\]"),
    ],
)
def test_the_install_that_is_recommended_suits_the_driver(monkeypatch, tmp_path, module, advice):
    (folder := tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (folder / "version").write_text(f"NVRM version: NVIDIA UNIX {module}\nGCC version:  gcc version 12.3.0\n")
    monkeypatch.setattr(devices, "nvidia_driver", lambda: nvidia_driver(tmp_path))
    monkeypatch.setattr(devices, "installed_accelerator", lambda: "gpu")
    monkeypatch.delenv("JAX_PLATFORMS")
    for device in ("auto", "gpu"):
        with pytest.raises(InputError, match=advice):
            find_devices(device)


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


@pytest.mark.parametrize(
    ("device", "count", "tries"), [("auto", "auto", 1), ("tpu", 1, 0), ("cpu", "auto", 0)], ids=["TPU", "alone", "CPU"]
)
def test_a_tpu_vm_looks_for_its_pod_and_says_so_if_it_goes_on_alone(monkeypatch, capsys, device, count, tries):
    initialize = mock.Mock(side_effect=ValueError("coordinator_address should be defined."))
    monkeypatch.setattr(cluster, "_initialize", initialize)
    monkeypatch.setattr(cluster, "installed_accelerator", lambda: "tpu")
    assert not cluster.join(ClusterConfig(processes=count), device, 0) and initialize.call_count == tries
    warning = "could not join a pod (coordinator_address should be defined.), so it runs alone"
    assert capsys.readouterr().err.count(warning) == tries
