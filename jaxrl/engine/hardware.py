"""From a text such as 8xa100-80gb to the devices that it means."""

import re
from typing import NamedTuple

import psutil

from jaxrl.engine.machine import USABLE_SHARE, installed_accelerator
from jaxrl.errors import InputError

# The platform and the GiB of one device.
KINDS = {
    "a100-40gb": ("gpu", 40),
    "a100-80gb": ("gpu", 80),
    "h100": ("gpu", 80),
    "h200": ("gpu", 140),
    "l40s": ("gpu", 45),
    "v4": ("tpu", 32),
    "v5e": ("tpu", 16),
    "v5p": ("tpu", 95),
    "v6e": ("tpu", 32),
    "910b1": ("npu", 64),
    "910b2": ("npu", 64),
    "910b3": ("npu", 64),
    "910b4": ("npu", 32),
}
ALIASES = {"a100": "a100-80gb", "h100-80gb": "h100", "910b": "910b2"}
TPU_SHARE = 0.96  # the runtime keeps the rest


class Devices(NamedTuple):
    name: str
    platform: str
    number: int
    capacity: int  # the bytes that a program can use on each


def read_devices(text: str | None) -> Devices:
    if text is None and installed_accelerator():
        raise InputError("Say which devices to plan for, as in --devices 8xa100-80gb.")
    match = re.fullmatch(
        r"(?:([1-9]\d{0,4})x)?(?:tpu-?|ascend-?)?(.*)", (text or "cpu").lower().replace(" ", ""), re.DOTALL
    )
    assert match
    number, name = int(match[1] or 1), ALIASES.get(match[2], match[2])
    if name == "cpu":
        return Devices(name, "cpu", number, psutil.virtual_memory().total // number)
    if size := re.fullmatch(r"(?:(cpu|gpu|npu)-)?([1-9]\d{0,5}(?:\.\d+)?)gi?b", name):
        platform, gib = size[1] or "gpu", float(size[2])
    elif name in KINDS:
        platform, gib = KINDS[name]
    else:
        raise InputError(f"--devices {text}: give a count and one of {', '.join(KINDS)}, cpu, or a size: 8x48gb.")
    return Devices(name, platform, number, int(gib * 2**30 * {"tpu": TPU_SHARE, "cpu": 1}.get(platform, USABLE_SHARE)))
