"""FP8 GEMMs for `torch.export` and AOTInductor, which never call a `torch.compile` backend.

When an exported program is decomposed, a GEMM on a stored weight becomes a cast of its input and
`torch._scaled_mm`. The program is then all ATen operators, and runs without this package.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch import exporting
from fp8_compile._torch.wrapper import NOT_HANDLED, LazyMatrix, aten, replay
from fp8_compile.errors import ConfigError, Fp8Warning
from fp8_compile.hardware.targets import TARGETS, VENDOR, Target, detect, route
from fp8_compile.ir import gemms, ops
from fp8_compile.numerics import auto, casting, reference
from fp8_compile.numerics.blocks import Blocks
from fp8_compile.numerics.formats import encode_numbers, widen
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.numerics.stored import Stored


def require_exportable(layout: Layout) -> None:
    if layout.format.bits == 4:
        raise ConfigError(
            "torch.export cannot take weights that are stored in NVFP4. Use export_safetensors(), "
            "or load dequantize_state_dict() into a plain model and export that."
        )


def exported(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `op` becomes if it is a GEMM whose right operand is a stored weight, or NOT_HANDLED."""
    if op.overloadpacket not in (*gemms.PLAIN, *gemms.WITH_ADDEND, aten._grouped_mm):
        return NOT_HANDLED
    is_linear = op in (aten.mm.default, aten.addmm.default, aten.bmm.default) and not kwargs
    given: Any = args if is_linear else (None, None)
    *bias, x, weight = given
    strides = _own_strides(weight) if not isinstance(x, LazyMatrix) else None
    if strides is None or not (strides == "transposed" or weight.held.layout.is_symmetric):
        _warn("experts, or weights that are not used as nn.Linear's are,")
        return NOT_HANDLED
    held: Stored = weight.held
    if strides != "transposed":  # as GPT-2's Conv1D holds it
        held = Stored(held.data.t().contiguous(), held.descales.t(), held.layout)
    return _linear(x.flatten(0, -2), held, *bias).unflatten(0, x.shape[:-1])


def _own_strides(weight: Any) -> str | None:
    """Whether `weight` is a whole stored matrix, "plain" or "transposed", perhaps repeated."""
    if not hasattr(weight, "held") or weight.held.is_stack:
        return None
    like = torch.empty(weight.held.data.shape, device="meta")
    seen = replay(like, weight.views)
    seen = seen[0] if seen.dim() == 3 and (seen.stride(0) == 0 or len(seen) == 1) else seen
    kinds = {"transposed": like.t(), "plain": like}
    found = (k for k, x in kinds.items() if (x.shape, x.stride()) == (seen.shape, seen.stride()))
    return next(found, None)


def _linear(x: Tensor, weight: Stored, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, by the route that the backend would take."""
    own, chip = weight.layout, _chip_for(x, weight.layout)
    wanted = _layout_of_input(own)
    how = route(chip, wanted, own, x.dtype)
    is_vendors = how.kernel == VENDOR and chip.flavor == own.format.flavor
    is_vendors &= own.granularity != "row" or not x.is_cpu or exporting.CPU_GEMM_TAKES_ROW_SCALES
    rows, columns = x.shape[0], len(weight.data)
    if is_vendors:
        source = reference.orient(x, how.a) if wanted.has_block_scales else x  # whole blocks
        a, a_descales = _operand(_cast(source, wanted), how.a)
        b, b_descales = _operand(weight, how.b)
        fused = None
        if how.fuses_bias and bias is not None and bias.shape == (columns,):
            fused, bias = F.pad(bias, (0, len(b) - columns)), None
        layouts, is_fast = join_layouts([how.a, how.b]), not own.has_block_scales
        operands = a, b, [a_descales], [b_descales], None
        product = ops.vendor_gemm(*operands, layouts, fused, x.dtype, is_fast, VENDOR)
        product = product[:rows, :columns]
    else:
        _warn(f"{own.granularity} scales, for which torch has no GEMM on {detect(x.device).name},")
        product = _cast(x, wanted).values() @ weight.values().t()
    return (product if bias is None else product + bias).to(x.dtype).contiguous()


def _layout_of_input(weight: Layout) -> Layout:
    """That of the weight's recipe."""
    if weight.has_one_scale:
        return weight
    recipe = auto.for_stored(weight).recipe
    assert recipe.output and recipe.output.first
    return Layout.of(recipe.output.first, recipe, weight.format.flavor)


def _operand(held: Stored, layout: Layout) -> tuple[Tensor, Tensor]:
    data, descales = casting.arrange(held.data, held.descales, layout)
    return data.contiguous().view(layout.format.dtype), descales


def _chip_for(x: Tensor, layout: Layout) -> Target:
    """A CPU has torch's GEMM for tensor and row scales too, as the least of our GPUs does."""
    return TARGETS["l40s"] if x.is_cpu and layout.format.flavor == "ocp" else detect(x.device)


def _cast(x: Tensor, layout: Layout) -> Stored:
    """In arithmetic: some compilers and chips convert wrongly, and any may get the program."""
    blocks = Blocks.of(layout)
    data, amaxes = reference.block_bytes(_widen(x), blocks, layout, None, to_bytes=encode_numbers)
    return Stored(data, reference.descales(amaxes, layout), layout)


def _widen(x: Tensor) -> Tensor:
    """`widen`, in fewer GPU instructions: Inductor rounds a value to 16 bits to view its bits."""
    if x.dtype != torch.bfloat16:
        return widen(x)
    return (x.view(torch.int16).int() << 16).view(torch.float32)


def _warn(what: str) -> None:
    message = f"In this exported program, {what} stay FP8 but are multiplied in high precision."
    warnings.warn(message, Fp8Warning, stacklevel=1)
