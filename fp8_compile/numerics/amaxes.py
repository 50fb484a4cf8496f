"""Where the amax that scales a tensor comes from, if it is not simply the current one."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_compile.numerics.history import BOUNDS
from fp8_compile.numerics.recipes import ROLES, Delayed
from fp8_compile.numerics.reference import MIN_AMAX

CURRENT = "current"
HISTORY = "history"  # delayed scaling's, which stands unless the current amax is far from it
BOUND = "bound"  # a limit that was worked out in advance. Nothing above it is clipped.
GUESS = "guess"  # the last call's. It never stands, but lets the cast start before the amax ends.


@dataclass(frozen=True)
class AmaxSource:
    """Graphs hold it as text, such as "history input 1024 max 0"."""

    kind: str = CURRENT
    role: str = "input"
    delayed: Delayed | None = None
    # For a history that cannot learn from a peak, and so would clip it every time: evaluation
    # records nothing, and an expert gets other tokens at each step.
    is_tight: bool = False

    def __str__(self) -> str:
        delayed = self.delayed
        settings = [delayed.history, delayed.algorithm, delayed.margin] if delayed else []
        return " ".join(map(str, [self.kind, self.role, *settings, *["tight"] * self.is_tight]))

    @staticmethod
    def parse(text: str) -> "AmaxSource":
        kind, role, *rest = text.split()
        delayed = Delayed(int(rest[0]), int(rest[2]), rest[1]) if kind == HISTORY else None
        return AmaxSource(kind, role, delayed, "tight" in rest)

    @property
    def margin(self) -> int:
        return self.delayed.margin if self.delayed else 0

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that the current amax may be, as a multiple of the earlier one."""
        if self.kind == BOUND:
            return 2.0**-20, 1.0
        least, most = BOUNDS[ROLES.index(self.role)]
        # Clipping by 1/16 errs no more than rounding to e4m3 can. A weight keeps its bounds, as
        # FSDP2's gathers scale it outside any graph.
        return least, 1.0625 if self.is_tight and self.role != "weight" else most

    def choose(self, current: Tensor, earlier: Tensor) -> Tensor:
        """The amax to scale by. It holds the margin, and is not finite if `current` is not."""
        if self.kind == GUESS:
            return current.clone()
        if current.dim():  # the rows after the last group have no earlier amax
            earlier = F.pad(earlier, (0, len(current) - len(earlier)))
        least, most = self.bounds
        is_far = (current > 0) & (current < earlier * least) | (current > earlier * most)
        used = torch.where(is_far, current, earlier)
        used = used.clamp(min=MIN_AMAX) * 2.0**self.margin if self.margin else used
        return torch.where(current < math.inf, used, current)
