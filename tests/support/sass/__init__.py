"""An executor for NVIDIA's machine code (SASS). docs/machine-code.md says what it models."""

from tests.support.sass.assembling import assemblers, version
from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.launching import launcher, machine_code_launcher

__all__ = ["Fault", "NotModelled", "assemblers", "launcher", "machine_code_launcher", "version"]
