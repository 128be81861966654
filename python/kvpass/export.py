"""`python -m kvpass.export ...`: the same command as `kvpass export ...`."""

import sys

from kvpass.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    sys.exit(main())
