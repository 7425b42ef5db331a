"""Runs each work in its peers and in jaxrl's engines, in alternating rounds, and prints their ratios."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from runner import HERE, RANDOM_SHAPES, NoInputs, parse_arguments, positive, running
from tables import Comparison, agreement, phases, ratios
from workload import ENGINES, JAXRL_SIDES, PEERS, SAMPLERS, WORKS, Workload

SIZES = ("steps", "prompts", "new_tokens", "trl_micro_batch")  # of a Workload, which the options may change


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3, help="with 0, it prints the saved results (default: 3)")
    parser.add_argument("--results", type=Path, default=HERE.parent / "runs" / "benchmarks", help="where to save them")
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, help="in place of the work's own")
    parser.add_argument("--trl-sampler", choices=SAMPLERS, help="in place of the work's own")
    parser.add_argument("--tunix-packing", type=int, help="the tokens in its micro-batches, or 0 for no packing")
    parser.add_argument("--ends-early", action="store_true", help="have a mid-sized random model write mixed lengths")
    arguments = parse_arguments(parser, (*PEERS, *JAXRL_SIDES))
    if arguments.ends_early and not arguments.data.startswith("mid-"):
        parser.error("--ends-early is for the mid-sized random models")
    for name in arguments.works:
        work = workload_of(name, arguments)
        if work.rows_per_step % work.trl_micro_batch and set(work.peers) & set(arguments.sides):
            parser.error(f"--trl-micro-batch must divide the {work.rows_per_step} rows of a step of {name}")
        if arguments.data in RANDOM_SHAPES and (work.has_images or work.has_tools):
            parser.error(f"{name} needs real weights. Name other --works")
    return arguments


def workload_of(name: str, arguments: argparse.Namespace) -> Workload:
    given = {key: getattr(arguments, key) for key in (*SIZES, "trl_sampler", "tunix_packing", "ends_early", "device")}
    work = replace(WORKS[name], **{key: value for key, value in given.items() if value is not None})
    if arguments.data in RANDOM_SHAPES:  # Tunix's side loads only a Llama
        return replace(work, peers=tuple(peer for peer in work.peers if peer != "tunix"))
    return work


def compare(name: str, arguments: argparse.Namespace, file: Path) -> list[str]:
    """Runs a work's rounds, each on another batch, and saves them as they come. Returns the sides that failed."""
    work = workload_of(name, arguments)
    sides = [side for side in (*work.peers, *JAXRL_SIDES) if side in arguments.sides]
    with running(arguments.data, work, arguments.python, arguments.old) as runner:
        limits = {side: runner.run(side, "limits.py") for side in sides if side in ENGINES}
        saved = Comparison([], {side: result["rates"] for side, result in limits.items() if result})
        for number in range(arguments.rounds):
            runner.choose_rows(number)
            saved.rounds.append({})
            for side in sides:
                if result := runner.run(side):
                    saved.rounds[-1][side] = result
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(json.dumps(saved))
            print(ratios({name: saved}), file=sys.stderr)
    return [f"{side} in {name}" for side in runner.failed]


def main() -> None:
    arguments, failed = parse(), list[str]()
    folder = arguments.results / f"{Path(arguments.data).name}-{arguments.device}{'-mixed' * arguments.ends_early}"
    files = {name: folder / f"{name}.json" for name in arguments.works}
    for name, file in files.items() if arguments.rounds > 0 else ():
        file.unlink(missing_ok=True)  # a ratio is never taken between two runs
        try:
            failed += compare(name, arguments, file)
        except NoInputs:
            failed.append(f"the inputs of {name}")
    saved = {name: Comparison(*json.loads(file.read_text())) for name, file in files.items() if file.exists()}
    print(ratios(saved), phases(saved), agreement(saved) if arguments.device == "cpu" else "", sep="\n\n")
    if failed:
        sys.exit(f"These failed: {', '.join(dict.fromkeys(failed))}.")


if __name__ == "__main__":
    main()
