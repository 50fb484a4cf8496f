"""The GEMMs under the emulation."""

import torch
from torch import Tensor

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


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
