"""From a generated kernel to its machine code, by Inductor's own path and a chosen ptxas."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.nvidia import compiler as nvidia

from tests.support.sass import disassembling

_TRITONS_TOOLS = Path(nvidia.__file__).parent / "bin"
_TORCHS_PTXAS = Path(torch.__file__).parent / "bin" / "ptxas"


@dataclass(frozen=True)
class Binary:
    code: bytes
    literals: bytes  # constant bank 2
    architecture: int
    threads: int  # in a block
    shared_bytes: int
    scratch_bytes: int  # of global memory, for each block
    parameters: dict  # Triton's type for each that is not a constant, by name


def find_ptxas(assembler, architecture):
    """The ptxas that `assembler` stands for.

    - "triton": Triton's own for this architecture.
    - "torch": the one that Inductor uses. That is Triton's, unless torch's wheel brings another.
    - "blackwell": the newer one that Triton has for sm100 and later.
    - anything else is a path.
    """
    is_blackwell = assembler == "blackwell" or architecture >= 100
    if assembler == "torch" and _TORCHS_PTXAS.exists() and not is_blackwell:
        return _TORCHS_PTXAS
    if assembler in ("triton", "torch", "blackwell"):
        return _TRITONS_TOOLS / ("ptxas-blackwell" if is_blackwell else "ptxas")
    return Path(assembler)


def assemblers(architecture):
    """Those that a user of this installation could be given, without repeats."""
    is_the_same = find_ptxas("torch", architecture) == find_ptxas("triton", architecture)
    return ["triton"] if is_the_same else ["triton", "torch"]


def version(assembler, architecture):
    """The assembler's CUDA release, as (12, 9)."""
    return tuple(map(int, _tool(find_ptxas(assembler, architecture)).version.split(".")))


@functools.cache
def _tool(path):
    if (tool := triton.knobs.NvidiaTool.from_path(str(path))) is None:
        raise FileNotFoundError(f"{path} is not a ptxas")
    return tool


@contextlib.contextmanager
def _using(tool):
    """Triton remembers the version, which decides the PTX that it writes and its cache's key."""
    with contextlib.ExitStack() as stack:
        for name in ("get_ptxas_version", "get_features"):
            if forget := getattr(getattr(nvidia, name, None), "cache_clear", None):
                forget()
                stack.callback(forget)
        stack.enter_context(mock.patch.object(nvidia, "get_ptxas", lambda architecture: tool))
        yield


def assemble(kernel, config, assembler):
    """One launch config of a kernel from `load_kernel`."""
    architecture = kernel.device_props.cc
    static_result = triton_heuristics.StaticTritonCompileResult
    with (
        _using(_tool(find_ptxas(assembler, architecture))),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        mock.patch.object(static_result, "can_statically_launch", lambda *_: None),
    ):
        compiled = kernel._precompile_config(config).kernel
    signature = kernel.triton_meta["signature"]
    parameters = {
        name: signature[name]
        for name in kernel.fn.arg_names
        if signature.get(name, "constexpr") != "constexpr"
    }
    code = disassembling.section(compiled.asm["cubin"], b".text.")
    literals = disassembling.section(compiled.asm["cubin"], b".nv.constant2")
    disassembling.announce(code, architecture)
    needs = compiled.metadata
    sizes = 32 * needs.num_warps, needs.shared, needs.global_scratch_size
    return Binary(code, literals, architecture, *sizes, parameters)
