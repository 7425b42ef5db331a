"""RLHF from end to end, judged by a gold scorer that no training sees.

A sentiment classifier labels pairs of reviews. A reward model learns from those, and PPO and XPO learn from it alone.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from experiments import change, command, evaluations, figure, parse_arguments, read_rows, rows_of, subplots, write_rows

import jaxrl
from jaxrl.formats.files import Record
from jaxrl.run.figures import mean_and_error

GOLD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RAW_TEXT = ("data.chat_template=none", "train.batch_size=128")
LABELLED_PROMPTS, SAMPLES = 320, 4  # for the reward model's training, and the completions of each


def gold_scores(rows: Path, shared: list[str]) -> list[Record]:
    """The rows of a file, each with the probability that its review is positive as its `score`."""
    scored = rows.with_name(f"{rows.stem}-gold.jsonl")
    command("score", GOLD, rows, "rewards.0.label=POSITIVE", *RAW_TEXT, *shared, output=scored)
    return read_rows(scored)


def pairs_of(scored: list[Record]) -> Iterator[Record]:
    """Pairs each prompt's positive completions with its negative ones. Two of one kind are no preference."""
    for prompt, group in groupby(scored, lambda row: row["prompt"]):
        texts = {row["completion"]: row["score"] for row in group if row["completion"].strip()}
        positive, negative = ([x for x in texts if (texts[x] > 0.5) == side] for side in (True, False))
        yield from ({"prompt": prompt, "chosen": a, "rejected": b} for a, b in zip(positive, negative, strict=False))


def label_pairs(folder: Path, shared: list[str]) -> list[str]:
    """Samples from the untrained policy, and returns the settings that name the files of pairs."""
    recipe, settings = jaxrl.load_config("reviews-ppo"), []
    prompts = {"train": rows_of(recipe.data.train)[:LABELLED_PROMPTS], "eval": rows_of(recipe.data.eval)}
    for key, name in {"train": "pairs", "eval": "held-out-pairs"}.items():
        asked = write_rows(folder / f"{key}-prompts.jsonl", (row for row in prompts[key] for _ in range(SAMPLES)))
        sampled = folder / f"{key}-completions.jsonl"
        sampling = f"rollout.max_new_tokens={recipe.rollout.max_new_tokens}", "train.seed=1"  # not the evaluations'
        command("generate", recipe.model.path, asked, *sampling, *RAW_TEXT, *shared, output=sampled)
        pairs = write_rows(folder / f"{name}.jsonl", pairs_of(gold_scores(sampled, shared)))
        print(f"{pairs} has {len(read_rows(pairs))} pairs.")
        settings.append(f"data.{key}={pairs}")
    return settings


def judged(run: Path, shared: list[str]) -> list[list[Record]]:
    """A run's evaluations, with the gold score of each held-out completion."""
    logged = evaluations(run / "eval_samples.jsonl")
    texts = ({key: record[key] for key in ("prompt", "completion")} for records in logged for record in records)
    scored = iter(gold_scores(write_rows(run.with_name(f"{run.name}-completions.jsonl"), texts), shared))
    return [[record | {"gold": next(scored)["score"]} for record in records] for records in logged]


def plot(curves: dict[str, list[list[Record]]], path: Path) -> None:
    kl = "KL from the reference, nats per completion"
    figure, row = subplots((kl, "proxy: the reward model's score"), (kl, "gold: the classifier's P(positive)"))
    for axes, field in zip(row, ("reward", "gold"), strict=True):
        for (name, points), marker in zip(curves.items(), "os", strict=True):
            x, x_error = zip(*(mean_and_error(records, "kl") for records in points), strict=True)
            y, y_error = zip(*(mean_and_error(records, field) for records in points), strict=True)
            axes.errorbar(
                x, y, y_error, x_error, marker=marker, markersize=4, linewidth=1.2, elinewidth=0.6, label=name
            )
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main() -> None:
    folder, shared = parse_arguments(__doc__, "runs/reviews")
    runs = {stage: folder.with_name(f"{folder.name}-{stage}") for stage in ("reward", "ppo", "xpo")}
    command("train", "reviews-reward", *label_pairs(folder, shared), *shared, f"output_dir={runs['reward']}")
    curves, reward = {}, f"rewards.0.model={runs['reward'] / 'final'}"
    for stage in ("ppo", "xpo"):
        command("train", f"reviews-{stage}", reward, *shared, f"output_dir={runs[stage]}")
        curves[stage.upper()] = judged(runs[stage], shared)
    plot(curves, folder / "chain.png")

    accuracy = figure(evaluations(runs["reward"] / "eval_samples.jsonl")[-1], "accuracy")
    print(f"\nThe reward model's held-out accuracy is {accuracy}.")
    for name, (before, *_, after) in curves.items():
        print(f"{name}, at a KL of {figure(after, 'kl')}:")
        print(f"  gold  {change(before, after, 'gold')}\n  proxy {change(before, after, 'reward')}")
    print(f"The plot is {folder / 'chain.png'}.")


if __name__ == "__main__":
    main()
