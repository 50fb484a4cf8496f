"""The GEMMs under the emulation, and which grouped GEMMs this build of torch has."""

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


def has_grouped_mx() -> bool:
    """Whether it was built with MSLK's MXFP8 kernel for sm100, as its CUDA 13 wheels are."""
    return "-DUSE_MSLK" in torch.__config__.show() and not torch.version.hip


def traces_grouped_nvfp4() -> bool:
    """Whether MSLK's NVFP4 kernel can be called from a graph."""
    return hasattr(torch._meta_registrations, "meta_scaled_grouped_mm_v2")


def has_grouped_cublas() -> bool:
    """Whether it has cuBLASLt's, which takes a scale for each group, or 128 blocks on sm90."""
    has_call = hasattr(getattr(torch.nn.functional, "SwizzleType", None), "SWIZZLE_MN_K4")
    return has_call and TorchVersion(torch.version.cuda or "0") >= "13.4"


def linear(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` for dense float32 matrices, whatever autocast says."""
    with torch.autocast(a.device.type, enabled=False):
        # `@` goes to MKL, which takes twice as long as oneDNN on AMD's processors.
        if _HAS_ONEDNN and a.is_cpu and a.numel() and torch.backends.mkldnn.enabled:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
            return product
        return a @ b.t()


def bfloat16_linear(a: Tensor, b: Tensor) -> Tensor:
    """The same on a GPU's bfloat16 units, for values that bfloat16 holds exactly."""
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a.bfloat16(), b.bfloat16().t(), out_dtype=torch.float32)
