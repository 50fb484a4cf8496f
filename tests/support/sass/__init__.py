"""An executor for NVIDIA's machine code (SASS): see docs/internals/machine-code.md."""

from tests.support.sass.assembling import assemblers, version
from tests.support.sass.checking import CheckedKernels
from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.launching import launcher, machine_code_launcher
from tests.support.sass.old_conversion import with_old_conversion

__all__ = [
    "CheckedKernels",
    "Fault",
    "NotModelled",
    "assemblers",
    "launcher",
    "machine_code_launcher",
    "version",
    "with_old_conversion",
]
