"""AdamW on float32 copies of this rank's rows of the trained weights. The models hold them in the compute dtype."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from jaxrl.config import TrainConfig
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.roles import Part, decays, norm_metric
from jaxrl.formats.tensors import held
from jaxrl.formats.training_state import KINDS, TrainingState
from npu_backend.devices import to_host
from npu_backend.mesh import Mesh
from npu_backend.roles import Find, fill, local


class Trained(NamedTuple):
    parameter: nn.Parameter  # in the model
    rows: slice
    exact: Tensor  # this rank's rows, in float32
    gradient: Tensor


class Optimiser:
    def __init__(self, parts: Mapping[str, Part], find: Find, train: TrainConfig, mesh: Mesh) -> None:
        self._mesh, self._max_norm = mesh, train.max_grad_norm
        self.trained: dict[str, Trained] = {}  # by `<role>/<Hugging Face name>`
        self._gradients: dict[str, Tensor] = {}  # each role's in one piece, for one exchange between replicas
        for owner, part in parts.items():
            self._add(owner, part, find)
        exact = {name: weight.exact for name, weight in self.trained.items()}
        groups = [
            {"params": [exact[name] for name in exact if decays(name)], "weight_decay": train.weight_decay},
            {"params": [exact[name] for name in exact if not decays(name)], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, eps=train.adam_eps, fused=True)
        for weight in self.trained.values():
            moments = {name: torch.zeros_like(weight.exact) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[weight.exact] = {"step": weight.exact.new_zeros(()), **moments}
        self._publish()

    def clear(self) -> None:
        for gradients in self._gradients.values():
            gradients.zero_()

    def accumulate(self) -> None:
        """Moves a backward pass's gradients out of the models, into the float32 sums."""
        for weight in self.trained.values():
            if weight.parameter.grad is not None:
                weight.gradient.add_(local(weight.parameter.grad))
                weight.parameter.grad = None

    def sum_over_replicas(self) -> None:
        """Adds up the replicas' gradients. They are float32 on every rank: HCCL has no float64."""
        if self._mesh.across_replicas is not None:
            for gradients in self._gradients.values():
                dist.all_reduce(gradients, group=self._mesh.across_replicas)

    def step(self, learning_rate: float) -> Metrics:
        """Applies the gradients if they are finite, and returns each role's norm.

        Each role is clipped apart, or a large critic gradient would shrink the policy's.
        """
        norms = {}
        for owner, gradients in self._gradients.items():
            # In pieces, to need little memory. A plain sum, because the CPU's norm kernel loses digits on long inputs.
            squares = sum(piece.square().sum() for piece in gradients.split(2**24))
            norm = norms[norm_metric(owner)] = math.sqrt(sum(self._mesh.gather_shards(float(squares))))
            if self._max_norm and norm > self._max_norm:
                gradients.mul_(self._max_norm / norm)
        if not math.isfinite(sum(norms.values())):
            return norms
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        self._publish()
        return norms

    @property
    def count(self) -> int:
        """The updates so far."""
        return int(next(iter(self._adam.state.values()))["step"])

    def state(self) -> TrainingState:
        """A copy of this rank's rows, on the host."""
        return TrainingState({name: held(to_host(tensor)) for name, _, tensor in self._tensors()}, self.count)

    def restore(self, state: TrainingState) -> None:
        """Takes this rank's rows from a state of whole tensors."""
        for name, rows, tensor in self._tensors():
            fill(tensor, rows, state.tensors[name].read)
        for moments in self._adam.state.values():
            moments["step"].fill_(state.adam_count)
        self._publish()

    def _add(self, owner: str, part: Part, find: Find) -> None:
        parameters = {name: find(owner, name) for name in part.shapes}
        sizes = [local(parameter).numel() for parameter in parameters.values()]
        self._gradients[owner] = torch.zeros(sum(sizes), dtype=torch.float32, device=self._mesh.ranks.device)
        for (name, parameter), gradient in zip(parameters.items(), self._gradients[owner].split(sizes), strict=True):
            rows, exact = self._mesh.own_rows(len(parameter)), torch.empty_like(local(parameter), dtype=torch.float32)
            fill(exact, rows, partial(part.read, name))
            exact.grad = gradient.view(exact.shape)
            self.trained[f"{owner}/{name}"] = Trained(parameter, rows, exact, exact.grad)

    def _tensors(self) -> Iterator[tuple[str, slice, Tensor]]:
        for name, weight in self.trained.items():
            adam = self._adam.state[weight.exact]
            for kind, tensor in zip(KINDS, (weight.exact, adam["exp_avg"], adam["exp_avg_sq"]), strict=True):
                yield f"{kind}/{name}", weight.rows, tensor

    def _publish(self) -> None:
        """Copies the float32 weights into the models."""
        for weight in self.trained.values():
            local(weight.parameter).copy_(weight.exact)
