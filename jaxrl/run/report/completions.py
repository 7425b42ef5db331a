"""The completions that the report sets side by side."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from jaxrl.config.roles import POLICY
from jaxrl.formats.files import Record
from jaxrl.run.report.transcript import Transcript

ENDINGS = {"stop": "ended with a turn that has no call", "done": "ended by the environment"}


class LabelledCompletion(NamedTuple):
    """A completion, with the heading under which the report shows it."""

    label: str
    sample: Record  # its line of a log, which has the prompt
    figures: Record  # that line, or the `best` or `worst` within it

    @property
    def text(self) -> str:
        return str(self.figures.get("completion"))

    @property
    def transcript(self) -> Transcript | None:
        return Transcript(self.sample, self.figures) if self.figures.get("messages") else None

    @property
    def reward(self) -> float | None:
        return _number(self.figures.get("reward"))

    @property
    def rewards(self) -> dict[str, float | None]:
        """Each reward's own score."""
        named = ((key.removeprefix("rewards/"), x) for key, x in self.figures.items() if key.startswith("rewards/"))
        return {name: _number(score) for name, score in named}

    @property
    def remarks(self) -> Iterator[str]:
        if (role := self.figures.get("role", POLICY)) != POLICY:
            yield f"by the {role}"
        if isinstance(reason := self.figures.get("end_reason"), str):
            yield ENDINGS.get(reason, f"ended at rollout.{reason}")
        elif not self.figures.get("eos", True):
            yield "cut at the length limit"
        if (score := _number(self.figures.get("score"))) is not None and score != self.reward:
            yield f"{score:.3f} after penalties"


def before_and_after(samples: Sequence[Record]) -> list[LabelledCompletion]:
    """A prompt's completions at some steps. A pairwise reward compared the last with one of the reference's."""
    shown = [LabelledCompletion(f"step {x['step']}" if x["step"] else "before training", x, x) for x in samples]
    if isinstance(rival := samples[-1].get("reference_completion"), str):
        shown.append(LabelledCompletion("the reference", samples[-1], {"completion": rival}))
    return shown


def best_and_worst(samples: Iterable[Record], last_step: int) -> list[list[LabelledCompletion]]:
    """The pairs of the first, a middle and the latest step whose scores differ. If none do, one tied pair."""
    first = middle = latest = tied = None
    for step, logged in groupby(samples, lambda sample: sample["step"]):
        if pair := _pair_of(list(logged)):
            if pair[0].label == "tied":
                tied = pair
            else:
                first, middle, latest = first or pair, pair if 2 * step <= last_step + 1 else middle, pair
    chosen = {id(pair): pair for pair in (first, middle, latest) if pair}
    return list(chosen.values()) or ([tied] if tied else [])


def _pair_of(samples: list[Record]) -> list[LabelledCompletion]:
    """The extremes of a step's group. Without groups they are those of its samples, whose prompts differ."""
    sides = [(x, x[key]) for x in samples for key in ("best", "worst") if isinstance(x.get(key), dict)]
    sides = sides or [(x, x) for x in samples]
    scored = [side for side in sides if _score(side[1]) is not None]
    if len(scored) < 2:
        return []
    best, *_, worst = sorted(scored, key=lambda side: -(_score(side[1]) or 0))
    labels = ("tied", "tied") if _score(best[1]) == _score(worst[1]) else ("best", "worst")
    return [LabelledCompletion(label, *side) for label, side in zip(labels, (best, worst), strict=True)]


def _score(figures: Record) -> float | None:
    return _number(figures.get("score", figures.get("reward")))


def _number(value: Any) -> float | None:
    """None for all else, such as what a damaged line holds."""
    return value if isinstance(value, int | float) else None
