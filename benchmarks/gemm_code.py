"""Read our GEMMs' sm90 machine code: spills, shared memory, and the cap from instruction issue."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor, nn

import fp8_compile
from benchmarks.machine_code import CHIP
from benchmarks.models import FeedForward
from fp8_compile.hardware.targets import TMA_STEP
from tests.support import ahead_of_time

LOWEST_CAP = 1.5
# In one clock an SM does so many FP8 multiplications, and issues four instructions.
_MULTIPLICATIONS, _SCHEDULERS = 4096, 4
_TOKENS, _WIDTH, _HIDDEN, _EXPERTS = 8192, 4096, 14336, 8
CASES = [
    *(("linear", recipe) for recipe in ("tensorwise", "rowwise", "blockwise")),
    *(("experts", recipe) for recipe in ("tensorwise", "rowwise", "blockwise")),
    *(("SwiGLU", recipe) for recipe in ("tensorwise", "speculative", "rowwise", "blockwise")),
]


class Code(NamedTuple):
    """One kernel under one launch config."""

    tile: str
    scales_both_sides: bool  # in every step, as between two operands with 1x128 blocks
    cap: float  # over the FP8 peak
    spilled_bytes: int
    shared_bytes: int

    @property
    def fits(self) -> bool:
        return self.shared_bytes <= CHIP.shared_memory_per_block_optin and not self.spilled_bytes


class _Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(_EXPERTS, _HIDDEN, _WIDTH))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x, self.weight.mT, ends)


def _output_code(layer: str, recipe: str) -> str:
    with torch.device("meta"):
        inputs = [torch.empty(_TOKENS, _WIDTH, dtype=torch.bfloat16, requires_grad=True)]
        inputs += [torch.empty(_EXPERTS, dtype=torch.int32)] * (layer == "experts")
        model = {
            "linear": nn.Linear(_WIDTH, _HIDDEN),
            "experts": _Experts(),
            "SwiGLU": FeedForward(_WIDTH, _HIDDEN),
        }[layer].bfloat16()
    found = fp8_compile.explain(model, *inputs, options={"recipe": recipe, "gemm": "triton"})
    return found.forward_code + found.backward_code


def _main_loop(listing: str) -> list[str]:
    """The shortest loop that has a tensor-core instruction."""
    lines = [
        (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", listing)
    ]
    jumps = ((int(to[1], 16), at) for at, x in lines if (to := re.search(r"BRA.* 0x(\w+)", x)))
    loops = ([text for at, text in lines if start <= at <= end] for start, end in jumps)
    return min((loop for loop in loops if any("GMMA" in text for text in loop)), key=len)


def read(layer: str, recipe: str) -> Iterator[Code]:
    """Each GEMM of a training step."""
    for name, source in ahead_of_time.our_kernels(_output_code(layer, recipe)).values():
        for compiled in ahead_of_time.compile_all(name, source, CHIP) if "gemm" in name else ():
            height, width, parts = map(int, re.findall(r"'[A-Z_]+': (\d+)", compiled.label))
            clocks = height * width * parts * TMA_STEP / _MULTIPLICATIONS
            loop = _main_loop(ahead_of_time.dump(compiled.binary, "-sass"))
            cap = clocks / (len(loop) * compiled.binary.metadata.num_warps / _SCHEDULERS)
            both = bool(re.search(r"total \+= tl.dot\(a, b\) \* a_descale", source))
            tile = f"{height}x{width * parts}"
            yield Code(tile, both, cap, compiled.spilled, compiled.shared_bytes)


def main() -> int:
    print(f"Counted from sm90 machine code, by Triton {triton.__version__}.\n")
    print("| Layer | Recipe | Tiles | Cap over the FP8 peak | Spilled bytes | Shared memory, KiB |")
    print("|---|---|---|---|---|---|")
    is_met = True
    for layer, recipe in CASES:
        codes = list(read(layer, recipe))
        for both in dict.fromkeys(code.scales_both_sides for code in codes):
            tiles, _, caps, spills, shared = zip(*(x for x in codes if x[1] == both), strict=True)
            cells = [layer, recipe + ", grad_weight" * both, ", ".join(sorted(set(tiles)))]
            cells += [f"{min(caps):.2f} to {max(caps):.2f}", max(spills), max(shared) // 1024]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        is_met &= all(code.fits and code.cap >= LOWEST_CAP for code in codes)
    print(f"\nThe target, {LOWEST_CAP} with no spills, is {'met' if is_met else 'missed by some'}.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
