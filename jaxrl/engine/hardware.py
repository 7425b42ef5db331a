"""From a text such as 8xa100-80gb or v5p-128 to the devices that it means."""

import re
from typing import NamedTuple

from jaxrl.engine.machine import USABLE_SHARE, installed_accelerator
from jaxrl.engine.offloading import host_memory
from jaxrl.errors import InputError

GIB_BY_PLATFORM: dict[str, dict[str, float]] = {
    "gpu": {"a100-40gb": 40, "a100-80gb": 80, "h100": 80, "h800": 80, "h20": 95, "h200": 140, "b200": 178, "l40s": 45},
    "tpu": {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32},
    "npu": {"910b1": 60.96, "910b2": 60.96, "910b3": 60.96, "910b4": 29.5, "a3": 61.27},  # as torch-npu reports them
}
KINDS = {kind: (platform, gib) for platform, sizes in GIB_BY_PLATFORM.items() for kind, gib in sizes.items()}
ALIASES = {"a100": "a100-80gb", "h100-80gb": "h100", "910b": "910b2", "910c": "a3", "v5litepod": "v5e"}
CORES = {"v4": 2, "v5p": 2}  # of a chip, where the number in Google's name for a slice counts cores
TPU_SHARE = 0.96  # the runtime keeps the rest


class Devices(NamedTuple):
    name: str
    platform: str
    number: int
    capacity: int  # the bytes that a program can use on each


def read_devices(text: str | None) -> Devices:
    if text is None and installed_accelerator():
        raise InputError("Say which devices to plan for, as in --devices 8xa100-80gb.")
    plain = "".join((text or "cpu").lower().split())
    match = re.fullmatch(r"(?:([1-9]\d{0,4})x)?(?:tpu-?|ascend-?)?(.*)", plain)
    assert match
    number, name = int(match[1] or 1), match[2]
    if tpu_slice := re.fullmatch(r"(v\w+)-([1-9]\d{0,4})", name):
        name, size_in_name = tpu_slice[1], int(tpu_slice[2])
        chips, odd_cores = divmod(size_in_name, CORES.get(name, 1))
        if odd_cores:
            raise InputError(f"--devices {text}: that number counts cores, two to a chip. For chips, write 4x{name}.")
        number *= chips
    name = ALIASES.get(name, name)
    if name == "cpu":
        return Devices(name, "cpu", number, host_memory() // number)
    if size := re.fullmatch(r"(?:(cpu|gpu|npu)-)?([1-9]\d{0,5}(?:\.\d+)?)gi?b", name):
        platform, gib = size[1] or "gpu", float(size[2])
    elif name in KINDS:
        platform, gib = KINDS[name]
    else:
        raise InputError(
            f"--devices {text}: give a count and one of {', '.join(KINDS)}, cpu, or a size: 8x48gb. "
            "A TPU slice also goes by Google's name, such as v6e-16."
        )
    return Devices(name, platform, number, int(gib * 2**30 * {"tpu": TPU_SHARE, "cpu": 1}.get(platform, USABLE_SHARE)))
