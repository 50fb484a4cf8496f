"""The steps of a tile program. Each writes its own Triton, and evaluates itself in plain torch."""

from fp8_compile.kernels.steps.base import *
from fp8_compile.kernels.steps.guess import *
from fp8_compile.kernels.steps.nvfp4 import *
from fp8_compile.kernels.steps.quantize import *
from fp8_compile.kernels.steps.values import *
from fp8_compile.kernels.steps.writes import *
