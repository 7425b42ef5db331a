"""Real servers of the `llama` model that tests share. Each is started by the command that jaxrl prints for a job."""

import socket

import httpx2
import pytest

import jaxrl
from jaxrl.errors import InputError
from tests import tiny
from tests.vllm.server import Server

# No test asks more of a server than this job does.
LARGEST_JOB = ["algorithm={name: xpo}", "rollout.max_staleness=2", "rollout.max_new_tokens=256"]


def printed_server(folder, model, *overrides):
    """The server that a run asks for when nothing answers."""
    with socket.socket() as silent, pytest.raises(InputError, match="does not answer") as refusal:
        silent.bind(("127.0.0.1", 0))
        address = f"rollout.server=http://127.0.0.1:{silent.getsockname()[1]}"
        jaxrl.train(tiny.Configure(tiny.save_job(folder, model))(*LARGEST_JOB, address, *overrides))
    return Server.of_command(str(refusal.value).splitlines()[-1])


def lent(server):
    """Yields a server for one test, even if the last one left it dead. pytest shows the log if this one fails."""
    if not server.process or server.process.poll() is not None:
        server.start()
    yield server.wait()
    print(server.tail())


@pytest.fixture(scope="session")
def shared_lora_server(llama, tmp_path_factory):
    with printed_server(tmp_path_factory.mktemp("job"), llama) as server:
        yield server


@pytest.fixture(scope="session")
def shared_reload_server(llama, tmp_path_factory):
    with printed_server(tmp_path_factory.mktemp("job"), llama, "model.lora=null") as server:
        yield server


@pytest.fixture
def lora_server(shared_lora_server):
    """It takes adapters, and is not in dev mode."""
    yield from lent(shared_lora_server)


@pytest.fixture
def reload_server(shared_reload_server, llama):
    """It takes whole weights. A test finds it with its first weights and an empty prefix cache."""
    first = {
        "/collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": str(llama)}},
        "/update_weight_version": {"new_version": "default"},
        "/reset_prefix_cache": None,
    }
    for server in lent(shared_reload_server):
        for route, body in first.items():
            httpx2.post(server.url + route, json=body, trust_env=False, verify=False, timeout=60).raise_for_status()
        yield server
