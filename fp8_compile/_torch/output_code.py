"""Running Inductor's GPU output code on another device, with stand-ins for its kernels."""

import ast
import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "load"]

KernelFactory = Callable[[str, str], Callable[..., None]]  # name and source -> launcher


class _Redirect(ast.NodeTransformer):
    """Points the code's uses of the GPU at the names that `load` supplies."""

    def __init__(self, supplied: set[str], device: str) -> None:
        self.supplied, self.device = supplied, device

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        return None if ast.unparse(node.targets[0]) in self.supplied else self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        node.names = [n for n in node.names if (n.asname or n.name) not in self.supplied]
        return node if node.names else None

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        if function in ("torch.cuda._DeviceGuard", "torch.cuda.set_device"):
            return ast.parse("no_device_switch()", mode="eval").body
        if function in ("device", "torch.device"):
            return ast.parse(f"torch.device({self.device!r})", mode="eval").body
        return self.generic_visit(node)


def _unchecked(kernels: list[Any], *work: Any, **more: Any) -> list[Any]:
    return kernels


def load(
    code: str, device: str, kernel: KernelFactory, checked: Callable[..., Any] = _unchecked
) -> Callable[[list[Any]], Any]:
    """The code's `call` function, with its buffers on `device`.

    `checked` stands in for `verify.checked`. Each kernel that it is given has a `name`, a `source`
    and a `run`.
    """

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=device)

    namespace: dict[str, Any] = {
        "__name__": "output_code",
        "no_device_switch": contextlib.nullcontext,
        "checked": checked,
        "get_raw_stream": lambda index: 0,
        "empty_strided_cuda": allocate,
        "copy_if_misaligned": lambda tensor: tensor,
        "async_compile": SimpleNamespace(
            triton=lambda name, source, **_: SimpleNamespace(
                name=name, source=source, run=kernel(name, source)
            ),
            wait=lambda scope: None,
        ),
    }
    tree = _Redirect(set(namespace), device).visit(ast.parse(code))
    exec(compile(ast.fix_missing_locations(tree), "<output code>", "exec"), namespace)
    if device == "meta":  # the sizes of attention's private results differ from vendor to vendor
        namespace |= {
            name: lambda *_, **__: None for name in namespace if name.startswith("assert_")
        }
    call: Callable[[list[Any]], Any] = namespace["call"]
    return call
