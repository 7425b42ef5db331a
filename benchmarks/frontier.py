"""Held-out reward against KL for four algorithms on the `sentiment` recipe, beside the best curve that any policy has.

Every run gets the same number of sampled completions, beta and learning rate. Finished runs are reused.
"""

import json
from pathlib import Path

import numpy as np
from experiments import command, parse_arguments, read_rows, subplots
from numpy.typing import NDArray

import jaxrl

COMPLETIONS_PER_STEP = 32
EVAL_REPEATS = 8  # completions of each held-out prompt, at each evaluation
REFERENCE_SAMPLES = 128  # for each held-out prompt
FEWEST_EFFECTIVE = 10  # of those, for the best curve to be drawn
# Each algorithm's settings, and its completions for each prompt.
RUNS = {
    "PPO": ("{name: ppo, beta: 0.05, epochs: 1}", 1),
    "XPO": ("{name: xpo, beta: 0.05}", 2),
    "online DPO": ("{name: online_dpo, beta: 0.05}", 2),
    "GRPO": ("{name: grpo, beta: 0.05, group_size: 4}", 4),
}
Floats = NDArray[np.float64]


def reference_rewards(folder: Path, prompts: list[str], shared: list[str]) -> Floats:
    """[prompts, samples], from the untrained model."""
    recipe = jaxrl.load_config("sentiment")
    reward = recipe.rewards[0].model_dump()
    asked, sampled, scored = (folder / f"reference-{name}.jsonl" for name in ("prompts", "completions", "scores"))
    asked.write_text("".join(prompt * REFERENCE_SAMPLES for prompt in prompts))
    raw = ["data.chat_template=none", "train.batch_size=128", *shared]
    sampling = [f"rollout.max_new_tokens={recipe.rollout.max_new_tokens}", "train.seed=1"]
    command("generate", recipe.model.path, asked, *sampling, *raw, output=sampled)
    command("score", reward["model"], sampled, f"rewards.0.label={reward['label']}", *raw, output=scored)
    return np.array([row["score"] for row in read_rows(scored)]).reshape(len(prompts), -1)


def best_curve(rewards: Floats) -> tuple[Floats, Floats, Floats]:
    """KL, reward and the median effective sample size of reference * exp(reward / beta), as beta falls."""
    logits = (rewards - rewards.max(-1, keepdims=True)) / np.geomspace(20, 2e-5, 200)[:, None, None]
    log_weights = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    weights = np.exp(log_weights)
    kl = (weights * log_weights).sum(-1) + np.log(rewards.shape[-1])
    effective = np.median(1 / (weights**2).sum(-1), axis=-1)
    is_sound = effective >= FEWEST_EFFECTIVE
    return kl.mean(-1)[is_sound], (weights * rewards).sum(-1).mean(-1)[is_sound], effective[is_sound]


def points_of(run: Path, prompts: int) -> list[dict[str, float]]:
    """Each evaluation's KL and reward. Their errors are those of sampling, and not of the choice of prompts or seed."""
    records, points = read_rows(run / "eval_samples.jsonl"), []
    for step in sorted({record["step"] for record in records}):
        point = {"step": step}
        for name in ("kl", "reward"):
            values = np.array([record[name] for record in records if record["step"] == step]).reshape(prompts, -1)
            point |= {name: values.mean(), f"{name}_error": np.sqrt(values.var(-1, ddof=1).mean() / values.size)}
        points.append(point)
    return points


def plot(curves: dict[str, list[dict[str, float]]], kl: Floats, reward: Floats, path: Path) -> None:
    figure, (axes,) = subplots(("KL from the reference, nats per completion", "held-out P(positive)"))
    axes.plot(kl, reward, color="black", label="best possible (estimated)")
    for (name, points), marker in zip(curves.items(), "os^D", strict=True):
        x, y, x_error, y_error = (
            [point[key] for point in points] for key in ("kl", "reward", "kl_error", "reward_error")
        )
        axes.errorbar(x, y, y_error, x_error, marker=marker, markersize=4, linewidth=1.2, elinewidth=0.6, label=name)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main() -> None:
    folder, shared = parse_arguments(__doc__, "runs/frontier")
    prompts = Path((jaxrl.load_config("sentiment").data.eval or [])[0]).read_text().splitlines(keepends=True)
    (folder / "eval.jsonl").write_text("".join(prompt * EVAL_REPEATS for prompt in prompts))

    curves = {}
    for name, (algorithm, completions) in RUNS.items():
        run = folder / name.lower().replace(" ", "-")
        settings = [f"algorithm={algorithm}", f"train.batch_size={COMPLETIONS_PER_STEP // completions}", *shared]
        command("train", "sentiment", *settings, f"data.eval={folder / 'eval.jsonl'}", f"output_dir={run}")
        curves[name] = points_of(run, len(prompts))
    kl, reward, effective = best_curve(reference_rewards(folder, prompts, shared))
    plot(curves, kl, reward, folder / "frontier.png")

    for name, points in curves.items():
        print(name, json.dumps([{key: round(float(x), 3) for key, x in point.items()} for point in points]))
    for level in (0.25, 0.5, 1, kl[-1]):
        best, size = (np.interp(level, kl, values) for values in (reward, effective))
        print(f"best at KL {level:.2f}: {best:.3f}, from {size:.0f} effective samples of {REFERENCE_SAMPLES}")


if __name__ == "__main__":
    main()
