"""Graphs of compiled autograd, which traces whole backward passes, ours among them, once more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fp8_compile._torch.nodes import tree_leaves
from fp8_compile.compiler import Compiler, compile_operators
from fp8_compile.config import Config
from fp8_compile.ir.vendor_calls import VendorCall
from fp8_compile.runtime.planning import operator_plan
from fp8_compile.verify import vendor


def compile_backward(
    module: fx.GraphModule, examples: Sequence[Any], config: Config, compiler: Compiler
) -> Callable[..., Any]:
    """Lower our operators, and convert nothing: each GEMM was decided with its forward pass."""
    devices = (x.device for x in tree_leaves(examples) if isinstance(x, torch.Tensor))
    device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    plan = operator_plan(device, config)
    calls = filter(None, map(VendorCall.text_of, module.graph.nodes)) if plan.verify else ()
    plan = replace(plan, failed_vendor_calls=vendor.failing(calls, device, vendor.Library()))
    return compile_operators(module, examples, plan, compiler)
