"""The numerics contract, written out apart from the package: numpy, ml_dtypes and float64."""

import ml_dtypes
import numpy as np
import torch

# (input, weight, grad_output) formats, elements per scale across and along the contraction, and
# whether scales are powers of two.
RECIPES = {
    "tensorwise": (("e4m3", "e4m3", "e5m2"), (None, None), False),
    "delayed": (("e4m3", "e4m3", "e5m2"), (None, None), False),
    "speculative": (("e4m3", "e4m3", "e5m2"), (None, None), "coarse"),
    "speculative_e4m3": (("e4m3",) * 3, (None, None), True),
    "rowwise": (("e4m3",) * 3, (1, None), True),
    "rowwise_with_gw_hp": (("e4m3",) * 3, (1, None), True),
    "blockwise": (("e4m3",) * 3, (1, 128), True),
    "mxfp8": (("e4m3",) * 3, (1, 32), "ceil"),
    "mxfp8_floor": (("e4m3",) * 3, (1, 32), "floor"),
}
DTYPES = {
    ("e4m3", "ocp"): ml_dtypes.float8_e4m3fn,
    ("e5m2", "ocp"): ml_dtypes.float8_e5m2,
    ("e4m3", "fnuz"): ml_dtypes.float8_e4m3fnuz,
    ("e5m2", "fnuz"): ml_dtypes.float8_e5m2fnuz,
}


def scale_of(amax, dtype, rounding, margin=0):
    largest = float(ml_dtypes.finfo(dtype).max)
    amax = np.asarray(amax, np.float64)
    with np.errstate(all="ignore"):
        if rounding == "ceil":
            return np.float32(2.0 ** -np.clip(np.ceil(np.log2(amax / largest)), -127, 127))
        if rounding == "floor":
            exponent = np.floor(np.log2(amax)) - np.floor(np.log2(largest))
            return np.float32(2.0 ** -np.clip(exponent, -127, 127))
        scale = np.float32(largest / np.maximum(amax, 1e-12))
        if rounding:
            step = {"pow4": 2, "coarse": 4 if largest > 1000 else 1}.get(rounding, 1)
            scale = np.float32(2.0 ** (np.floor(np.log2(np.float64(scale)) / step) * step))
    return scale / np.float32(2**margin)


def round_to(values, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -largest, largest).astype(dtype)


def quantize(x, dtype, block, rounding, amax=None, margin=0):
    """FP8 values of a matrix whose rows run along the contraction, and each element's scale."""
    x = x.detach().float().cpu().numpy()
    height, width = (size or extent for size, extent in zip(block, x.shape, strict=True))
    padded = np.pad(np.abs(x), [(0, -x.shape[0] % height), (0, -x.shape[1] % width)])
    amaxes = padded.reshape(-1, height, padded.shape[1] // width, width).max(axis=(1, 3))
    if amax is not None:
        amaxes[:] = amax
    scales = scale_of(amaxes, dtype, rounding, margin).repeat(height, 0).repeat(width, 1)
    scales = scales[: x.shape[0], : x.shape[1]]
    with np.errstate(all="ignore"):
        return round_to(x * scales, dtype), scales


def rounded(x, *args, **kwargs):
    values, scales = quantize(x, *args, **kwargs)
    return torch.from_numpy(values.astype(np.float64) / scales)


def linear(x, weight, grad, recipe="tensorwise", flavor="ocp", amaxes=(None,) * 3, margin=0):
    """Output (without bias), grad_input and grad_weight of `x @ weight.T`, in float64."""
    if recipe == "nvfp4_nearest":
        return nvfp4_linear(x, weight, grad)
    formats, block, rounding = RECIPES[recipe]
    x2, grad2 = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])

    def cast(matrix, role, block=block):
        own = "pow4" if recipe == "speculative_e4m3" and role != 1 else rounding
        return rounded(matrix, DTYPES[formats[role], flavor], block, own, amaxes[role], margin)

    forward = backward = (128, 128) if recipe == "blockwise" else block
    if recipe == "rowwise_with_gw_hp":
        backward = (None, None)
        grad_weight = (grad2.double().T @ x2.double()).detach().cpu()
    else:
        grad_weight = cast(grad2.T, 2) @ cast(x2.T, 0).T
    output = cast(x2, 0) @ cast(weight, 1, forward).T
    grad_input = cast(grad2, 2) @ cast(weight.T, 1, backward).T
    return output.reshape(grad.shape), grad_input.reshape(x.shape), grad_weight


E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
HADAMARD_SIGNS = [1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, -1]


def hadamard(x):
    """Of a matrix whose rows run along the contraction, padded to whole blocks. In float64."""
    matrix = np.float64([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    x = np.pad(np.float64(x), [(0, 0), (0, -x.shape[1] % 16)]).reshape(len(x), -1, 16)
    return (x * HADAMARD_SIGNS @ matrix / 4).reshape(len(x), -1)


def nvfp4(x, height=1, rotated=False):
    """For blocks of `height` by 16: the values before rounding, and both levels of scales."""
    x = x.detach().float().cpu().numpy()
    x = np.float32(hadamard(x)) if rotated else np.pad(x, [(0, 0), (0, -x.shape[1] % 16)])
    outer = np.float32(max(np.abs(x).max(initial=0), 1e-12)) / np.float32(448 * 6)
    padded = np.pad(np.abs(x), [(0, -len(x) % height), (0, 0)])
    amaxes = padded.reshape(-1, height, x.shape[1] // 16, 16).max(axis=(1, 3)).repeat(height, 0)
    inner = np.clip(amaxes[: len(x)] / np.float32(6) / outer, 2**-6, 448)
    inner = inner.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return np.clip(x * (np.float32(1) / outer / inner).repeat(16, 1), -6, 6), inner, outer


def nvfp4_rounded(x, *how):
    scaled, inner, outer = nvfp4(x, *how)
    values = scaled.astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return torch.from_numpy(values * inner.repeat(16, 1) * np.float64(outer))


def nvfp4_linear(x, weight, grad):
    """`linear` under NVFP4, but with gradients rounded to nearest."""
    x2, grad2, cast = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1]), nvfp4_rounded
    output, grad_input = cast(x2) @ cast(weight, 16).T, cast(grad2) @ cast(weight.T, 16).T
    grad_weight = cast(grad2.T, 1, True) @ cast(x2.T, 1, True).T
    return output.reshape(grad.shape), grad_input.reshape(x.shape), grad_weight


def sqnr(reference, result):
    reference, result = reference.detach().double().cpu(), result.detach().double().cpu()
    return float(20 * torch.log10(reference.norm() / (reference - result).norm()))


def assert_matches(result, expected):
    """Equal but for float32 accumulation and the result's own rounding.

    FP8 itself costs about 3e-2, so a wrong format, scale or block would not pass.
    """
    assert result.shape == expected.shape
    tolerance = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[result.dtype]
    error = (result.detach().double().cpu() - expected.detach().double()).norm()
    assert error <= tolerance * expected.detach().double().norm(), f"{sqnr(expected, result)} dB"
