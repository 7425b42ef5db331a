"""What a run prints at its end: the held-out reward and a few answers, before and after."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl.run.logs import Record

ANSWERS_SHOWN = 4
SHOWN_CHARACTERS = 300


def standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else float("nan")


def summarise(eval_samples: Iterable[Record]) -> str:
    by_step: dict[int, list[Record]] = defaultdict(list)
    for record in eval_samples:
        by_step[record["step"]].append(record)
    if len(by_step) < 2:
        return ""
    rewards = {step: [record["reward"] for record in records] for step, records in by_step.items()}
    first, last = min(by_step), max(by_step)

    lines = []
    for before, after in list(zip(by_step[first], by_step[last], strict=True))[:ANSWERS_SHOWN]:
        prompt = before["prompt"] if isinstance(before["prompt"], str) else before["prompt"][-1]["content"]
        lines += ["", _quote("", prompt)]
        lines += [_quote(f"  before {before['reward']:5.2f}  ", before["completion"])]
        lines += [_quote(f"  after  {after['reward']:5.2f}  ", after["completion"])]

    gains = [after - before for before, after in zip(rewards[first], rewards[last], strict=True)]
    lines += ["", f"Held-out reward on {len(gains)} prompts (mean and standard error)"]
    for label, values in (("before", rewards[first]), ("after", rewards[last]), ("gain", gains)):
        lines.append(f"  {label:6} {np.mean(values):7.3f} +/- {standard_error(values):.3f}")
    best = max(reversed(rewards), key=lambda step: float(np.mean(rewards[step])))
    if best not in (first, last):
        lines.append(f"  It was highest at step {best}: {np.mean(rewards[best]):.3f}")
    return "\n".join(lines) + "\n"


def _quote(label: str, text: str) -> str:
    """A model can write escape codes, which must not reach the terminal."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    plain = " ".join(plain.split()) or "(empty)"
    cut = plain if len(plain) <= SHOWN_CHARACTERS else plain[:SHOWN_CHARACTERS] + " [...]"
    return textwrap.fill(cut, 100, initial_indent=label, subsequent_indent=" " * len(label))
