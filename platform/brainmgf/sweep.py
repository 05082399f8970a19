"""`python -m platform.sweep STUDY`: the same as `brainmgf sweep STUDY`."""

import sys

from brainmgf.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
