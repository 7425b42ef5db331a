"""From the role specs to loaded components. Each rank reads its own rows of a weight, and no others."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from jaxrl.engine.roles import Part, RoleSpecs
from jaxrl.formats.names import LANGUAGE, PROJECTOR, VISION_ENCODER, component_of
from jaxrl.formats.tensors import Index
from jaxrl.models.listed import ListedArchitecture
from npu_backend.any_family import AnyDecoder
from npu_backend.component import Component, label
from npu_backend.decoder import Decoder
from npu_backend.devices import to_device
from npu_backend.mesh import Mesh
from npu_backend.offloading import HostCopies
from npu_backend.quantised import pack
from npu_backend.vision import Projector, VisionEncoder

Find = Callable[[str, str], nn.Parameter]  # by its part's key and its name
COMPONENTS: dict[str, type[Component]] = {LANGUAGE: Decoder, VISION_ENCODER: VisionEncoder, PROJECTOR: Projector}
VALUES_AT_ONCE = 2**25


@dataclass(frozen=True)
class Role:
    components: Mapping[str, Any]
    parts: list[str]  # labels
    has_tokens: bool

    @property
    def decoder(self) -> Any:
        return self.components[LANGUAGE]

    @property
    def score(self) -> nn.Module | None:
        return next((self.decoder.scores[part] for part in self.parts if part in self.decoder.scores), None)

    def run(self, component: str, *inputs: Any, remat: bool = False) -> Any:
        return self.components[component](self.parts, remat, *inputs)

    def images(self, features: Tensor | None) -> Tensor | None:
        return None if features is None else self.run(PROJECTOR, features)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def fill(shard: Tensor, rows: slice, read: Callable[[Index], NDArray[Any]]) -> None:
    """Reads `rows` of a tensor into `shard`, in parts, so that the host never holds a second embedding table."""
    if shard.numel():
        start = rows.start
        for part in shard.split(max(VALUES_AT_ONCE // shard[0].numel(), 1)):
            part.copy_(to_device(read((slice(start, start + len(part)),)), torch.device("cpu")))
            start += len(part)


def load_roles(specs: RoleSpecs, mesh: Mesh, offloaded: Collection[str]) -> tuple[dict[str, Role], Find, HostCopies]:
    """Builds the components of every role, and loads the frozen parts. The optimiser loads the trained ones.

    An `offloaded` part goes straight to the host, and its device memory is freed before the next component is built.
    """
    parts, homes = specs.frozen | specs.trained, dict[tuple[str, str], Component]()
    copies = HostCopies(specs.trained.keys())

    def find(key: str, name: str) -> nn.Parameter:
        return getattr(*homes[key, component_of(name)].place(key, name))

    def destination(key: str, weight: nn.Parameter) -> tuple[Tensor, slice]:
        return copies.add(key, local(weight)) if key in offloaded else local(weight), mesh.own_rows(len(weight))

    for kind, build in COMPONENTS.items():
        keys = [specs.keys(role, kind) for role in specs.roles]
        for body in (key for key, part in parts.items() if kind in part.bodies):
            members = {key: parts[key] for together in keys if body in together for key in together}
            is_listed = isinstance(parts[body].network.arch, ListedArchitecture)
            component = (AnyDecoder if is_listed else build)(parts[body], members, set(specs.trained), mesh)
            homes |= {(key, kind): component for key in members}
            for name, weight in component.frozen_weights() if isinstance(component, AnyDecoder) else ():
                fill(*destination(body, weight), parts[body].base.weights[name].read)
            for key, part in members.items():
                for name in filter(component.holds, part.shapes):
                    shard, rows = destination(key, find(key, name))
                    if key in specs.frozen:
                        _load(part, name, shard, rows)
    roles = {}
    for role, spec in specs.roles.items():
        components = {kind: homes[specs.keys(role, kind)[0], kind] for kind in spec.network.components}
        roles[role] = Role(components, list(map(label, spec.frozen + spec.trains)), "tokens" in spec.network.heads)
    return roles, find, copies


def _load(part: Part, name: str, shard: Tensor, rows: slice) -> None:
    if part.network.pieces(name):
        shard.copy_(pack(part.quantised(name), shard.dtype)[rows])
    else:
        fill(shard, rows, partial(part.read, name))
