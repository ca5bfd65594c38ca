"""`python -m hal`, for a copy of the tree that is not installed."""

import sys

from hal.cli import main

if __name__ == "__main__":
    sys.exit(main())
