"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. Arrays are laid out [prompts, samples, tokens], so
an engine sees which responses share a prompt. They cover the whole step, whatever the number of devices.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from jaxrl.engine.arrays import Floats, Ints, Metrics
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.requests import Samples
from jaxrl.engine.sequences import Batch, PromptImages


class Engine(Protocol):
    """Building one checks the devices and the models' configs. Weights wait for `load`."""

    backend: str  # its name in a config, and that of its folder in a checkpoint
    budget: Any  # its jaxrl.engine.memory.Budget

    def load(self) -> None:
        """Puts every role on the devices, as it is before step 1."""

    def describe(self) -> str:
        """A line on the devices and on what is trained."""

    def generate(
        self,
        role: str,
        prompts: Sequence[Ints],
        uniforms: Floats,
        stop_ids: Sequence[int],
        prompt_images: Sequence[PromptImages] = (),
    ) -> Samples:
        """One answer per prompt. `uniforms` [prompts, tokens, 2] picks the tokens, and sets the length limit."""

    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        """No gradient. The policy's outputs include the critic's values; a reward model's hold values alone."""

    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Accumulates over micro-batches, clips, and steps. Returns the loss, its metrics and the gradient norms.

        If the loss or a norm is not finite, nothing changes.
        """

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. For comparing engines and meshes."""

    def weights(self) -> dict[str, Floats]:
        """Every trained tensor, as `<role>/<Hugging Face name>`."""

    def save(self, folder: Path) -> Future[None]:
        """Copies the trained weights and the optimiser's state to the host, and starts to write them into `folder`."""

    def restore(self, folder: Path) -> None:
        """Reads what `save` wrote, on any mesh."""
