"""The GPU's own operators on the CPU. The GEMMs accept only what torch's source does.

That is aten's ScaledBlas.cpp and GroupedBlas.cpp, and MSLK's mx8mx8bf16_grouped.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_compile.numerics.layouts import parse_layouts
from fp8_compile.numerics.reference import dequantize
from tests.support import attention

aten = torch.ops.aten


def _has(scale, shape, strides):
    dims = zip(shape, scale.stride(), strides, strict=True)
    return scale.shape == shape and all(size <= 1 or have == want for size, have, want in dims)


def _mx_scales(scale, rows, depth, is_amd):
    assert scale.is_contiguous()
    blocks = -(-depth // 128) * 4
    assert scale.numel() == -(-rows // 128) * 128 * blocks
    row, block = torch.arange(rows)[:, None], torch.arange(depth)[None, :] // 32
    if is_amd:
        assert rows % 16 == 0 and depth % 128 == 0
        index = row * blocks + block
    else:  # cuBLAS: 128x4 tiles in row-major order, each interleaving its four runs of 32 rows
        tile = row // 128 * (blocks // 4) + block // 4
        index = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    exponent = scale.view(torch.uint8).flatten()[index].double()
    return torch.where(exponent == 255, torch.nan, 2 ** (exponent - 127))


def _nvfp4_values(data, inner, outer):
    data, magnitudes = data.view(torch.uint8).long(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([data % 16, data // 16], 2).flatten(1)
    (rows, depth), blocks = codes.shape, -(-codes.shape[1] // 64) * 4
    assert inner.dtype == torch.float8_e4m3fn and inner.is_contiguous()
    assert inner.numel() == -(-rows // 128) * 128 * blocks
    assert outer.dtype == torch.float32 and outer.numel() == 1
    row, block = torch.arange(rows)[:, None], torch.arange(depth)[None, :] // 16
    tile = row // 128 * (blocks // 4) + block // 4
    index = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    return magnitudes[codes % 8] * (1 - codes // 8 * 2) * inner.double().flatten()[index] * outer


def _scaling(data, scale):
    """Each kind that a row-major operand's scale could be, with the scale of each element."""
    rows, depth = data.shape
    blocks = -(-depth // 128)
    assert scale.dtype == torch.float32
    kinds = {}
    if scale.numel() == 1:
        kinds["tensor"] = scale.reshape(())
    if scale.dim() == 2:
        spread = scale.repeat_interleave(128, 1)[:, :depth]
        if scale.shape == (rows, 1) and scale.is_contiguous():
            kinds["row"] = scale
        if _has(scale, (rows, blocks), (1, rows)) and rows % 8 == 0:
            kinds["1x128"] = spread
        if _has(scale, (-(-rows // 128), blocks), (blocks, 1)) and blocks % 4 == 0:
            kinds["128x128"] = spread.repeat_interleave(128, 0)[:rows]
    return kinds


class Vendor(TorchDispatchMode):
    def __init__(self, target, calls):
        super().__init__()
        self.target, self.calls = target, calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten.mm.dtype, aten.mm.dtype_out):
            return self.mm_to_float32(*args, **(kwargs or {}))
        own = {
            aten._scaled_mm: self.scaled_mm,
            aten._scaled_mm_v2: self.nvfp4_mm,
            aten._scaled_grouped_mm: self.scaled_grouped_mm,
            aten._scaled_grouped_mm_v2: self.cublas_grouped_mm,
            torch.ops.fp8.matmul: self.emulated_mm,
            **attention.ON_THE_CPU,
        }
        return own.get(op.overloadpacket, op)(*args, **(kwargs or {}))

    def emulated_mm(self, a, b, a_descales, b_descales, ends, layouts, bias, out_dtype, *how):
        """In float64 like `scaled_mm`, so that the same operands give the same bits."""
        sides = zip((a, b), (a_descales, b_descales), parse_layouts(layouts), strict=True)
        left, right = (
            dequantize(x, descales, layout).double() * math.prod(outer) if layout.has_block_scales
            else x.double() * descales
            for x, [descales, *outer], layout in sides
        )  # fmt: skip
        return (left @ right.T + (0 if bias is None else bias)).to(out_dtype)

    def mm_to_float32(self, a, b, out_dtype, out=None):
        assert a.dtype == b.dtype == torch.bfloat16 and out_dtype == torch.float32
        return torch.mm(a.float(), b.float(), out=out)

    def scaled_mm(
        self, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None,
        use_fast_accum=False, out=None,
    ):  # fmt: skip
        target = self.target
        if target.arch == "sm100" and scale_a.numel() == scale_b.numel() == 1:
            assert all(1 in x.stride() and max(x.stride()) % 16 == 0 for x in (a, b))
        else:
            assert a.stride(1) == 1 and b.stride(0) == 1
        assert a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0
        assert all(("fnuz" in str(x.dtype)) == (target.flavor == "fnuz") for x in (a, b))
        assert target.is_amd or not a.dtype == b.dtype == torch.float8_e5m2
        assert bias is None or bias.dtype == out_dtype != torch.float32
        if scale_a.dtype == torch.float8_e8m0fnu:
            assert target.arch in ("sm100", "sm120", "gfx950")
            assert not target.is_amd or (out_dtype != torch.float32 and bias is None)
            left = _mx_scales(scale_a, *a.shape, target.is_amd)
            right = _mx_scales(scale_b, *b.T.shape, target.is_amd)
        else:
            pairs = [("tensor", "tensor"), ("row", "row")]
            if target.arch == "sm90":
                pairs += [("128x128", "1x128"), ("1x128", "128x128"), ("1x128", "1x128")]
            lefts, rights = _scaling(a, scale_a), _scaling(b.T, scale_b.t())
            [pair, *_] = [(x, y) for x, y in pairs if x in lefts and y in rights]
            if pair == ("row", "row"):
                assert "e4m3" in str(b.dtype)
                assert not target.is_amd or out_dtype == torch.bfloat16
            left, right = lefts[pair[0]], rights[pair[1]]
        self.calls.append({"a": a.clone(), "b": b.T.clone(), "fast_accum": use_fast_accum})
        result = (a.double() * left) @ (b.T.double() * right).T
        result = (result if bias is None else result + bias).to(out_dtype)
        return result if out is None else out.copy_(result)

    def nvfp4_mm(
        self, a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype, *_
    ):
        assert self.target.arch in ("sm100", "sm120")
        assert a.dtype == b.dtype == torch.float4_e2m1fn_x2 and a.stride(1) == 1 == b.stride(0)
        assert a.shape[1] % 16 == 0 and b.shape[1] % 16 == 0
        assert recipe_a == recipe_b == [2, 0] and swizzle_a[0] == swizzle_b[0] == 1
        assert bias is None or bias.dtype == out_dtype != torch.float32
        left, right = _nvfp4_values(a, *scale_a), _nvfp4_values(b.T, *scale_b)
        self.calls.append({"a": a.view(torch.uint8).clone(), "b": b.T.view(torch.uint8).clone()})
        return (left @ right.T + (0 if bias is None else bias)).to(out_dtype)

    def scaled_grouped_mm(
        self, a, b, scale_a, scale_b, offs, bias=None, scale_result=None, out_dtype=None,
        use_fast_accum=False,
    ):  # fmt: skip
        assert a.dtype == b.dtype == torch.float8_e4m3fn and out_dtype == torch.bfloat16
        assert bias is None and scale_a.dtype == scale_b.dtype
        pairs, count = _groups(a, b, offs), len(offs)
        if scale_a.dtype == torch.float8_e8m0fnu:
            return self.mx_grouped_mm(a, b, scale_a, scale_b, pairs)
        assert self.target.arch == "sm90" and scale_a.dim() == 1 == scale_b.stride(-1)
        lefts = (
            scale_a.view(count, -1) if b.dim() == 2 else _packed(scale_a, pairs, 0, lambda m, k: m)
        )
        sides = zip(pairs, lefts, scale_b.view(count, -1), strict=True)
        return _joined([x @ y.T * left[:, None] * right for (x, y), left, right in sides], a, b)

    def mx_grouped_mm(self, a, b, scale_a, scale_b, pairs):
        assert self.target.arch == "sm100" and scale_a.dim() == scale_b.dim() == 2
        assert all(x.is_contiguous() for x in (a, b.mT, scale_a, scale_b)) and len(scale_a) >= len(
            a
        )

        def size(rows, depth):
            return -(-rows // 128) * 128 * -(-depth // 128) * 4

        if b.dim() == 2:
            assert len(scale_b) >= b.shape[1]
        else:
            assert scale_b.shape == (len(b), size(*b.mT.shape[1:]))
            if len(a) < len(b):  # it takes the average group for empty, and returns
                return _joined([], a, b)

        def scaled(x, scale):
            """It reads whole tiles of scales, and zeros beyond the contraction."""
            assert x.shape[1] % 32 == 0
            x = F.pad(x, (0, -x.shape[1] % 128))
            return x * _mx_scales(scale, *x.shape, is_amd=False)

        scales = _packed(scale_a, pairs, 0, size), _packed(scale_b, pairs, 1, size)
        sides = zip(pairs, *scales, strict=True)
        return _joined(
            [scaled(x, left) @ scaled(y, right).T for (x, y), left, right in sides], a, b
        )

    def nvfp4_grouped_mm(self, a, b, scales_a, scales_b, offs):
        """As `mx_grouped_mm`. `offs` counts elements, and each group has an outer scale."""
        a, b = a.view(torch.uint8), b.view(torch.uint8)
        assert self.target.arch == "sm100" and a.is_contiguous() and b.mT.is_contiguous()
        assert scales_a[0].dim() == scales_b[0].dim() == 2 and len(scales_a[0]) >= len(a)
        pairs = _groups(a, b, offs // 2 if b.dim() == 2 else offs)

        def size(rows, pairs_in_a_row):
            return -(-rows // 128) * 128 * -(-pairs_in_a_row // 32) * 4

        assert b.dim() == 2 or scales_b[0].shape == (len(b), size(*b.mT.shape[1:]))
        left, right = (
            [
                _nvfp4_values(F.pad(pair[side], (0, -pair[side].shape[1] % 32)).byte(), *scales)
                for pair, *scales in zip(
                    pairs, _packed(inner, pairs, side, size), outer, strict=True
                )
            ]
            for side, (inner, outer) in enumerate((scales_a, scales_b))
        )
        return _joined([x @ y.T for x, y in zip(left, right, strict=True)], a, b)

    def cublas_grouped_mm(
        self, a, b, scales_a, kinds_a, swizzles_a, scales_b, kinds_b, swizzles_b, offs=None,
        bias=None, out_dtype=None, contraction_dim=(), use_fast_accum=False,
    ):  # fmt: skip
        if a.dtype == torch.float4_e2m1fn_x2:
            assert kinds_a == kinds_b == [2, 0] and swizzles_a[0] == swizzles_b[0] == 1
            assert bias is None and out_dtype == torch.bfloat16
            return self.nvfp4_grouped_mm(a, b, scales_a, scales_b, offs)
        pairs, scales = _groups(a, b, offs), [*scales_a, *scales_b]
        assert kinds_a == kinds_b and bias is None and not (swizzles_a or swizzles_b)
        assert all(x.dtype == torch.float32 and x.stride() == (1,) for x in scales)
        if kinds_a == [F.ScalingType.TensorWise.value]:
            assert self.target.arch in ("sm90", "sm100") and torch.float8_e4m3fn in (
                a.dtype,
                b.dtype,
            )
            sides = zip(pairs, *scales, strict=True)
            return _joined(
                [x @ y.T * left * right for (x, y), left, right in sides], a, b, out_dtype
            )
        assert kinds_a == [F.ScalingType.BlockWise1x128.value] and self.target.arch == "sm90"
        assert a.dtype == b.dtype == torch.float8_e4m3fn and not use_fast_accum and b.dim() == 2

        def scaled(x, scale):
            assert len(x) % 4 == 0
            return x * scale.view(-1, len(x)).T.repeat_interleave(128, 1)[:, : x.shape[1]]

        scales = (_packed(x, pairs, n, lambda m, k: m * -(-k // 128)) for n, x in enumerate(scales))
        sides = zip(pairs, *scales, strict=True)
        products = [scaled(x, left) @ scaled(y, right).T for (x, y), left, right in sides]
        return _joined(products, a, b, out_dtype)


def _groups(a, b, offs):
    """Each group's two operands in float64, with rows along the contraction."""
    assert offs.dtype == torch.int32 and offs.is_contiguous() and len(offs) <= 1024
    assert a.stride(1) == 1 == b.stride(-2)
    assert not any(n % 16 for n in (a.shape[1], a.stride(0), *b.shape[-2:], b.stride(-1)))
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    if b.dim() == 3:
        return [(a[span].double(), y.T.double()) for span, y in zip(spans, b, strict=True)]
    assert all(span.stop % 16 == 0 and span.start < span.stop <= len(b) for span in spans)
    return [(a[:, span].double(), b[span].T.double()) for span in spans]


def _packed(scales, pairs, side, size):
    """Each group's scales, where they follow each other and take `size(rows, depth)` elements."""
    sizes = [size(*pair[side].shape) for pair in pairs]
    return scales.flatten()[: sum(sizes)].split(sizes)


def _joined(products, a, b, dtype=torch.bfloat16):
    """The rows of no group are left unwritten."""
    if b.dim() == 2:
        return torch.stack(products).to(dtype)
    unwritten = torch.full((len(a), b.shape[2]), torch.nan, dtype=torch.float64)
    return torch.cat([*products, unwritten])[: len(a)].to(dtype)
