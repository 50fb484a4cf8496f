"""Triton's interpreter, able to run Inductor's kernels and to round as a GPU does.

As shipped it rounds FP8 and bfloat16 wrongly and computes on bfloat16 as if on integers.
"""

import contextlib
import copy
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter

from fp8_compile._torch.absent_gpu import pretend

DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
MATH = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "isnan": np.isnan,
    "nearbyint": np.rint,
    "copysign": np.copysign,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: torch.erf(torch.from_numpy(x).double()).numpy().astype(x.dtype),
}
# The only inline PTX that has a meaning here, by the number of values that it converts. It is
# spelled out, so that it checks the package's.
_START = r"\{ \.reg \.b16 low, high; \.reg \.b32 word; cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32 low, "
_END = r"; mov\.b32 word, \{low, high\}; prmt\.b32 \$0, word, 0, 0x3210; \}"
CONVERSIONS = {
    1: rf"{_START}0f00000000, \$1; mov\.b16 high, 0{_END}",
    4: rf"{_START}\$2, \$1; cvt\.rn\.satfinite\.\1x2\.f32 high, \$4, \$3{_END}",
}


def load_kernel(name, source, chip):
    """Inductor's autotuner for one generated kernel, with nothing compiled yet."""
    with pretend(chip), mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None):
        return getattr(PyCodeCache.load(source), name)


def launcher(name, source, chip, config_index):
    kernel = load_kernel(name, source, chip)
    config = kernel.configs[config_index % len(kernel.configs)]
    # Each program costs milliseconds here, so have few. A kernel for one element has no mask.
    if not name.startswith("fp8_") and "xnumel = 1\n" not in source:
        config = copy.copy(config)
        others = config.kwargs.get("R0_BLOCK", 512 if "R0_BLOCK" in source else 1)
        others *= config.kwargs.get("YBLOCK", 1)
        wanted = {"XBLOCK": min(4096, max(config.kwargs.get("XBLOCK", 1), 2**16 // others))}
        config.kwargs = {key: wanted.get(key, size) for key, size in config.kwargs.items()}

    def launch(*arguments, stream=None):
        programs, named = bind(kernel, config, arguments)
        with repaired(chip), np.errstate(all="ignore"):
            interpreter.InterpretedFunction(kernel.fn.fn)[programs](**named)

    return launch


def bind(kernel, config, arguments):
    """The grid, and the kernel's arguments by name, for what the output code passes to `run`."""
    names = [each for each in kernel.fn.arg_names if each not in config.kwargs]
    names += kernel.inductor_meta.get("extra_launcher_args", [])
    scope = dict(zip(names, arguments, strict=True)) | config.kwargs
    grid = GridExpr.from_meta(kernel.inductor_meta, config)
    exec("\n".join(grid.prefix), scope)
    programs = tuple(eval(str(n), scope) for n in (grid.x_grid, grid.y_grid, grid.z_grid))
    return programs, {each: scope[each] for each in kernel.fn.arg_names}


def _convert_float(data, source, target, rounding_mode=None):
    source, target = DTYPES[source.name], DTYPES[target.name]
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8).copy()
    values = torch.from_numpy(raw).view(source).float()
    result = values.to(target).view(torch.uint8).numpy()
    return result.view(f"uint{8 * target.itemsize}").reshape(np.shape(data))


def run_ptx(ptx, constraints, operands, pack):
    """The bytes that inline PTX gives for these arrays. It must be one of `CONVERSIONS`."""
    found = pack in CONVERSIONS and re.fullmatch(CONVERSIONS[pack], ptx)
    dtypes = [x.dtype for x in operands]
    if not found or (constraints, dtypes) != ("=r" + ",r" * pack, [np.float32]):
        raise NotImplementedError(f"inline PTX {ptx!r}, {constraints!r}, on {dtypes} by {pack}")
    [values], dtype = operands, {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}[found[1]]
    limit = torch.finfo(DTYPES[dtype.name]).max
    rounded = _convert_float(np.clip(values, -limit, limit), tl.float32, dtype)
    return np.where(np.isnan(values), np.uint8(0x7F), rounded)


def _truncate_to_float16(values):
    nearest = values.astype(np.float16)
    overshot = np.abs(nearest.astype(np.float32)) > np.abs(values)
    return np.where(overshot, np.nextafter(nearest, np.float16(0)), nearest).astype(np.float32)


def _math(function):
    def apply(x, *others):
        data = function(*(each.handle.data for each in (x, *others)))
        dtype = tl.int1 if data.dtype == bool else x.dtype
        kind = tl.block_type(dtype, list(data.shape)) if x.type.is_block() else dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), kind)

    return apply


def _max_keeping_nan(x, dim):
    """Inductor's own runs element by element here."""
    data = np.atleast_1d(x.handle.data.max(axis=dim))
    handle = interpreter.TensorHandle(data, x.handle.dtype)
    return tl.tensor(handle, tl.block_type(x.dtype, list(data.shape)))


@contextlib.contextmanager
def repaired(chip):
    """As its PTX shows, Triton's conversion to FP8 saturates on NVIDIA, and on sm89 goes through
    a truncated float16. AMD's does neither here, so that a kernel that relied on it would fail."""
    saturates = not chip.gcnArchName
    truncates = saturates and (chip.major, chip.minor) == (8, 9)
    builder = interpreter.InterpreterBuilder
    cast, binary_op, dot = builder.cast_impl, builder.binary_op, builder.create_dot
    atomic_rmw = builder.create_atomic_rmw
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang

    def is_narrow(dtype):
        return dtype.scalar.is_bf16() or dtype.scalar.is_fp8()

    def convert(self, handle, target):
        if not (is_narrow(handle.dtype) or is_narrow(target)):
            return cast(self, handle, target)
        if not handle.dtype.scalar.is_floating():
            handle = cast(self, handle, tl.float32)
        if truncates and target.scalar.is_fp8():
            handle = interpreter.TensorHandle(_truncate_to_float16(handle.data), tl.float32)
        if saturates and target.scalar.is_fp8() and handle.dtype.scalar.is_fp32():
            limit = torch.finfo(DTYPES[target.scalar.name]).max
            handle = interpreter.TensorHandle(np.clip(handle.data, -limit, limit), tl.float32)
        via = target.scalar if target.scalar.is_floating() else tl.float32
        data = _convert_float(handle.data, handle.dtype.scalar, via)
        result = interpreter.TensorHandle(data.view(interpreter._get_np_dtype(via)), via)
        return result if via == target.scalar else cast(self, result, target)

    def widen(self, handle):
        return convert(self, handle, tl.float32) if is_narrow(handle.dtype) else handle

    def binary(self, left, right, op):
        result = binary_op(self, widen(self, left), widen(self, right), op)
        if result.data.dtype == bool:  # or a scalar comparison is broadcast as integers
            return interpreter.TensorHandle(result.data, tl.int1)
        return convert(self, result, left.dtype) if is_narrow(left.dtype) else result

    def atomic(self, operation, pointers, values, mask, *rest):
        """In bfloat16 only adding, whose result nothing reads. It rounds once for each address."""
        if not values.dtype.scalar.is_bf16():
            return atomic_rmw(self, operation, pointers, values, mask, *rest)
        assert operation.name == "FADD"
        addresses, owners = np.unique(pointers.data[mask.data], return_inverse=True)
        at = interpreter.TensorHandle(addresses, pointers.dtype)
        sums = np.bincount(owners, widen(self, values).data[mask.data], len(addresses))
        sums = sums + widen(self, self.create_load(at, None, None, False)).data
        sums = interpreter.TensorHandle(sums.astype(np.float32), tl.float32)
        self.create_store(at, convert(self, sums, tl.bfloat16), None, None)
        return values

    def inline_asm(self, ptx, constraints, handles, types, is_pure, pack):
        assert not chip.gcnArchName, "AMD's compiler takes no PTX"
        [result] = [getattr(each, "scalar", each) for each in types]
        assert result.primitive_bitwidth * pack == 32, "the results must fill one register"
        data = run_ptx(ptx, constraints, [each.data for each in handles], pack)
        data = data.astype(interpreter._get_np_dtype(result))
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(data, result))

    def with_scalar_indices(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_device_function(self, *args, **kwargs):
        return interpreter.InterpretedFunction(self.fn).rewrite()(*args, **kwargs)

    def whole_language(function):
        scope = patch_language(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
        to_ir = tl.dtype.to_ir  # Triton 3.6's knows no fnuz
        scope.set_attr(tl.dtype, "to_ir", lambda t, builder: t if t.is_fp8() else to_ir(t, builder))
        return scope

    # Otherwise each integer operation is done again in 64 bits, for an assertion that is dropped.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    patches = [
        (interpreter.interpreter_builder, "options", options),
        (interpreter, "_convert_float", _convert_float),
        (interpreter, "_patch_lang_tensor", with_scalar_indices),
        (interpreter, "_patch_lang", whole_language),
        (builder, "cast_impl", convert),
        (builder, "create_fp_to_fp", lambda s, x, target, rounding: convert(s, x, target)),
        (builder, "create_inline_asm", inline_asm),
        (builder, "binary_op", binary),
        (builder, "create_atomic_rmw", atomic),
        (builder, "create_dot", lambda s, a, b, *rest: dot(s, widen(s, a), widen(s, b), *rest)),
        (builder, "get_bf16", lambda s, number: convert(s, s.get_fp32(number), tl.bfloat16)),
        (JITFunction, "__call__", call_device_function),
        (triton_helpers, "max2", _max_keeping_nan),
        *((libdevice, name, _math(function)) for name, function in MATH.items()),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield
