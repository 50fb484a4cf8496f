"""`python -m tests.support.stand_in ARGS` is `python ARGS` with the stand-in for a GPU."""

import os
import sys

from tests.support.stand_in.build import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
