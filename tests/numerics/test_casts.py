"""FP8 bytes and scales against ml_dtypes and torchao, with no tolerance."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from fp8_compile.ir import ops
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import FORMATS, decode, encode, widen
from fp8_compile.numerics.layouts import Layout
from tests.support import oracle

pytestmark = pytest.mark.core
FP8_FORMATS = {name: x for name, x in FORMATS.items() if x.bits == 8}  # see also test_nvfp4.py
EVERY_16_BITS = torch.arange(-(2**15), 2**15).to(torch.int16)
EVERY_BF16 = EVERY_16_BITS.view(torch.bfloat16)


def ml_dtype(format):
    return oracle.DTYPES[format.name[:4], format.flavor]


def expected_bytes(values, format):
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(oracle.round_to(values.numpy(), ml_dtype(format)).view(np.uint8))


@pytest.mark.parametrize("format", FP8_FORMATS.values(), ids=FP8_FORMATS)
@pytest.mark.parametrize("scale", [1.0, 0.7391, 2.0**-20, 3e30])
def test_every_bfloat16_value(format, scale):
    values = EVERY_BF16.float() * scale
    got, is_nan = encode(values, format), values.isnan()
    assert torch.equal(got[~is_nan], expected_bytes(values[~is_nan], format))
    assert got[is_nan].view(format.dtype).float().isnan().all()


@pytest.mark.parametrize("format", FP8_FORMATS.values(), ids=FP8_FORMATS)
def test_ties_and_their_float32_neighbours(format):
    grid = torch.arange(128, dtype=torch.uint8).view(format.dtype).float()
    grid = grid[grid.isfinite()]
    ties = (grid[1:] + grid[:-1]) / 2
    codes = torch.arange(len(ties))
    assert torch.equal(encode(ties, format), (codes + codes % 2).to(torch.uint8))
    assert torch.equal(encode(ties.nextafter(grid[:-1]), format), codes.to(torch.uint8))
    assert torch.equal(encode(ties.nextafter(grid[1:]), format), (codes + 1).to(torch.uint8))


@pytest.mark.parametrize("format", FP8_FORMATS.values(), ids=FP8_FORMATS)
def test_decoding_every_finite_byte(format):
    data = torch.arange(256, dtype=torch.uint8).view(format.dtype)
    values, factor = decode(data, format)
    finite = data.float().isfinite()
    assert torch.equal((values * factor)[finite], data.float()[finite])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fused_producer_is_rounded_to_its_dtype(dtype):
    x = EVERY_16_BITS.view(dtype)
    got = torch.compile(lambda x: widen(x * 1.37))(x)
    torch.testing.assert_close(got, (x * 1.37).float(), rtol=0, atol=0, equal_nan=True)


def cast(x, layout):
    amaxes = [ops.amax(x, layout.amax_dim, None, "")] if layout.takes_amax else []
    return ops.cast(x, amaxes, str(layout), None)


@pytest.mark.parametrize("format", FP8_FORMATS.values(), ids=FP8_FORMATS)
@pytest.mark.parametrize(
    ("granularity", "block", "rounding"),
    [
        ("tensor", (None, None), "exact"),
        ("row", (1, None), "pow2"),
        ("1x128", (1, 128), "pow2"),
        ("1x128", (1, 128), "exact"),
        ("128x128", (128, 128), "pow2"),
        ("mx", (1, 32), "ceil"),
        ("mx", (1, 32), "floor"),
    ],
)
def test_every_finite_bfloat16_value_under_each_scaling(format, granularity, block, rounding):
    x = EVERY_BF16.nan_to_num(0, 0, 0).reshape(256, 256)
    layout = Layout(format, granularity, rounding)
    data, descales = cast(x, layout)
    style = {"exact": False, "pow2": True}.get(rounding, rounding)
    values, scales = oracle.quantize(x, ml_dtype(format), block, style)
    assert torch.equal(data.view(torch.uint8), torch.from_numpy(values.view(np.uint8)))
    got = reference.apply_descales(torch.ones(256, 256), descales, layout)
    assert torch.equal(got, torch.from_numpy(1 / scales))


TORCHAO = """
import sys, torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torch.utils._python_dispatch import TorchDispatchMode

class Capture(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if types:
            return NotImplemented
        if op is not torch.ops.aten._scaled_mm.default:
            return op(*args, **(kwargs or {}))
        calls.append([args[0].view(torch.uint8).clone(), args[1].T.view(torch.uint8).clone()])
        return torch.zeros(len(args[0]), args[1].shape[1], dtype=x.dtype)

x, weight, grad = torch.load(sys.argv[1])
result = {}
for name in ("tensorwise", "rowwise", "rowwise_with_gw_hp"):
    calls = result[name] = []
    model = torch.nn.Sequential(torch.nn.Linear(*weight.T.shape, bias=False, dtype=x.dtype))
    model[0].weight.data = weight
    convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(name))
    with Capture():
        model(x.clone().requires_grad_()).backward(grad)
for name, mode in (("ceil", Mode.RCEIL), ("floor", Mode.FLOOR)):
    parts = to_mx(x, torch.float8_e4m3fn, 32, mode, is_swizzled_scales=True)
    result[name] = [part.view(torch.uint8) for part in parts]
torch.save(result, sys.argv[1])
"""


@pytest.fixture(scope="module")
def torchao(tmp_path_factory):
    """Its bytes, from a process of its own because importing it patches Inductor."""
    if find_spec("torchao") is None:
        pytest.skip("needs torchao")
    generator = torch.Generator().manual_seed(0)
    inputs = [
        (torch.randn(shape, generator=generator) * torch.logspace(-2, 2, shape[1])).bfloat16()
        for shape in ((256, 128), (48, 128), (256, 48))
    ]
    file = tmp_path_factory.mktemp("torchao") / "bytes.pt"
    torch.save(inputs, file)
    subprocess.run([sys.executable, "-c", TORCHAO, file], check=True)
    return inputs, torch.load(file)


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_torchao_gives_its_gemms_the_same_bytes(torchao, name):
    from tests.support.backends import Interpreted, step

    (x, weight, grad), theirs = torchao
    layer = torch.nn.Linear(128, 48, bias=False, dtype=torch.bfloat16)
    layer.weight.data = weight
    model = Interpreted(layer, recipe=name)
    step(layer, model, x, grad)

    def contents(operands):
        return tuple(each.contiguous().view(torch.uint8).numpy().tobytes() for each in operands)

    assert len(theirs[name]) == (2 if name == "rowwise_with_gw_hp" else 3)
    assert {contents([c["a"], c["b"]]) for c in model.gemms} == set(map(contents, theirs[name]))


@pytest.mark.parametrize("rounding", ["ceil", "floor"])
def test_torchao_gives_the_same_mx_bytes_and_swizzled_scales(torchao, rounding):
    (x, _, _), theirs = torchao
    data, scales = cast(x, Layout(FORMATS["e4m3fn"], "mx", rounding, swizzled=True))
    assert torch.equal(scales, theirs[rounding][0].flatten())
    assert torch.equal(data.view(torch.uint8), theirs[rounding][1])
