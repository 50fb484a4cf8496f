"""Compiling generated kernels for GPUs that are not here, and reading the result."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.interpreter import load_kernel


@dataclass
class Compiled:
    label: str
    spilled: int
    shared_bytes: int
    load_widths: list  # in bytes, of each instruction that touches global memory
    store_widths: list
    assembly: str
    binary: object


def kernels(code):
    return re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.DOTALL)


def our_kernels(code):
    """Without the repeats that differ only in name."""
    found = [kernel for kernel in kernels(code) if kernel[0].startswith("fp8_")]
    return {source.split("@triton.jit")[1].split("(", 1)[1]: (n, source) for n, source in found}


def compile_all(name, source, chip):
    """The kernel under each of its launch configs, with the alignment hints that Inductor gives."""
    kernel = load_kernel(name, source, chip)
    meta, device = kernel.triton_meta, kernel.device_props
    target = GPUTarget(device.type, device.cc, chip.warp_size)
    for config in kernel.configs:
        blocks = {key: size for key, size in config.kwargs.items() if key in kernel.fn.arg_names}
        signature = meta["signature"] | dict.fromkeys(blocks, "constexpr")
        program = ASTSource(kernel.fn, signature, meta["constants"] | blocks, meta["configs"][0])
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        binary = triton.compile(program, target=target, options=options)
        read = _read_amd if device.type == "hip" else _read_nvidia
        yield read(f"{name} {blocks} {options} on {device.cc}", binary)


def _read_amd(label, binary):
    text = binary.asm["amdgcn"]
    spilled = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", text)[1])

    def widths(verb):
        units = {"byte": 1, "short": 2, "dword": 4}
        found = re.findall(
            rf"(?:global|buffer)_{verb}_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?", text
        )
        return [units[unit] * int(count or 1) for unit, count in found]

    shared = binary.metadata.shared
    return Compiled(label, spilled, shared, widths("load"), widths("store"), text, binary)


def dump(binary, flag):
    """What cuobjdump says of an NVIDIA kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _read_nvidia(label, binary):
    usage, text = dump(binary, "-res-usage"), binary.asm["ptx"]

    def widths(verb):
        found = re.findall(rf"\b{verb}\.global[\w.:]*?(?:\.v(\d))?\.[bfus](\d+)\s", text)
        return [int(count or 1) * int(bits) // 8 for count, bits in found]

    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], \[.*?\], (\w+)", text)
    loads = widths("ld") + [int(size, 0) for size in copies]
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return Compiled(label, spilled, binary.metadata.shared, loads, widths("st"), text, binary)
