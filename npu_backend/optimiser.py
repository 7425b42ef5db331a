"""AdamW on float32 copies of this rank's rows of the trained weights. The models hold them in the compute dtype."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from jaxrl.config import TrainConfig
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.roles import Part, decays, norm_metric
from jaxrl.formats.tensors import held
from jaxrl.formats.training_state import KINDS, TrainingState
from npu_backend.devices import to_host
from npu_backend.ranks import Mesh
from npu_backend.roles import Find, fill, local


@dataclass(frozen=True)
class Trained:
    parameter: nn.Parameter  # in the model
    rows: slice
    exact: Tensor
    gradient: Tensor


class Optimiser:
    def __init__(self, parts: Mapping[str, Part], find: Find, train: TrainConfig, mesh: Mesh) -> None:
        self._mesh, self._max_norm = mesh, train.max_grad_norm
        self.trained: dict[str, Trained] = {}  # by `<role>/<Hugging Face name>`
        self._gradients: dict[str, Tensor] = {}  # each role's in one piece, for one exchange between replicas
        for owner, part in parts.items():
            self._add(owner, part, find)
        groups = [
            {"params": [x.exact for name, x in self.trained.items() if decays(name) == does], "weight_decay": decay}
            for does, decay in ((True, train.weight_decay), (False, 0.0))
        ]
        self._adam = torch.optim.AdamW(groups, eps=train.adam_eps, fused=True)
        for each in self.trained.values():
            moments = {name: torch.zeros_like(each.exact) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[each.exact] = {"step": each.exact.new_zeros(()), **moments}
        self._publish()

    def clear(self) -> None:
        for gradients in self._gradients.values():
            gradients.zero_()

    def accumulate(self) -> None:
        """Moves a backward pass's gradients out of the models, into the float32 sums."""
        for each in self.trained.values():
            if each.parameter.grad is not None:
                each.gradient.add_(local(each.parameter.grad))
                each.parameter.grad = None

    def sum_over_replicas(self) -> None:
        for gradients in self._gradients.values():
            self._mesh.sum_over_replicas(gradients)

    def step(self, learning_rate: float) -> Metrics:
        """Returns each role's gradient norm. Clipped together, a large critic gradient would shrink the policy's."""
        norms = {}
        for owner, gradients in self._gradients.items():
            # In pieces, to need little memory. A plain sum, because the CPU's norm kernel loses digits on long inputs.
            own = sum(piece.square().sum() for piece in gradients.split(2**24))
            norm = norms[norm_metric(owner)] = math.sqrt(sum(self._mesh.gather_shards(float(own))))
            if self._max_norm and norm > self._max_norm:
                gradients.mul_(self._max_norm / norm)
        if not math.isfinite(sum(norms.values())):
            return norms
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        self._publish()
        return norms

    def state(self) -> TrainingState:
        """A copy of this rank's rows, on the host."""
        tensors = {name: held(to_host(x)) for name, (_, x) in self._tensors().items()}
        return TrainingState(tensors, int(next(iter(self._adam.state.values()))["step"]))

    def restore(self, state: TrainingState) -> None:
        """From whole tensors."""
        for name, (rows, tensor) in self._tensors().items():
            fill(tensor, rows, state.tensors[name].read)
        for own in self._adam.state.values():
            own["step"].fill_(state.adam_count)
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

    def _tensors(self) -> dict[str, tuple[slice, Tensor]]:
        tensors = {}
        for name, each in self.trained.items():
            adam = self._adam.state[each.exact]
            for kind, tensor in zip(KINDS, (each.exact, adam["exp_avg"], adam["exp_avg_sq"]), strict=True):
                tensors[f"{kind}/{name}"] = each.rows, tensor
        return tensors

    def _publish(self) -> None:
        for each in self.trained.values():
            local(each.parameter).copy_(each.exact)
