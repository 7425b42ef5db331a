"""The pass over whole sequences: log-probs, entropy and values for the loss tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jaxrl.engine.micro_batches import MicroBatch
from jaxrl.engine.objective import TokenOutputs
from jaxrl.engine.packing import Packed
from jaxrl.engine.sequence_sharding import SequenceShards
from jaxrl.formats.names import LANGUAGE
from npu_backend.any_family import AnyDecoder
from npu_backend.attention import across, attend_packed, recomputed
from npu_backend.devices import to_device
from npu_backend.gated_delta import recur_packed
from npu_backend.roles import Role


@dataclass(frozen=True)
class PassSettings:
    device: torch.device
    shards: SequenceShards
    temperature: float
    head_chunk: int
    remat: bool
    trains_entropy: bool


def token_outputs(
    roles: Sequence[Role], part: MicroBatch, features: Sequence[Tensor | None], settings: PassSettings
) -> TokenOutputs:
    """What the heads of `roles` give for the slots of one shard's micro-batch, with zero for padding."""
    put, packed, shards = partial(to_device, device=settings.device), part.packed, settings.shards
    ids, readers = (put(array[0].clip(min=0)) for array in part.loss_tokens[:2])
    outputs: dict[str, Tensor] = {}
    for role, vision in zip(roles, features, strict=True):
        if isinstance(role.decoder, AnyDecoder):
            inputs: tuple[Any, ...] = (partial(_read_unpacked, role, packed, vision, readers, ids, settings),)
        else:
            read = partial(_read_packed, role, readers, ids, settings)
            attend, delta = across(shards, attend_packed(packed.tree.take(0), settings.device)), role.decoder.arch.delta
            recur = recur_packed(delta, packed.chunks, shards, settings.device) if delta else None
            inputs = (put(packed.ids), put(packed.positions), role.images(vision), attend, read, recur)
        outputs |= role.run(LANGUAGE, *inputs, remat=settings.remat)
    is_real = put(part.loss_tokens.segment_ids[0] >= 0)
    return TokenOutputs(**{name: torch.where(is_real, shards.all_slots(x), 0.0) for name, x in outputs.items()})


def _read_packed(role: Role, readers: Tensor, ids: Tensor, settings: PassSettings, hidden: Tensor) -> dict[str, Tensor]:
    hidden = settings.shards.read(lambda x: x.index_select(0, readers), hidden.squeeze(0))
    if not role.has_tokens:
        return _values(role, hidden)
    is_frozen = hidden.requires_grad and not role.decoder.head.requires_grad
    run = _through_frozen_head if is_frozen and not settings.trains_entropy else recomputed
    return _tokens(role.decoder.logprobs(settings.temperature), hidden, ids, settings, run) | _values(role, hidden)


def _read_unpacked(
    role: Role, packed: Packed, images: Any, readers: Tensor, ids: Tensor, settings: PassSettings
) -> dict[str, Tensor]:
    hidden, logits = role.decoder.read(packed, readers, role.has_tokens, images)
    outputs = {} if logits is None else _tokens(role.decoder.logprobs(settings.temperature), logits, ids, settings)
    return outputs | _values(role, hidden)


def _values(role: Role, hidden: Tensor) -> dict[str, Tensor]:
    # A sum over the one output, since FSDP2 warns of a view.
    return {} if role.score is None else {"values": role.score(hidden.float()).sum(-1)}


def _tokens(
    logprobs_of: Callable[[Tensor], Tensor], inputs: Tensor, ids: Tensor, settings: PassSettings, run: Any = recomputed
) -> dict[str, Tensor]:
    """Log-probs and entropy, with the logits of one chunk alive at a time in either direction."""

    def read(inputs: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = logprobs_of(inputs)
        chosen, every = logprobs.gather(1, ids[:, None])[:, 0], logprobs.detach()
        if settings.trains_entropy:
            return chosen, -(logprobs.exp() * logprobs).sum(-1)
        return chosen, -every.exp().mul_(every).sum(-1)

    chunks = [
        run(read, *chunk)
        for chunk in zip(inputs.split(settings.head_chunk), ids.split(settings.head_chunk), strict=True)
    ]
    return dict(zip(("logprobs", "entropy"), map(torch.cat, zip(*chunks, strict=True)), strict=True))


def _through_frozen_head(
    read: Callable[..., tuple[Tensor, Tensor]], hidden: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Keeps each log-prob's gradient for its one hidden state, which spares computing the logits again."""
    chosen, entropy = read(leaf := hidden.detach().requires_grad_(), ids)
    (jacobian,) = torch.autograd.grad(chosen.sum(), leaf)
    return chosen.detach() + ((hidden - leaf.detach()).float() * jacobian).sum(-1), entropy
