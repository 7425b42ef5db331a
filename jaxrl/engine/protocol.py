"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. A call covers the whole batch, whatever the number
of devices.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from jaxrl.engine.arrays import Floats, Metrics
from jaxrl.engine.memory import Budget
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.sequences import Batch


class Engine(Protocol):
    """Computes with the models of a job. Building one checks the devices and configs, and weights wait for `load`."""

    backend: str  # its name in a config, and that of its folder in a checkpoint
    budget: Budget

    def load(self) -> None:
        """Puts every role on the devices, as it is before step 1."""

    def describe(self) -> str:
        """A line on the devices and on what is trained."""

    def decode(self, requests: Sequence[Request]) -> list[Sample]:
        """Decodes requests that have the same role, `max_tokens` and `stop_ids`. Only a sampler calls it."""

    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        """A role's outputs, with no gradient. The policy's include the critic's values."""

    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Accumulates over micro-batches, clips, and steps. Returns the loss, its metrics and the gradient norms.

        If the loss or a norm is not finite, nothing changes.
        """

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. It serves to compare engines and meshes."""

    def weights(self) -> dict[str, Floats]:
        """Every trained tensor, as `<role>/<Hugging Face name>`."""

    def save(self, folder: Path) -> Future[None]:
        """Copies the trained weights and the optimiser's state to the host, and starts to write them into `folder`."""

    def restore(self, folder: Path) -> None:
        """Reads what `save` wrote, on any mesh."""
