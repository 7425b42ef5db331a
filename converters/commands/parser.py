"""The converter's arguments."""

import argparse
import re

from pydantic import ByteSize, TypeAdapter

from converters.commands import compare, convert
from converters.commands.dispatch import add_command, add_job_command, read_job
from jaxrl.config.loading import config_to_yaml
from jaxrl.engine.hardware import read_devices

SUMMARY = "Move weights between the engines and Hugging Face files."
SOURCE = "a run folder, a checkpoint, a Hugging Face model or hub id, a PEFT adapter, or what to-orbax wrote"
DTYPES = ("float32", "bfloat16", "float16")
OUTPUT = "a folder that does not exist yet, or is empty"


def add_converter(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.description = SUMMARY
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    to_hf = add_command(commands, convert.to_hf)
    to_orbax = add_command(commands, convert.to_orbax)
    to_classifier = add_command(commands, convert.to_classifier)
    for command in (to_hf, to_orbax):
        command.add_argument("--merge", action="store_true", help="add a LoRA adapter into its base")
    for command in (to_hf, to_orbax, to_classifier):
        command.add_argument("source", help=SOURCE)
        command.add_argument("output", help=OUTPUT)
        command.add_argument("--base", help="where the base model is now, if it has moved")
        command.add_argument("--dtype", choices=DTYPES, help="default: as stored, and float32 for a merge")
    for command in (to_hf, to_classifier):
        command.add_argument("--shard-size", type=byte_count, default="2GB", help="of a model's files (default: 2GB)")

    command = add_command(commands, convert.to_engine)
    command.add_argument("backend", choices=["jax", "torch"])
    command.add_argument("source", help="a run folder or a checkpoint")
    command.add_argument("output", help=OUTPUT)

    command = add_command(commands, compare.inspect)
    command.add_argument("source", help=SOURCE)
    command.add_argument("--tensors", action="store_true", help="list every tensor")

    command = add_command(commands, compare.diff)
    command.add_argument("first", help=SOURCE)
    command.add_argument("second")
    command.add_argument("--tolerance", type=float, default=0, help="the absolute difference that counts as none")

    command = add_job_command(commands, recipe)
    command.add_argument("--devices", help="such as 8xa100-80gb, for the batch size (default: the visible ones)")
    return parser


def recipe(job: list[str], devices: str | None) -> None:
    """Print another tool's job as a native YAML file."""
    config = read_job(job, read_devices(devices).number if devices else None)
    print(config_to_yaml(config, leave_defaults=True), end="")


def byte_count(text: str) -> int:
    # pydantic ignores what follows a comma, and would read 1,5GB as one byte.
    if not re.fullmatch(r"[\d.]*[1-9][\d.]* ?([KMG]i?B|B)?", text, re.IGNORECASE) or text.count(".") > 1:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 500MB or 2GiB")
    return int(TypeAdapter(ByteSize).validate_python(text))
