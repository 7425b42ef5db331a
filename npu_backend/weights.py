"""From the plan of the roles to loaded towers. Each rank reads its own rows of a weight, and no others."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from converters.architecture import EMBEDDING
from converters.tensors import Index
from jaxrl.planning.roles import Cast
from npu_backend.devices import to_device
from npu_backend.ranks import Mesh
from npu_backend.tower import Role, Tower, label


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def fill(own: Tensor, rows: slice, read: Callable[[Index], NDArray[Any]]) -> None:
    if own.numel():
        own.copy_(to_device(read((rows,)), torch.device("cpu")))


def load_roles(cast: Cast, mesh: Mesh) -> tuple[dict[str, Role], dict[str, Tower]]:
    """Returns the roles, and the tower of each part. Frozen parts get their values here, trained ones do not."""
    parts = cast.frozen | cast.trained
    keys = {role: plan.frozen + plan.trains for role, plan in cast.roles.items()}
    bodies = {role: next(key for key in own if EMBEDDING in parts[key].shapes) for role, own in keys.items()}

    towers: dict[str, Tower] = {}
    for body in dict.fromkeys(bodies.values()):
        own = {key: parts[key] for role in keys if bodies[role] == body for key in keys[role]}
        towers |= dict.fromkeys(own, Tower(parts[body].base.config, own, set(cast.trained), mesh))
    for key, part in cast.frozen.items():
        for name, shape in part.shapes.items():
            fill(local(towers[key].parameter(key, name)), mesh.own_rows(shape[0]), partial(part.read, name))

    roles = {
        role: Role(towers[bodies[role]], [label(key) for key in keys[role]], "tokens" in plan.network.heads)
        for role, plan in cast.roles.items()
    }
    return roles, towers
