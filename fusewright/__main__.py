"""`python -m fusewright`."""

import sys

from fusewright.cli import main

if __name__ == "__main__":
    sys.exit(main())
