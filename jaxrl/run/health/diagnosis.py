"""What a health check returns."""

from typing import Literal, NamedTuple

Topic = Literal[
    "settings", "position bias", "solved", "no variance", "cut", "no gradient", "chance", "constant reward", "high kl",
    "converged", "low entropy", "sampler gap", "truncated weights", "limit", "horizon", "no calls", "failing calls",
]  # fmt: skip


class Diagnosis(NamedTuple):
    """What a check finds. A run is told of each topic once, or once for each `reward`."""

    topic: Topic
    text: str
    reward: str = ""
    is_fault: bool = True
