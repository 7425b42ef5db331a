"""The `jaxrl` command."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence

from converters.commands.parser import add_commands
from converters.errors import InputError
from jaxrl.api import load_config, train
from jaxrl.config_file import recipe_names

BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    function = pkgutil.resolve_name(arguments.pop("function"))
    # Without torch, transformers announces that it cannot load models. A JAX run uses only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        return function(**arguments) or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        advice = " The same command resumes from the newest checkpoint." if function is _train else ""
        print(f"Interrupted.{advice}", file=sys.stderr)
        return INTERRUPTED


def _train(config: str, overrides: list[str]) -> None:
    train(load_config(config, overrides))


def _parser() -> argparse.ArgumentParser:
    """Each command names its function, which takes the command's arguments by name and may return an exit status."""
    parser = argparse.ArgumentParser(prog="jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "Train a model. The same command run again resumes from the newest checkpoint."
    command = commands.add_parser("train", help=summary, description=summary)
    command.set_defaults(function="jaxrl.cli:_train")
    command.add_argument("config", help=f"a YAML file, or a shipped recipe: {', '.join(recipe_names())}")
    command.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="settings to change")

    summary = "List versions and devices, and test the accelerator against the CPU. It downloads nothing."
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(function="jaxrl.doctor.report:doctor")
    command.add_argument("--backend", choices=["jax", "torch"], help="test one engine (default: both)")
    command.add_argument("--device", choices=["auto", "cpu", "gpu", "tpu", "npu"], default="auto")

    summary = "Move weights between the engines and Hugging Face files."
    add_commands(commands.add_parser("convert", help=summary, description=summary))
    return parser
