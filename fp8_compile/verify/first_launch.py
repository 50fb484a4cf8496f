"""Checking a kernel at its first launch, and replacing it if it fails.

The output code ends in `[fp8_cast_0] = checked([fp8_cast_0], ...)`. Once a kernel has passed, the
`run` of what stands in its place is the kernel's own, so that later launches pay nothing.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fp8_compile._torch import dynamo, gpus
from fp8_compile._torch.autotuner import Autotuned
from fp8_compile.errors import KernelError
from fp8_compile.kernels.template import SCALAR_STRIDE, SCALARS
from fp8_compile.verify import verdicts
from fp8_compile.verify.trials import find_fault, first_line
from fp8_compile.verify.twins import TWINS
from fp8_compile.verify.twins.base import Arguments, Inconclusive, Twin, device_of

_EAGER_TRIES, _TILE = 256, 128
_PLAIN = "Plain operators now do its work, which is slower."
_lock = threading.RLock()  # one check at a time, which also bounds their memory


class Kernel(Protocol):
    """See `Autotuned`."""

    name: str
    parameters: list[str]
    run: Callable[..., Any]

    @property
    def is_tuned(self) -> bool: ...
    @property
    def config(self) -> str: ...
    @property
    def binary(self) -> str: ...
    def other_configs(self) -> Iterator["Kernel"]: ...


@dataclass(slots=True)
class Launcher:
    """What the output code launches."""

    run: Callable[..., Any]


def checked(
    kernels: Sequence[Any],
    twin: str,
    recast_arguments: Sequence[str | int] = (),
    adapt: Callable[[Any], Kernel] = Autotuned,
    scalars: Sequence[str] = (),
    **work: Any,
) -> list[Launcher]:
    """Launchers for a kernel, and for any recast that follows it, which check both as one.

    The `twin` of that name is told their `work`. Each of `recast_arguments` is a number, or names
    an argument of the first kernel. `scalars` names those that it takes packed in one argument.
    """
    adapted = [*map(adapt, kernels)]
    return _FirstLaunch(adapted, TWINS[twin](**work), recast_arguments, scalars).launchers


class _Call(NamedTuple):
    given: Sequence[Any]  # the kernel's arguments, and then its grid or the sizes that give that
    options: dict[str, Any]


class _Reach(NamedTuple):
    """How much of a kernel's code its dynamic sizes bring into play."""

    bits: tuple[int, ...]  # of each, up to a tile's. A few rows leave most threads idle.
    is_ragged: bool  # whether one is whole tiles and a part

    @staticmethod
    def of(given: Sequence[Any]) -> "_Reach":
        sizes = [each for each in given if isinstance(each, int)]
        bits = tuple(min(size, _TILE).bit_length() for size in sizes)
        return _Reach(bits, not sizes or any(size > _TILE and size % _TILE for size in sizes))

    @property
    def is_whole(self) -> bool:
        return self.is_ragged and all(bits == _TILE.bit_length() for bits in self.bits)

    def covers(self, other: "_Reach") -> bool:
        return self.is_ragged >= other.is_ragged and all(map(operator.ge, self.bits, other.bits))


def _do_nothing(*arguments: Any, **options: Any) -> None:
    """In place of a recast, while the launcher before it does that work too."""


class _FirstLaunch:
    def __init__(
        self,
        kernels: list[Kernel],
        twin: Twin,
        recast_arguments: Sequence[str | int],
        scalars: Sequence[str],
    ) -> None:
        self.kernel, *self.recasts = kernels
        self.twin, self.names, self.scalars = twin, self.kernel.parameters, scalars
        self.recast_numbers = [x for x in recast_arguments if isinstance(x, int)]
        places = [*self.names, *self.recast_numbers]
        self.recast_places = [places.index(x) for x in recast_arguments]
        self.launchers = [Launcher(self._launch), *(Launcher(_do_nothing) for _ in self.recasts)]
        self.failed_configs: set[str] = set()
        self.passed: list[_Reach] = []
        self.inconclusive = 0  # launches, since the last that could be checked

    def _launch(self, *given: Any, **options: Any) -> None:
        if not self._is_checked_for(given):
            with _lock:
                if self.launchers[0].run == self._launch and not self._is_checked_for(given):
                    self._check(_Call(given, options))
            if self.launchers[0].run != self._launch:
                return self.launchers[0].run(*given, **options)
        self._run(self.kernel, given, options)

    def _is_checked_for(self, given: Sequence[Any]) -> bool:
        reach = self._reach(given)
        return any(each.covers(reach) for each in self.passed)

    def _reach(self, given: Sequence[Any]) -> _Reach:
        return _Reach.of(given[: len(self.names)])

    def _run(self, kernel: Kernel, given: Sequence[Any], options: dict[str, Any]) -> None:
        kernel.run(*given, **options)
        for recast in self.recasts:
            known = [*given[: len(self.names)], *self.recast_numbers]
            recast.run(*[known[place] for place in self.recast_places], **options)

    def _named(self, given: Sequence[Any]) -> Arguments:
        named = dict(zip(self.names, given, strict=False))
        packed = named.pop(SCALARS, ())
        return named | dict(zip(self.scalars, packed, strict=True))

    def _run_trial(self, kernel: Kernel, trial: Arguments, call: _Call) -> None:
        """A trial's scalars lie apart, so the kernel is given a packed copy of them."""
        scalars = [trial[name] for name in self.scalars]
        if scalars:
            trial = trial | {SCALARS: torch.stack(scalars).repeat_interleave(SCALAR_STRIDE)}
        grid = call.given[len(self.names) :]
        self._run(kernel, [*(trial[name] for name in self.names), *grid], call.options)
        for index, scalar in enumerate(scalars):
            scalar.copy_(trial[SCALARS][index * SCALAR_STRIDE])

    def _run_twin(self, *given: Any, **options: Any) -> None:
        with gpus.plain_operators(device_of(arguments := self._named(given))):
            self.twin.run(arguments)

    def _settle(self, kernel: Kernel | None) -> None:
        """From now on launch `kernel` directly, or with None its twin."""
        runs = [each.run for each in (kernel, *self.recasts)] if kernel else [self._run_twin]
        # The recast first: it may run twice for another thread, but must not be left out.
        for launcher, run in reversed(list(zip(self.launchers, runs, strict=False))):
            launcher.run = run

    def _check(self, call: _Call) -> None:
        kept, arguments = self.kernel, self._named(call.given)
        name = f"The {'backward ' * dynamo.in_backward()}kernel {kept.name}"
        device = device_of(arguments)
        if gpus.is_capturing(device):
            why = "a CUDA graph captured it first. Run a step on real data before the capture"
            return verdicts.note_unchecked(self, name, why)
        try:
            if not self.twin.has_work(arguments) or not self._is_due():
                return
            with gpus.plain_operators(device):
                chosen, fault = self._choose(call)
        except KernelError:
            raise
        except Exception as error:  # the kernel's own will come again, from the real launch
            return self._put_off(name, error)
        self.kernel, self.inconclusive = chosen or kept, 0
        self.passed = [*(self.passed if chosen is kept else ()), self._reach(call.given)]
        if not chosen or self.passed[-1].is_whole:
            self._settle(chosen)
        verdicts.note_pass(self, name)
        if fault:
            remedy = f"It now runs with {chosen.config}, which passed." if chosen else _PLAIN
            subject = f"{name} with {kept.config}"
            verdicts.note_fault((self, kept.config), subject, device, fault, remedy)

    def _is_due(self) -> bool:
        """At every launch for a few steps of a deep model, and then ever more rarely."""
        self.inconclusive += 1
        return self.inconclusive <= _EAGER_TRIES or self.inconclusive.bit_count() == 1

    def _put_off(self, name: str, error: Exception) -> None:
        """Leave the check to a later launch. What has failed is never launched."""
        is_dull = isinstance(error, Inconclusive)
        why = str(error) if is_dull else first_line(error)
        if self.kernel.is_tuned and self.kernel.config in self.failed_configs:
            self._settle(None)
            name, is_dull = f"{name} failed its check. The plain operators in its place", False
        verdicts.note_unchecked(self, name, why, not is_dull or self.inconclusive >= _EAGER_TRIES)

    def _choose(self, call: _Call) -> tuple[Kernel | None, str | None]:
        """What to launch, with None for the twin; and the fault of the config that was kept."""
        if (fault := self._fault(self.kernel, call)) is None:
            return self.kernel, None
        failed = [self.kernel]
        self.failed_configs.add(self.kernel.config)
        for other in self.kernel.other_configs():
            if self._fault(other, call) is None and other.config not in self.failed_configs:
                return other, fault
            failed.append(other)
            self.failed_configs.add(other.config)
        # So the twin may be what is wrong on this device. The host decides.
        if self._fault(None, call, on_host=True) is None:
            return None, fault
        for kernel in failed:
            if self._fault(kernel, call, on_host=True) is None:
                self.failed_configs.remove(kernel.config)
                return kernel, None if kernel is self.kernel else fault
        # Made-up values may be ill-conditioned for this work, so that no two ways agree on them.
        arguments = self._named(call.given)
        if find_fault(self.twin.run, self.twin, arguments, on_host=True, makes_up=False) is None:
            return None, fault
        raise KernelError(
            f"The kernel {self.kernel.name} is wrong in every launch config on "
            f"{gpus.description(device_of(arguments))}: {fault}. So are torch's own "
            "operators for the same work. Use another GPU, driver or release of torch. "
            "If `fp8-compile doctor` finds nothing, report this, and pass verify=False."
        )

    def _fault(self, kernel: Kernel | None, call: _Call, on_host: bool = False) -> str | None:
        arguments = self._named(call.given)

        def launch(trial: Arguments) -> None:
            assert kernel
            self._run_trial(kernel, trial, call)

        if kernel and not all(each.is_tuned for each in (kernel, *self.recasts)):
            launch(self.twin.harmless(arguments))
        binaries = [each.binary for each in (kernel or self.kernel, *self.recasts)]
        return verdicts.verdict(
            f"{binaries} {self.twin} {self._reach(call.given)} {bool(kernel)} {on_host}",
            device_of(arguments),
            lambda: find_fault(launch if kernel else self.twin.run, self.twin, arguments, on_host),
        )
