"""`python -m resvae`."""

import sys

from resvae._cli import main

if __name__ == "__main__":
    sys.exit(main())
