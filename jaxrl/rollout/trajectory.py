"""The tokens of an episode as it grows. Sampled ids are only ever appended, and never encoded again."""

from dataclasses import dataclass, field

import numpy as np

from jaxrl.engine.arrays import Floats, Ints
from jaxrl.engine.requests import Sample
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix


@dataclass
class Trajectory:
    contexts: list[TokenSequence]  # the last is the one that the model reads
    room: int  # the tokens that may still follow
    after_prompt: list[int] = field(default_factory=list)  # every turn, and all that answered one
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of(cls, prompt: Ints, prompt_images: PromptImages, room: int) -> "Trajectory":
        return cls([TokenSequence.of(prompt, prompt[:0], prompt_images)], room)

    @property
    def context(self) -> TokenSequence:
        return self.contexts[-1]

    @property
    def logprobs(self) -> Floats:
        return np.concatenate([sample.logprobs for sample in self.samples])

    @property
    def versions(self) -> Ints:
        return np.concatenate([np.broadcast_to(sample.versions, len(sample.ids)) for sample in self.samples])

    def add_sample(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._count(sample.ids)
        self._append(sample.ids, is_sampled=True)

    def add_reply(self, reply: Ints, prompt_images: PromptImages, rerendered: Ints | None = None) -> bool:
        """Adds what answers a turn, if that leaves room for another. Returns whether it did.

        `rerendered` is the whole next prompt. Unless it starts with the tokens so far, it starts a new context.
        """
        length = len(self.context.ids)
        growth = len(reply) if rerendered is None else max(len(reply), len(rerendered) - length)
        if growth >= self.room:
            return False
        self.room -= growth - len(reply)
        self._count(reply)
        if rerendered is None or common_prefix(self.context.ids, rerendered) == length:
            self._append(reply if rerendered is None else rerendered[length:], is_sampled=False)
        else:
            self.contexts.append(TokenSequence.of(rerendered, rerendered[:0]))
        self.contexts[-1] = self.context._replace(prompt_images=prompt_images)
        return True

    def _count(self, ids: Ints) -> None:
        self.after_prompt += ids.tolist()
        self.room -= len(ids)

    def _append(self, ids: Ints, is_sampled: bool) -> None:
        self.contexts[-1] = self.context._replace(
            ids=np.concatenate([self.context.ids, ids], dtype=np.int32),
            loss_mask=np.concatenate([self.context.loss_mask, np.full(len(ids), is_sampled)]),
        )
