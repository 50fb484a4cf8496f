"""The first-launch check, on kernels and vendor GEMMs that run on the CPU."""

import functools
import hashlib

from fp8_compile import verify
from fp8_compile.ir import ops
from fp8_compile.verify.vendor import Library
from tests.support.interpreter import load_kernel
from tests.support.vendor import Vendor


class StandInKernel:
    """What `Autotuned` is on a GPU. Autotuning has kept the config at `index`.

    Verdicts are shared by the kernels that have one `identity`, which stands for the assembler.
    """

    is_tuned = True

    def __init__(self, loaded, launcher, chip, identity, index):
        self._as = functools.partial(StandInKernel, loaded, launcher, chip, identity)
        autotuner = load_kernel(loaded.name, loaded.source, chip)
        self._count, signature = len(autotuner.configs), autotuner.triton_meta["signature"]
        self._index = index % self._count
        self.name = autotuner.inductor_meta["kernel_name"]
        self.parameters = [name for name, kind in signature.items() if kind != "constexpr"]
        self.run = launcher(loaded.name, loaded.source, config_index=self._index)
        self.config = f"config {self._index}"
        self.binary = hashlib.sha256(
            f"{loaded.source} {self._index} {identity}".encode()
        ).hexdigest()

    def other_configs(self):
        return (self._as(index) for index in range(self._count) if index != self._index)


def checked(launcher, chip, identity, config_index):
    """For `output_code.load`."""
    adapt = functools.partial(
        StandInKernel, launcher=launcher, chip=chip, identity=identity, index=config_index
    )
    return functools.partial(verify.checked, adapt=adapt)


def library(target, identity):
    def multiply(*arguments):
        with Vendor(target, []):
            return ops.vendor_gemm(*arguments)

    return Library(multiply, lambda: identity)
