"""One GEMM's measurements over the steps of a run, in a fixed amount of memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

MOST_POINTS = 64


class Point(NamedTuple):
    """The worst of the measurements from `step` until the next point's."""

    step: int
    sqnr_db: float
    underflow: float


@dataclass
class Trend:
    points: list[Point] = field(default_factory=list)
    steps_a_point: int = 1

    def add(self, point: Point) -> None:
        self._append(point)
        while len(self.points) > MOST_POINTS:
            finer, self.points = self.points, []
            self.steps_a_point *= 2
            for each in finer:
                self._append(each)

    def _append(self, point: Point) -> None:
        step = point.step - (point.step - 1) % self.steps_a_point
        old = self.points.pop() if self.points and self.points[-1].step == step else point
        worst = min(old.sqnr_db, point.sqnr_db), max(old.underflow, point.underflow)
        self.points.append(Point(step, *worst))
