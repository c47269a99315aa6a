"""`python -m stagewire`, for when the `stagewire` command is not on the path."""

import sys

from stagewire.launcher.cli import main

if __name__ == "__main__":
    sys.exit(main())
