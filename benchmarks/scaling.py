"""What a rollout of short completions costs under a far higher length limit, and with ten times the prompts."""

import argparse

from runner import Result, parse_arguments, positive, running
from tables import table
from workload import HIGH_LIMIT, JAXRL_SIDES, LOW_LIMIT, MORE_PROMPTS, Workload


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
    parser.add_argument(
        "--repeats", type=positive, default=Workload.repeats, help="under each limit; the fastest counts"
    )
    arguments = parse_arguments(parser, JAXRL_SIDES, shapes=())  # a random model does not end a sentence
    sizes = {"prompts_per_step": MORE_PROMPTS * arguments.prompts, "new_tokens": LOW_LIMIT}
    with running(arguments, Workload(1, arguments.device, repeats=arguments.repeats, **sizes)) as runner:
        for side in arguments.sides:
            runner.run_jaxrl(side, "scaling", "scaling_side.py")
        columns = ("Side", f"Limit {LOW_LIMIT}", f"Limit {HIGH_LIMIT}", "Time", f"{MORE_PROMPTS}x the prompts", "Time")
        print(table(columns, [row(result) for side in JAXRL_SIDES if (result := runner.result(side, "scaling"))]))


if __name__ == "__main__":
    main()
