"""The GPU's own operators on the CPU. The GEMMs accept only what aten's ScaledBlas.cpp does."""

import torch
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
            aten._scaled_grouped_mm: self.scaled_grouped_mm,
            torch.ops.fp8.matmul: self.emulated_mm,
            **attention.ON_THE_CPU,
        }
        return own.get(op.overloadpacket, op)(*args, **(kwargs or {}))

    def emulated_mm(self, a, b, a_descales, b_descales, ends, layouts, bias, out_dtype, *how):
        """In float64 like `scaled_mm`, so that the same operands give the same bits."""
        sides = zip((a, b), (a_descales, b_descales), parse_layouts(layouts), strict=True)
        left, right = (
            dequantize(x, descales, layout).double() if layout.has_block_scales
            else x.double() * descales
            for x, [descales], layout in sides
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

    def scaled_grouped_mm(
        self, a, b, scale_a, scale_b, offs, bias=None, scale_result=None, out_dtype=None,
        use_fast_accum=False,
    ):  # fmt: skip
        assert self.target.arch == "sm90" and out_dtype == torch.bfloat16
        assert a.dtype == b.dtype == torch.float8_e4m3fn and offs.dtype == torch.int32
        assert a.stride(1) == 1 == b.stride(-2) and scale_a.dim() == 1 == scale_b.stride(-1)
        assert not any(n % 16 for n in (a.shape[1], a.stride(0), *b.shape[-2:], b.stride(-1)))
        edges, count = [0, *offs.tolist()], len(offs)
        spans = [slice(*edges[group : group + 2]) for group in range(count)]
        if b.dim() == 2:
            assert all(span.stop % 16 == 0 and span.stop > span.start for span in spans)
            products = torch.stack([a[:, span].double() @ b[span].double() for span in spans])
            return (products * scale_a.view(count, -1, 1) * scale_b.view(count, 1, -1)).to(
                out_dtype
            )
        out = torch.full((len(a), b.shape[2]), torch.nan, dtype=out_dtype)
        for group, span in enumerate(spans):
            out[span] = a[span].double() @ b[group].double() * scale_a[span, None] * scale_b[group]
        return out
