"""What a rollout of short completions costs under a far higher length limit, and with ten times the prompts."""

import argparse
import sys

from runner import Result, parse_arguments, positive, running
from tables import table
from workload import HIGH_LIMIT, LOW_LIMIT, MORE_PROMPTS, Workload

SIDES = ("jax", "torch", "old-jax", "old-torch")


def row(result: Result) -> tuple[str, ...]:
    low, high, many = (result["cases"][name] for name in ("low", "high", "many"))
    ratio = many["seconds"] / low["seconds"]
    return (
        result["version"],
        *(f"{case['seconds']:.2f} s, {case['tokens']} tokens" for case in (low, high)),
        f"{high['seconds'] / low['seconds']:.2f}x",
        f"{many['seconds']:.2f} s, {many['tokens']} tokens",
        f"{ratio:.2f}x ({ratio * low['tokens'] / many['tokens']:.2f}x per token)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=positive, default=8, help="in the smaller rollout (default: 8)")
    arguments = parse_arguments(parser, SIDES, shapes=())  # a random model does not end a sentence
    work = Workload("decoding", steps=1, prompts=MORE_PROMPTS * arguments.prompts, device=arguments.device)
    with running(arguments.data, work, arguments.python, arguments.old) as runner:
        results = [runner.run(side, "scaling_side.py") for side in arguments.sides]
    columns = ("Side", f"Limit {LOW_LIMIT}", f"Limit {HIGH_LIMIT}", "Time", f"{MORE_PROMPTS}x the prompts", "Time")
    print(table(columns, [row(result) for result in results if result]))
    if runner.failed:
        sys.exit(f"These failed: {', '.join(runner.failed)}.")


if __name__ == "__main__":
    main()
