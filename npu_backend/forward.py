"""The pass over whole sequences: log-probs, entropy and values for the response tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from jaxrl.engine import TokenOutputs
from jaxrl.planning.packing import MicroBatch, Packed
from npu_backend.attention import attend_packed
from npu_backend.devices import to_device
from npu_backend.tower import Role


@dataclass(frozen=True)
class PassSettings:
    device: torch.device
    temperature: float
    head_chunk: int
    remat: bool


def tempered_logprobs(hidden: Tensor, head: Tensor, temperature: float) -> Tensor:
    """The one distribution that is both sampled from and trained: float32 [..., vocabulary]."""
    logits = linear(hidden, head).float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)


def token_outputs(roles: Sequence[Role], part: MicroBatch, settings: PassSettings) -> TokenOutputs:
    """What the heads of `roles` give for a micro-batch of one shard, each [prompts, samples, tokens]."""
    put, mask = partial(to_device, device=settings.device), part.responses.mask[0]
    packed = Packed(*map(put, part.packed))
    # One slot even for nothing but filler: under FSDP2, every rank must take the same path through the weights.
    slots = max(int(mask.sum()), 1)
    readers, ids = put(part.responses.readers[0, :slots]), put(part.responses.ids[0, :slots])

    outputs: dict[str, Tensor] = {}
    for role in roles:
        read = partial(_heads, role, readers, ids, settings)
        outputs |= role(packed.ids, packed.positions, attend_packed(packed), read, settings.remat)
    slot_of, is_real = put(np.maximum(mask.cumsum() - 1, 0)), put(mask)
    laid_out = {name: x.index_select(0, slot_of).view(mask.shape) for name, x in outputs.items()}
    return TokenOutputs(**{name: torch.where(is_real, x, 0.0) for name, x in laid_out.items()})


def _heads(role: Role, readers: Tensor, ids: Tensor, settings: PassSettings, hidden: Tensor) -> dict[str, Tensor]:
    hidden, outputs = hidden.squeeze(0).index_select(0, readers), {}
    if role.has_tokens:
        # The logits of one chunk are alive at a time, in either direction.
        read = partial(_read_chunk, head=role.tower.token_head, temperature=settings.temperature)
        chunks = [
            checkpoint(read, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(hidden.split(settings.head_chunk), ids.split(settings.head_chunk), strict=True)
        ]
        outputs["logprobs"], outputs["entropy"] = (torch.cat(pieces) for pieces in zip(*chunks, strict=True))
    if role.score is not None:
        outputs["values"] = role.score(hidden.float())[:, 0]
    return outputs


def _read_chunk(hidden: Tensor, ids: Tensor, head: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = tempered_logprobs(hidden, head, temperature)
    chosen, every = logprobs.gather(1, ids[:, None])[:, 0], logprobs.detach()
    return chosen, -every.exp().mul_(every).sum(-1)
