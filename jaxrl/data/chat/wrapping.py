"""Keeps a control token as text where a message holds it, by wrapping it in two private characters.

The ids are those of transformers' own sanitising of chats, which the oldest releases that jaxrl allows lack.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

START, END = "\U000f0000", "\U000f0001"  # either one alone only cuts the text


def wrapped(text: str, tokens: re.Pattern[str]) -> str:
    """The text with its `tokens` wrapped. Any wrapping that it came with is dropped first."""
    return tokens.sub(rf"{START}\g<0>{END}", text.replace(START, "").replace(END, ""))


def any_of(tokens: Iterable[str]) -> str:
    """A pattern for any of the tokens, and for nothing if there are none."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class WrappedEncoder:
    """Encodes a text with a tokenizer of transformers, and spells out each added token that is wrapped."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._plain: Callable[[str], list[int]] = partial(tokenizer.encode, add_special_tokens=False)
        self._cuts = re.compile(f"{START}({any_of(tokenizer.added_tokens_encoder)}){END}|[{START}{END}]")
        self._line_break = self._plain("\n")

    def __call__(self, text: str) -> list[int]:
        first, *rest = self._cuts.split(text)
        ids = self._plain(first)
        for token, after in zip(rest[::2], rest[1::2], strict=True):
            spelled = self._continued(self._spell, token) if token else []
            if token and self._tokenizer.convert_tokens_to_ids(token) in spelled:
                raise ValueError(f"{token!r} cannot stay text, since the tokenizer makes that token of its letters")
            ids += spelled + (self._continued(self._plain, after) if after else [])
        return ids

    def _continued(self, encode: Callable[[str], list[int]], piece: str) -> list[int]:
        """SentencePiece puts a space before a text's first word, so a line break goes first and is then cut off."""
        ids, cut = encode(f"\n{piece}"), len(self._line_break)
        return ids[cut:] if ids[:cut] == self._line_break else encode(piece)

    def _spell(self, text: str) -> list[int]:
        """Runs the tokenizer's stages but the first, which finds added tokens."""
        if not self._tokenizer.is_fast:  # as a classifier's may be
            return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        stages = self._tokenizer.backend_tokenizer
        text = stages.normalizer.normalize_str(text) if stages.normalizer is not None else text
        words = stages.pre_tokenizer.pre_tokenize_str(text) if stages.pre_tokenizer is not None else [(text, None)]
        return [token.id for word, _ in words for token in stages.model.tokenize(word)]
