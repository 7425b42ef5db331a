"""Word problems that take one or two steps of arithmetic. Their wordings are model-written.

The held-out problems have the training problems' wordings, but none of their names, things or pairs of a and b.
"""

import random
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

# In each, a is the largest number.
STORIES: dict[str, Callable[[int, int, int], int]] = {
    "{name} has {a} {things}, and finds {b} more.": lambda a, b, c: a + b,
    "{name} has {a} {things}, and loses {b}.": lambda a, b, c: a - b,
    "{name} buys {b} boxes with {a} {things} each.": lambda a, b, c: b * a,
    "{name} is {c} years old and has {a} {things}. {name} sells {b}.": lambda a, b, c: a - b,
    "{name} has {a} {things}. {name} buys {b} more, and then loses {c}.": lambda a, b, c: a + b - c,
    "{name} has {a} {things}. {name} sells {b}, and then buys {c} more.": lambda a, b, c: a - b + c,
    "{name} has {b} bags with {c} {things} each, and gets {a} more {things}.": lambda a, b, c: b * c + a,
    "{name} makes {a} {things} a day for {b} days, and then sells {c}.": lambda a, b, c: a * b - c,
}
QUESTION = " How many {things} does {name} have now?"
# Every prompt starts with this. Without it, most of a small model's completion is preamble.
WORKED_EXAMPLE = [
    {"role": "system", "content": "You solve problems."},
    {"role": "user", "content": "Zoe has 2 jars with 3 nuts each, and eats 1 nut. How many nuts does Zoe have now?"},
    {"role": "assistant", "content": "Zoe has 2 * 3 = 6 nuts.\nZoe now has 6 - 1 = 5 nuts."},
]
NAMES = "Maria Omar Ken Anna Lucas Hannah Diego Ivan Noah Elena Grace Hugo Nina Samuel Peter Clara Emma David".split()  # noqa: SIM905
THINGS = "apples pens stamps nails cards eggs beads tiles books cups coins shells candles bricks buttons".split()  # noqa: SIM905


def training_rows() -> list[dict[str, Any]]:
    return _rows(2048, seed=0, is_held_out=False)


def tuning_rows() -> list[dict[str, Any]]:
    """Rows to choose settings on, so that the held-out rows stay a test."""
    return _rows(64, seed=1, is_held_out=False)


def held_out_rows() -> list[dict[str, Any]]:
    return _rows(128, seed=2, is_held_out=True)


def _rows(count: int, seed: int, is_held_out: bool) -> list[dict[str, Any]]:
    draws, rows, stories = random.Random(seed), [], list(STORIES.items())
    names, things = _split(NAMES, is_held_out), _split(THINGS, is_held_out)
    pairs = _split(product(range(7, 15), range(2, 7)), is_held_out)
    for row in range(count):
        (story, solve), (a, b), c = stories[row % len(stories)], draws.choice(pairs), draws.randrange(2, 7)
        text = (story + QUESTION).format(a=a, b=b, c=c, name=draws.choice(names), things=draws.choice(things))
        rows.append({"prompt": [*WORKED_EXAMPLE, {"role": "user", "content": text}], "answer": str(solve(a, b, c))})
    return rows


def _split(values: Iterable[Any], is_held_out: bool) -> list[Any]:
    """Every third value is held out, and the others are for training."""
    return [value for place, value in enumerate(values) if (place % 3 == 0) == is_held_out]
