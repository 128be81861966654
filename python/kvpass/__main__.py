"""`python -m kvpass ...`: the command `kvpass`, also where it is not installed."""

import sys

from kvpass.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
