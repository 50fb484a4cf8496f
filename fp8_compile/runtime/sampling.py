"""Which calls of one graph instance `debug_sqnr` measures, and where the measurements go."""

from collections.abc import Hashable

import torch
from torch import Tensor

from fp8_compile._torch import dynamo
from fp8_compile.diagnostics import sqnr
from fp8_compile.ir.ops import LISTENERS
from fp8_compile.numerics.accuracy import Measurement
from fp8_compile.runtime.session import Session


class Sampler:
    """A step ends with a backward pass. Until there has been one, each call is a step."""

    def __init__(self, interval: int, session: Session) -> None:
        self.interval, self.session = interval, session
        self.gemms: list[tuple[Hashable, tuple[str, ...]]] = []  # ledger keys and operand roles
        self.steps = 0
        self.measures = False
        self.is_training = False
        self.is_between_steps = True
        self.is_only_recomputed = True
        LISTENERS[id(self)] = self

    def begin_call(self) -> None:
        # Reentrant checkpointing runs its training graph only as a recomputation.
        self.is_only_recomputed &= dynamo.in_backward()
        if self.is_between_steps and (self.is_only_recomputed or not dynamo.in_backward()):
            self.measures = self.steps % self.interval == 0
            self.steps += 1
            self.is_between_steps = not self.is_training

    def ticket(self) -> Tensor:
        # A recomputed output was measured when it was first computed.
        forward = self.measures and not dynamo.in_backward()
        with torch.inference_mode(False):
            return torch.tensor([id(self), forward, self.measures], device="cpu")

    def saw_backward(self) -> None:
        if not self.is_training:
            self.is_training, self.steps = True, 1
        self.is_between_steps = True

    def receive(self, index: int, measurement: Measurement) -> None:
        sqnr.add(self.session.ledger, *self.gemms[index], measurement, self.steps)

    def inspect(self, index: int, *tensors: Tensor | None) -> None:
        assert self.session.surveyor
        self.session.surveyor(*self.gemms[index], *tensors)
