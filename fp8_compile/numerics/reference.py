"""The arithmetic of scales, in plain torch. `kernels/scaling.py` has the same in Triton.

A `scale` multiplies a value before rounding; a `descale` is what the GEMM multiplies by afterwards.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch.nodes import known
from fp8_compile._torch.wrapper import is_traced
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.formats import Format, decode, encode, magnitude_bits, widen
from fp8_compile.numerics.granularities import E4M3
from fp8_compile.numerics.layouts import EXPONENT_STEPS, Layout
from fp8_compile.numerics.slots import scale_slots

ToBytes = Callable[[Tensor, Format], Tensor]
MIN_AMAX = 1e-12
E8M0_NAN = 255
_INFINITY_BITS = 0x7F800000


def amax(x: Tensor, dim: int | None) -> Tensor:
    """The largest magnitude as float32: of all of `x`, or along `dim`."""
    dims = (0, 1) if dim is None else (dim,)
    # A size that depends on data, such as an expert's tokens, may turn out to be zero.
    rows, columns = (int(d in dims and not known(x.shape[d] > 0)) for d in (0, 1))
    x = F.pad(x, (0, columns, 0, rows)) if rows or columns else x
    if not is_traced(x):  # spares a copy of `x`
        return torch.maximum(x.amax(dim=dims), -x.amin(dim=dims)).abs().float()
    # Rounding is monotonic, so rounding the maximum is as good as rounding every element.
    return widen(x.abs().amax(dim=dims))


def scale(amax: Tensor, format: Format, rounding: str) -> Tensor:
    largest = torch.full_like(amax, format.max, dtype=torch.float64)
    exact = (largest / amax.double().clamp(min=MIN_AMAX)).float()
    if rounding == "pow2":
        exact = (exact.view(torch.int32) & _INFINITY_BITS).view(torch.float32)
    elif rounding in EXPONENT_STEPS:
        exponent = ((magnitude_bits(exact) >> 23) - 127) & -EXPONENT_STEPS[rounding]
        exact = ((exponent + 127).clamp(min=0) << 23).view(torch.float32)
    return exact


def mx_exponent(amax: Tensor, format: Format, rounding: str) -> Tensor:
    """The biased E8M0 exponent, as int32, of blocks with this `amax`."""
    bits = magnitude_bits(amax)
    exponent = (bits >> 23) - format.max_exponent
    if rounding == "ceil":
        exponent = exponent + ((bits & 0x7FFFFF) > format.max_mantissa).int()
    return torch.where(bits >= _INFINITY_BITS, E8M0_NAN, exponent.clamp(min=0))


def swizzle(scales: Tensor) -> Tensor:
    """Reorder MX scales into 128x4 tiles, each holding rows r, r+32, r+64 and r+96 together."""
    tiles = scales.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def unswizzle(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    tiles = scales.reshape(rows // 128, columns // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)


def orient(x: Tensor, layout: Layout) -> Tensor:
    """`x` transposed and padded with zeros as `layout` says. Any groups are padded already."""
    rows, columns = layout.ungrouped().shape(*x.shape)
    x = x.t() if layout.transposed else x
    if layout.multiples == (1, 1):
        return x
    return F.pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0]))


def convert(values: Tensor, format: Format) -> Tensor:
    """What `encode` gives, by torch's own conversion. Consumes `values`."""
    # torch has none to 4 bits, and a compiled one can be wrong: see `formulas.conversion_ptx`.
    if format.bits < 8 or is_traced(values):
        return encode(values, format)
    return values.clamp_(-format.max, format.max).to(format.dtype).view(torch.uint8)


def saturate(values: Tensor, format: Format) -> Tensor:
    """`convert`, to be traced for AMD. Not `clamp`: Triton's minimum and maximum lose a NaN."""
    values = torch.where(values > format.max, format.max, values)
    return torch.where(values < -format.max, -format.max, values).to(format.dtype).view(torch.uint8)


def row_major(x: Tensor) -> Tensor:
    return x[None].contiguous()[0]  # in two dimensions a CPU transposes on one core, and slowly


def stored_amaxes(amaxes: Tensor, layout: Layout) -> Tensor:
    """As much of each amax as its scale depends on: for MX, the E8M0 byte."""
    if layout.scheme.is_e8m0:
        return mx_exponent(amaxes, layout.format, layout.rounding).to(torch.uint8)
    return amaxes


def factors(amaxes: Tensor, layout: Layout) -> Tensor:
    """The scales that go with `stored_amaxes`."""
    if layout.scheme.is_e8m0:
        return ((254 - amaxes.int()).clamp(min=0) << 23).view(torch.float32)
    return scale(amaxes, layout.format, layout.rounding)


def descales(amaxes: Tensor, layout: Layout) -> Tensor:
    """The descales that go with `stored_amaxes`."""
    if layout.scheme.is_e8m0:
        return amaxes
    # Through float64 because a GPU's float32 division is approximate.
    inverse = as_float64(factors(amaxes, layout)).reciprocal().float()
    # Saturation would hide an infinity from loss scaling.
    return torch.where(amaxes < math.inf, inverse, math.nan)


def as_float64(magnitudes: Tensor) -> Tensor:
    # Torch 2.11's Inductor drops a rounding to float32 that `double` follows directly.
    return magnitudes.abs().double()


def as_float32(descales: Tensor) -> Tensor:
    if descales.is_floating_point():
        return descales
    if descales.dtype == E4M3:  # positive, but a published one may be subnormal or zero
        return (descales.to(torch.int16) << 7).view(torch.float16).float() * 2.0**8
    exponent = descales.int()
    bits = torch.where(exponent == 0, 1 << 22, exponent << 23)  # 2**-127 is subnormal
    return torch.where(exponent == E8M0_NAN, math.nan, bits.view(torch.float32))


def block_amaxes(split: Tensor, layout: Layout) -> Tensor:
    """The grid of `stored_amaxes`, of split blocks."""
    return stored_amaxes(largest(split).float(), layout)


def amaxes_within(x: Tensor, blocks: Blocks, layout: Layout, all_rows: int) -> Tensor:
    """The `block_amaxes` of a matrix with `all_rows`, as far as its rows `x` show them."""
    own = block_amaxes(blocks.split(x), layout)
    whole = own.new_zeros(Blocks(blocks.height, blocks.width).grid(all_rows, x.shape[1]))
    blocks.within(whole, len(x)).copy_(own)
    return whole


def block_bytes(
    x: Tensor,
    blocks: Blocks,
    layout: Layout,
    amaxes: Tensor | None,
    to_bytes: ToBytes = convert,
) -> tuple[Tensor, Tensor]:
    """The FP8 bytes of `x`, and the `stored_amaxes` that scaled them: its own unless given."""
    # Inductor would store a padded copy of `x`, if anything but the amax read `x` or the copy.
    sides = ((x.shape[dim], blocks.side(dim, x.dim())) for dim in range(1, x.dim()))
    is_ragged = any(side and not known(size % side == 0) for size, side in sides)
    avoids_padding = is_traced(x) and is_ragged
    split = blocks.split(x.abs() if avoids_padding else x)
    amaxes = block_amaxes(split, layout) if amaxes is None else amaxes
    scales = factors(amaxes, layout)
    if avoids_padding:
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        scales = scales[..., (rows + blocks.rows_above) // split.shape[-3], :]
        scales = scales[..., columns // split.shape[-1]]
        return to_bytes(x * scales, layout.format), amaxes
    return blocks.join(to_bytes(split * scales[..., None, :, None], layout.format), x), amaxes


def apply_descales(values: Tensor, descales: Tensor, layout: Layout) -> Tensor:
    """Multiply dense float32 `values`, in place, by the descale of each."""
    if not layout.has_block_scales:
        return values.mul_(descales)
    descales = descales.as_strided(*layout.scale_geometry(*values.shape))
    descales = as_float32(unswizzle(descales) if layout.swizzled else descales)
    height, width = layout.block
    by_row = descales if height == 1 else descales.repeat_interleave(height, 0)[: len(values)]
    values.unflatten(1, (-1, width)).mul_(by_row[:, :, None])
    return values


def dequantize(data: Tensor, descales: Tensor, layout: Layout) -> Tensor:
    """Under the finest level of scales alone."""
    values, factor = decode(data, layout.format)
    return apply_descales(values.mul_(factor), descales, layout)


def as_bfloat16(data: Tensor, descales: Tensor, layout: Layout, ends: Tensor | None) -> Tensor:
    """`dequantize` for Inductor to compile. Under MX and NVFP4's scales, bfloat16 is exact."""
    values, factor = decode(data, layout.format) if layout.format.bits == 4 else (data.float(), 1)
    # By index: a view as blocks would specialise on whether a symbolic row has only one.
    rows, columns = (torch.arange(size, device=data.device) for size in values.shape)
    slots = scale_slots(layout, values.shape, rows[:, None], columns // layout.block[1], ends)
    return (values * (as_float32(descales[slots]) * factor)).bfloat16()
