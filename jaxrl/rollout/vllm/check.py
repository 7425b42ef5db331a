"""Whether a server samples from the trainer's own distribution, as far as a few completions tell."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count, cycle, islice
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Floats
from jaxrl.engine.protocol import Engine
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.errors import warn_once
from jaxrl.rollout.vllm.client import ServerError

PROBES, PROBE_TOKENS = 4, 16
# The mean gap in log-probs that rounding may explain: in float32, and in bfloat16.
FLOAT32_GAP, BFLOAT16_GAP = 1e-3, 0.1
WHOLE_VOCABULARY = {"top_k": 0, "top_p": 1.0}

Probe = Callable[[Sequence[Request], Mapping[str, Any]], list[Sample]]  # samples on one server, with these settings


def sampler_gap(
    probe: Probe, engine: Engine, config: Config, roles: Sequence[str], examples: Sequence[Example]
) -> float:
    """The mean gap between the server's log-probs and the engine's, for the role where it is widest.

    It raises a ServerError if rounding cannot explain that.
    """
    temperature, gaps = config.rollout.temperature, dict[str, float]()
    for role in roles:
        requests = _requests(role, examples, min(PROBE_TOKENS, config.rollout.max_new_tokens))
        # Log-probs that follow the temperature follow top-k too. No rounding hides that, as it may a temperature.
        if temperature != 1 and not gaps and np.median(_logprobs(probe(requests[:1], {"top_k": 1}))) < -1e-6:
            raise ServerError(f"gives log-probs that ignore the temperature, which is {temperature:g}")
        samples = probe(requests, WHOLE_VOCABULARY)
        pairs = zip(requests, samples, strict=True)
        batch = Batch.of([TokenSequence.of(x.prompt, sample.ids, x.prompt_images)] for x, sample in pairs)
        gaps[role] = float(np.abs(engine.forward(role, batch).logprobs - _logprobs(samples)).mean())

    role = max(gaps, key=gaps.__getitem__)
    differs = f"log-probs differ from the {role}'s by {gaps[role]:.2g} a token"
    # A low temperature magnifies every error.
    if not gaps[role] * min(temperature, 1) <= BFLOAT16_GAP:
        raise ServerError(f"has another model than the trainer, or computes it in another way: its {differs}")
    if gaps[role] > FLOAT32_GAP and engine.budget.footprint.specs.dtype == np.float32:
        warn_once(f"a server's {differs}, which is more than float32 explains. Check its model and its --dtype.")
    return gaps[role]


def _requests(role: str, examples: Sequence[Example], tokens: int) -> list[Request]:
    """Some of the job's own prompts, and one with an image if there is any. An environment's rows may be empty."""
    with_image = [example for example in examples if example.prompt_images.images][:1]
    chosen = islice(chain(with_image, cycle(examples)), PROBES)
    prompts = [(x.ids if len(x.ids) else np.zeros(1, np.int32), x.prompt_images) for x in chosen]
    keys = (RandomKey(0, "probe", 0, row) for row in count())
    return [Request(role, ids, next(keys), tokens, prompt_images=images) for ids, images in prompts]


def _logprobs(samples: Sequence[Sample]) -> Floats:
    return np.concatenate([sample.logprobs for sample in samples])
