"""What the check needs of a kernel's twin."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fp8_compile.kernels.windows import Piece

Arguments = dict[str, Any]  # of a launch, by their names in the kernel: tensors and sizes


def device_of(arguments: Arguments) -> torch.device:
    return next(x.device for x in arguments.values() if isinstance(x, torch.Tensor))


class Trial(NamedTuple):
    before: Arguments
    after: Arguments  # what the kernel is given
    pieces: Callable[[Arguments, Arguments], Iterator[Piece]]  # all of `Twin.pieces`, or some


class Inconclusive(Exception):
    """This launch cannot show whether its kernel is right. The message says why."""


class Twin(ABC):
    """One kernel's work in plain torch operators. None of it passes through Triton."""

    @abstractmethod
    def pieces(self, before: Arguments, after: Arguments) -> Iterator[Piece]:
        """All that a launch on `before` should have written to `after`.

        A piece may be computed from earlier ones, as `after` holds them.
        """

    @abstractmethod
    def harmless(self, arguments: Arguments) -> Arguments:
        """Arguments on which the kernel may run any number of times before its real launch."""

    @abstractmethod
    def trials(self, arguments: Arguments, makes_up: bool = True) -> Iterator[Trial]:
        """Harmless launches on which a fault would show. Each is run before the next is asked for.

        Unless it `makes_up` their inputs, they read those of the real launch where they can.
        """

    def has_work(self, arguments: Arguments) -> bool:
        """Whether this launch has anything to get wrong."""
        return True

    def run(self, arguments: Arguments) -> None:
        """Do the kernel's work."""
        for piece in self.pieces(arguments, arguments):
            piece.write()
