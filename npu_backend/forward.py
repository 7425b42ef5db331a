"""The pass over whole sequences: log-probs, entropy and values for the response tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxrl.engine.objective import TokenOutputs
from jaxrl.engine.packing import MicroBatch, Packed
from jaxrl.formats.names import LANGUAGE
from npu_backend.any_family import AnyDecoder
from npu_backend.attention import attend_packed, recomputed
from npu_backend.devices import to_device
from npu_backend.roles import Role


@dataclass(frozen=True)
class PassSettings:
    device: torch.device
    temperature: float
    head_chunk: int
    remat: bool


def token_outputs(
    roles: Sequence[Role], part: MicroBatch, features: Sequence[Tensor | None], settings: PassSettings
) -> TokenOutputs:
    """What the heads of `roles` give for a micro-batch of one shard, each [prompts, samples, tokens]."""
    put, mask = partial(to_device, device=settings.device), part.responses.mask[0]
    packed = Packed(*map(put, part.packed))
    # One slot even for nothing but padding: under FSDP2, every rank must take the same path through the weights.
    slots = max(int(mask.sum()), 1)
    readers, ids = put(part.responses.readers[0, :slots]), put(part.responses.ids[0, :slots])

    outputs: dict[str, Tensor] = {}
    for role, own in zip(roles, features, strict=True):
        if isinstance(role.decoder, AnyDecoder):
            inputs: tuple[Any, ...] = (partial(_read_unpacked, role, packed, readers, ids, settings),)
        else:
            read = partial(_read_packed, role, readers, ids, settings)
            inputs = (packed.ids, packed.positions, role.images(own), attend_packed(packed, role.has_prefix), read)
        outputs |= role.run(LANGUAGE, *inputs, remat=settings.remat)
    slot_of, is_real = put(np.maximum(mask.cumsum() - 1, 0)), put(mask)
    laid_out = {name: x.index_select(0, slot_of).view(mask.shape) for name, x in outputs.items()}
    return TokenOutputs(**{name: torch.where(is_real, x, 0.0) for name, x in laid_out.items()})


def _read_packed(role: Role, readers: Tensor, ids: Tensor, settings: PassSettings, hidden: Tensor) -> dict[str, Tensor]:
    hidden = hidden.squeeze(0).index_select(0, readers)
    if not role.has_tokens:
        return _values(role, hidden)
    run = _keeping_slopes if hidden.requires_grad and not role.decoder.head.requires_grad else recomputed
    return _tokens(role.decoder.logprobs(settings.temperature), hidden, ids, settings, run) | _values(role, hidden)


def _read_unpacked(
    role: Role, packed: Packed, readers: Tensor, ids: Tensor, settings: PassSettings
) -> dict[str, Tensor]:
    rows, places = packed.ids[0][packed.sequences[0]], packed.places[0].index_select(0, readers)
    hidden, logits = role.decoder.read(rows, places, role.has_tokens)
    outputs = (
        {} if logits is None else _tokens(lambda x: (x / settings.temperature).log_softmax(-1), logits, ids, settings)
    )
    return outputs | _values(role, hidden)


def _values(role: Role, hidden: Tensor) -> dict[str, Tensor]:
    return {} if role.score is None else {"values": role.score(hidden.float())[:, 0]}


def _tokens(
    logprobs_of: Callable[[Tensor], Tensor], inputs: Tensor, ids: Tensor, settings: PassSettings, run: Any = recomputed
) -> dict[str, Tensor]:
    """The log-probs of one chunk are alive at a time, in either direction."""

    def read(inputs: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = logprobs_of(inputs)
        chosen, every = logprobs.gather(1, ids[:, None])[:, 0], logprobs.detach()
        return chosen, -every.exp().mul_(every).sum(-1)

    chunks = [
        run(read, *chunk)
        for chunk in zip(inputs.split(settings.head_chunk), ids.split(settings.head_chunk), strict=True)
    ]
    return dict(zip(("logprobs", "entropy"), map(torch.cat, zip(*chunks, strict=True)), strict=True))


def _keeping_slopes(read: Callable[..., tuple[Tensor, Tensor]], hidden: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """A log-prob depends on its own hidden state alone. Keeping that slope spares computing the logits again."""
    chosen, entropy = read(own := hidden.detach().requires_grad_(), ids)
    (slopes,) = torch.autograd.grad(chosen.sum(), own)
    return chosen.detach() + ((hidden - own.detach()).float() * slopes).sum(-1), entropy
