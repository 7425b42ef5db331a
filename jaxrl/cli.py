"""The `jaxrl` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from converters.errors import InputError
from jaxrl.api import load_config, train
from jaxrl.config_file import recipe_names

BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Train a model. The same command run again resumes from the newest checkpoint."
    command = commands.add_parser("train", help=summary, description=summary)
    command.add_argument("config", help=f"a YAML file, or a shipped recipe: {', '.join(recipe_names())}")
    command.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="settings to change")
    arguments = parser.parse_args(argv)

    # Without torch, transformers announces that it cannot load models. Only its tokenizers are used.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        train(load_config(arguments.config, arguments.overrides))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the newest checkpoint.", file=sys.stderr)
        return INTERRUPTED
    return 0
