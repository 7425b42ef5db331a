"""`python -m converters ...`, the same as `jaxrl convert`."""

import sys
from argparse import ArgumentParser

from converters.commands.dispatch import dispatch
from converters.commands.parser import add_converter

if __name__ == "__main__":
    sys.exit(dispatch(add_converter(ArgumentParser("jaxrl convert"))))
