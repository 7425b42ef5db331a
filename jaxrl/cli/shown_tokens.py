"""How `jaxrl check` shows tokens: each with its id, in runs that are read or trained."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.engine.sequences import TokenSequence


def shown(ids: Iterable[int], tokenizer: Tokenizer) -> str:
    runs = [(token, len(list(same))) for token, same in groupby(map(int, ids))]
    return " ".join(f"{tokenizer.decode([i], controls=True)!r}:{i}" + f"*{n}" * (n > 1) for i, n in runs)


def masked_lines(
    sequence: TokenSequence, tokenizer: Tokenizer, start: int = 0, is_scored: bool = False
) -> Iterator[str]:
    """A line for each run of the loss mask, from the token at `start`."""
    pairs = islice(zip(sequence.ids, sequence.loss_mask, strict=True), start, None)
    for is_trained, run in groupby(pairs, lambda pair: pair[1]):
        ids = (token for token, _ in run)
        tokens = "the score at that last token" if is_trained and is_scored else shown(ids, tokenizer)
        yield f"  {'TRAINED' if is_trained else 'read':8} {tokens}"
