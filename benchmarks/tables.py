"""The benchmark's results, in Markdown. The first step is a warm-up, and is left out."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from workload import WORKS


def ratios(folder: Path, works: Sequence[str], engines: Sequence[str]) -> str:
    rows = []
    for name in works:
        peer = _read(folder / f"peer-{WORKS[name]}.json")
        for result in filter(None, [peer if WORKS[name] == name else None, *_results(folder, name, engines)]):
            seconds, peak = mean(result["seconds"][1:]), result["peak_gib"]
            figures = (f"{seconds:.3g}", f"{mean(result['tokens'][1:]):.0f}", f"{peak:.1f}")
            speed = f"{mean(peer['seconds'][1:]) / seconds:.2f}x" if peer else ""
            memory = f"{peak / peer['peak_gib']:.0%}" if peer else ""
            compiling = f"{result['compiling']:.0f}" if result.get("compiling") else ""
            rows.append((name, result["version"], *figures, speed, memory, compiling))
    return _table(("Work", "Trainer", "Step, s", "Tokens a step", "Peak GiB", "Speed", "Memory", "Compiling, s"), rows)


def phases(folder: Path, works: Sequence[str], engines: Sequence[str]) -> str:
    limits, rows = {engine: _read(folder / f"{engine}-limits.json") for engine in engines}, []
    for name in works:
        for engine, result in zip(engines, _results(folder, name, engines), strict=True):
            steps = result["phases"][1:]
            for phase in steps[0]:
                total = sum((Counter(step[phase]) for step in steps), Counter())
                shares = [
                    f"{total[x] / total['seconds'] / best:.0%}" * (x in total) for x, best in limits[engine].items()
                ]
                rates = f"{total['seconds'] / len(steps):.3g}", f"{total['tokens'] / total['seconds']:.0f}"
                rows.append((name, engine, phase, *rates, *shares))
    notes = [
        f"The limits in {engine}: {best['operations'] / 1e9:,.0f} GFLOP/s and {best['bytes'] / 1e9:,.0f} GB/s."
        for engine, best in limits.items()
    ]
    columns = ("Work", "Engine", "Phase", "Seconds", "Tokens/s", "Of the matmul limit", "Of the bandwidth")
    return "\n".join([_table(columns, rows), "", *notes])


def agreement(folder: Path, name: str) -> str:
    """Both engines ran one config from one seed."""

    def rows(log: str) -> list[tuple[dict[str, Any], ...]]:
        texts = [(folder / f"{engine}-{name}" / log).read_text() for engine in ("jax", "torch")]
        return list(zip(*(map(json.loads, text.splitlines()) for text in texts), strict=True))

    same = [ours["completion"] == theirs["completion"] for ours, theirs in rows("samples.jsonl")]
    gap, metric = max(
        (abs(ours[key] - theirs[key]), key)
        for ours, theirs in rows("metrics.jsonl")
        for key in ours
        if "second" not in key
    )
    completions = f"{sum(same)} of {len(same)} logged completions are the same"
    return f"{name} on the two engines: {completions}, and metrics differ by at most {gap:.1e} ({metric})."


def _results(folder: Path, name: str, engines: Sequence[str]) -> list[Any]:
    return [_read(folder / f"{engine}-{name}.json") for engine in engines]


def _read(path: Path) -> Any:
    return json.loads(path.read_text()) if path.exists() else None


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))
