"""The twin of a launch of tile programs, with the recast that follows a guess."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_compile.kernels import steps
from fp8_compile.kernels.formulas import COMPARISONS
from fp8_compile.kernels.program import Program, parse_programs
from fp8_compile.kernels.steps import Kind
from fp8_compile.kernels.windows import Launch, Piece, Tolerance, Window
from fp8_compile.verify import samples
from fp8_compile.verify.compare import counter
from fp8_compile.verify.samples import Samples
from fp8_compile.verify.twins.base import Arguments, Inconclusive, Trial, Twin, device_of

_ONE_STEP_SHARE, _OUTLIER_SHARE = 0.01, 1e-6
_DRAWS_FOR_AN_AMAX = 8


@dataclass(frozen=True)
class Casts(Twin):
    programs: str
    # For each symbolic size in the programs, the argument that holds it, or else its value.
    sizes: Mapping[str, str | int] = field(default_factory=dict)

    def launches(self, arguments: Arguments) -> list[tuple[Program, Launch]]:
        sizes, device, found = self.known_sizes(arguments), device_of(arguments), []
        shapes: Any = {int(k[1:]): x.shape for k, x in arguments.items() if k.startswith("X")}
        for j, program in enumerate(parse_programs(self.programs)):
            shape = program.shape(shapes, sizes.__getitem__)
            is_exact = not program.all(steps.Pointwise, steps.RowSum)
            tolerance = None if is_exact else tolerance_for(program, _ONE_STEP_SHARE)
            launch = Launch(program.steps, arguments, shape, sizes, device, f"_j{j}", tolerance)
            found.append((program, launch))
        return found

    def known_sizes(self, arguments: Arguments) -> dict[str, int]:
        return {text: arguments[x] if isinstance(x, str) else x for text, x in self.sizes.items()}

    def pieces(
        self, before: Arguments, after: Arguments, kind: type[steps.Step] = steps.Step
    ) -> Iterator[Piece]:
        for program, launch in self.launches(after):
            yield from program.written(launch, kind)

    def harmless(self, arguments: Arguments) -> Arguments:
        """With maxima and guesses of its own. The real launch overwrites the other outputs."""
        own = [name for name, starts_at_zero in self._written(arguments).items() if starts_at_zero]
        own += [str(step.earlier[0]) for step in self._all(steps.GuessAmax) if step.is_cached]
        return arguments | {name: samples.zeros_like(arguments[name]) for name in own}

    def run(self, arguments: Arguments) -> None:
        for program, launch in self.launches(arguments):
            # With no tolerance, nothing follows what the buffers hold.
            for piece in program.written(replace(launch, tolerance=None)):
                piece.write()

    def has_work(self, arguments: Arguments) -> bool:
        return all(math.prod(launch.shape) for _, launch in self.launches(arguments))

    def trials(self, arguments: Arguments, makes_up: bool = True) -> Iterator[Trial]:
        """If it guesses amaxes: first with wrong guesses, and then with right ones.

        Every other expert's stays wrong, as the second launch must find those among the rest.
        A tensor's amax shows only whether one element was seen, so it is taken of further draws.
        """
        trial, made = self._revealing(arguments, makes_up)
        pasts = {
            str(past): step.current + launch.suffix
            for program, launch in self.launches(trial)
            for step in program.all(steps.GuessAmax)
            for past in (() if step.is_cached else step.earlier)
        }
        trial = self.harmless(trial) | {name: samples.zeros_like(trial[name]) for name in pasts}
        yield Trial(self._emptied(trial), trial, self.pieces)
        if self._all(steps.GuessAmax):
            for name, amax in pasts.items():
                near = 1.25 * trial[amax].flatten()[: trial[name].numel()]
                samples.fill(trial[name], near.view(trial[name].shape))
            for program in parse_programs(self.programs):
                earlier = (x for step in program.all(steps.GuessAmax) for x in step.earlier)
                for name in map(str, earlier if program.groups else ()):
                    trial[name][..., 1::2] = 0
            yield Trial(self._emptied(trial), trial, self.pieces)
        if made.has_made_inputs and any(step.dim is None for step in self._all(steps.Amax)):
            for _ in range(_DRAWS_FOR_AN_AMAX - 1):
                made.draw_again()
                yield Trial(self._emptied(trial), trial, partial(self.pieces, kind=steps.Amax))

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [step for program in parse_programs(self.programs) for step in program.all(kind)]

    def _written(self, arguments: Arguments) -> dict[str, bool]:
        """The outputs, and whether each starts at zero."""
        return {
            output.name + launch.suffix: output.starts_at_zero
            for program, launch in self.launches(arguments)
            for output in program.outputs(launch.shape, str)
        }

    def _emptied(self, trial: Arguments) -> Arguments:
        for name, starts_at_zero in self._written(trial).items():
            (Tensor.zero_ if starts_at_zero else samples.poison)(trial[name])
        return trial

    def _revealing(self, arguments: Arguments, makes_up: bool) -> tuple[Arguments, Samples]:
        """Arguments that give every matrix varied and finite values, and scales that suit them.

        Integers stay as they are, for they may be indices. A root or a logarithm needs positive
        inputs. Inputs that are too large to make up are the launch's own, which are only read.
        """
        for draw in (Samples.signed, Samples.positive, None) if makes_up else (None,):
            made = Samples(device_of(arguments))
            inputs = self.made_up(arguments, made, draw) if draw else {}
            if inputs is not None and self._set_amaxes(trial := arguments | inputs, made):
                return trial, made
            inputs = trial = {}  # to free them
        raise Inconclusive("its values were zero, all alike or not finite")

    def loaded(self, arguments: Arguments) -> dict[str, Tensor]:
        names = (str(load.input) for load in self._all(steps.Load))
        loaded = {name: arguments[name] for name in names}
        return {name: x for name, x in loaded.items() if x.is_floating_point() and x.numel()}

    def made_up(self, arguments: Arguments, made: Samples, draw: samples.Draw) -> Arguments | None:
        """Inputs in place of the real ones, or None if they would take too much memory."""
        if samples.pool_bytes(loaded := self.loaded(arguments)) > samples.MOST_BYTES:
            return None
        rows: dict[str, int] = {}  # the fewest, if programs share their ends
        for program, launch in self.launches(arguments):
            for name in (str(x.ends) for x in program.all(steps.GroupTiles) if x.ends is not None):
                rows[name] = min(rows.get(name, launch.shape[0]), launch.shape[0])
        ends = {name: made.ends(len(arguments[name]), count) for name, count in rows.items()}
        return made.like(loaded, draw) | ends

    def _set_amaxes(self, trial: Arguments, made: Samples) -> bool:
        """Give `trial` amaxes under which a few values saturate, unless no fault would show."""
        dull = counter(device_of(trial))
        for program, launch in self.launches(trial):
            sources = program.all(steps.Matrix) or program.all(steps.Store)[-1:]
            typical = {x.name: _typical_magnitude(program, launch, x) for x in sources}
            dull += sum(each.isnan() for each in typical.values())
            for step in program.all(steps.Quantize):
                if isinstance(step.amax, steps.Input):
                    given = trial[str(step.amax)] = samples.zeros_like(launch.input(step.amax))
                    samples.fill(given, typical[step.matrix] * made.log_uniform(given, 4, 64))
        return not dull


def tolerance_for(program: Program, one_step_share: float) -> Tolerance:
    compares = any(step.operator in COMPARISONS for step in program.all(steps.Pointwise))
    return Tolerance(one_step_share, _OUTLIER_SHARE * compares)


def _typical_magnitude(
    program: Program, launch: Launch, step: steps.Matrix | steps.Store
) -> Tensor:
    """The geometric mean of all but the zeros. NaN unless the values are finite and varied."""
    total = count = largest = torch.zeros((), dtype=torch.float32, device=launch.device)
    smallest = total + math.inf
    height, width = launch.shape
    half = max((each.shift for each in program.all(steps.Matrix)), default=0)
    for rows, columns in launch.windows(height, half or width):
        sizes = Window(launch, rows, columns).whole(step.value).to(step.dtype)
        sizes = sizes.float().abs()
        is_counted = sizes != 0
        total, count = total + sizes.where(is_counted, 1.0).log().sum(), count + is_counted.sum()
        largest = largest.maximum(sizes.max())
        smallest = smallest.minimum(sizes.where(is_counted, math.inf).min())
    is_varied = (smallest < largest) | (height * width == 1) & (count > 0)
    return (total / count).exp().where(is_varied & (largest < math.inf), math.nan)
