"""The benchmarks' results, in Markdown. A figure is the median of the rounds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, median
from typing import Any, NamedTuple

from runner import Result
from workload import ENGINES, OLD, PEERS


class Comparison(NamedTuple):
    """The results of one work, from one run."""

    rounds: list[dict[str, Result]]  # by side
    limits: dict[str, dict[str, float]]  # by engine, what limits.py measured. The device's is the best of them

    def of(self, side: str) -> list[Result]:
        return [results[side] for results in self.rounds if side in results]

    def pairs(self, side: str, other: str) -> list[tuple[Result, Result]]:
        return [(results[side], results[other]) for results in self.rounds if {side, other} <= results.keys()]


def average(result: Result, key: str) -> float:
    return mean(step.get(key, 0) for step in _measured(result["steps"]))


def speed(result: Result, other: Result) -> float:
    """How many times as fast as `other` a side is: by the clock or for each real token, whichever is less."""
    by_clock = average(other, "seconds") / average(result, "seconds")
    return by_clock * min(average(result, "tokens") / average(other, "tokens"), 1)


def with_range(values: Iterable[float], form: str = "{:.2f}", unit: str = "x") -> str:
    if not (values := list(values)):
        return ""
    middle, least, most = map(form.format, (median(values), min(values), max(values)))
    return f"{middle}{unit}" + f" ({least} to {most})" * (len(values) > 1)


def ratios(comparisons: Mapping[str, Comparison]) -> str:
    rows = []
    for name, saved in comparisons.items():
        sides = dict.fromkeys(side for results in saved.rounds for side in results)
        peer = next((side for side in sides if side in PEERS and side != "tunix"), "")
        for side in sides:
            results, others = saved.of(side), ("",) * 3 if side in PEERS else (peer, "tunix", OLD + side)
            seconds, rollout, tokens = (
                median(average(result, key) for result in results) for key in ("seconds", "seconds/rollout", "tokens")
            )
            memory = (ours["peak_gib"] / theirs["peak_gib"] for ours, theirs in saved.pairs(side, others[0]))
            rows.append(
                (
                    *(name, results[0]["version"], f"{seconds:.3g}", f"{rollout:.3g}" * bool(rollout), f"{tokens:.0f}"),
                    *(with_range(speed(*pair) for pair in saved.pairs(side, other)) for other in others),
                    f"{median(result['peak_gib'] for result in results):.1f}",
                    with_range(memory, "{:.0%}", ""),
                    f"{results[0]['compiling']:.0f}" if results[0].get("compiling") else "",
                )
            )
    speeds = ("Against the peer", "Against Tunix", "Against the old")
    return table(
        ("Work", "Side", "Step, s", "Rollout, s", "Tokens", *speeds, "Peak GiB", "Memory", "Compiling, s"), rows
    )


def work_of(result: Result, phase: str) -> Counter[str]:
    """A phase's seconds, tokens, operations and bytes in a step."""
    steps = _measured(result["phases"])
    total = sum((Counter(step[phase]) for step in steps), Counter())
    each = Counter({key: value / len(steps) for key, value in total.items()})
    return each + Counter(seconds=average(result, "seconds/rollout")) if phase == "rollout" else each


def phases(comparisons: Mapping[str, Comparison]) -> str:
    rows = []
    for name, saved in comparisons.items():
        rates = {key: max(x[key] for x in saved.limits.values()) for key in ("operations", "bytes") if saved.limits}
        for engine in saved.limits:
            for phase in saved.of(engine)[0]["phases"][-1] if saved.of(engine) else ():
                works = [work_of(result, phase) for result in saved.of(engine)]
                shares = (
                    f"{median(x[key] / x['seconds'] for x in works) / best:.0%} of {best / 1e9:,.0f}"
                    * (key in works[0])
                    for key, best in rates.items()
                )
                rows.append((name, engine, phase, f"{median(x['seconds'] for x in works):.3g}", *shares))
    return table(("Work", "Engine", "Phase", "Seconds", "Of a matmul's GFLOP/s", "Of the memory's GB/s"), rows)


def agreement(comparisons: Mapping[str, Comparison]) -> str:
    """Compares the two engines, which ran each config from one seed."""
    lines = []
    for name, saved in comparisons.items():
        pairs = saved.pairs(*ENGINES)
        same = [a == b for jax, torch in pairs for a, b in zip(jax["completions"], torch["completions"], strict=True)]
        if same:
            lines.append(f"{name} on the two engines: {sum(same)} of {len(same)} logged completions are the same.")
    return "\n".join(lines)


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    used = [n for n in range(len(columns)) if not rows or any(row[n] for row in rows)]
    return "\n".join(f"| {' | '.join(row[n] for n in used)} |" for row in (columns, ["---"] * len(columns), *rows))


def _measured(steps: list[Any]) -> list[Any]:
    """The first of several steps is a warm-up."""
    return steps[1:] or steps
