"""The converter's command line: its arguments, and its exit statuses. `jaxrl` builds its own with the same parts."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

from pydantic import ByteSize, Field, TypeAdapter

from converters.command_line import read_command_line
from converters.commands import compare, convert
from jaxrl.config import Config
from jaxrl.config.loading import config_to_yaml, recipe_names
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.machine import exit_now
from jaxrl.errors import BAD_INPUT, InputError

INTERRUPTED, CLOSED_PIPE = 130, 141  # exit statuses
SUMMARY = "Move weights between the engines and Hugging Face files."
SOURCE = "a run folder, a checkpoint, a Hugging Face model or hub id, a PEFT adapter, or what to-orbax wrote"
DTYPES = ("float32", "bfloat16", "float16")
OUTPUT = "a folder that does not exist yet, or is empty"

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def dispatch(parser: argparse.ArgumentParser, words: Sequence[str] | None = None) -> int:
    """Runs the command that `words` name, and returns its exit status."""
    known, others = parser.parse_known_args(words)
    arguments = vars(known)
    if "job" in arguments:
        arguments["job"] = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    # Without torch, transformers announces that it cannot load models. A JAX run uses only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":  # a terminal may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.pop("function")(**arguments) or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        if error.leaves_threads:
            exit_now(BAD_INPUT)
        return BAD_INPUT
    except BrokenPipeError:  # as after `| head`
        exit_now(CLOSED_PIPE)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def add_command(commands: Commands, function: Callable[..., int | None]) -> argparse.ArgumentParser:
    """Adds a command with the name of `function`, and the first line of its docstring as help.

    The function takes the command's arguments by name, and may return an exit status.
    """
    summary = (function.__doc__ or "").partition("\n")[0]
    command = commands.add_parser(function.__name__.replace("_", "-"), help=summary, description=summary)
    command.set_defaults(function=function)
    return command


def add_job_command(commands: Commands, function: Callable[..., int | None]) -> argparse.ArgumentParser:
    """Adds a command whose function takes `job`, for `read_job`: all the words that are not the command's flags."""
    command = add_command(commands, function)
    command.set_defaults(job=[])
    command.allow_abbrev = False  # or another tool's flag could pass for one of ours
    command.usage = "%(prog)s [options] JOB [key.sub=value ...]"
    command.epilog = (
        f"JOB is a YAML file or a shipped recipe ({', '.join(recipe_names())}); or LLaMA-Factory's flags or YAML; "
        "or an algorithm's name and TRL's flags. Any settings to change follow it."
    )
    return command


def read_job(words: Sequence[str], devices: int | None = None) -> Config:
    """Returns the config that a command's words give, and prints what became of another tool's flags."""
    config, explanation = read_command_line(words, devices)
    if explanation and os.environ.get("RANK", "0") == "0":
        print(explanation, end="\n\n", file=sys.stderr)
    return config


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
    return int(TypeAdapter(Annotated[ByteSize, Field(gt=0)]).validate_python(text))
