"""The element formats, and conversions written as arithmetic that a CPU can vectorise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_compile._torch.wrapper import untraced

FLAVORS = ("ocp", "fnuz")
NOISE_BITS = 22  # those of a float32's mantissa that the narrowest format drops

_FLOAT32_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23
_MAGNITUDE_MASK = 0x7FFFFFFF


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype
    mantissa_bits: int
    bias: int
    max: float
    flavor: str
    bits: int = 8  # narrower elements are packed along the contraction

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.max))

    @property
    def max_mantissa(self) -> int:
        """The mantissa field of `max` as a float32."""
        return int((self.max / 2**self.max_exponent - 1) * 2**_FLOAT32_MANTISSA_BITS)

    @property
    def is_wide(self) -> bool:
        return self.mantissa_bits == 2


FORMATS = {
    format.name: format
    for format in (
        Format("e4m3fn", torch.float8_e4m3fn, 3, 7, 448.0, "ocp"),
        Format("e5m2", torch.float8_e5m2, 2, 15, 57344.0, "ocp"),
        Format("e4m3fnuz", torch.float8_e4m3fnuz, 3, 8, 240.0, "fnuz"),
        Format("e5m2fnuz", torch.float8_e5m2fnuz, 2, 16, 57344.0, "fnuz"),
        Format("e2m1", torch.uint8, 1, 1, 6.0, "ocp", bits=4),  # few operators know torch's dtype
    )
}


def format_for(family: str, flavor: str) -> Format:
    """The format that a recipe's "e4m3" or "e5m2" stands for in this flavour. e2m1 has only one."""
    if family == "e2m1":
        return FORMATS[family]
    return next(f for f in FORMATS.values() if f.name.startswith(family) and f.flavor == flavor)


def _round_off_low_bits(bits: Tensor, count: int) -> Tensor:
    """`bits >> count`, rounded to nearest with ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) >> count


def _is_nan(x: Tensor) -> Tensor:
    return x != x  # Inductor's `isnan` is scalar


def widen(x: Tensor) -> Tensor:
    """`x` as float32, holding only values of its own dtype.

    Inductor skips the rounding to 16 bits inside a fused kernel, so it is spelled out.
    """
    wide = x.float()
    if x.dtype == torch.float32:
        return wide
    dropped = 16 if x.dtype == torch.bfloat16 else 13
    rounded = (_round_off_low_bits(wide.view(torch.int32), dropped) << dropped).view(torch.float32)
    if x.dtype == torch.float16:
        limits = torch.finfo(torch.float16)
        subnormal = torch.round(wide * 2.0**24) * 2.0**-24
        rounded = torch.where(wide.abs() < limits.tiny, subnormal, rounded)
        rounded = torch.where(rounded.abs() > limits.max, wide * math.inf, rounded)
    return torch.where(_is_nan(wide), wide, rounded)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def round_number(number: float, dtype: torch.dtype) -> float:
    """The value that a tensor of `dtype` would hold for `number`."""
    with untraced():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def encode(values: Tensor, format: Format) -> Tensor:
    """The FP8 bytes, as uint8, of float32 `values`: saturated, rounded to nearest even.

    It uses no conversion to FP8, so it gives the same bytes under every compiler and chip.
    """
    nan = 0x80 if format.flavor == "fnuz" else 0x7F
    return torch.where(_is_nan(values), nan, encode_numbers(values, format))


def encode_numbers(values: Tensor, format: Format) -> Tensor:
    """`encode`, but a NaN may become any byte. It is for values whose scale would be NaN too."""
    magnitude = values.abs().clamp(max=format.max)
    least = _FLOAT32_BIAS + 1 - format.bias  # subnormal values have this exponent's step
    exponent = (magnitude.view(torch.int32) >> _FLOAT32_MANTISSA_BITS).clamp(min=least)
    # The last place of `offset` is one FP8 step, so adding it rounds, and counts the steps in the
    # low bits. These start at the count for the lower exponents, and so end as the code.
    dropped = _FLOAT32_MANTISSA_BITS - format.mantissa_bits
    first = (least + dropped) << _FLOAT32_MANTISSA_BITS
    offset = first + (exponent - least) * (2**_FLOAT32_MANTISSA_BITS + 2**format.mantissa_bits)
    code = (magnitude + offset.view(torch.float32)).view(torch.int32) & 0xFF
    signed = code | ((values.view(torch.int32) >> (32 - format.bits)) & 2 ** (format.bits - 1))
    if format.flavor == "fnuz":  # no negative zero: its byte is the NaN
        signed = torch.where(code == 0, code, signed)
    return signed.to(torch.uint8)


def round_stochastically(x: Tensor, noise: Tensor, format: Format) -> Tensor:
    """Float32 `x` at one of the format's two nearest values: on average it is `x`, saturated.

    `noise` has `NOISE_BITS` random bits for each element.
    """
    magnitude, least_normal = x.abs().clamp(max=format.max), 2.0 ** (1 - format.bias)
    lift = (magnitude < least_normal).float() * least_normal  # subnormals have its steps
    dropped = _FLOAT32_MANTISSA_BITS - format.mantissa_bits
    bits = (magnitude + lift).view(torch.int32) + (noise >> NOISE_BITS - dropped)
    return torch.copysign((bits & -(2**dropped)).view(torch.float32) - lift, x)


def pack(codes: Tensor) -> Tensor:
    """4-bit codes two to a byte, along the last dimension. The first has the low bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(data: Tensor) -> Tensor:
    return torch.stack([data & 0xF, data >> 4], -1).flatten(-2)


def decode(data: Tensor, format: Format) -> tuple[Tensor, float]:
    """Finite FP8 `data` as float32 `values` and a `factor`, with data = values * factor.

    The bits are moved into a float16, whose conversion is vectorised, and the factor corrects the
    exponent bias. A NaN may come out finite: its scale is NaN, which carries it.
    """
    if format.bits == 4:
        codes = unpack(data).to(torch.int16)
        return ((codes & 7) << 9 | codes >> 3 << 15).view(torch.float16).float(), 2.0**14
    bits = data.view(torch.int8).to(torch.int16)
    bits.bitwise_left_shift_(10 - format.mantissa_bits)
    if not format.is_wide:
        bits.bitwise_and_(~0x4000)  # the sign was extended into the top exponent bit
    elif format.flavor == "fnuz":  # its top exponent is finite, unlike float16's
        return data.float(), 1.0
    return bits.view(torch.float16).float(), 2.0 ** (15 - format.bias)


def magnitude_bits(x: Tensor) -> Tensor:
    """The bits of float32 `|x|`. They order like the values, with NaN above infinity."""
    return x.view(torch.int32) & _MAGNITUDE_MASK
