"""What each launcher's variables lead to. Stand-ins take the calls that would connect, so no name is looked up."""

import os
import queue
import re
import socket
import time
from datetime import timedelta
from unittest import mock

import jax
import pytest

from converters.command_line import read_command_line
from jaxrl.cli import inference
from jaxrl.cli.generate import UNUSED_REWARD
from jaxrl.config import ClusterConfig
from jaxrl.distributed import children, cluster
from jaxrl.engine import machine
from jaxrl.engine.launchers import Launch
from jaxrl.errors import InputError, warn_once
from jaxrl.jax_backend import cluster as jax_cluster
from tests.launchers import mpich, open_mpi, srun, torchrun

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
FIRST = {"MASTER_ADDR": "first", "MASTER_PORT": 29500}
GIVEN = {"coordinator": "first:29500"}
ALONE = "cluster.processes=1"
ONE_EACH = {"CUDA_VISIBLE_DEVICES": 0, "SLURM_GPUS_PER_TASK": 1}


@pytest.fixture
def under(monkeypatch):
    def set_variables(variables):
        monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
        warn_once.cache_clear()

    return set_variables


@pytest.fixture
def join(under, monkeypatch):
    """Returns the arguments that JAX is initialised with, or None."""

    def join(variables, **settings):
        under(variables)
        jax_cluster.join(ClusterConfig(**settings), "auto", 0)
        return initialize.call_args and initialize.call_args.kwargs

    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(jax_cluster, "listen", mock.Mock())
    monkeypatch.setattr(jax_cluster, "_jobs_differ", lambda _: "JOBS_DIFFER" in os.environ)
    monkeypatch.setattr(jax_cluster, "installed_accelerator", lambda: None)
    return join


LAUNCHES = {  # the variables and the settings; then the coordinator, the size, the rank and the GPUs, or None for all
    "srun, a task for each node": (srun(1, 1, **EIGHT), {}, r"gpu07:6\d{4}", 2, 1, None),
    "srun, a task for each GPU": (srun(11, 8, **EIGHT), {}, r"gpu07:6\d{4}", 16, 11, [3]),
    "srun, two tasks a node": (srun(3, 2, **EIGHT, **FIRST), {}, "first:29500", 4, 3, [4, 5, 6, 7]),
    "srun --gpus-per-task=1": (srun(11, 8, nodelist="a-1,b[2-3]", **ONE_EACH), {}, r"a-1:\d+", 16, 11, [0]),
    "srun --gpus-per-task=1 --gpu-bind=none": (srun(11, 8, **ONE_EACH | EIGHT), GIVEN, "first:29500", 16, 11, [3]),
    "srun --gpus-per-task=2": (
        srun(1, 2, nodelist="r[1-2]n[03-04]", CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK="a100:2"),
        *({}, r"r1n03:\d+", 4, 1, [0, 1]),
    ),
    "srun --tres-per-task": (
        srun(1, 2, CUDA_VISIBLE_DEVICES="2,3", SLURM_TRES_PER_TASK="cpu=8,gres/gpu=2"),
        *(GIVEN, "first:29500", 4, 1, [0, 1]),
    ),
    "srun, unequal nodes": (
        srun(16, 8, 3, SLURM_STEP_TASKS_PER_NODE="8(x2),2", SLURM_STEP_NUM_TASKS=18, **EIGHT),
        *(GIVEN, "first:29500", 18, 16, [0, 1, 2, 3]),
    ),
    "Open MPI on one host": (open_mpi(5, 8, 1, **EIGHT), {}, r"127\.0\.0\.1:\d+", 8, 5, [5]),
    "Open MPI in Slurm": (srun(1, 1) | open_mpi(9, 8, **EIGHT), GIVEN, "first:29500", 16, 9, [1]),
    "Open MPI 4": (
        open_mpi(1, 1, OMPI_MCA_orte_hnp_uri="8.0;tcp://127.0.0.2:45"),
        {},
        r"127\.0\.0\.2:6\d+",
        2,
        1,
        None,
    ),
    "MPICH": (mpich(9, 8, **EIGHT, **FIRST), {}, "first:29500", 16, 9, [1]),
    "an indexed Job": ({"JOB_COMPLETION_INDEX": 2}, GIVEN | {"processes": 4}, "first:29500", 4, 2, None),
    "a TrainJob for JAX": (
        {"JAX_PROCESS_ID": 2, "JAX_NUM_PROCESSES": 4, "JAX_COORDINATOR_ADDRESS": "first:29500"},
        *({}, "first:29500", 4, 2, None),
    ),
    "a TrainJob for torch": (
        {"PET_NODE_RANK": 2, "PET_NNODES": 4, "PET_MASTER_ADDR": "first", "PET_MASTER_PORT": 29500},
        *({}, "first:29500", 4, 2, None),
    ),
    "a JAXJob": (
        {"PROCESS_ID": 2, "NUM_PROCESSES": 4, "COORDINATOR_ADDRESS": "first", "COORDINATOR_PORT": 6666},
        *({}, "first:6666", 4, 2, None),
    ),
    "a PyTorchJob, whose WORLD_SIZE counts devices": (
        FIRST | {"RANK": 2, "WORLD_SIZE": 32, "PET_NODE_RANK": 2, "PET_NNODES": 4, "PET_MASTER_ADDR": "first"},
        *({}, "first:29500", 4, 2, None),
    ),
    "RANK and WORLD_SIZE": (FIRST | {"RANK": 2, "WORLD_SIZE": 4}, {}, "first:29500", 4, 2, None),
    "by hand": (EIGHT, GIVEN | {"processes": 3, "process": 0}, "first:29500", 3, 0, None),
    "by hand, under srun": (srun(1, 8, **EIGHT), GIVEN | {"processes": 3, "process": 2}, "first:29500", 3, 2, None),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_jax_is_told_its_place_and_its_gpus(join, name):
    variables, settings, coordinator, *place = LAUNCHES[name]
    told = join(variables, **settings)
    assert [told[key] for key in ("num_processes", "process_id", "local_device_ids")] == place
    assert re.fullmatch(coordinator, told["coordinator_address"]) and told["cluster_detection_method"] == "deactivate"


def test_two_steps_of_one_slurm_job_meet_on_different_ports(join):
    first, second, other = (join(srun(rank, 1, SLURM_STEP_ID=step)) for rank, step in ((0, 0), (1, 0), (1, 1)))
    assert first["coordinator_address"] == second["coordinator_address"] != other["coordinator_address"]


@pytest.mark.parametrize(
    ("variables", "settings", "said"),
    [
        ({}, {}, ""),
        (srun(0, 1, 1), {}, ""),
        (srun(3, 8), {"processes": 1}, ""),
        (open_mpi(3, 8), {"processes": 1}, ""),
        ({"JOB_COMPLETION_INDEX": 3}, {"processes": 1}, ""),
        ({"JOB_COMPLETION_INDEX": 0}, {}, "this pod of an indexed Job runs alone"),
        ({"JOB_COMPLETION_INDEX": 3}, {}, "this pod of an indexed Job runs alone"),
        ({}, {"process": 1}, "this process runs alone"),
        (srun(1, 1) | torchrun(0, 1, 1), {}, "srun started torchrun 2 times, but its --nnodes is 1"),
        ({"SLURM_JOB_NUM_NODES": 4, "SLURM_NTASKS": 32, "SLURM_PROCID": 0}, {}, "runs on one of its 4 Slurm nodes"),
    ],
)
def test_a_process_that_runs_alone_says_so_if_others_may_be_idle(join, capsys, variables, settings, said):
    assert join(variables, **settings) is None
    assert said in (printed := capsys.readouterr().err) and bool(printed) == bool(said)


def test_the_shell_of_srun_pty_is_no_launch_but_an_srun_from_it_is(join, monkeypatch):
    for is_terminal in (True, False):
        monkeypatch.setattr("os.isatty", lambda _, answer=is_terminal: answer)
        assert (join(srun(0, 8, 1, SLURM_PTY_PORT=4000)) is None) == is_terminal


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        (open_mpi(9, 8), {}, "16 processes do not know where to meet.*cluster.coordinator=host0:29500"),
        (open_mpi(0, 8, OMPI_MCA_orte_hnp_uri="8.0;tcp://127.0.0.2:45"), {}, "do not know where to meet"),
        (srun(0, 16, **EIGHT), {}, "srun started 16 processes on this host, which has devices for 8"),
        (srun(0, 8), {"processes": 2}, "cluster.processes is 2, but srun started 16"),
        (open_mpi(1, 2, 1, JOBS_DIFFER=1), {}, "2 processes of this launch were given different jobs"),
        ({"JOB_COMPLETION_INDEX": 1}, GIVEN, r"Give cluster.coordinator, cluster.processes\. With cluster.processes=1"),
        ({"JOB_COMPLETION_INDEX": 4}, GIVEN | {"processes": 4}, "has the number 4, but the job has only 4"),
        ({}, GIVEN, "Give cluster.coordinator, cluster.processes and cluster.process"),
        (srun(0, 8, SLURM_PROCID="x"), {}, "SLURM_PROCID should be a whole number"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(join, variables, settings, message):
    with pytest.raises(InputError, match=message):
        join(variables, **settings)


@pytest.mark.parametrize(
    ("launch", "settings", "warns"), [(srun, {}, True), (open_mpi, {"processes": 2}, False), (open_mpi, GIVEN, False)]
)
def test_different_jobs_join_if_told_to_or_under_srun(join, capsys, launch, settings, warns):
    assert join(launch(1, 2, 1, JOBS_DIFFER=1), **settings)["num_processes"] == 2
    assert ("only the first one's runs" in capsys.readouterr().err) == warns


def test_a_run_is_known_by_its_folder_and_any_other_job_by_its_model_and_data(configure):
    configs = [configure(*settings) for settings in ([], ["output_dir=other"], ["data.train=other.json"])]
    for task, expected in (("train", [False, True]), ("generate", [True, False])):
        first, *others = (cluster.job_digest(config, task) for config in configs)
        assert [digest == first for digest in others] == expected


def test_a_sweep_of_torchruns_keeps_each_ones_ranks(under):
    under(srun(1, 1) | torchrun(3, 8, 1))
    assert cluster.find_launch(ClusterConfig())[:3] == ("torchrun", 3, 8)


def test_a_sweep_counts_only_its_own_devices_in_another_tools_batch_size(under):
    under(open_mpi(0, 4))
    words = "dpo --model_name_or_path a/b --dataset_name c/d --per_device_train_batch_size 2".split()  # noqa: SIM905
    together, alone = (read_command_line(words + more)[0].train.batch_size for more in ([], [ALONE]))
    assert together == 8 * alone


def test_generate_and_score_can_run_alone_under_a_launcher(llama):
    with inference.temporary_job("generate", inference.KEYS, str(llama), "x", UNUSED_REWARD, [ALONE]) as config:
        assert config.cluster.processes == 1


def test_tasks_that_share_the_one_gpu_of_a_host_are_refused(join, monkeypatch):
    monkeypatch.setattr(cluster, "device_files", lambda: 1)
    with pytest.raises(InputError, match="2 processes on this host, which has devices for 1"):
        join(srun(0, 2, CUDA_VISIBLE_DEVICES=0))


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot listen on port"):
        cluster.listen(Launch("srun", 0, 2, coordinator=f"127.0.0.1:{taken.getsockname()[1]}"))


@pytest.mark.parametrize(("variables", "used"), [(srun(0, 3), 6), (torchrun(0, 4), 4), (srun(0, 4), None)])
def test_idle_devices_are_named(under, capsys, variables, used):
    under(variables)
    cluster.take_devices(cluster.find_launch(ClusterConfig()), 8)
    assert re.findall(r"use only (\d) of its 8 devices", capsys.readouterr().err) == [str(used)] * bool(used)


def test_under_srun_torchrun_numbers_the_ranks(under):
    under(srun(1, 1) | torchrun(11, 8))
    launch = cluster.find_launch(ClusterConfig())
    assert (launch.rank, launch.size, list(launch.own_devices(8))) == (11, 16, [3])


def test_a_tpu_pod_is_left_to_jax_even_in_an_indexed_job(join):
    told = join({"TPU_WORKER_HOSTNAMES": "a,b", "JOB_COMPLETION_INDEX": 1})
    assert told["process_id"] is None and told["cluster_detection_method"] is None


@pytest.mark.parametrize("variables", [srun(0, 1, **EIGHT), srun(0, 8, **ONE_EACH), open_mpi(0, 2), torchrun(0, 8)])
def test_another_tools_batch_size_counts_the_devices_of_every_host(under, tmp_path, variables):
    (tmp_path / "dev").mkdir()
    for index in range(8):
        (tmp_path / "dev" / f"nvidia{index}").touch()
    under(variables)
    assert machine.visible_devices(tmp_path) == 16


def test_a_process_does_not_wait_for_a_rank_of_its_own_that_has_failed(monkeypatch, capsys):
    statuses = queue.SimpleQueue()
    monkeypatch.setattr(children, "LAST_WORD_SECONDS", 0)
    monkeypatch.setattr(children, "exit_now", lambda status: statuses.put(status) or time.sleep(1))
    with children.started_ranks(["-S", "-c", "raise SystemExit(3)"], {9: 1}, 16, {}) as started, started.watched():
        assert statuses.get(timeout=30) == 1
    assert "Rank 9 ended with status 3" in capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.parametrize(
    ("own_name", "addresses", "interface"),
    [
        ("127.0.1.1", ["127.0.1.1", "far"], "towards far"),  # the first host finds itself at loopback too
        ("near", ["far", "far"], None),
        ("near", ["127.0.0.1", "::1"], "towards 127.0.0.1"),
    ],
)
def test_gloo_listens_where_the_other_hosts_can_reach_it(monkeypatch, own_name, addresses, interface):
    from npu_backend import rendezvous

    monkeypatch.setattr(rendezvous, "_resolve", lambda _: own_name)
    monkeypatch.setattr(rendezvous, "_interface_towards", "towards {}".format)
    assert rendezvous.choose_interface(addresses) == interface


@pytest.mark.torch
def test_every_group_of_the_torch_mesh_has_the_clusters_time_limit():
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from npu_backend.mesh import Mesh

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        with mock.patch.object(c10d := dist.distributed_c10d, "new_group", wraps=c10d.new_group) as new_group:
            mesh = Mesh(mock.Mock(rank=5, size=8, device=torch.device("cpu")), 4, 2, 7200)
        groups = mesh.across_replicas, mesh.within_replica.get_group(), mesh.within_sequence
        assert list(map(dist.get_process_group_ranks, groups)) == [[1, 5], [4, 5, 6, 7], [4, 5]]
        assert {call.kwargs["timeout"] for call in new_group.call_args_list} == {timedelta(seconds=7500)}
    finally:
        dist.destroy_process_group()


@pytest.mark.torch
@pytest.mark.parametrize("variables", [{}, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 600}, {"PET_SHUTDOWN_TIMEOUT": 600}])
@pytest.mark.parametrize("flags", [[], ["--shutdown-timeout=600"]])
def test_a_torchrun_that_would_not_wait_for_a_save_is_named(under, monkeypatch, capsys, variables, flags):
    from npu_backend import launch

    under(torchrun(0, 8) | variables)
    monkeypatch.setattr("psutil.Process.parents", lambda _: [mock.Mock(cmdline=lambda: ["torchrun", *flags])])
    launch._check_shutdown_timeout()
    assert ("Give it --shutdown-timeout" in capsys.readouterr().err) == (not variables and not flags)
