"""`python -m serrano_py`."""

import sys

from serrano_py.cli import main

if __name__ == "__main__":
    sys.exit(main())
