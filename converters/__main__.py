"""`python -m converters ...`, the same as `jaxrl convert`."""

import sys

from jaxrl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
