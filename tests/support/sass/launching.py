"""Launches of generated kernels as machine code, on CPU tensors."""

import functools
import math
import struct

import numpy as np
import torch

from tests.support import interpreter
from tests.support.sass.assembling import assemble
from tests.support.sass.disassembling import listing
from tests.support.sass.errors import Fault, NotModelled
from tests.support.sass.executing import Program
from tests.support.sass.machine import Machine, constant_words
from tests.support.sass.memory import GlobalMemory, LocalMemory, garbage

_THREADS_AT_ONCE = 2**14  # more would leave the CPU's cache
_SCALAR_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}
# Where the driver puts things in constant bank 0, by architecture.
_SIZES, _STACK, _CACHE_POLICY, _PARAMETERS = (
    {89: 0x0, 90: 0x0, 100: 0x360, 120: 0x360},
    {89: 0x28, 90: 0x28, 100: 0x37C, 120: 0x37C},
    {89: 0x118, 90: 0x208, 100: 0x358, 120: 0x358},
    {89: 0x160, 90: 0x210, 100: 0x380, 120: 0x380},
)
_RESERVED_SHARED_BYTES = {89: 0, 90: 1024, 100: 1024, 120: 1024}


def _constants(binary, grid, arguments, memory):
    packed = b""
    for name, type in binary.parameters.items():
        if type.startswith("*"):
            data = struct.pack("<Q", memory.map(name, arguments[name]))
        else:
            data = struct.pack(f"<{_SCALAR_FORMATS[type]}", arguments[name])
        packed += bytes(-len(packed) % len(data)) + data
    # Triton adds two pointers to scratch memory, of which the second is for its profiler.
    scratch = torch.from_numpy(garbage(binary.scratch_bytes * math.prod(grid), np.uint8))
    packed += bytes(-len(packed) % 8) + struct.pack("<2Q", memory.map("scratch", scratch), 0)
    architecture = binary.architecture
    return (
        constant_words(_SIZES[architecture], struct.pack("<6I", binary.threads, 1, 1, *grid))
        | constant_words(_STACK[architecture], struct.pack("<I", LocalMemory.SIZE))
        | constant_words(_CACHE_POLICY[architecture], bytes(8))
        | constant_words(_PARAMETERS[architecture], packed)
        | constant_words(0, binary.literals, bank=2)
    )


@functools.lru_cache(64)
def _program(code, architecture):
    return Program(listing(code, architecture))


def execute(binary, grid, arguments):
    """Runs every block of `grid`, which is (x, y, z). `arguments` are by name."""
    program, memory = _program(binary.code, binary.architecture), GlobalMemory()
    constants = _constants(binary, grid, arguments, memory)
    shared_window = _RESERVED_SHARED_BYTES[binary.architecture], binary.shared_bytes
    block_ids = np.indices(grid[::-1]).reshape(3, -1).T[:, ::-1]
    count = _THREADS_AT_ONCE // binary.threads
    for start in range(0, len(block_ids), count):
        some = block_ids[start : start + count]
        program.run(Machine(some, binary.threads, constants, memory, shared_window))


def machine_code_launcher(name, source, chip, config_index, assembler="triton"):
    """A function that runs the kernel, with the arguments that the output code gives it."""
    kernel = interpreter.load_kernel(name, source, chip)
    config = kernel.configs[config_index % len(kernel.configs)]
    binary = assemble(kernel, config, assembler)

    def launch(*arguments, stream=None):
        try:
            execute(binary, *interpreter.bind(kernel, config, arguments))
        except (Fault, NotModelled) as error:
            error.add_note(f"in {name}, {config}, for {chip.name}, by the assembler {assembler!r}")
            raise

    return launch


def is_ours_but_no_gemm(name, source):
    return name.startswith("fp8_") and "gemm" not in name


def launcher(name, source, chip, config_index, assembler="triton", chosen=is_ours_but_no_gemm):
    """Like `interpreter.launcher`, but the `chosen` kernels run as machine code.

    `find_ptxas` says what `assembler` can be.
    """
    if chosen(name, source):
        return machine_code_launcher(name, source, chip, config_index, assembler)
    return interpreter.launcher(name, source, chip, config_index)
