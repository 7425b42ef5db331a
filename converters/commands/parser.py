"""The converter's arguments. Each command names its function, which is imported only when it runs."""

import argparse
import re
from typing import Any

UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}
SOURCE = "a run folder, a checkpoint, a Hugging Face model or hub id, a PEFT adapter, or what to-orbax wrote"
OUTPUT = "a folder that does not exist yet, or is empty"


def add_commands(parser: argparse.ArgumentParser) -> Any:
    """Returns them, for more to be added."""
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=f"converters.commands.{function}")
        return command

    to_hf = add("to-hf", "convert:to_hf", "Write the policy as files that transformers or PEFT loads.")
    to_orbax = add("to-orbax", "convert:to_orbax", "Write a model's weights as an Orbax checkpoint.")
    to_classifier = add("to-classifier", "convert:to_classifier", "Write a reward model as a sequence classifier.")
    for command in (to_hf, to_orbax):
        command.add_argument("--merge", action="store_true", help="add a LoRA adapter into its base")
    for command in (to_hf, to_orbax, to_classifier):
        command.add_argument("source", help=SOURCE)
        command.add_argument("output", help=OUTPUT)
        command.add_argument("--base", help="where the base model is now, if it has moved")
        command.add_argument(
            "--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored, and float32 for a merge"
        )
    for command in (to_hf, to_classifier):
        command.add_argument("--shard-size", type=byte_count, default="2GB", help="of a model's files (default: 2GB)")

    command = add("to-engine", "convert:to_engine", "Write a run or a checkpoint for the other engine to resume.")
    command.add_argument("backend", choices=["jax", "torch"])
    command.add_argument("source", help="a run folder or a checkpoint")
    command.add_argument("output", help=OUTPUT)

    command = add("inspect", "compare:inspect", "Say what a folder holds.")
    command.add_argument("source", help=SOURCE)
    command.add_argument("--tensors", action="store_true", help="list every tensor")

    command = add("diff", "compare:diff", "Print the largest difference in each tensor. Exit status 1 if any differs.")
    command.add_argument("first", help=SOURCE)
    command.add_argument("second")
    command.add_argument("--tolerance", type=float, default=0, help="the absolute difference that counts as none")
    return commands


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Z]*)", text.upper())
    if not match or match[2] not in UNITS or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 500MB or 2GiB")
    return int(float(match[1]) * UNITS[match[2]])
