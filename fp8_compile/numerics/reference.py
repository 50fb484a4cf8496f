"""The definition of every scaling operation, in plain torch.

These are the twins of the Triton kernels. They run where FP8 is emulated, and Inductor compiles
them where our templates are turned off.
A `scale` multiplies a value before rounding; a `descale` is what the GEMM multiplies by afterwards.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile._torch import blas
from fp8_compile._torch.nodes import known
from fp8_compile._torch.wrapper import is_traced
from fp8_compile.numerics.blocks import Blocks, largest
from fp8_compile.numerics.formats import Format, decode, encode, magnitude_bits, widen
from fp8_compile.numerics.layouts import Layout, Size

ToBytes = Callable[[Tensor, Format], Tensor]
Multiply = Callable[[Tensor, Tensor], Tensor]
# An operand's float32 values, and the tensor or row descales that are yet to be applied.
Factored = tuple[Tensor, Tensor | None]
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


def scale(amax: Tensor, format: Format, rounding: str, margin: int = 0) -> Tensor:
    largest = torch.full_like(amax, format.max, dtype=torch.float64)
    exact = (largest / amax.double().clamp(min=MIN_AMAX)).float()
    if rounding == "pow2":
        exact = (exact.view(torch.int32) & _INFINITY_BITS).view(torch.float32)
    if rounding == "pow16":
        exponent = ((magnitude_bits(exact) >> 23) - 127) & -4
        exact = ((exponent + 127).clamp(min=0) << 23).view(torch.float32)
    return exact * 2.0**-margin if margin else exact


def descale(scale: Tensor, amax: Tensor) -> Tensor:
    # Through float64 because a GPU's float32 division is approximate.
    inverse = scale.double().reciprocal().float()
    # Saturation would hide an infinity from loss scaling.
    return torch.where(amax < math.inf, inverse, math.nan)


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
    """`x` transposed and padded with zeros as `layout` says."""
    rows, columns = layout.shape(*x.shape)
    x = x.t() if layout.transposed else x
    if layout.multiples == (1, 1):
        return x
    return F.pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0]))


def convert(values: Tensor, format: Format) -> Tensor:
    """What `encode` gives, by torch's own conversion. Consumes `values`."""
    if is_traced(values):  # a compiled conversion can be wrong: see `formulas.conversion_ptx`
        return encode(values, format)
    return values.clamp_(-format.max, format.max).to(format.dtype).view(torch.uint8)


def saturate(values: Tensor, format: Format) -> Tensor:
    """`convert`, to be traced for AMD. Not `clamp`: Triton's minimum and maximum lose a NaN."""
    values = torch.where(values > format.max, format.max, values)
    return torch.where(values < -format.max, -format.max, values).to(format.dtype).view(torch.uint8)


def _widen(x: Tensor, to_bytes: ToBytes) -> Tensor:
    return x if to_bytes is convert else widen(x)  # only traced code needs it


def _scaled_bytes(x: Tensor, scale: Tensor, layout: Layout, to_bytes: ToBytes) -> Tensor:
    """The FP8 bytes of `x` under one scale, or one for each row of the result."""
    scale = scale.reshape(1, -1) if layout.transposed else scale.reshape(-1, 1)
    return to_bytes(_widen(x, to_bytes) * scale, layout.format)


def cast_all(
    x: Tensor, scales: Sequence[Tensor], layouts: Sequence[Layout], to_bytes: ToBytes = convert
) -> Iterator[tuple[Any, ...]]:
    """Each layout with its bytes, and its descales if it has blocks; the others take `scales`.

    An `x` that is FP8 already is only rearranged.
    """
    given, by_scale = iter(scales), {}
    for layout in layouts:
        if layout.has_block_scales:
            yield layout, *cast_blocks(x, layout, to_bytes)
            continue
        if x.dtype == layout.format.dtype:
            yield layout, orient(x.view(torch.uint8), layout)
            continue
        scale = next(given)
        key = id(scale), layout.canonical()
        if key not in by_scale:
            by_scale[key] = _scaled_bytes(x, scale, layout, to_bytes)
        yield layout, orient(by_scale[key], layout)


def row_major(x: Tensor) -> Tensor:
    return x[None].contiguous()[0]  # in two dimensions a CPU transposes on one core, and slowly


def stored_amaxes(amaxes: Tensor, layout: Layout) -> Tensor:
    """As much of each amax as its scale depends on: for MX, the E8M0 byte."""
    if layout.scheme.is_e8m0:
        return mx_exponent(amaxes, layout.format, layout.rounding).to(torch.uint8)
    return amaxes


def factors(amaxes: Tensor, layout: Layout, margin: int = 0) -> Tensor:
    """The scales that go with `stored_amaxes`."""
    if layout.scheme.is_e8m0:
        return ((254 - amaxes.int()).clamp(min=0) << 23).view(torch.float32)
    return scale(amaxes, layout.format, layout.rounding, margin)


def descales(amaxes: Tensor, layout: Layout) -> Tensor:
    """The descales that go with `stored_amaxes`."""
    return amaxes if layout.scheme.is_e8m0 else descale(factors(amaxes, layout), amaxes)


def as_float32(descales: Tensor) -> Tensor:
    if descales.is_floating_point():
        return descales
    exponent = descales.int()
    bits = torch.where(exponent == 0, 1 << 22, exponent << 23)  # 2**-127 is subnormal
    return torch.where(exponent == E8M0_NAN, math.nan, bits.view(torch.float32))


def arrange_descales(grid: Tensor, layout: Layout, shape: Sequence[Size]) -> Tensor:
    """A grid of descales as the GEMM takes them, for FP8 data of this padded `shape`."""
    if layout.has_one_scale:
        return grid.reshape([])
    across, along = layout.scale_geometry(*shape)[0] if layout.has_block_scales else (shape[0], 1)
    grid = F.pad(grid, (0, along - grid.shape[1], 0, across - grid.shape[0]))
    if not layout.has_block_scales:
        return grid
    if layout.swizzled:
        return swizzle(grid)
    return (grid.t() if layout.scheme.has_rows_adjacent else grid).flatten()


def block_amaxes(split: Tensor, layout: Layout) -> Tensor:
    """The grid of `stored_amaxes`, of split blocks."""
    return stored_amaxes(largest(split).float(), layout)


def amaxes_within(x: Tensor, blocks: Blocks, layout: Layout, all_rows: int) -> Tensor:
    """The `block_amaxes` of a matrix with `all_rows`, as far as its rows `x` show them."""
    own = block_amaxes(blocks.split(x), layout)
    whole = own.new_zeros(Blocks.of(layout).grid(all_rows, x.shape[1]))
    blocks.within(whole, len(x)).copy_(own)
    return whole


def block_bytes(
    x: Tensor,
    blocks: Blocks,
    layout: Layout,
    amaxes: Tensor | None,
    margin: int = 0,
    to_bytes: ToBytes = convert,
) -> tuple[Tensor, Tensor]:
    """The FP8 bytes of `x`, and the `stored_amaxes` that scaled them: its own unless given."""
    # Inductor would store a padded copy of `x`, if anything but the amax read `x` or the copy.
    is_ragged = blocks.width and not known(x.shape[-1] % blocks.width == 0)
    avoids_padding = is_traced(x) and x.dim() == 2 and is_ragged
    split = blocks.split(x.abs() if avoids_padding else x)
    amaxes = block_amaxes(split, layout) if amaxes is None else amaxes
    scales = factors(amaxes, layout, margin)
    if avoids_padding:
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        scales = scales[(rows + blocks.rows_above) // split.shape[1]][:, columns // split.shape[3]]
        return to_bytes(x * scales, layout.format), amaxes
    return blocks.join(to_bytes(split * scales[..., None, :, None], layout.format), x), amaxes


def cast_blocks(x: Tensor, layout: Layout, to_bytes: ToBytes = convert) -> tuple[Tensor, Tensor]:
    """The FP8 bytes of `x`, and each block's descale: float32, or for MX the E8M0 byte."""
    values = row_major(orient(_widen(x, to_bytes), layout))
    data, amaxes = block_bytes(values, Blocks(*layout.block), layout, None, to_bytes=to_bytes)
    return data, arrange_descales(descales(amaxes, layout), layout, values.shape)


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
    values, factor = decode(data, layout.format)
    return apply_descales(values.mul_(factor), descales, layout)


def mx_as_bfloat16(data: Tensor, descales: Tensor) -> Tensor:
    """The values of row-major MX data, exactly. For Inductor to compile, on a chip with FP8."""
    # By index: a view as blocks would specialise on whether a symbolic row has only one.
    rows, columns = (torch.arange(size, device=data.device) for size in data.shape)
    blocks = rows[:, None] * (data.shape[1] // 32) + columns // 32
    return (data.float() * as_float32(descales[blocks])).bfloat16()


def factored(data: Tensor, descales: Tensor, layout: Layout) -> Factored:
    if layout.has_block_scales:
        return dequantize(data, descales, layout), None
    values, factor = decode(data, layout.format)
    return values, descales * factor


def product(a: Factored, b: Factored, multiply: Multiply) -> Tensor:
    """`a @ b.T` as float32."""
    out = multiply(a[0], b[0])
    descales = [side for side in (a[1], None if b[1] is None else b[1].t()) if side is not None]
    if len(descales) == 2 and not descales[0].dim():
        descales = [descales[0] * descales[1]]
    return functools.reduce(Tensor.mul_, descales, out)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_descales: Tensor,
    b_descales: Tensor,
    a_layout: Layout,
    b_layout: Layout,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    multiply: Multiply = blas.linear,
) -> Tensor:
    """`a @ b.T + bias` on the FP8 values, accumulated in float32."""
    out = product(factored(a, a_descales, a_layout), factored(b, b_descales, b_layout), multiply)
    return (out if bias is None else out.add_(bias)).to(out_dtype)
