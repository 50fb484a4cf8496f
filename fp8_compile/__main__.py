"""`python -m fp8_compile` is `fp8-compile`, for launchers that take a module, as torchrun does."""

import sys

from fp8_compile.cli import main

if __name__ == "__main__":
    sys.exit(main())
