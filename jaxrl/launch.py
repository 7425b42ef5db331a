"""`python -m jaxrl.launch CONFIG [key.sub=value ...]`, the same as `jaxrl train`."""

import sys

from jaxrl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
