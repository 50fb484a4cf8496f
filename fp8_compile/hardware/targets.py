"""The chips we generate code for, and which GEMM each runs for a given pair of operands."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fp8_compile._torch import blas
from fp8_compile._torch.nodes import known
from fp8_compile.errors import ConfigError
from fp8_compile.numerics.layouts import SCALE_TILE, Groups, Layout
from fp8_compile.numerics.recipes import GEMMS, Recipe

# Which GEMM runs. BF16 is the chip's bfloat16 GEMM, on FP8 values that are widened exactly.
VENDOR, TRITON, BF16, EMULATED = "vendor", "triton", "bf16", "emulated"
MOST_VENDOR_GROUPS = 1023
TMA_STEP = 128  # of our GEMM's contraction. A group must fill it, as such loads take no mask.
FEW_TOKENS = 64


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # "sm90", "gfx942", or a device type such as "cpu"
    flavor: str | None = None  # of its FP8 units; None emulates
    vendor_blockwise: bool = False
    vendor_mx: bool = False
    vendor_grouped_mx: bool = False
    gemm: str = VENDOR  # whose GEMM runs where both could

    @property
    def native(self) -> bool:
        return self.flavor is not None

    @property
    def usual_flavor(self) -> str:
        return self.flavor or "ocp"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_tma(self) -> bool:
        return self.native and not self.is_amd and has_tma(int(self.arch[2:]))

    @property
    def has_bf16_units(self) -> bool:
        if self.is_amd:
            return self.arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
        return self.arch.startswith("sm") and int(self.arch[2:]) >= 80

    @property
    def has_nvfp4_units(self) -> bool:
        return self.vendor_mx and not self.is_amd

    def configured(self, flavor: str, emulate: bool | None, gemm: str = VENDOR) -> Target:
        """This target as the options of these names want it used."""
        if emulate:
            return Target(self.name, self.arch, vendor_grouped_mx=self.vendor_grouped_mx)
        if not self.native and emulate is False:
            raise ConfigError(
                f"emulate=False needs FP8 hardware, and {self.name} has none. Use an NVIDIA GPU "
                "from sm89 or an AMD MI300 or later, or leave emulate unset to emulate FP8."
            )
        if self.native and self.flavor != flavor:
            raise ConfigError(
                f"{self.name} computes in {self.flavor} FP8, but flavor is {flavor!r}. Set "
                f"flavor={self.flavor!r} to run natively, or emulate=True to keep {flavor}."
            )
        return dataclasses.replace(self, gemm=gemm) if self.native else self


TARGETS = {
    target.name: target
    for target in (
        Target("l40s", "sm89", "ocp"),
        Target("h100", "sm90", "ocp", vendor_blockwise=True),
        Target("h200", "sm90", "ocp", vendor_blockwise=True),
        Target("b200", "sm100", "ocp", vendor_mx=True, vendor_grouped_mx=True),
        Target("rtx5090", "sm120", "ocp", vendor_mx=True),
        Target("rtxpro6000", "sm120", "ocp", vendor_mx=True),
        Target("mi300x", "gfx942", "fnuz"),
        Target("mi350x", "gfx950", "ocp", vendor_mx=True),
    )
}


def detect(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(device.type, device.type)
    chip = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch = chip.gcnArchName.split(":")[0]
        flavor = {"gfx942": "fnuz", "gfx950": "ocp"}.get(arch)
        # From ROCm 7.14 the vendor GEMM reads MX scales in a swizzle of its own.
        plain_mx_scales = (7, 0) <= _release(torch.version.hip) < (7, 14)
        return Target(chip.name, arch, flavor, vendor_mx=arch == "gfx950" and plain_mx_scales)
    capability = chip.major * 10 + chip.minor
    return Target(
        chip.name,
        f"sm{capability}",
        "ocp" if capability >= 89 else None,
        vendor_blockwise=capability == 90 and _release(torch.version.cuda) >= (12, 9),
        vendor_mx=capability >= 100,
        vendor_grouped_mx=capability == 100 and blas.has_grouped_mx(),
    )


def _release(version: object) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", str(version))[:2])


@dataclass(frozen=True)
class Route:
    """How `a @ b.T` runs: the kernel, and the operands as that kernel wants them."""

    kernel: str
    a: Layout
    b: Layout
    fuses_bias: bool


def vendor_objection(target: Target, a: Layout, b: Layout, out_dtype: torch.dtype) -> str | None:
    """Why torch has no GEMM of the vendor's for these operands on `target`, if it has none."""
    pair = {a.granularity, b.granularity}
    if a.groups:
        is_there = a.groups.number <= MOST_VENDOR_GROUPS and _has_grouped(target, a, b, out_dtype)
        return None if is_there else "torch has no grouped GEMM for these operands"
    if a.format.bits == 4:
        return None if target.has_nvfp4_units else "only Blackwell has NVFP4 units"
    if a.format.is_wide and b.format.is_wide and not target.is_amd:
        return "cuBLAS has no e5m2 x e5m2 GEMM"
    if pair == {"tensor"}:
        return None
    if pair <= {"tensor", "row"}:
        if b.format.is_wide:
            return "row scales need e4m3 on the right"
        if target.is_amd and out_dtype != torch.bfloat16:
            return "row scales give only bfloat16 on ROCm"
        if out_dtype == torch.float32 and _release(torch.__version__) < (2, 14):
            return "row scales give no float32 in this torch"
        if target.arch == "sm89" and _release(torch.__version__) < (2, 12):
            return "row scales ignore the current stream in this torch"  # pytorch#177651
        return None  # on sm120 too: torch 2.10 was the last to refuse them (pytorch#192707)
    if pair == {"mx"} and target.vendor_mx:
        only_16_bits = target.is_amd and out_dtype == torch.float32
        return "MX scales give no float32 on ROCm" if only_16_bits else None
    if pair in ({"1x128"}, {"1x128", "128x128"}) and target.vendor_blockwise:
        return None
    return f"{target.name} has no vendor GEMM for {a.granularity} by {b.granularity} scales"


def _has_grouped(target: Target, a: Layout, b: Layout, out_dtype: torch.dtype) -> bool:
    pair, wide = {a.granularity, b.granularity}, a.format.is_wide + b.format.is_wide
    if is_grouped_in_cublas(a, b):
        if pair == {"tensor"}:
            return wide < 2 and target.arch in ("sm90", "sm100", "sm103", "sm110")
        return not wide and target.arch == "sm90"
    if wide or out_dtype != torch.bfloat16:
        return False
    if pair == {"mx"} or (a.format.bits == 4 and blas.traces_grouped_nvfp4()):
        return target.vendor_grouped_mx
    return pair <= {"tensor", "row"} and target.arch == "sm90"


def is_grouped_in_cublas(a: Layout, b: Layout) -> bool:
    """Whether the vendor's grouped GEMM for these is cuBLASLt's, and not one of torch's own.

    Under block scales it needs each group's rows in fours, so it only sums over routed tokens.
    """
    pair = {a.granularity, b.granularity}
    fits = pair == {"tensor"} or (pair == {"1x128"} and a.has_groups_along)
    return fits and blas.has_grouped_cublas()


def takes_views(target: Target, kernel: str, a: Layout, b: Layout) -> bool:
    """Whether the GEMM reads an operand by columns too, so that none needs a transposed copy.

    cuBLAS does on sm100 and sm103, and on sm120 only from 13.6 (pytorch#198126). Each supported
    torch passes such a call on (pytorch#170693), but none can trace it.
    """
    is_per_tensor = a.has_one_scale and b.has_one_scale and not a.groups
    return kernel == VENDOR and target.arch in ("sm100", "sm103") and is_per_tensor


def _kernel(
    target: Target, a: Layout, b: Layout, out_dtype: torch.dtype, depends_on_data: bool = False
) -> str:
    """The GEMM that multiplies these. `_scaled_mm` cannot be traced if a size `depends_on_data`."""
    if not target.native:
        # Tensor and row scales follow the product; a block's is exact only as a power of two.
        is_exact = not any(side.has_block_scales and side.rounding == "exact" for side in (a, b))
        return BF16 if target.has_bf16_units and is_exact else EMULATED
    is_traceable = a.has_block_scales or a.groups or not depends_on_data
    is_wanted = target.gemm == VENDOR or _has_byte_scales(a)  # ours has no use for their units
    if is_wanted and is_traceable and not vendor_objection(target, a, b, out_dtype):
        return VENDOR
    # Scaling every 32 products in float32 would hold our GEMM far below bfloat16's speed.
    return BF16 if _has_byte_scales(a) and _has_byte_scales(b) else TRITON


def _has_byte_scales(layout: Layout) -> bool:
    """As MX and NVFP4 have."""
    return layout.descale_dtype.itemsize == 1


def for_fp8_weight(kernel: str, target: Target, tokens: Any, bits: int) -> str:
    """The GEMM to run in place of `kernel` on a weight that is in FP8 already.

    With few tokens, reading the weight takes all the time, and widening it would move five times
    the bytes. Our GEMM takes no 4-bit values.
    """
    is_few = target.native and bits == 8 and known(tokens <= FEW_TOKENS)
    return TRITON if kernel == BF16 and is_few else kernel


def has_grouped_gemm(target: Target, out_dtype: torch.dtype, groups: int) -> bool:
    """Whether torch runs such a grouped GEMM as one kernel. Otherwise it loops on the host."""
    is_supported = target.arch in ("sm90", "sm100") and out_dtype == torch.bfloat16
    return is_supported and groups <= MOST_VENDOR_GROUPS


def takes_mx_stack(target: Target, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether the vendor's grouped MX GEMM can take this weight. It gives only bfloat16.

    A float32 weight counts, since mixed precision computes with it in bfloat16.
    """
    is_stack = len(shape) == 3 and known(shape[0] <= MOST_VENDOR_GROUPS)
    return target.vendor_grouped_mx and is_stack and dtype != torch.float16


def alignments(kernel: str, a: Layout, b: Layout) -> tuple[int, int, int]:
    """What the rows of `a`, the rows of `b` and the contraction must be multiples of."""
    pair = {a.granularity, b.granularity}
    if kernel == VENDOR and _has_byte_scales(a) and not a.groups:
        return 128, 128, 4 * a.block[1]  # scales come in tiles of 128 rows by 4 blocks
    if kernel == VENDOR and "1x128" in pair and not a.groups:
        # cuBLAS reads float32 scales 16 bytes at a time, and torch allows no gaps between them.
        # Transformer Engine found that it also needs 8 rows at a time under 1x128 scales.
        return 8, 16, 512 if "128x128" in pair else 128
    return 16 if a.has_groups_along else 1, 16, contraction_multiple(a, b)


def contraction_multiple(a: Layout, b: Layout) -> int:
    return max(16 * a.format.per_byte, a.scheme.along or 1, b.scheme.along or 1)


def has_tma(architecture: int | str) -> bool:
    """Whether it has a tensor memory accelerator, and more shared memory than sm120's."""
    return isinstance(architecture, int) and 90 <= architecture < 120


def group_multiple(
    target: Target, recipe: Recipe, gemm: str, out_dtype: torch.dtype, experts: int
) -> int:
    """What each group's part of the contraction is padded to.

    TMA cannot stop within a step, and no two groups share a tile of swizzled scales. If one GEMM
    of a layer needs either, all are padded for it, so that they can share their casts.
    """
    converted = [each for each in GEMMS if all(recipe.casts(each).values())]
    layouts = {each: _layouts(target, recipe, each, experts) for each in converted}
    kernels = [_kernel(target, *pair, out_dtype) for pair in layouts.values()]
    for kernel, (a, _) in zip(kernels, layouts.values(), strict=True):
        if swizzles(target, kernel, a):
            return SCALE_TILE[1] * a.block[1]
    return (
        TMA_STEP if target.has_tma and TRITON in kernels else contraction_multiple(*layouts[gemm])
    )


def _layouts(
    target: Target, recipe: Recipe, gemm: str, experts: int | None = None
) -> tuple[Layout, Layout]:
    groups = Groups(experts, 1, is_even=False) if experts else None
    found = (Layout.of(x, recipe, target.usual_flavor) for x in recipe.casts(gemm).values() if x)
    is_along = bool(groups) and gemm == "grad_weight"
    a, b = (dataclasses.replace(layout, groups=groups, transposed=is_along) for layout in found)
    return a, b


def shares_copies(target: Target, recipe: Recipe, out_dtype: torch.dtype) -> bool:
    """Whether both of a linear's backward GEMMs take views of untransposed FP8 copies."""
    backward = GEMMS[1:]
    if not all(cast for gemm in backward for cast in recipe.casts(gemm).values()):
        return False
    pairs = (_layouts(target, recipe, gemm) for gemm in backward)
    return all(takes_views(target, _kernel(target, *x, out_dtype), *x) for x in pairs)


def takes_bias(target: Target, kernel: str, a: Layout, out_dtype: torch.dtype) -> bool:
    """Whether the GEMM adds a bias itself, before it rounds. A float32 result loses nothing."""
    is_mx_on_rocm = target.is_amd and a.granularity == "mx"
    return kernel != VENDOR or not (out_dtype == torch.float32 or is_mx_on_rocm)


def swizzles(target: Target, kernel: str, layout: Layout) -> bool:
    return kernel == VENDOR and _has_byte_scales(layout) and not target.is_amd


def route(
    target: Target, a: Layout, b: Layout, out_dtype: torch.dtype, depends_on_data: bool = False
) -> Route:
    """The kernel for these operands, and the padding and order of scales that it needs."""
    kernel = _kernel(target, a, b, out_dtype, depends_on_data)
    *rows, contraction = alignments(kernel, a, b)
    if a.groups and swizzles(target, kernel, a) and not a.transposed:
        b = dataclasses.replace(b, is_stacked=b.transposed)  # that kernel takes no other strides
    elif a.groups:
        contraction = a.groups.multiple
    a, b = (
        dataclasses.replace(x, multiples=(n, contraction), swizzled=swizzles(target, kernel, x))
        for x, n in zip((a, b), rows, strict=True)
    )
    return Route(kernel, a, b, fuses_bias=takes_bias(target, kernel, a, out_dtype))


def kernel_for(
    target: Target,
    recipe: Recipe,
    gemm: str,
    out_dtype: torch.dtype,
    experts: int = 1,
    depends_on_data: bool = False,
) -> str:
    if not all(recipe.casts(gemm).values()):
        return EMULATED
    layouts = _layouts(target, recipe, gemm, experts if experts > 1 else None)
    return _kernel(target, *layouts, out_dtype, depends_on_data)
