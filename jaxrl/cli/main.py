"""The `jaxrl` command."""

import sys
from collections.abc import Sequence

from converters.commands import parser as convert
from converters.commands.dispatch import dispatch
from jaxrl.cli import check, generate, plan, report, score, train
from jaxrl.cli.doctor import command as doctor

COMMANDS = (train, check, plan, generate, score, report, doctor, convert)


def main(argv: Sequence[str] | None = None) -> int:
    return dispatch([command.register for command in COMMANDS], sys.argv[1:] if argv is None else argv)
