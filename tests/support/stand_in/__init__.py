"""A stand-in for an NVIDIA GPU, on which torch takes its real CUDA path.

Real: torch's checks, its choice of attention, Triton's compiles, autotuning, CUDA-graph capture.
Not real: any value or time. No kernel runs, so never read or print a tensor's contents.
"""

import os

IS_ACTIVE = "STAND_IN_CAPABILITY" in os.environ
