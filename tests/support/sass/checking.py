"""Runs each launch of a step as machine code under every launch config, and compares them all."""

import itertools
import re

import torch

from tests.support import interpreter
from tests.support.sass.assembling import assemblers
from tests.support.sass.copies import UNWRITTEN, Copy, assert_same_fp8, with_operands
from tests.support.sass.launching import is_ours_but_no_gemm, machine_code_launcher

# What may differ in the last bit: approximate functions, fused multiply-adds, the order of a sum.
_INEXACT = r" = (Pointwise|RowSum|ColumnSums)\(|tl\.dot\("


class CheckedKernels:
    """For `Interpreted.kernel`. A `chosen` kernel runs in the interpreter, and as machine code for
    each launch config and each of this installation's assemblers, all from the same buffers.

    Every run must leave what the interpreter's does. The step goes on with the machine code's
    results, and `take_copies` has those that are FP8, to hold against the oracle.
    """

    def __init__(self, chip, chosen=is_ours_but_no_gemm, rewrite=lambda source: source):
        self.chip, self.chosen, self.rewrite = chip, chosen, rewrite
        self.sources = []  # of the kernels that ran as machine code
        self._copies, self._guessed = [], {}

    def take_copies(self):
        assert not self._guessed, "a guess was never checked"
        copies, self._copies = self._copies, []
        return copies

    def __call__(self, name, source):
        if not self.chosen(name, source):
            return interpreter.launcher(name, source, self.chip, 0)
        self.sources.append(source)
        kernel = interpreter.load_kernel(name, source, self.chip)
        tapped, stores = with_operands(source)
        interpret = interpreter.launcher(name, tapped, self.chip, 0)
        ways = itertools.product(enumerate(kernel.configs), assemblers(kernel.device_props.cc))
        runs = {
            f"{name}, {config.kwargs}, {config.num_warps} warps, {assembler}'s assembler":
            machine_code_launcher(name, self.rewrite(source), self.chip, index, assembler)
            for (index, config), assembler in ways
        }  # fmt: skip
        checks_guesses = name.startswith("fp8_recast")

        def launch(*arguments, stream=None):
            named = dict(zip(kernel.fn.arg_names, arguments, strict=False))
            operands = [
                torch.full_like(named[x.data], UNWRITTEN, dtype=torch.float32) for x in stores
            ]
            before, wanted = _cloned(arguments), _cloned(arguments)
            interpret(*operands, *wanted)
            for label, run in runs.items():
                _restore(arguments, before)
                run(*arguments)
                for key, found, expected in zip(named, arguments, wanted, strict=False):
                    if isinstance(found, torch.Tensor):
                        _assert_same(found, expected, _is_exact(source, key), f"{key} of {label}")
            for store, operand in zip(stores, operands, strict=True):
                is_exact = _is_exact(source, store.data)
                self._record(store, operand, named, is_exact, checks_guesses)

        return launch

    def _record(self, store, operand, named, is_exact, checks_guesses):
        """A copy with a guessed scale is final only after the launch that checks the guess."""
        address = named[store.data].data_ptr()
        if store.is_guessed and not checks_guesses:
            self._guessed[address] = operand, is_exact
            return
        if checks_guesses:
            operand, is_exact = self._guessed.pop(address)
        self._copies.append(Copy.of(store, operand, named, is_exact))


def _is_exact(source, argument):
    """Whether what the kernel writes there is defined to the bit. Each program has its own text."""
    job = re.search(r"_j\d+$", argument)
    own = job and re.search(rf"across{job[0]} = .*?(?=across_j\d+ = |$)", source, re.DOTALL)
    return not re.search(_INEXACT, own[0] if own else source)


def _cloned(arguments):
    """Views of one storage stay so."""
    storages = {}

    def clone(x):
        storage = x.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        place = storages[storage.data_ptr()], x.storage_offset(), x.shape, x.stride()
        return torch.empty(0, dtype=x.dtype).set_(*place)

    return [clone(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def _restore(arguments, clones):
    for x, clone in zip(arguments, clones, strict=True):
        if isinstance(x, torch.Tensor):
            x.untyped_storage().copy_(clone.untyped_storage())


def _assert_same(found, wanted, is_exact, label):
    if found.itemsize == 1:
        assert_same_fp8(found, wanted, is_exact or not found.is_floating_point(), label)
        return
    rtol = atol = 0
    if found.is_floating_point() and found.numel() and not is_exact:
        rtol = max(torch.finfo(found.dtype).eps, 1e-5)
        atol = 1e-5 * wanted.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        found, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )
