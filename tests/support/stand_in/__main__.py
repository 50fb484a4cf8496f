"""`python -m tests.support.stand_in ARGS` is `python ARGS` with the stand-in for a GPU.

That is an H100, unless `SM=100` or the like names another architecture.
"""

import os
import sys

from tests.support.stand_in.build import environment

os.execve(
    sys.executable, [sys.executable, *sys.argv[1:]], environment(int(os.environ.get("SM", 90)))
)
