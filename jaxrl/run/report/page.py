"""report.html: one file with no script and no link, for one run or for several laid over each other."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from jaxrl.errors import InputError
from jaxrl.formats.files import write_text
from jaxrl.run.health.episodes import END_REASON
from jaxrl.run.report import charts
from jaxrl.run.report.charts import Chart, Series, chart
from jaxrl.run.report.run import Run

CURVES = {
    "win_rate": "Win rate against the reference",
    "teacher_kl": "KL to the teacher, per token",
    "kl": "KL from the reference",
    "loss": "Loss",
    "policy_loss": "Policy loss",
    "value_loss": "Value loss",
    "accuracy": "Accuracy",
    "entropy": "Entropy per token",
    "length": "Completion length",
    "eos_rate": "EOS rate",
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_errors": "Tool errors per episode",
    "tied_groups": "Share of tied groups",
    "sampled_prompts": "Prompts sampled to fill a batch",
    "grad_norm": "Gradient norm",
    "staleness": "Staleness in steps",
    "importance_weight": "Mean importance weight",
    "importance_truncated": "Share of truncated importance weights",
}
SERVER_CURVES = {"sampler_gap": "Gap between the sampler and the trainer"}  # without a server it is only rounding
MOST_RUNS = 8  # there are that many colours
LOADER = jinja2.PackageLoader(__name__, ".")
TEMPLATES = jinja2.Environment(loader=LOADER, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_report(folders: Sequence[Path], output: Path) -> None:
    if len(folders) > MOST_RUNS:
        raise InputError(f"A report tells at most {MOST_RUNS} runs apart, and these are {len(folders)}.")
    names = [folder.resolve().name for folder in folders]
    runs = [Run(path, name if names.count(name) == 1 else str(path)) for path, name in zip(folders, names, strict=True)]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    differing = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
    page, drawn = TEMPLATES.get_template("page.html"), list(filter(None, _charts(runs)))
    write_text(output, page.render(runs=runs, charts=drawn, differing=differing, plot=charts))


def _charts(runs: Sequence[Run]) -> Iterator[Chart | None]:
    def both(x: str, y: str, style: str = "line") -> list[Series]:
        held_x = x if x == "step" else f"eval/{x}"
        training = [Series(n, run.points(x, y), style) for n, run in enumerate(runs)]
        return training + [Series(n, run.points(held_x, f"eval/{y}"), "held-out") for n, run in enumerate(runs)]

    for name, title in _titles(runs).items():
        yield chart(title, "step", both("step", name))
        if name == "kl":
            yield chart("Reward against KL", "KL", both("kl", "reward", "dots"))


def _titles(runs: Sequence[Run]) -> dict[str, str]:
    """The title of each metric that gets a chart. The rewards come first, and what they logged last."""
    names = dict.fromkeys(name for run in runs for row in run.rows for name in row)
    parts = {name: f"Reward: {name.removeprefix('rewards/')}" for name in names if name.startswith("rewards/")}
    sizes = [run.config.eval.pass_sizes for run in runs]
    passes = {f"pass@{k}": f"pass@{k}" for k in sorted({k for ks in sizes for k in ks[:1] + ks[-1:]})}
    logged = {name: name.removeprefix("logged/") for name in names if name.startswith("logged/")}
    seen = (name for run in runs for row in run.rows for name in row if name.startswith(END_REASON) and row[name])
    endings = {name: f"Share of episodes that end with {name.removeprefix(END_REASON)}" for name in sorted(set(seen))}
    curves = CURVES | (SERVER_CURVES if any(run.config.rollout.server for run in runs) else {})
    parts = parts if len(parts) > 1 or "reward" not in names else {}  # a single one would only repeat the sum
    return {"reward": "Reward"} | parts | passes | curves | endings | logged
