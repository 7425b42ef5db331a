"""`python -m converters ...`, the same as `jaxrl convert`."""

import sys
from argparse import ArgumentParser

from converters.commands.parser import add_converter, dispatch

if __name__ == "__main__":
    sys.exit(dispatch(add_converter(ArgumentParser("jaxrl convert"))))
