"""Generated code with our kernels run by ttsem, which finds races and accesses out of bounds."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from triton.runtime import driver
from ttsem import ops, sanitize

from tests.support import interpreter
from tests.support.backends import Interpreted


class Sanitized(Interpreted):
    """Raises `sanitize.KernelFault` at a fault, and `sanitize.Unjudged` if ttsem cannot tell.

    `edit` may change each kernel's source. `sources` lists the source of each launch.
    """

    def __init__(self, model, target="h100", edit=lambda source: source, **options):
        super().__init__(model, target, **options)
        self.sources, interpreted = [], self.kernel

        def kernel(name, source):
            if not name.startswith("fp8_"):
                return interpreted(name, source)
            return functools.partial(self._launch, name, edit(source))

        self.kernel = kernel

    def _launch(self, name, source, *arguments, stream=None):
        kernel = interpreter.load_kernel(name, source, self.chip)
        # The smallest tiles, so that most programs meet.
        config = min(kernel.configs, key=lambda each: np.prod(list(each.kwargs.values())))
        programs, named = interpreter.bind(kernel, config, arguments)
        with _session(self.chip) as session, np.errstate(all="ignore"):
            kernel.fn[programs](**named, num_warps=config.num_warps, num_stages=config.num_stages)
        assert session.launches == 1 and not session.races_unchecked
        self.sources.append(source)


@contextlib.contextmanager
def _session(chip):
    """ttsem would leave its pretended GPU in place, where the compiler would find it."""
    with (
        _restored(torch.cuda),
        _restored(driver),
        mock.patch.dict(ops.OPS, {"tt.elementwise_inline_asm": _conversion}),
        sanitize.session(10 * chip.major + chip.minor, cuda_is_cpu=False) as session,
    ):
        yield session


@contextlib.contextmanager
def _restored(owner):
    before = dict(vars(owner))
    try:
        yield
    finally:
        vars(owner).update(before)


def _conversion(_, op, operands):
    """Our inline PTX, which ttsem does not know."""
    ptx, constraints, pack = (
        op.attrs[key] for key in ("asm_string", "constraints", "packed_element")
    )
    return [interpreter.run_ptx(ptx, constraints, operands, pack)]
