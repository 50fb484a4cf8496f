"""Recipes as data: how each operand of each of a linear's three GEMMs is cast."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fp8_compile.errors import ConfigError, require_choice, require_flag, require_int
from fp8_compile.numerics.granularities import GRANULARITIES, ScaleLevel

GEMMS = ("output", "grad_input", "grad_weight")
ROLES = ("input", "weight", "grad_output")
OPERANDS = {
    "output": ("input", "weight"),
    "grad_input": ("grad_output", "weight"),
    "grad_weight": ("grad_output", "input"),
}
MAX_HISTORY = 1024
SCALE_BASES = (2, 4, 16)
_OF_FOUR_BITS = ("stochastic", "hadamard")


@dataclass(frozen=True)
class Cast:
    """How one operand of one GEMM becomes FP8."""

    format: str = "e4m3"
    granularity: str = "tensor"
    power_of_two: bool = False
    stochastic: bool = field(default=False, kw_only=True)  # the rounding of an e2m1 gradient
    hadamard: bool = field(default=False, kw_only=True)  # the transform, ahead of e2m1
    base: int = field(default=2, kw_only=True)  # of that power; a larger one's changes less often

    def __post_init__(self) -> None:
        require_choice("format", self.format, ("e4m3", "e5m2", "e2m1"))
        require_choice("granularity", self.granularity, GRANULARITIES)
        if type(self.base) is not int or self.base not in SCALE_BASES:
            raise ConfigError(f"Cast.base must be 2, 4 or 16, not {self.base!r}.")
        if self.base != 2 and not (self.power_of_two and self.granularity == "tensor"):
            raise ConfigError(
                f"base={self.base} makes a tensor's one scale a power of {self.base}. Give the "
                "Cast granularity='tensor' and power_of_two=True, or leave base out."
            )
        for flag in ("power_of_two", *_OF_FOUR_BITS):
            require_flag(flag, getattr(self, flag))
        if (self.bits == 4) != (self.granularity in ("1x16", "16x16")) or (
            self.power_of_two if self.bits == 4 else self.stochastic or self.hadamard
        ):
            raise ConfigError(
                f"{self} mixes FP8 with NVFP4. Only format='e2m1' takes stochastic and hadamard. "
                "It needs granularity '1x16' or '16x16', as no other does, and no power_of_two."
            )

    @property
    def bits(self) -> int:
        return 4 if self.format == "e2m1" else 8

    @property
    def is_coarse(self) -> bool:
        """Whether it has one scale, which changes seldom enough to be guessed."""
        return self.granularity == "tensor" and self.power_of_two

    @property
    def scheme(self) -> ScaleLevel:
        return GRANULARITIES[self.granularity][0]


@dataclass(frozen=True)
class Gemm:
    """The casts of one GEMM's two operands. None keeps that operand in high precision."""

    first: Cast | None
    second: Cast | None
    fast_accum: bool = False

    def __post_init__(self) -> None:
        for operand in ("first", "second"):
            _require_optional(f"Gemm.{operand}", getattr(self, operand), Cast)
        require_flag("fast_accum", self.fast_accum)
        casts = self.first, self.second
        if (
            len({x.bits for x in casts if x}) > 1
            or len({bool(x and x.hadamard) for x in casts}) > 1
        ):
            raise ConfigError(
                "A Gemm's operands must both be FP8 or both e2m1, and the Hadamard transform "
                f"cancels only if both have it. Change {self.first} or {self.second}."
            )


@dataclass(frozen=True)
class Delayed:
    """Take per-tensor scales from the amaxes of earlier steps."""

    history: int = MAX_HISTORY
    margin: int = 0
    algorithm: str = "max"

    def __post_init__(self) -> None:
        require_int("Delayed.history", self.history, 1, MAX_HISTORY)
        require_int("Delayed.margin", self.margin, 0, 16)
        require_choice("delayed-scaling algorithm", self.algorithm, ("max", "most_recent"))


@dataclass(frozen=True)
class Recipe:
    """The three GEMMs of a linear. None keeps that GEMM in high precision.

    Their operands are, in order: input and weight; grad_output and weight; grad_output and input.
    """

    output: Gemm | None
    grad_input: Gemm | None
    grad_weight: Gemm | None
    delayed: Delayed | None = None
    mx_rounding: str = "ceil"
    speculative: bool = field(default=False, kw_only=True)  # guess each scale, and check it
    name: str = field(init=False, compare=False, default="custom")

    def __post_init__(self) -> None:
        for gemm in GEMMS:
            _require_optional(f"Recipe.{gemm}", getattr(self, gemm), Gemm)
        _require_optional("Recipe.delayed", self.delayed, Delayed)
        require_choice("mx_rounding", self.mx_rounding, ("ceil", "floor"))
        casts = [cast for gemm in GEMMS for cast in self.casts(gemm).values() if cast]
        if self.delayed and any(cast.granularity != "tensor" for cast in casts):
            raise ConfigError(
                "Delayed scaling keeps one amax per tensor. "
                "Give every Cast granularity='tensor', or set delayed=None."
            )
        for gemm, role in ((each, role) for each in GEMMS for role in OPERANDS[each]):
            cast = self.casts(gemm)[role] or Cast()
            if (cast.stochastic and role != "grad_output") or (cast.hadamard and gemm != GEMMS[2]):
                raise ConfigError(
                    "Only grad_output can be rounded stochastically, and only grad_weight takes "
                    f"the Hadamard transform. Change the Cast of {gemm}'s {role}."
                )
        require_flag("speculative", self.speculative)
        # The output GEMM's input may have finer scales, which keep its tokens apart.
        guessed = [x for x in self._casts_of("input") if x.granularity == "tensor"]
        is_coarse = all(cast.is_coarse for cast in (*guessed, *self._casts_of("grad_output")))
        if self.speculative and (self.delayed or not is_coarse):
            raise ConfigError(
                "A speculative recipe guesses one coarse scale for a tensor. Give every Cast "
                "granularity='tensor' and power_of_two=True, and set delayed=None."
            )
        gemms = (self.output, self.grad_input, self.grad_weight)
        name = next((name for name, named in _NAMED.items() if named == gemms), "custom")
        if self.speculative != (name in SPECULATIVE_NAMES):
            name = "custom"
        object.__setattr__(self, "name", "delayed" if self.delayed and name != "custom" else name)

    @staticmethod
    def named(name: str, **changes: Any) -> Recipe:
        """A named recipe, with any of its fields replaced."""
        require_choice("recipe", name, [*RECIPE_NAMES, "current"])
        fields: dict[str, Any] = dict(
            zip(GEMMS, _NAMED.get(name, _NAMED["tensorwise"]), strict=True)
        )
        if name == "delayed":
            fields["delayed"] = Delayed()
        fields["speculative"] = name in SPECULATIVE_NAMES
        return _build(Recipe, fields | changes)

    def guesses(self, role: str) -> bool:
        """Whether that operand's scale is guessed. Finer scales need a pass over it anyway."""
        return self.speculative and all(cast.is_coarse for cast in self._casts_of(role))

    def _casts_of(self, role: str) -> list[Cast]:
        return [cast for gemm in GEMMS if (cast := self.casts(gemm).get(role))]

    def casts(self, gemm: str) -> dict[str, Cast | None]:
        """The cast of each operand of `gemm`, by role."""
        described = getattr(self, gemm) or Gemm(None, None)
        return dict(zip(OPERANDS[gemm], (described.first, described.second), strict=True))


def fewest_bits(recipe: Recipe, gemms: Iterable[str] = GEMMS) -> int:
    """Of the elements that it gives these GEMMs: 4 for NVFP4, and otherwise 8."""
    return min((x.bits for gemm in gemms for x in recipe.casts(gemm).values() if x), default=8)


def as_recipe(value: object) -> Recipe:
    """A Recipe from itself, its name, or the plain data that `recipe_to_data` gives."""
    if isinstance(value, Recipe):
        return value
    if isinstance(value, str):
        return Recipe.named(value)
    if isinstance(value, Mapping):
        return _build(Recipe, value)
    raise ConfigError(f"A recipe must be a name such as 'rowwise' or a Recipe, not {value!r}.")


def recipe_to_data(value: Recipe | str) -> str | dict[str, Any]:
    recipe = as_recipe(value)
    if recipe.name != "custom" and recipe == Recipe.named(recipe.name):
        return recipe.name
    return dataclasses.asdict(recipe, dict_factory=_as_older_releases_read)


def _as_older_releases_read(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Without the name, and without the newer fields that have their defaults."""
    unset = ("base", 2), *((flag, False) for flag in ("speculative", *_OF_FOUR_BITS))
    return {key: value for key, value in fields if key != "name" and (key, value) not in unset}


def _require_optional(what: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{what} must be a {kind.__name__} or None, not {value!r}.")


_PARTS = dict.fromkeys(GEMMS, Gemm) | {"first": Cast, "second": Cast, "delayed": Delayed}


def _build(kind: Any, data: Mapping[str, Any]) -> Any:
    fields = [field for field in dataclasses.fields(kind) if field.init]
    for key in data:
        require_choice(f"{kind.__name__} field", key, [field.name for field in fields])
    missing = [f.name for f in fields if f.default is dataclasses.MISSING and f.name not in data]
    if missing:
        raise ConfigError(
            f"{kind.__name__} needs {', '.join(missing)}. Use None for high precision."
        )
    return kind(
        **{
            key: _build(_PARTS[key], value) if key in _PARTS and isinstance(value, dict) else value
            for key, value in data.items()
        }
    )


_NARROW = Cast("e4m3")
# One scale for a whole gradient needs the range of e5m2; finer scales do not.
_WIDE = Cast("e5m2")
_COARSE, _COARSE_WIDE = Cast("e4m3", power_of_two=True), Cast("e5m2", power_of_two=True)
# An expert's amax, of few tokens, jumps too much for a power of 2. One of 16 wastes e4m3's range.
_COARSER = Cast("e4m3", power_of_two=True, base=4)
# Powers of two make row and column copies of a value round alike.
_ROW = Cast("e4m3", "row", power_of_two=True)
_LINE = Cast("e4m3", "1x128", power_of_two=True)
_TILE = Cast("e4m3", "128x128", power_of_two=True)
_MX = Cast("e4m3", "mx", power_of_two=True)
_FP4, _FP4_WEIGHT = Cast("e2m1", "1x16"), Cast("e2m1", "16x16")  # square, so both GEMMs agree
_FP4_GRADIENT = dataclasses.replace(_FP4, stochastic=True)
_ROTATED = [dataclasses.replace(cast, hadamard=True) for cast in (_FP4_GRADIENT, _FP4)]

_NAMED: dict[str, tuple[Gemm | None, ...]] = {
    "tensorwise": (Gemm(_NARROW, _NARROW, True), Gemm(_WIDE, _NARROW), Gemm(_WIDE, _NARROW)),
    "rowwise": (Gemm(_ROW, _ROW, True), Gemm(_ROW, _ROW), Gemm(_ROW, _ROW)),
    "rowwise_with_gw_hp": (Gemm(_ROW, _ROW, True), Gemm(_ROW, Cast(power_of_two=True)), None),
    "blockwise": (Gemm(_LINE, _TILE), Gemm(_LINE, _TILE), Gemm(_LINE, _LINE)),
    "mxfp8": (Gemm(_MX, _MX), Gemm(_MX, _MX), Gemm(_MX, _MX)),
    "nvfp4": (
        Gemm(_FP4, _FP4_WEIGHT),
        Gemm(_FP4_GRADIENT, _FP4_WEIGHT),
        Gemm(_ROTATED[0], _ROTATED[1]),
    ),
}
SPECULATIVE_NAMES = ("speculative", "speculative_e4m3")
RECIPE_NAMES = (*_NAMED, "delayed", *SPECULATIVE_NAMES)
_NAMED["speculative"] = (Gemm(_COARSE, _COARSE, True), *[Gemm(_COARSE_WIDE, _COARSE)] * 2)
_NAMED["speculative_e4m3"] = (
    Gemm(_COARSER, _COARSE, True),
    Gemm(_COARSER, _COARSE),
    Gemm(_COARSER, _COARSER),
)
