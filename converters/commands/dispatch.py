"""Parses a command line, runs its command, and turns errors into exit statuses. `jaxrl` itself builds on this too."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeAlias

from converters.command_line import read_command_line
from jaxrl.config import Config
from jaxrl.config.loading import recipe_names
from jaxrl.engine.machine import exit_now
from jaxrl.errors import BAD_INPUT, InputError

INTERRUPTED, CLOSED_PIPE = 130, 141  # exit statuses
JOB_COMMANDS = ("train", "check", "plan", "convert recipe")

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def dispatch(registrations: Iterable[Callable[[Commands], None]], words: Sequence[str]) -> int:
    """Runs the command that `words` name, among those that `registrations` add, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for register in registrations:
        register(commands)
    arguments = vars(parser.parse_args(_with_job_marked(list(words))))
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
    """Adds one of `JOB_COMMANDS`, whose function takes `job`, the words for `read_job`."""
    command = add_command(commands, function)
    command.add_argument(
        "job",
        nargs="+",
        metavar="JOB",
        help=f"a YAML file or a shipped recipe ({', '.join(recipe_names())}); or LLaMA-Factory's flags or YAML; "
        "or an algorithm's name and TRL's flags. Then any settings to change, as key.sub=value",
    )
    return command


def read_job(words: Sequence[str], devices: int | None = None) -> Config:
    """Returns the config that a command's words give, and prints what became of another tool's flags."""
    config, explanation = read_command_line(words, devices)
    if explanation and os.environ.get("RANK", "0") == "0":
        print(explanation, end="\n\n", file=sys.stderr)
    return config


def _with_job_marked(words: list[str]) -> list[str]:
    """Puts a job's words after a `--` and our flags before it, so that argparse leaves another tool's flags alone."""
    start = 1 + (words[:1] == ["convert"])
    if " ".join(words[:start]) not in JOB_COMMANDS or {"-h", "--help"} & set(words):
        return words
    ours, job = words[:start], []
    remaining = iter(words[start:])
    for word in remaining:
        if word.partition("=")[0] == "--devices":
            ours += [word, *islice(remaining, int("=" not in word))]
        else:
            job.append(word)
    return [*ours, "--", *job]
