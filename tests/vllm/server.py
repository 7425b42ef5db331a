"""Starts the real vLLM server on a CPU, on loopback.

It runs in the environment that `make test-vllm` sets up, or in the one that JAXRL_TEST_VLLM names. By hand:

    python -m tests.vllm.server MODEL --port 8000 --logprobs-mode processed_logprobs --generation-config vllm
"""

import argparse
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

ENVIRONMENT = Path(os.environ.get("JAXRL_TEST_VLLM") or Path(__file__).parents[2] / ".venv-vllm").absolute()
CACHE = ENVIRONMENT.with_name(f"{ENVIRONMENT.name}-cache")
# Later flags win, so a caller may change any of these.
CPU_FLAGS = """--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 64 --kv-cache-memory-bytes 200000000
    --block-size 32 --compilation-config {"custom_ops":["none"]} --disable-uvicorn-access-log""".split()  # noqa: SIM905
CPU_VARIABLES = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker lives in the engine's process
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    # A start is mostly imports, so their bytecode is kept, as is what vLLM learns of a model's class.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
    "VLLM_CACHE_ROOT": str(CACHE / "vllm"),
}


class Server:
    """`vllm serve MODEL *flags` with `variables` in its environment. It keeps its port when it is started again.

    with Server(folder, "--enable-lora", variables={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        httpx2.get(f"{server.url}/v1/models")
    """

    def __init__(self, model, *flags, variables=(), port=None):
        self.port = port or _free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-")
        self.log = Path(self._folder.name) / "server.log"
        self._command = [ENVIRONMENT / "bin" / "vllm", "serve", model, *CPU_FLAGS, *map(str, flags)]
        self._command += ["--host", "127.0.0.1", "--port", str(self.port)]
        self._variables = {"OMP_NUM_THREADS": "1"} | os.environ | CPU_VARIABLES | dict(variables)
        self._variables["PYTHONPATH"] = str(_install_plugin(Path(self._folder.name)))
        self._variables["TMPDIR"] = self._folder.name  # a killed server leaves its sockets and files behind
        self.process = None

    @classmethod
    def of_command(cls, command):
        """From a shell's `NAME=VALUE vllm serve MODEL FLAGS`."""
        words = shlex.split(command)
        start = words.index("vllm")
        return cls(*words[start + 2 :], variables=[word.split("=", 1) for word in words[:start]])

    def __enter__(self):
        return self.start().wait()

    def __exit__(self, error, *_):
        if error:
            print(self.tail(), file=sys.stderr)
        self.stop()

    def start(self):
        """Returns at once. `wait` waits until it answers."""
        self.kill()  # what is left of the last start
        assert self._command[0].exists(), f"vLLM is not in {ENVIRONMENT}: run `make test-vllm`"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._variables, stdout=log, stderr=log, process_group=0)
        return self

    def wait(self, seconds=600):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx2.TransportError):
                if httpx2.get(f"{self.url}/health", trust_env=False, verify=False).is_success:
                    return self
            time.sleep(0.25)
        self.kill()
        raise RuntimeError(f"vLLM did not start. {self.tail(200)}")

    def kill(self):
        """Sends SIGKILL to all of its processes."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def stop(self):
        self.kill()
        self._folder.cleanup()

    def tail(self, lines=60):
        return "\n".join(["The end of vLLM's log:", *self.log.read_text(errors="replace").splitlines()[-lines:]])


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _install_plugin(folder):
    """vLLM finds a platform by a distribution's entry point."""
    (folder / "cpu_platform.py").symlink_to(Path(__file__).absolute().with_name("cpu_platform.py"))
    (info := folder / "cpu_platform-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_platform\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_platform = cpu_platform:plugin\n")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Other flags go to `vllm serve`.", allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    known, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Server(known.model, *flags, port=known.port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"vLLM answers at {server.url}. Its log is {server.log}.", flush=True)
        server.process.wait()
        sys.exit(server.tail())
