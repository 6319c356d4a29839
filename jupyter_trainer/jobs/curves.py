"""Thins a series of numbers to what a small chart can show."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .json_types import Chart

_POINTS = 240
MAX_CHARTS, MAX_LINES = 24, 8


Point = tuple[int, float, float]
"""A point's index, x and y."""


@dataclass
class Curve:
    """Keeps the lowest and highest point of ever wider stretches, so no spike is lost, and always the last."""

    lows: list[Point] = field(default_factory=list)
    highs: list[Point] = field(default_factory=list)
    width: int = 1
    count: int = 0
    last: tuple[float, float] | None = None

    def add(self, x: float, y: float) -> None:
        self.last = (x, y)
        if not math.isfinite(y):
            return
        point = (self.count, x, y)
        if self.count % self.width == 0:
            if len(self.lows) == _POINTS // 2:
                self.lows, self.highs, self.width = _halved(self.lows, min), _halved(self.highs, max), self.width * 2
            self.lows.append(point)
            self.highs.append(point)
        elif y < self.lows[-1][2]:
            self.lows[-1] = point
        elif y > self.highs[-1][2]:
            self.highs[-1] = point
        self.count += 1

    def add_if_numbers(self, x: Any, y: Any) -> None:
        if _are_numbers(x, y):
            self.add(x, _float(y))

    def points(self) -> list[tuple[float, float]]:
        points = [(x, y) for _, x, y in sorted({(index, x, y) for index, x, y in (*self.lows, *self.highs)})]
        if self.last and math.isfinite(self.last[1]) and points[-1] != tuple(self.last):
            points.append(self.last)
        return [(x, float(f"{y:.9g}")) for x, y in points]


def _halved(points: list[Point], choose: Callable[..., Point]) -> list[Point]:
    return [choose(pair, key=lambda point: point[2]) for pair in zip(points[::2], points[1::2], strict=True)]


class Charts:
    """A chart for each name, with a line for each rank or run that has a number of that name."""

    def __init__(self) -> None:
        self._curves: dict[str, dict[str, Curve]] = defaultdict(dict)
        self.left_out: set[str] = set()
        self.lines_left_out: set[str] = set()

    def add(self, name: str, line: str, x: Any, y: Any) -> None:
        """Add a point to a curve, unless it is no number."""
        if not _are_numbers(x, y):
            return
        if name not in self._curves and len(self._curves) >= MAX_CHARTS:
            self.left_out.add(name)
            return
        lines = self._curves[name]
        if line in lines or len(lines) < MAX_LINES:
            lines.setdefault(line, Curve()).add(x, _float(y))
        else:
            self.lines_left_out.add(line)

    def facts(self) -> list[Chart]:
        return [
            {
                "name": name,
                "lines": [
                    {
                        "name": line,
                        "points": curve.points(),
                        "last": f"{curve.last[1]:.{9 if abs(curve.last[1]) >= 1e4 else 5}g}",
                    }
                    for line, curve in sorted(lines.items())
                    if curve.last
                ],
            }
            for name, lines in self._curves.items()
        ]


def _are_numbers(x: Any, y: Any) -> bool:
    return isinstance(x, (int, float)) and isinstance(y, (int, float)) and math.isfinite(_float(x))


def _float(number: float) -> float:
    """Infinite past what a chart can scale, which a Python integer may be too."""
    return float(number) if not abs(number) > 1e300 else math.inf if number > 0 else -math.inf
