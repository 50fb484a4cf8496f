"""FP8 GEMMs for `torch.export` and AOTInductor, which never call a `torch.compile` backend.

When an exported program is decomposed, a GEMM on a stored weight becomes a cast of its input and
`torch._scaled_mm`. The program is then all ATen operators, and runs without this package.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8_compile._torch import exporting
from fp8_compile._torch.wrapper import NOT_HANDLED, LazyMatrix, aten, replay
from fp8_compile.config import Config
from fp8_compile.errors import Fp8Warning, first_few
from fp8_compile.hardware.targets import TARGETS, VENDOR, Route, Target, detect, route
from fp8_compile.ir import gemms, ops
from fp8_compile.numerics import reference
from fp8_compile.numerics.formats import encode_numbers, widen
from fp8_compile.numerics.layouts import Layout, join_layouts
from fp8_compile.numerics.stored import Stored
from fp8_compile.runtime import names
from fp8_compile.runtime.planning import predict_choice

_OF_THE_INPUT = {"128x128": "1x128"}  # otherwise the weight's granularity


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


def _linear(x: Tensor, held: Stored, bias: Tensor | None = None) -> Tensor:
    target, own = detect(x.device), held.layout
    granularity = _OF_THE_INPUT.get(own.granularity, own.granularity)
    rounding = own.rounding if own.scheme.is_e8m0 or own.has_one_scale else "pow2"
    wanted = dataclasses.replace(own, granularity=granularity, rounding=rounding)
    chip = _chip_for(x, own)
    how = route(chip, wanted, own, x.dtype)
    is_vendors = how.kernel == VENDOR and chip.flavor == own.format.flavor
    is_vendors &= own.granularity != "row" or not x.is_cpu or exporting.CPU_GEMM_TAKES_ROW_SCALES
    if not is_vendors:
        how = Route(how.kernel, wanted.padded_to_blocks(), own.padded_to_blocks(), False)
        _warn(f"{own.granularity} scales, for which torch has no GEMM on {target.name},")
    a, a_descales = _cast(x, how.a)
    b = reference.orient(held.data, how.b).view(own.format.dtype)
    b_descales = reference.arrange_descales(held.descales, how.b, b.shape)
    rows, columns = x.shape[0], len(held.data)
    fused = bias if how.fuses_bias and bias is not None and bias.shape == (columns,) else None
    if is_vendors:
        padded = None if fused is None else F.pad(fused, (0, len(b) - columns))
        layouts, is_fast = join_layouts([how.a, how.b]), not own.has_block_scales
        operands = a, b, a_descales, b_descales
        product = ops.vendor_gemm(*operands, layouts, padded, x.dtype, is_fast, VENDOR)
    else:
        product = _values(a, a_descales, how.a) @ _values(b, b_descales, how.b).t()
    product = product[:rows, :columns]
    return (product if bias is None or bias is fused else product + bias).to(x.dtype).contiguous()


def _chip_for(x: Tensor, layout: Layout) -> Target:
    """A CPU has torch's GEMM for tensor and row scales too, as the least of our GPUs does."""
    return TARGETS["l40s"] if x.is_cpu and layout.format.flavor == "ocp" else detect(x.device)


def _cast(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """In arithmetic: some compilers and chips convert wrongly, and any may get the program."""
    if layout.has_block_scales:
        data, descales = reference.cast_blocks(_widen(x), layout, encode_numbers)
    else:
        amax = reference.amax(x, None if layout.has_one_scale else 1)
        scale = reference.scale(amax, layout.format, layout.rounding)
        [(_, data)] = reference.cast_all(_widen(x), [scale], [layout], encode_numbers)
        descales = reference.descale(scale, amax).reshape([] if layout.has_one_scale else [-1, 1])
    return data.contiguous().view(layout.format.dtype), descales


def _widen(x: Tensor) -> Tensor:
    """`widen`, in fewer GPU instructions: Inductor rounds a value to 16 bits to view its bits."""
    if x.dtype != torch.bfloat16:
        return widen(x)
    return (x.view(torch.int16).int() << 16).view(torch.float32)


def _values(data: Tensor, descales: Tensor, layout: Layout) -> Tensor:
    return reference.apply_descales(data.float(), descales, layout)


def _warn(what: str) -> None:
    message = f"In this exported program, {what} stay FP8 but are multiplied in high precision."
    warnings.warn(message, Fp8Warning, stacklevel=1)


def _warn_of_ignored_backend(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """`torch.export` puts the model in a module of its own, which is our only sign of it."""
    if not (torch.compiler.is_exporting() and name == "_export_root" and model is not None):
        return
    ours = (
        module
        for module in model.modules()
        if getattr(exporting.backend_of(module), "__module__", "") == "fp8_compile.backend"
    )
    directory = names.Directory(model)
    plain = [
        path
        for module in ours
        for path, owner, attribute, weight in names.slots(module)
        if names.is_linear_weight(owner, attribute, weight) and not isinstance(weight, LazyMatrix)
        if not predict_choice(directory, weight, Config()).reason
    ]
    if plain:
        warnings.warn(
            f'torch.export ignores backend="fp8", so {first_few(plain)} are exported in high '
            "precision. For FP8 GEMMs, call fp8_compile.quantize_parameters(model) first.",
            Fp8Warning,
            stacklevel=1,
        )


nn.modules.module.register_module_module_registration_hook(_warn_of_ignored_backend)
