"""Async tensor parallelism. The values come from torch's own unpipelined forms of its operators."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed import _symmetric_memory as symmetric

import fp8_compile
from fp8_compile.hardware.targets import TARGETS
from tests.support.backends import TENSORWISE, Interpreted
from tests.support.ranks import fake_ranks, on_ranks
from tests.support.vendor import Vendor

ADDED = "the product is added to, converted or unpadded first"
ASYNC = {"_micro_pipeline_tp": True}
GATHER, SCATTER = "fused_all_gather_scaled_matmul", "fused_scaled_matmul_reduce_scatter"


class Parallel(nn.Module):
    def __init__(self, dim=1):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 48, bias=False), nn.Linear(32, 48)
        self.down, self.dim = nn.Linear(48, 32, bias=False), dim

    def forward(self, x):
        group = dist.group.WORLD
        x = collectives.all_gather_tensor_autograd(x, self.dim, group)
        partial = self.down(self.gate(x).relu() * self.up(x))
        return collectives.reduce_scatter_tensor_autograd(partial, "sum", self.dim, group) + 1


def fused_in(code):
    return re.findall(r"= torch\.ops\.symm_mem\.(\w+)", code)


class OnGloo(Vendor):
    """It gathers FP8 as bytes, as NCCL does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        functional = torch.ops._c10d_functional
        if op is functional.all_gather_into_tensor.default:
            return functional.wait_tensor(op(args[0].view(torch.uint8), *args[1:])).view(
                args[0].dtype
            )
        if op.overloadpacket is torch.ops.aten._scaled_mm_v2:  # which torch 2.16 calls
            return self.scaled_mm_v2(*args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)

    def scaled_mm_v2(
        self, a, b, a_scales, a_kinds, a_swizzles, b_scales, b_kinds, b_swizzles, bias, out_dtype,
        contraction_dim=(), use_fast_accum=False,
    ):  # fmt: skip
        kind = F.ScalingType.TensorWise if a_scales[0].numel() == 1 else F.ScalingType.RowWise
        assert a_kinds == b_kinds == [kind.value]
        assert a_swizzles == b_swizzles == [F.SwizzleType.NO_SWIZZLE.value]
        return self.scaled_mm(a, b, *a_scales, *b_scales, bias, None, out_dtype, use_fast_accum)


def same_results(rank, device):
    library = torch.library.Library("symm_mem", "IMPL")
    for name in (GATHER, SCATTER):

        def unpipelined(*args, name=name):
            with OnGloo(TARGETS["h100"], []):
                return getattr(symmetric, f"_{name}_fallback")(*args)

        library.impl(name, unpipelined, "CPU")
    for recipe, dim, trains in (
        ("tensorwise", 1, True),
        ("rowwise", 1, False),
        ("tensorwise", 0, False),
    ):
        torch.manual_seed(rank)
        model, found = Parallel(dim).bfloat16(), []
        x = (
            (torch.randn(3, 16, 32) * torch.logspace(-1, 1, 16)[:, None])
            .bfloat16()
            .requires_grad_(trains)
        )
        for options in ({}, ASYNC):
            torch.compiler.reset()
            compiled = Interpreted(model, recipe=recipe, **options)
            with symmetric._test_mode(), torch.set_grad_enabled(trains):
                found.append([output := compiled(x)])
                if trains:
                    found[-1] += torch.autograd.grad(output, [x, *model.parameters()], x.detach())
        assert fused_in(compiled.codes[0]) == [GATHER, SCATTER]
        assert "all_gather_into_tensor" not in re.sub(r"#.*", "", "".join(compiled.codes))
        assert not trains or GATHER in fused_in(compiled.codes[1])
        torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
def test_the_fused_operators_give_the_same_results():
    on_ranks(2, same_results)


@pytest.mark.parametrize(
    ("options", "trains", "gather", "scatter"),
    [
        pytest.param({}, False, "fused", "fused", marks=pytest.mark.core),
        ({"recipe": "rowwise"}, True, "not fused: it gathers in high precision", "fused"),
        ({"recipe": "blockwise"}, False, *["not fused: torch has fused forms only for"] * 2),
    ],
)
def test_the_report_says_what_is_fused(options, trains, gather, scatter):
    model, x = Parallel().bfloat16(), torch.randn(2, 64, 32).bfloat16().requires_grad_()
    with fake_ranks(2), symmetric._test_mode(), torch.set_grad_enabled(trains):
        explained = fp8_compile.explain(model, x, options=TENSORWISE | options | ASYNC)
    said = [gemm.overlap for gemm in explained.report.gemms if gemm.gemm == "output"]
    assert all(
        map(str.startswith, said, [f"all-gather {gather}"] * 2 + [f"reduce-scatter {scatter}"])
    )
    wanted = [name for name, how in ((GATHER, gather), (SCATTER, scatter)) if how == "fused"]
    assert fused_in(explained.forward_code) == wanted and said[2] in str(explained.report)
    summed = [x.overlap for x in explained.report.gemms if (x.fqn, x.gemm) == ("up", "grad_input")]
    assert summed == ["reduce-scatter not fused: " + ADDED] * trains


@pytest.mark.core
@pytest.mark.skipif(
    "config" not in inspect.signature(collectives.all_reduce).parameters,
    reason="collectives take a config from torch 2.16",
)
def test_collectives_with_a_config_are_fused_too():
    class Configured(Parallel):
        def forward(self, x):
            group, config = dist.group.WORLD, {"min_ctas": 2}
            x = collectives.all_gather_single(x, 1, group, config=config)
            partial = self.down(self.gate(x))
            return collectives.reduce_scatter_single(partial, "sum", 1, group, config=config)

    model, x = Configured().bfloat16(), torch.randn(2, 64, 32).bfloat16()
    with fake_ranks(2), symmetric._test_mode(), torch.no_grad():
        explained = fp8_compile.explain(model, x, options=TENSORWISE | ASYNC)
    assert fused_in(explained.forward_code) == [GATHER, SCATTER]
