"""Which `ptxas` a job's kernels get. Inductor prefers one that torch's wheel brings to Triton's."""

import os
from pathlib import Path

import torch
import triton

from fp8_compile._torch.inductor import cache_directory

TRITONS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"
TORCHS = Path(torch.__file__).parent / "bin" / "ptxas"


def differ() -> bool:
    """Whether Inductor would use another assembler than Triton's own, for this GPU."""
    if torch.version.hip or torch.cuda.get_device_capability() >= (10, 0):
        return False  # Blackwell always gets Triton's `ptxas-blackwell`
    usual = os.environ.get("TRITON_PTXAS_PATH") or (TORCHS if TORCHS.exists() else TRITONS)
    return Path(usual).resolve() != TRITONS.resolve()


def tritons_own() -> dict[str, str]:
    """Variables that choose it. It gets caches of its own, as Inductor's hold assembled kernels."""
    caches = cache_directory() / "tritons_ptxas"
    return {
        "TRITON_PTXAS_PATH": str(TRITONS),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
    }
