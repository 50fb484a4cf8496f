"""Facts about a real GPU and the software that runs it."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

_KERNEL_MODULES = Path("/sys/module/nvidia/version"), Path("/sys/module/amdgpu/version")


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which allows no wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def plain_operators(device: torch.device) -> Iterator[None]:
    """A context in which operators run as written, unseen by the program's modes."""
    exact = torch.autocast(device.type, enabled=False)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), exact:
        yield


@functools.cache
def description(device: torch.device) -> str:
    """The chip and each version that decides what a kernel computes on it."""
    if device.type != "cuda":
        return f"{device.type} (torch {torch.__version__})"
    import triton

    chip = torch.cuda.get_device_properties(device)
    versions = [f"torch {torch.__version__}", f"Triton {triton.__version__}"]
    versions += [f"driver {path.read_text().strip()}" for path in _KERNEL_MODULES if path.exists()]
    if torch.version.hip:
        versions.append(f"ROCm {torch.version.hip}")
    else:
        versions += [_assembler(chip.major * 10 + chip.minor), _driver_interface()]
    return f"{chip.name} ({', '.join(versions)})"


def _assembler(architecture: int) -> str:
    from triton.backends.nvidia.compiler import get_ptxas_version

    printed = get_ptxas_version(architecture)
    release = re.search(r"\bV([\d.]+)", printed)
    return f"ptxas {release[1] if release else printed}"


def _driver_interface() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"a driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


@functools.cache
def blas_version() -> str:
    """Of the cuBLAS wheels that are installed. Any other build brings its own with torch."""
    names = "nvidia-cublas", "nvidia-cublas-cu12"
    return " ".join(each.version for name in names for each in metadata.distributions(name=name))
