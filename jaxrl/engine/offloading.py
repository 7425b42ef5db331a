"""Which weights are on the device in which phase, where `train.offload` lets idle ones wait on the host.

The unit is a part (see roles.py). An offloaded part is on the device while a role that needs it computes, and until
another role does. An engine only moves the arrays.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from jaxrl.engine.roles import RoleSpecs

OPTIMIZER = "optimizer"
CONTAINER_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups v2 and v1


def parts_in_use(specs: RoleSpecs, roles: Iterable[str], component: str | None = None) -> set[str]:
    """The parts that these roles need, or one component of them does.

    Other roles' adapters on the same base are among them, since FSDP2 gathers a layer with all its adapters.
    """

    def by_component(names: Iterable[str]) -> list[set[str]]:
        kinds = ((role, kind) for role in names for kind in specs.roles[role].network.components)
        return [set(specs.keys(role, kind)) for role, kind in kinds if component in (None, kind)]

    own = set[str]().union(*by_component(roles))
    return own.union(*(keys for keys in by_component(specs.roles) if keys & own))


def offloaded_parts(specs: RoleSpecs, names: Collection[str]) -> dict[str, str]:
    """The parts that `train.offload` names and that are ever idle, each with the first role that needs it."""
    needs = {role: parts_in_use(specs, specs.behind(role)) for role in specs.roles}
    owners: dict[str, str] = {}
    for role in specs.roles:
        owners |= dict.fromkeys(sorted(parts_in_use(specs, [role]) - owners.keys()), role)
    return {
        key: role
        for key, role in owners.items()
        if setting_of(role) in names and not all(key in keys for keys in needs.values())
    }


def offloadable(specs: RoleSpecs) -> list[str]:
    """The values of `train.offload` that would free memory in this job."""
    names = dict.fromkeys(map(setting_of, specs.roles))
    return [OPTIMIZER] * bool(specs.trained) + [name for name in names if offloaded_parts(specs, [name])]


def setting_of(role: str) -> str:
    """A role's name in `train.offload`, where `rewards` stands for every reward model."""
    return role.partition(".")[0]


class Residence:
    """Keeps track of the offloaded parts that are on the device. None is at first."""

    def __init__(
        self, specs: RoleSpecs, offloaded: Collection[str], fetch: Callable[[str], None], release: Callable[[str], None]
    ) -> None:
        self._specs, self._offloaded, self._fetch, self._release = specs, set(offloaded), fetch, release
        self._fetched: set[str] = set()

    def use(self, roles: Iterable[str]) -> None:
        """Leaves on the device just what these roles need. The others go first, to make room."""
        if self._offloaded:
            needed = parts_in_use(self._specs, roles)
            for key in sorted(self._fetched - needed):
                self._release(key)
                self._fetched.remove(key)
            self._add(needed)

    def add(self, role: str, component: str) -> None:
        """Brings one component of a role, beside what is there."""
        self._add(parts_in_use(self._specs, [role], component))

    def _add(self, keys: set[str]) -> None:
        for key in sorted((keys & self._offloaded) - self._fetched):  # in the same order on every rank
            self._fetch(key)
            self._fetched.add(key)


def host_memory(root: Path = Path("/")) -> int:
    """The bytes that this host has, or that its container may use."""
    limits = [psutil.virtual_memory().total]
    for name in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says `max`
            limits.append(int((root / name).read_text()))
    return min(limits)
