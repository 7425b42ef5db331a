"""Hides whatever could name a path, a user, a host or a secret, in text that is not ours, such as a driver's error.

It would rather hide too much.
"""

import getpass
import os
import re
import socket
from contextlib import suppress

from jaxrl.errors import HIDDEN, printable

# Only those that choose devices, kernels or collectives. Others may hold secrets.
SHOWN_VARIABLES = (
    *("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS", "LIBTPU_INIT_ARGS"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE", "TPU_ACCELERATOR_TYPE", "OMP_NUM_THREADS"),
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
    *("ASCEND_RT_VISIBLE_DEVICES", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE", "TORCH_NPU_FALLBACK_CPU_DISABLE"),
    *("ASCEND_LAUNCH_BLOCKING", "HCCL_OP_EXPANSION_MODE", "HCCL_DETERMINISTIC"),
)
PRIVATE_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASS|AUTH|CRED|USER|LOGNAME|ACCOUNT|HOST|ADDR|NODE|PROXY")
DISTINCT = 8  # characters, from which any variable's value is hidden, even within a word
LONGEST_LINE = 400

# Our own advice, and the names of code and of settings.
KEPT = (
    r"/usr/local/Ascend/cann/set_env\.sh|docs/[\w-]+\.md|\w+\.(?:py|cc|cpp|cu|h|so|md)\b(?:[.:]\d+)*(?![.\w]*\w)"
    r"|(?:\w+\.)+\w*(?:Error|Exception|OutOfMemory)\b"
    r"|(?:jax|jaxlib|torch|torch_npu|aten|numpy|model|mesh|cluster|train|rollout)(?:\.\w+)+\b"
    r"(?<!\.com)(?<!\.net)(?<!\.org)(?<!\.edu)(?<!\.io)(?<!\.ai)(?<!\.cn)(?<!\.local)(?<!\.internal)(?![.\w-]*\w)"
)
WORD = r"""[^\s'"`()\[\]{}<>,;]"""
PRIVATE = (
    r"""(?<=')[~.]*/[^']*(?=')|(?<=")[~.]*/[^"]*(?=")""",  # a path in quotes, which may have spaces
    rf"(?<![\w-])(?:(?!=){WORD})*[/\\@]{WORD}*",  # a path, a URL or a mail address
    r"(?i:bearer\s+|\w*(?:token|key|secret|password|passwd|user|username|host|hostname)['\"]?\s*[=:]\s*)\S+",
    r"\b(?:hf_|sk-|ghp_|AKIA|ya29\.|eyJ)[\w.-]+",
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?",
    r"(?<![\w:])(?=[\da-fA-F:]*\d)[\da-fA-F]{0,4}(?::[\da-fA-F]{0,4}){2,}(?![\w:])(?:%\w+)?",  # IPv6, or a MAC address
    r"\b[\w.-]*[a-zA-Z][\w.-]*(?::\d{2,}|<\d+>)|(?<=\]):\d+",  # a host with a port
    r"\b\w[\w-]*(?:\.[\w-]+)*\.[a-zA-Z][\w-]+",  # a host with a domain
    r"\b(?=[a-zA-Z])\w+(?:-\w+)*-\w*\d\w*(?:-\w+)*",  # a host such as gpu-node-17, or a device's UUID
    r"\b(?=(?:[a-zA-Z_-]*\d){3})[\w-]{16,}",  # a key
)


def redact(text: str) -> str:
    """`text` on one line of limited length."""
    for pattern in _known():
        text = re.sub(pattern, HIDDEN, text)
    patterns = re.compile("|".join([rf"(?P<kept>(?<![\w./@-])(?:{KEPT})(?![/@]))", *PRIVATE]))
    words = patterns.sub(lambda found: found["kept"] or HIDDEN, printable(" ".join(text.split())[: 10 * LONGEST_LINE]))
    return re.sub(rf"{WORD}*{HIDDEN}(?:{HIDDEN}|[.-]?\w)*", _hide_rest, words)[:LONGEST_LINE]


def _hide_rest(found: re.Match[str]) -> str:
    """What touches a hidden part is a part of the same name, unless it is a setting's."""
    setting, equals, _ = found[0].partition(HIDDEN)[0].rpartition("=")
    return setting + equals + HIDDEN


def _known() -> list[str]:
    """Patterns for the values of variables, for this user, and for this host and those that are numbered like it."""
    host, values = socket.gethostname(), set[str]()
    with suppress(KeyError, OSError):  # a container's user may have no name
        values.add(getpass.getuser())
    for name in os.environ.keys() - SHOWN_VARIABLES:
        value, shortest = os.environ[name], 3 if PRIVATE_VARIABLE.search(name.upper()) else DISTINCT
        parts = (value, *re.split(r"[\s,]+", value))
        values |= {x for x in parts if len(x) >= shortest and not re.fullmatch(r"/\S*|true|false|auto", x)}
    patterns = {value: re.escape(value) for value in values}
    if re.search("[a-zA-Z]", name := host.partition(".")[0]):
        patterns[name] = re.sub(r"\d+", r"\\d+", re.escape(name))
    return [
        pattern if len(value) >= DISTINCT else rf"(?<![a-zA-Z\d<]){pattern}(?![a-zA-Z\d])"
        for value, pattern in sorted(patterns.items(), key=lambda item: -len(item[0]))
    ]
