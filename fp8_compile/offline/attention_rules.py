"""Which kernel `scaled_dot_product_attention` picks on a GPU.

torch decides in C++, from the device that is present. These rules are tested against its answers
for NVIDIA's chips. AMD's are given those of a chip without cuDNN.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

CUDNN, FLASH, EFFICIENT, MATH = "cudnn", "flash", "efficient", "math"
_IS_FROM_2_14 = torch.__version__ >= "2.14"


@dataclass(frozen=True)
class Attention:
    """One call's arguments, and the architecture that it is for."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    arch: str

    @property
    def trains(self) -> bool:
        tensors = self.query, self.key, self.value
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    @property
    def widths(self) -> tuple[int, int]:
        """The size of a query's head, and of a value's."""
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def is_16_bit(self) -> bool:
        return self.query.dtype in (torch.bfloat16, torch.float16)


def lifts_three_dimensions() -> bool:
    """Whether torch gives tensors with no batch dimension one, so that fused kernels take them."""
    return _IS_FROM_2_14


def kernel_for(call: Attention) -> str:
    tensors = call.query, call.key, call.value
    is_dense = all(x.dim() == 4 and x.numel() and x.stride(-1) == 1 for x in tensors)
    if not is_dense or len({x.shape[0] for x in tensors}) > 1:
        return MATH
    switches = torch.backends.cuda
    if switches.cudnn_sdp_enabled() and call.arch in ("sm90", "sm100") and _cudnn_takes(call):
        return CUDNN
    if switches.flash_sdp_enabled() and _flash_takes(call):
        return FLASH
    return EFFICIENT if switches.mem_efficient_sdp_enabled() and _efficient_takes(call) else MATH


def _cudnn_takes(call: Attention) -> bool:
    widths, mask = call.widths, call.mask
    if not call.is_16_bit or any(width % 8 for width in widths) or call.key.shape[-2] == 1:
        return False
    if mask is not None and (mask.requires_grad or mask.dim() == 3):
        return False
    if torch.are_deterministic_algorithms_enabled() or (call.dropout and call.query.shape[-2] == 1):
        return False
    if not _IS_FROM_2_14:
        return max(widths) <= (256 if call.arch == "sm90" else 128) or widths == (192, 128)
    refuses_one_query = call.arch == "sm100" and torch.__version__ < "2.15"
    if (16 * call.dropout) % 1 or (refuses_one_query and call.query.shape[-2] == 1):
        return False
    return max(widths) <= (128 if call.trains else 256) or widths in ((192, 128), (256, 256))


def _flash_takes(call: Attention) -> bool:
    width, value_width = call.widths
    if not call.is_16_bit or call.mask is not None or not width == value_width <= 256:
        return False
    if call.is_causal and call.query.shape[-2] != call.key.shape[-2]:
        return False
    lacks_shared_memory = width > 192 and (width <= 224 or call.dropout > 0)
    return not (call.arch in ("sm89", "sm120") and call.trains and lacks_shared_memory)


def _efficient_takes(call: Attention) -> bool:
    if call.query.dtype == torch.float64:
        return False
    is_aligned = not any(width * call.query.element_size() % 16 for width in call.widths)
    return is_aligned and (_IS_FROM_2_14 or call.query.shape[1] == call.key.shape[1])
