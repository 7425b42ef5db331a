"""`python -m converters ...`, the same as `jaxrl convert`."""

import sys

from converters.commands import parser
from converters.commands.dispatch import dispatch

if __name__ == "__main__":
    sys.exit(dispatch([parser.register], ["convert", *sys.argv[1:]]))
