"""One side of scaling.py. A completion ends with its first sentence or line, so the length limit cuts none."""

import sys
import time
from typing import Any

import checkout
import workload
from jaxrl_side import write_job
from tokenizers import Tokenizer
from workload import HIGH_LIMIT, LOW_LIMIT, MORE_PROMPTS

import jaxrl

REPEATS = 3  # under each limit, of which the fastest counts


def main() -> None:
    side, folder, work = workload.side_arguments()
    file = write_job(side, folder, work)
    configs = [jaxrl.load_config(file, {"rollout.max_new_tokens": limit}) for limit in (LOW_LIMIT, HIGH_LIMIT)]
    clock = checkout.start_clock(configs[0])
    low, high = map(checkout.load_job, configs)
    tokenizer = Tokenizer.from_file(str(folder / "reward" / "tokenizer.json"))
    stop_ids = [tokenizer.encode(text).ids[-1] for text in (".", "\n", "<|im_end|>")]
    many = [example.ids for example in low.examples(1)]
    few, cases = many[: len(many) // MORE_PROMPTS], dict[str, dict[str, float]]()

    def measure(name: str, job: Any, prompts: list[Any]) -> list[list[int]]:
        started = time.perf_counter()
        completions = checkout.sample(job, prompts, 1, stop_ids)
        seconds = time.perf_counter() - started
        if name not in cases or seconds < cases[name]["seconds"]:
            cases[name] = {"seconds": seconds, "tokens": sum(map(len, completions))}
        return completions

    for _ in range(REPEATS):  # in turns, so that a busy moment slows both
        if measure("low", low, few) != measure("high", high, few):
            sys.exit("The completions differ between the limits, so their times cannot be compared.")
    measure("many", low, many)
    workload.report(side, folder, checkout.describe(configs[0]), cases=cases, compiling=clock.compiling)


if __name__ == "__main__":
    main()
