"""Sampling from a family that only transformers knows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor

from jaxrl.engine.decoding import Burst, Decoded
from jaxrl.engine.sampling import BurstState
from jaxrl.formats.names import LANGUAGE
from npu_backend.generation import TorchGenerator, sampled


class UnpagedGenerator(TorchGenerator):
    """Decodes with a family that keeps its own cache, and wants its padding on the left."""

    @torch.no_grad()
    def decode(self, burst: Burst, features: Sequence[Any]) -> Decoded:
        own, (role,) = self._own(burst), self._roles.values()
        state, lengths = BurstState.start(xp, own), burst.tokens.indices[0, :, None] + 1
        places = np.arange(lengths.max()) - (lengths.max() - lengths)
        ids = np.take_along_axis(burst.sequences[0], np.maximum(places, 0), axis=1)
        inputs = role.decoder.inputs(ids, places >= 0, features[0])

        def pick(logits: Tensor) -> Tensor:
            self._advance(own, state, role.decoder.logprobs(self._sampling.temperature)(logits))
            return state.newest[:, None]

        write = partial(role.decoder.write, inputs, self._sizes.burst, pick, lambda: not self._goes_on(burst, state))
        role.run(LANGUAGE, write)
        return self._decoded(*sampled(state))
