"""What the check needs of a kernel's twin."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from fp8_compile.verify.compare import Piece
from fp8_compile.verify.samples import Samples

Arguments = dict[str, Any]  # of a launch, by their names in the kernel: tensors and sizes


def device_of(arguments: Arguments) -> torch.device:
    return next(x.device for x in arguments.values() if isinstance(x, torch.Tensor))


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
    def trials(self, arguments: Arguments, made: Samples) -> Iterator[tuple[Arguments, Arguments]]:
        """Harmless launches on which a fault would show, each as `before` and `after`.

        The kernel runs on `after`, before the next is asked for.
        """

    def run(self, arguments: Arguments) -> None:
        """Do the kernel's work."""
        for piece in self.pieces(arguments, arguments):
            piece.write()
