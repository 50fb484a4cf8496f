"""The executor of machine code itself: what it refuses, what it catches, and how it rounds."""

import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.sass import Fault, NotModelled, floats
from tests.support.sass.executing import Program
from tests.support.sass.machine import Machine, constant_words
from tests.support.sass.memory import GlobalMemory

THREADS = 64
# R0 is the thread, and R2 and R3 have the address of its word.
PROLOGUE = "S2R R0, SR_TID.X; IMAD.WIDE R2, R0, 0x4, c[0x0][0x0];"
STORE = "STG.E [R2.64], R4; EXIT;"


def run(code):
    """The word that each of two warps' threads leaves. `code` starts at address 0x20."""
    lines = (PROLOGUE + code).split(";")[:-1]
    program = Program("\n".join(f"/*{16 * n:04x}*/ {line} ;" for n, line in enumerate(lines)))
    words, memory = torch.zeros(THREADS, dtype=torch.int32), GlobalMemory()
    constants = constant_words(0, memory.map("words", words).to_bytes(8, "little"))
    program.run(Machine(np.zeros((1, 3), int), THREADS, constants, memory, (0, 4 * THREADS)))
    return words.tolist()


@pytest.mark.parametrize(
    ("code", "unknown"),
    [
        ("EXIT; HMMA.16816.F32 R4, R8, R12, R4;", "HMMA.16816.F32"),  # though it never runs
        ("FMUL.FMZ R4, R0, R0;", "FMUL.FMZ"),
        ("F2FP.E4M3.F32.PACK_AB_MERGE_C R4, R0, R0, RZ;", "F2FP.E4M3"),
        ("FADD R4, R0.H1, R0;", "R0.H1"),
        ("LOP3.LUT R4, -R0, RZ, RZ, 0xfc, !PT;", "-R0"),
        ("IABS R4, R0, R0;", "IABS R4, R0, R0"),
        ("LDC R4, c[0x0][R0+0x8];", "c[0x0][R0+0x8]"),
        ("MOV R4, c[0x3][0x0];", "c[0x3][0x0]"),
        ("S2R R4, SR_CLOCKLO;", "SR_CLOCKLO"),
    ],
)
def test_an_unknown_instruction_modifier_or_operand_is_an_error(code, unknown):
    with pytest.raises(NotModelled, match=re.escape(unknown)):
        run(code + STORE)


EXCHANGE = "STS [R0.X4], R0; LOP3.LUT R5, R0, 0x20, RZ, 0x3c, !PT; {} LDS R4, [R5.X4];"
BARRIER = "BAR.SYNC 0x0;"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("LDG.E R4, [R2.64+0x4];", "bytes 4 to 260 of words, which has 256"),
        ("STG.E [R2.64+-0x4], R0;", "bytes -4 to 252 of words"),
        ("LDG.E.64 R4, [R2.64];", "misaligned"),
        ("LDG.E R4, [RZ.64];", "in no tensor"),
        ("LDC.64 R6, c[0x0][0x0]; STG.E [R6.64], R0;", "different values at one address"),
        ("STS [R0.X8], R0;", "of shared memory, which has 256"),
        (EXCHANGE.format(""), "reads shared memory that another wrote"),
        (EXCHANGE.format(BARRIER) + "STS [R0.X4], RZ;", "writes shared memory that another read"),
        ("ISETP.NE.AND P0, PT, R0, RZ, PT; @P0 SHFL.BFLY PT, R4, R0, 0x1, 0x1f;", "takes no part"),
        ("ISETP.NE.AND P0, PT, R0, RZ, PT; @P0 BAR.SYNC 0x0; WARPSYNC.ALL;", "deadlock"),
    ],
)
def test_what_would_go_wrong_on_a_gpu_is_a_fault(code, message):
    with pytest.raises(Fault, match=message):
        run(code + STORE)


@pytest.mark.parametrize("code", ["", "LDS R4, [R0.X4];"])
def test_what_nothing_has_written_is_garbage(code):
    assert len(set(run(code + STORE))) == THREADS


def test_a_barrier_waits_for_a_warp_that_has_branched_further():
    detour = "ISETP.GE.AND P0, PT, R0, 0x20, PT; @P0 BRA 0xa0;"
    assert run(detour + EXCHANGE.format(BARRIER) + STORE + "BRA 0x40;") == [
        thread ^ 32 for thread in range(THREADS)
    ]


def test_threads_take_turns_at_an_atomic():
    add = "LDC.64 R6, c[0x0][0x0]; MOV R5, 0x2; ATOMG.E.ADD.STRONG.GPU PT, R4, [R6.64], R5;"
    assert sorted(run(add + STORE)) == list(range(0, 2 * THREADS, 2))


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_its_fp8_conversion_on_every_tie_and_its_neighbours(format):
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16) + np.array([-1, 0, 1])
    x = bits.astype(np.uint32).view(np.float32).ravel()
    found, is_nan = floats.to_fp8(x, format.upper()), np.isnan(x)
    wanted = oracle.round_to(x[~is_nan], oracle.DTYPES[format, "ocp"]).view(np.uint8)
    assert np.array_equal(found[~is_nan], wanted) and set(found[is_nan]) == {0x7F}


def test_a_fused_multiply_add_rounds_once():
    # The product is a tie of float32's, and the addend is too small for float64 to keep.
    a, c = np.float32([1 + 2**-12] * 2), np.float32([2**-80, -(2**-80)])
    found = floats.round_to(floats.fused_multiply_add(a, a, c), np.float32)
    below = 1 + Fraction(1, 2**11)
    assert [Fraction(float(x)) for x in found] == [below + Fraction(1, 2**23), below]


def test_its_bfloat16_conversion():
    x = (np.arange(0, 0x7F80_0000, 0x4000, dtype=np.uint32)).view(np.float32)
    assert np.array_equal(floats.to_half(x, True), x.astype(ml_dtypes.bfloat16).view(np.uint16))
