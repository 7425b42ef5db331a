"""A job's estimate on given devices, and the search for a change that makes it fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jaxrl.config import Config
from jaxrl.config.loading import build_config
from jaxrl.config.rewards import ModelReward
from jaxrl.data.examples import token_limit
from jaxrl.data.images.processors import open_processor
from jaxrl.engine.estimate import Estimate, Sizes, estimate
from jaxrl.engine.hardware import Devices
from jaxrl.engine.machine import choose_backend
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.tensors import float_type
from jaxrl.trainer.engine_choice import with_backend
from jaxrl.trainer.models import find_models

Changes = dict[str, Any]  # config overrides
MOST_DEVICES = 1024
SHORTEST = 64  # no smaller limit on tokens is suggested


@dataclass(frozen=True)
class Plan:
    setup: Setup
    devices: Devices
    images: int  # the most in one row

    @classmethod
    def of(cls, config: Config, devices: Devices, images: int = 1) -> "Plan":
        backend = choose_backend(with_backend(config, device=devices.platform).backend, devices.platform)
        if (backend, devices.platform) in (("jax", "npu"), ("torch", "tpu")):
            raise InputError(f"backend: {backend} does not run on a {devices.name}. Set it to auto.")
        config = config.model_copy(update={"backend": backend})
        return cls(find_models(config, meta=True), devices, images)

    @property
    def sizes(self) -> Sizes:
        config, processor = self.setup.config, open_processor(self.setup.policy)
        image = processor.largest() if processor and (self.images or config.rollout.has_episodes) else None
        image_tokens, tile = (self.images * image.tokens, image.grids[0]) if image else (0, None)
        tokens = token_limit(config.data, _length_key(config).removeprefix("data."), image_tokens)
        return Sizes(tokens, config.rollout.max_new_tokens * config.algorithm.is_online, tile)

    def estimate(self) -> Estimate:
        config, (_, platform, number, capacity) = self.setup.config, self.devices
        is_exact = config.model.dtype == "float32" or (config.model.dtype == "auto" and platform == "cpu")
        hardware = Hardware(config.backend, platform, number, capacity)
        dtype = float_type("float32" if is_exact else "bfloat16")
        return estimate(choose_budget(self.setup, hardware, dtype), self.sizes)

    def smallest_change(self) -> Changes | None:
        """The cheapest single setting that makes the job fit, or else as few together as will."""
        candidates = list(self._candidates())
        if single := next((changes for changes in candidates if self._fits_with(changes)), None):
            return single
        together: Changes = {}
        for changes in candidates:
            if (fits := self._fits_with(together | changes)) is not None:
                together |= changes
                if fits:
                    break
        else:
            return None
        for key in list(together):
            if self._fits_with(rest := {other: value for other, value in together.items() if other != key}):
                together = rest
        return together

    def fewest_devices(self) -> int | None:
        """The fewest such devices on which the job fits as it is, with the mesh on auto."""
        number = self.devices.number
        while number <= MOST_DEVICES and self.devices.platform != "cpu":
            if replace(self, devices=self.devices._replace(number=number))._fits_with({"mesh": {}}):
                return number
            number *= 2
        return None

    def _candidates(self) -> Iterator[Changes]:
        """Yields changes: first those that leave the result as it is, then rounder weights, then another job."""
        config = self.setup.config
        yield {"train.remat": "true"}
        yield {"train.micro_batch_tokens": "auto"}
        yield {"rollout.batch_size": "auto"}
        yield {"mesh": {}}  # with which every mesh is tried
        yield {"algorithm.reference": "false"}  # which only a beta of 0 allows
        yield {"train.offload": "auto"}
        if config.model.dtype == "float32":
            yield {"model.dtype": "bfloat16"}
        rewards = [(f"rewards.{n}", entry) for n, entry in enumerate(config.rewards) if isinstance(entry, ModelReward)]
        for kind in ("int8", "nf4"):
            for key, settings in (*rewards, ("model", config.model)):
                if getattr(settings, "quantization", None) != "nf4":
                    yield {f"{key}.quantization": kind}
        yield from ({f"algorithm.{key}": value} for key, value in config.algorithm.cheaper_settings.items())
        if not config.model.lora:
            yield {"model.lora": {}}
        prompt, completion, _ = self.sizes
        for halving in range(1, 8):
            lengths = {_length_key(config): prompt >> halving, "rollout.max_new_tokens": completion >> halving}
            yield from ({key: length} for key, length in lengths.items() if length >= SHORTEST)

    def _fits_with(self, changes: Changes) -> bool | None:
        """Whether the job fits with these changes, or None where they do not go together."""
        with suppress(InputError):
            config = build_config("plan", self.setup.config.model_dump(mode="json"), changes)
            return Plan.of(config, self.devices, self.images).estimate().fits
        return None


def _length_key(config: Config) -> str:
    return "data.max_prompt_tokens" if config.algorithm.is_online else "data.max_tokens"
