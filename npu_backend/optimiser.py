"""AdamW on float32 copies of this rank's rows of the trained weights. The models hold them in the compute dtype."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from jaxrl.config import TrainConfig
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.roles import Part, decays, norm_metric
from jaxrl.formats.tensors import held
from jaxrl.formats.training_state import KINDS, TrainingState
from npu_backend.devices import to_host
from npu_backend.mesh import Mesh
from npu_backend.offloading import Releasable
from npu_backend.roles import Find, fill, local


class Trained(NamedTuple):
    parameter: nn.Parameter  # in the model
    rows: slice
    gradient: Tensor
    steps: Tensor  # the fused kernel counts them for each tensor
    state: list[Tensor]  # this rank's rows in float32, and their two moments

    @property
    def exact(self) -> Tensor:
        return self.state[0]


class Optimiser:
    """Where it is offloaded, its state lives on the host, and the gradients exist only during an update."""

    def __init__(
        self, parts: Mapping[str, Part], find: Find, train: TrainConfig, mesh: Mesh, is_offloaded: bool
    ) -> None:
        self._mesh, self._train, self._is_offloaded = mesh, train, is_offloaded
        self.trained: dict[str, Trained] = {}  # by `<role>/<Hugging Face name>`
        self.count = 0  # the updates so far
        self._gradients: dict[str, Tensor] = {}  # each role's in one piece, for one exchange between replicas
        for owner, part in parts.items():
            self._add(owner, part, find)
        self._releasable = [Releasable(gradients) for gradients in self._gradients.values() if is_offloaded]
        self._publish()

    def clear(self) -> None:
        for releasable in self._releasable:
            releasable.allocate()
        for gradients in self._gradients.values():
            gradients.zero_()

    def free_gradients(self) -> None:
        for releasable in self._releasable:
            releasable.free()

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
            if (most := self._train.max_grad_norm) and norm > most:
                gradients.mul_(most / norm)
        if math.isfinite(sum(norms.values())):
            self.count += 1
            for decay in (True, False):
                weights = [weight for name, weight in self.trained.items() if decays(name) == decay]
                # Offloaded state comes to the device a tensor at a time.
                for together in ([weight] for weight in weights) if self._is_offloaded else [weights]:
                    self._adamw(together, learning_rate, self._train.weight_decay * decay)
        return norms

    def state(self) -> TrainingState:
        """A copy of this rank's rows, on the host."""
        return TrainingState({name: held(to_host(tensor)) for name, _, tensor in self._tensors()}, self.count)

    def restore(self, state: TrainingState) -> None:
        """Takes this rank's rows from a state of whole tensors."""
        for name, rows, tensor in self._tensors():
            fill(tensor, rows, state.tensors[name].read)
        for weight in self.trained.values():
            weight.steps.fill_(state.adam_count)
        self.count = state.adam_count
        self._publish()

    def _add(self, owner: str, part: Part, find: Find) -> None:
        parameters, device = {name: find(owner, name) for name in part.shapes}, self._mesh.ranks.device
        sizes = [local(parameter).numel() for parameter in parameters.values()]
        self._gradients[owner] = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        for (name, parameter), gradient in zip(parameters.items(), self._gradients[owner].split(sizes), strict=True):
            rows, gradient = self._mesh.own_rows(len(parameter)), gradient.view(local(parameter).shape)
            state = [torch.zeros_like(gradient, device="cpu" if self._is_offloaded else device) for _ in KINDS]
            fill(state[0], rows, partial(part.read, name))
            self.trained[f"{owner}/{name}"] = Trained(parameter, rows, gradient, gradient.new_zeros(()), state)

    def _adamw(self, weights: list[Trained], learning_rate: float, weight_decay: float) -> None:
        """Updates these weights on the device, wherever their state is kept, and copies them into the models."""
        states = [[tensor.to(self._mesh.ranks.device) for tensor in weight.state] for weight in weights]
        exact, mu, nu = ([state[index] for state in states] for index in range(len(KINDS)))
        adamw(
            *(exact, [weight.gradient for weight in weights], mu, nu, [], [weight.steps for weight in weights]),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            eps=self._train.adam_eps,
            lr=learning_rate,
            weight_decay=weight_decay,
        )
        for weight, state in zip(weights, states, strict=True):
            local(weight.parameter).copy_(state[0])
            for kept, new in zip(weight.state, state, strict=True) if self._is_offloaded else ():
                kept.copy_(new)

    def _tensors(self) -> Iterator[tuple[str, slice, Tensor]]:
        for name, weight in self.trained.items():
            for kind, tensor in zip(KINDS, weight.state, strict=True):
                yield f"{kind}/{name}", weight.rows, tensor

    def _publish(self) -> None:
        """Copies the float32 weights into the models."""
        for weight in self.trained.values():
            local(weight.parameter).copy_(weight.exact)
