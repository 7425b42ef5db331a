"""The calculator recipes' tool and their problems, whose wordings are model-written.

SFT is shown problems in which both numbers count. RL's problems have a third number that does not, and its only reward
is for the right answer. The held-out problems have RL's wordings, but no name, thing or calculation of either stage.
"""

import operator
import random
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from transformers.utils import get_json_schema

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
SUMS = {
    "+": "What is {a} plus {b}?",
    "-": "What is {a} minus {b}?",
    "*": "What is {a} times {b}?",
    "/": "What is {a} divided by {b}?",
}
STORIES = {
    "+": ("{name} found {a} {things}, then {b} others.", "How many in total?"),
    "-": ("{name} found {a} {things}, but lost {b}.", "How many remain?"),
    "*": ("{name} laid out {a} rows of {b} {things}.", "How many are there?"),
    "/": ("{name} splits {a} {things} into {b} piles.", "How many are in one?"),
}
DISTRACTORS = [
    "{name} is {c} years old.",
    "It took {c} minutes.",
    "{name} lives at number {c}.",
    "A bus with {c} seats went by.",
]
NAMES = "Maria Omar Ken Anna Lucas Hannah Diego Ivan Noah Elena Grace Hugo Nina Samuel Peter Clara Emma David".split()  # noqa: SIM905
THINGS = "apples pens stamps nails cards eggs beads tiles books cups coins shells candles bricks buttons".split()  # noqa: SIM905


def calculator(expression: str) -> str:
    """Adds, subtracts, multiplies or divides two numbers.

    Args:
        expression: Two numbers with one of + - * / between them, such as "12 * 34".
    """
    match = re.fullmatch(r" *(-?\d+(?:\.\d+)?) *([-+*/]) *(-?\d+(?:\.\d+)?) *", expression)
    if not match:
        raise ValueError("give two numbers and one of + - * /")
    a, symbol, b = match.groups()
    result = OPERATIONS[symbol](Fraction(a), Fraction(b))
    return str(result if result.denominator == 1 else round(float(result), 2))


def demonstrations() -> list[dict[str, Any]]:
    """Conversations for SFT: a problem, the call, its result and the answer."""
    wordings = [(symbol, text) for symbol in OPERATIONS for text in (SUMS[symbol], " ".join(STORIES[symbol]))]
    rows = []
    for prompt, expression in _problems(256, wordings, seed=0, is_held_out=False):
        call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": calculator(expression)},
            {"role": "assistant", "content": calculator(expression)},
        ]
        rows.append({"messages": messages, "tools": [get_json_schema(calculator)]})
    return rows


def training_rows() -> list[dict[str, Any]]:
    return _rows(480, seed=1, is_held_out=False)


def tuning_rows() -> list[dict[str, Any]]:
    """Rows to choose settings on, so that the held-out rows stay a test."""
    return _rows(64, seed=2, is_held_out=False)


def held_out_rows() -> list[dict[str, Any]]:
    return _rows(128, seed=3, is_held_out=True)


def _rows(count: int, seed: int, is_held_out: bool) -> list[dict[str, Any]]:
    wordings = [
        (symbol, text)
        for distractor in DISTRACTORS
        for symbol, (story, question) in STORIES.items()
        for text in (f"{distractor} {story} {question}", f"{story} {distractor} {question}")
    ]
    problems = _problems(count, wordings, seed, is_held_out)
    return [{"prompt": prompt, "answer": calculator(expression)} for prompt, expression in problems]


def _problems(count: int, wordings: list[tuple[str, str]], seed: int, is_held_out: bool) -> Iterator[tuple[str, str]]:
    """Yields each problem's text, and the expression that solves it. A wording is an operation's symbol and a text."""
    draws = random.Random(seed)
    names, things, numbers = (_split(values, is_held_out) for values in (NAMES, THINGS, range(12, 100)))
    for row in range(count):
        symbol, text = wordings[row % len(wordings)]
        a, (b, c) = draws.randrange(1000, 10_000), draws.sample(numbers, 2)
        if symbol == "/":
            a -= a % b
        yield text.format(a=a, b=b, c=c, name=draws.choice(names), things=draws.choice(things)), f"{a} {symbol} {b}"


def _split(values: Iterable[Any], is_held_out: bool) -> list[Any]:
    """Every third value is held out, and the others are for training."""
    return [value for place, value in enumerate(values) if (place % 3 == 0) == is_held_out]
