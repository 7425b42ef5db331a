"""The benchmarks' results, in Markdown. The first of several steps is a warm-up, and is left out."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import Any

from runner import Result, Runner
from workload import ENGINES, JAXRL_SIDES, OLD, WORKS


def average(result: Result, key: str) -> float:
    return mean(step[key] for step in _measured(result["steps"]))


def speed(result: Result, other: Result | None, key: str = "seconds") -> str:
    """How many times as fast as `other` a side is: by the clock, and for each real token if their tokens differ."""
    if other is None or other is result:
        return ""
    ratio, tokens = average(other, key) / average(result, key), average(result, "tokens") / average(other, "tokens")
    return f"{ratio:.2f}x" + f" ({ratio * tokens:.2f}x per token)" * (tokens != 1)


def ratios(runner: Runner, works: Sequence[str]) -> str:
    rows = []
    for name in works:
        peer = runner.result("peer", WORKS[name])
        results = {"peer": peer if WORKS[name] == name else None} | {x: runner.result(x, name) for x in JAXRL_SIDES}
        for side, result in results.items():
            if result:
                peak = result["peak_gib"]
                figures = f"{average(result, 'seconds'):.3g}", f"{average(result, 'tokens'):.0f}", f"{peak:.1f}"
                speeds = speed(result, peer), speed(result, results.get(OLD + side))
                memory = f"{peak / peer['peak_gib']:.0%}" if peer else ""
                compiling = f"{result['compiling']:.0f}" if result.get("compiling") else ""
                rows.append((name, result["version"], *figures, *speeds, memory, compiling))
    figures = ("Step, s", "Tokens a step", "Peak GiB", "Against the peer", "Against the old", "Memory", "Compiling, s")
    return table(("Work", "Trainer", *figures), rows)


def phases(runner: Runner, works: Sequence[str]) -> str:
    limits, rows = {engine: x["rates"] for engine in ENGINES if (x := runner.result(engine, "limits"))}, []
    for name in works:
        for engine, rates in limits.items():
            if not (result := runner.result(engine, name)):
                continue
            steps = _measured(result["phases"])
            for phase in steps[0]:
                total = sum((Counter(step[phase]) for step in steps), Counter())
                seconds = average(result, "seconds/rollout") * len(steps) if phase == "rollout" else total["seconds"]
                shares = [f"{total[x] / seconds / best:.0%}" * (x in total) for x, best in rates.items()]
                figures = f"{seconds / len(steps):.3g}", f"{total['tokens'] / seconds:.0f}"
                rows.append((name, engine, phase, *figures, *shares))
    notes = [
        f"The limits in {engine}: {best['operations'] / 1e9:,.0f} GFLOP/s and {best['bytes'] / 1e9:,.0f} GB/s."
        for engine, best in limits.items()
    ]
    columns = ("Work", "Engine", "Phase", "Seconds", "Tokens/s", "Of the matmul limit", "Of the bandwidth")
    return "\n".join([table(columns, rows), "", *notes])


def agreement(runner: Runner, works: Sequence[str]) -> str:
    """Compares the two engines, which ran each config from one seed."""
    lines = []
    for name in works:
        jax, torch = (runner.result(engine, name) for engine in ENGINES)
        if jax and torch and name != "decoding":
            same = [ours == theirs for ours, theirs in zip(jax["completions"], torch["completions"], strict=True)]
            gap, metric = max(
                (abs(ours[key] - theirs[key]), key)
                for ours, theirs in zip(jax["steps"], torch["steps"], strict=True)
                for key in ours.keys() & theirs.keys()
                if "second" not in key and not key.startswith("rollout/")
            )
            completions = f"{sum(same)} of {len(same)} logged completions are the same"
            metrics = f"metrics differ by at most {gap:.1e} ({metric})"
            lines.append(f"{name} on the two engines: {completions}, and {metrics}.")
    return "\n".join(lines)


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def _measured(steps: list[Any]) -> list[Any]:
    return steps[1:] or steps
