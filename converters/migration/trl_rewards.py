"""The reward that TRL's scripts build from fixed numbers, and that so has no name to import it by."""

from collections.abc import Sequence

LONGEST, SOFT_TOKENS = 1280, 256


def soft_overlong_punishment(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """DAPO's length penalty. It falls from 0 to -1 over the last 256 of 1,280 tokens."""
    return [max(-1.0, min(0.0, (LONGEST - SOFT_TOKENS - len(ids)) / SOFT_TOKENS)) for ids in completion_ids]
