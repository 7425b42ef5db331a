"""Offloading on a device whose tensors can be told from the host's, and on FSDP2's shards."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

from tests import offloaded, tiny

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.system]


def test_the_simulated_npu_holds_what_the_plan_says_in_each_phase(configure, reward_model):
    settings = [*offloaded.XPO, offloaded.EVERYTHING, f"rewards=[{{model: {reward_model}}}]", "backend=torch"]
    command = [
        sys.executable,
        "-m",
        "tests.npu_backend.test_offloading",
        configure.path,
        "Ascend910B3",
        *settings,
        "device=npu",
    ]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def require_idle_shards_to_be_freed():
    from npu_backend.engine import TorchEngine
    from npu_backend.roles import local

    def checked(engine, parts, features, forward=TorchEngine._forward):
        for role in engine.roles.values():
            sizes = {bool(local(weight).untyped_storage().nbytes()) for weight in role.decoder.parameters()}
            assert sizes == {role.decoder is engine.roles[features.roles[0]].decoder}
        return forward(engine, parts, features)

    TorchEngine._forward = checked


def test_fsdp_frees_idle_shards_and_ends_bit_for_bit_the_same(configure, reward_model, tmp_path):
    """A rank of 3 leaves the second process padded shards, and a score head leaves it an empty one."""
    from tests import warm

    job = ["train", configure.path, "backend=torch", "device=cpu", "mesh.fsdp=2", "model.lora.rank=3"]
    job += ["algorithm.critic=separate", f"rewards=[{{model: {reward_model}}}]"]
    for settings, before in (
        ([f"output_dir={tmp_path / 'plain'}"], None),
        ([offloaded.EVERYTHING], require_idle_shards_to_be_freed),
    ):
        assert warm.statuses(*warm.start_ranks("torch", 2, *job, *settings, before=before)) == [0, 0]
    assert tiny.outcome(tmp_path / "run") == tiny.outcome(tmp_path / "plain")


if __name__ == "__main__":  # the device is registered for good
    from tests.npu_backend.simulated_npu import OnNpu

    def bytes_on_npu():
        storages = (x.untyped_storage() for x in gc.get_objects() if issubclass(type(x), OnNpu))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    offloaded.assert_held_as_planned(tiny.Configure(sys.argv[1]).job(*sys.argv[3:]), bytes_on_npu, slack=1000)
