"""The history of a job's figures by step, thinned so that its size has a bound."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from typing_extensions import Self

Point = tuple[int | float, int | float | str]
"""A step and a value. A value that is not finite is `nan`, `inf` or `-inf`."""
Curves = dict[str, list[Point]]

STEP = "step"
MOST_POINTS_PER_FIGURE = 1000
MOST_POINTS = 10_000
NOT_FINITE = ("nan", "inf", "-inf")


@dataclass
class _Curve:
    points: list[Point] = field(default_factory=list)
    stride: int = 1
    """Of so many reports, one is kept."""
    since_kept: int = 0
    """If this is above zero, the last point is there only until the next one comes."""

    def add(self, point: Point, most: int) -> None:
        if self.points and point[0] <= self.points[-1][0]:
            self._go_back_to(point[0], most)
        elif self.points:
            if self.since_kept:
                self.points.pop()
            self.since_kept = (self.since_kept + 1) % self.stride
        self.points.append(point)
        self.thin(most)

    def thin(self, most: int) -> None:
        while len(self.points) > most:
            self.points = [*self.points[:-1:2], self.points[-1]]
            self.stride *= 2

    def _go_back_to(self, step: float, most: int) -> None:
        """A job that resumes from a checkpoint replaces what it had reported after that."""
        while self.points and self.points[-1][0] >= step:
            self.points.pop()
        while self.stride > 1 and len(self.points) < most // 4:
            self.stride, most, self.since_kept = self.stride // 2, most // 2, 0


@dataclass
class History:
    curves: dict[str, _Curve] = field(default_factory=dict)
    step: int | float = -1
    has_own_steps: bool = False
    token: str = ""
    offset: int = 0
    """It holds what that member has reported up to this byte of its file."""

    def add(self, report: Mapping[str, object]) -> None:
        step = report.get(STEP)
        if type(step) is int or (type(step) is float and math.isfinite(step)):
            self.step, self.has_own_steps = int(step) if step == int(step) else step, True
        elif not self.has_own_steps:
            self.step += 1
        for name, value in report.items():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if name == STEP or not (is_number or value in NOT_FINITE):
                continue
            if name not in self.curves:
                self.curves[name] = _Curve()
                for curve in self.curves.values():
                    curve.thin(self._most)
            self.curves[name].add((self.step, value), self._most)  # type: ignore[arg-type]

    @property
    def _most(self) -> int:
        return max(2, min(MOST_POINTS_PER_FIGURE, MOST_POINTS // len(self.curves)))

    def points(self) -> Curves:
        return {name: [(s, v) for s, v in curve.points] for name, curve in self.curves.items()}

    def dumps(self) -> str:
        curves = {name: vars(curve) for name, curve in self.curves.items()}
        return json.dumps(vars(self) | {"curves": curves}, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str | None) -> Self:
        """A history that cannot be read counts as empty."""
        try:
            stored = json.loads(text or "")
            curves = {name: _Curve(**curve) for name, curve in stored["curves"].items()}
            return cls(**stored | {"curves": curves})
        except (ValueError, KeyError, TypeError, AttributeError):
            return cls()
