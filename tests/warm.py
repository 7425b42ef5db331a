"""Runs the command line in other processes, which are forked from one that has done the slow imports."""

import gc
import itertools
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import sys
import time

import jax

from jaxrl.cli import main
from jaxrl.distributed.watchdog import Watchdog

CONTEXT = multiprocessing.get_context("forkserver")
TORCH_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2")]
CONTEXT.set_forkserver_preload(
    ["tests.warm", "jaxrl.jax_backend.engine", "jaxrl.trainer.loop", "npu_backend.engine", *TORCH_MODELS]
)
started = []


def start(*arguments, devices=1, variables=(), before=None, log=None):
    """`before` is called there first. Standard error goes to the file `log`."""
    process = CONTEXT.Process(target=_run, args=(list(map(str, arguments)), devices, dict(variables), before, log))
    process.start()
    started.append(process)
    return process


def start_ranks(backend, count, *arguments, devices=1, before=None, logs=None):
    """As torchrun starts them, or as people do on each JAX host."""
    port, ranks = free_port(), []
    for rank in range(count):
        cluster = f"cluster.coordinator=127.0.0.1:{port} cluster.processes={count} cluster.process={rank}".split()
        torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1"}
        torchrun |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        settings, variables = (cluster, {}) if backend == "jax" else ([], torchrun)
        variables |= {"TEST_RANK": rank}  # for `before`
        log = logs and logs / f"rank{rank}.log"
        ranks.append(start(*arguments, *settings, devices=devices, variables=variables, before=before, log=log))
    return ranks


def statuses(*processes, seconds=300):
    """None for one that is still running."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    return [process.exitcode for process in processes]


def await_step(run, *processes):
    while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text()):
        assert all(process.is_alive() for process in processes)
        time.sleep(0.05)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def _run(arguments, devices, variables, before, log):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
    os.environ.update({name: str(value) for name, value in variables.items()})
    jax.config.update("jax_num_cpu_devices", devices)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if before:
        before()
    try:
        sys.exit(main(arguments))
    finally:
        if jax.distributed.is_initialized():  # a forked process runs no exit handlers
            jax.distributed.shutdown()


def set_value(name, value):
    owner, _, attribute = name.rpartition(".")
    setattr(pkgutil.resolve_name(owner), attribute, value)


def after_call(method, call, action):
    original, calls = pkgutil.resolve_name(method), itertools.count(1)

    def counting(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            action()
        return result

    set_value(method, counting)


def die_at(method, call, sent=signal.SIGKILL):
    after_call(method, call, lambda: os.kill(os.getpid(), sent))


def stall_in(method):
    """The second rank hangs in its third call, and its other threads live on. By then nothing is left to compile."""

    def stall():
        for instance in gc.get_objects():
            if type(instance) is Watchdog:
                instance._timeout = 2
        time.sleep(3600 * int(os.environ.get("RANK") or jax.process_index()))

    after_call(method, 3, stall)


def slow_down_decoding(engine):
    """Every burst takes half a second, and from the third the time limit is a second and a half."""

    def decode(*arguments):
        if next(calls) == 3:
            for instance in gc.get_objects():
                if type(instance) is Watchdog:
                    instance._timeout = 1.5
        time.sleep(0.5)
        return original(*arguments)

    original, calls = pkgutil.resolve_name(f"{engine}.decode"), itertools.count(1)
    set_value(f"{engine}.decode", decode)


def fill_second_disk():
    def fill():
        if jax.process_index():
            sys.dont_write_bytecode = True  # Python would keep a file that was cut short
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    set_value("jaxrl.distributed.watchdog.SILENCE", 6)
    after_call("jaxrl.jax_backend.engine:JaxEngine._step", 1, fill)
