"""What a process on the stand-in must do first, and what it can then observe."""

import ast
import contextlib
import ctypes
import dataclasses
import functools
import re
import warnings
from collections import defaultdict
from unittest import mock

import torch
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._pytree import tree_map_only

from fp8_compile.offline.launches import replay

_COMPUTE = re.compile(r"cutlass|gemm|flash|fmha|^triton_tem_", re.IGNORECASE)


def _empty_on(device, tree):
    def empty(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    return tree_map_only(torch.Tensor, empty, tree)


def _without_data(op, *args, **kwargs):
    return _empty_on(args[0].device, op(*_empty_on("meta", args), **kwargs))


@functools.cache
def replace_cudnn():
    """cuDNN finds no engine for the stand-in, so its attention only allocates its results."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for suffix in ("", "_backward"):
            op = getattr(torch.ops.aten, f"_scaled_dot_product_cudnn_attention{suffix}").default
            library.impl(op, functools.partial(_without_data, op), "CUDA")
    return library


def attention_in(code):
    """The kinds of fused attention that output code calls."""
    return re.findall(r"= torch\.ops\.aten\._scaled_dot_product_([a-z]+)_attention\.", code)


@dataclasses.dataclass
class Seen:
    # What the driver saw, by kind: "kernel", "gemm" (cuBLAS), "copy", "wait", "replay" (a graph).
    # What a graph launches is under "replayed_kernel" and so on.
    journal: dict = dataclasses.field(default_factory=lambda: defaultdict(list))
    # The code of each compiled graph that was called, and its arguments without their data.
    calls: list = dataclasses.field(default_factory=list)

    @property
    def launches(self):
        """Those that `explain` counts: not GEMMs, attention or a CUDA graph's input copies."""
        names = self.journal.get("replayed_kernel") or self.journal["kernel"]
        return [name for name in names if not _COMPUTE.search(name)]

    @property
    def traffic_bytes(self):
        """Counted as `explain` counts it, but from the code that really ran."""
        return sum(each.traffic_bytes for call in self.calls for each in replay(*call))

    @property
    def attention(self):
        return [kind for code, _ in self.calls for kind in attention_in(code)]

    def compiled_only(self):
        kernels = [name for name in self.journal["kernel"] if name.startswith(("triton_", "fp8_"))]
        return Seen({"kernel": kernels}, self.calls)


def _code_of(graph):
    """With its kernels as strings, which `replay` reads. From torch 2.16 they are plain `def`s."""
    sources = getattr(graph, "kernel_sources", None)
    if not sources:
        return graph.source_code
    module = ast.parse(graph.source_code)
    for index, node in enumerate(module.body):
        if isinstance(node, ast.FunctionDef) and node.name in sources:
            definition = f"{node.name} = async_compile.triton{sources[node.name]!r}"
            [module.body[index]] = ast.parse(definition).body
        elif isinstance(node, ast.FunctionDef) and node.decorator_list:  # what those kernels call
            module.body[index] = ast.Pass()
    return ast.unparse(module)


@contextlib.contextmanager
def observed():
    """Yields a `Seen`, which is filled in when the block ends."""
    driver, seen, call = ctypes.CDLL("libcuda.so.1"), Seen(), CompiledFxGraph.__call__

    def noted_call(graph, inputs):
        seen.calls.append((_code_of(graph), _empty_on("meta", list(inputs))))
        return call(graph, inputs)

    driver.stand_in_close_journal.restype = ctypes.c_char_p
    driver.stand_in_open_journal()
    try:
        with mock.patch.object(CompiledFxGraph, "__call__", noted_call):
            yield seen
    finally:
        for line in driver.stand_in_close_journal().decode().splitlines():
            kind, what = line.split(" ", 1)
            seen.journal[kind].append(what)
