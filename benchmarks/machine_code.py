"""Count the instructions and registers of the SwiGLU casts, from their sm90 machine code."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fp8_compile._torch import absent_gpu, sandbox
from fp8_compile.compiler import Compiler, operator_backend
from fp8_compile.hardware.chips import CHIPS
from fp8_compile.hardware.targets import TARGETS
from fp8_compile.ir import ops
from tests.support import ahead_of_time

CHIP = CHIPS["h100"]
MOST_INSTRUCTIONS = {"forward": 30, "backward": 50}
FEWEST_RESIDENT_BLOCKS = 2


def _both_layouts(x: Tensor, format: str) -> list[Tensor]:
    amax = ops.amax(x, None, None, "")
    layouts = f"{format} tensor exact N 1x1, {format} tensor exact T 1x1"
    return ops.cast(x, [amax, amax], layouts, None)


def forward(gate: Tensor, up: Tensor, grad: Tensor) -> list[Tensor]:
    return _both_layouts(F.silu(gate) * up, "e4m3fn")


def backward(gate: Tensor, up: Tensor, grad: Tensor) -> list[Tensor]:
    gradients = grad * F.silu(gate), torch.ops.aten.silu_backward(grad * up, gate)
    return [result for each in gradients for result in _both_layouts(each, "e5m2")]


@dataclass(frozen=True)
class Count:
    """One launch config. Every instruction counts, also those that a branch would skip."""

    tile: str
    instructions: float  # for each element of the tile
    registers: int
    resident_blocks: int  # on one SM
    opcodes: Counter[str]


def _cast_kernel(function: Callable[..., list[Tensor]], shape: tuple[int, int]) -> tuple[str, str]:
    codes = []

    def generate(module, examples, **options):
        codes.append(absent_gpu.generate(module, examples, CHIP, **options)[0])
        return sandbox.run_eagerly(module, examples)

    compiler = Compiler({"pattern_matcher": False}, generate)
    backend = operator_backend(TARGETS["h100"], compiler)
    matrices = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    mode, inputs = sandbox.without_storage(*matrices)
    with mode:
        torch.compile(function, backend=backend, dynamic=False)(*inputs)
    [kernel] = [each for each in ahead_of_time.kernels(codes[0]) if each[0].startswith("fp8_cast")]
    return kernel


def counts(direction: str, shape: tuple[int, int] = (8192, 14336)) -> Iterator[Count]:
    kernel = _cast_kernel({"forward": forward, "backward": backward}[direction], shape)
    for compiled in ahead_of_time.compile_all(*kernel, CHIP):
        height, width = map(int, re.findall(r"'TILE_\w+': (\d+)", compiled.label))
        threads = CHIP.warp_size * compiled.binary.metadata.num_warps
        listing = ahead_of_time.dump(compiled.binary, "-sass")
        opcodes = Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z]\w+)", listing))
        del opcodes["NOP"]  # padding after the end
        registers = int(
            re.search(r"REG:(\d+)", ahead_of_time.dump(compiled.binary, "-res-usage"))[1]
        )
        resident = min(
            CHIP.regs_per_multiprocessor // (triton.cdiv(registers, 8) * 8 * threads),
            CHIP.shared_memory_per_multiprocessor // max(compiled.shared_bytes, 1),
            CHIP.max_threads_per_multi_processor // threads,
        )
        each = opcodes.total() * threads / (height * width)
        yield Count(f"{height}x{width}, {threads} threads", each, registers, resident, opcodes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--opcodes", action="store_true", help="list the commonest instructions")
    args, is_met = parser.parse_args(), True
    print(f"Counted from sm90 machine code, by Triton {triton.__version__}.\n")
    print("| SwiGLU cast | Tile | Instructions an element | Registers | Blocks on an SM |")
    print("|---|---|---|---|---|")
    for direction, most in MOST_INSTRUCTIONS.items():
        for count in counts(direction, (args.tokens, 14336)):
            figures = f"{count.instructions:.1f} | {count.registers} | {count.resident_blocks}"
            print(f"| {direction} | {count.tile} | {figures} |", flush=True)
            if args.opcodes:
                print(count.opcodes.most_common(16))
            is_met &= count.instructions <= most and count.resident_blocks >= FEWEST_RESIDENT_BLOCKS
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
