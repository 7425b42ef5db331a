"""Runs a command, and turns its outcome into an exit status. `jaxrl` and `python -m converters` share it."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeAlias

from converters.command_line import read_command_line
from jaxrl.config import Config
from jaxrl.config.loading import recipe_names
from jaxrl.engine.launchers import read_launchers
from jaxrl.engine.machine import exit_now
from jaxrl.errors import BAD_INPUT, InputError, log

INTERRUPTED, CLOSED_PIPE = 130, 141  # exit statuses

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def dispatch(parser: argparse.ArgumentParser, words: Sequence[str] | None = None) -> int:
    """Runs the command that `words` name, and returns its exit status."""
    # argparse would take another tool's value such as `-hot` for -h.
    words = ["--help" if word == "-h" else word for word in (sys.argv[1:] if words is None else words)]
    known, others = parser.parse_known_args(words)
    arguments = vars(known)
    if "job" in arguments:
        arguments["job"] = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    # Without torch, transformers announces that it cannot load models. A JAX run uses only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.pop("function")(**arguments) or 0
    except InputError as error:
        log.error(str(error))
        if error.leaves_threads:
            exit_now(BAD_INPUT)
        return BAD_INPUT
    except BrokenPipeError:  # as after `| head`
        exit_now(CLOSED_PIPE)
    except KeyboardInterrupt:
        log.info("Interrupted.")
        return INTERRUPTED


def add_command(commands: Commands, function: Callable[..., int | None]) -> argparse.ArgumentParser:
    """Adds a command with the name of `function`, and the first line of its docstring as help.

    The function takes the command's arguments by name, and may return an exit status.
    """
    summary = (function.__doc__ or "").partition("\n")[0]
    name = function.__name__.replace("_", "-")
    command = commands.add_parser(name, help=summary, description=summary, add_help=False)
    command.add_argument("--help", action="help", help="show this help message and exit")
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
    if explanation and not any(launch.rank for launch in read_launchers()[:1]):
        log.info(f"{explanation}\n")
    return config
