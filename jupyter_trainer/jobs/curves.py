"""Numbers over time, thinned to what a small chart can show."""

import math
from collections import defaultdict
from typing import Any

from .json_types import Chart

_POINTS = 240
MAX_CHARTS, MAX_LINES = 24, 8


class Curve:
    """Keeps the lowest and highest point of ever wider stretches, so no spike is lost, and always the last."""

    def __init__(self) -> None:
        self._stretches: list[list[tuple[int, float, float]]] = []
        self._width, self._count = 1, 0
        self.last: tuple[float, float] | None = None

    def add(self, x: float, y: float) -> None:
        self.last = (x, y)
        if not math.isfinite(y):
            return
        if self._count % self._width == 0:
            if len(self._stretches) == _POINTS // 2:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches, self._width = [_extremes(a + b) for a, b in pairs], self._width * 2
            self._stretches.append([])
        self._stretches[-1] = _extremes([*self._stretches[-1], (self._count, x, y)])
        self._count += 1

    def add_if_numbers(self, x: Any, y: Any) -> None:
        if _are_numbers(x, y):
            self.add(x, _float(y))

    def points(self) -> list[tuple[float, float]]:
        points = [(x, y) for stretch in self._stretches for _, x, y in stretch]
        if self.last and math.isfinite(self.last[1]) and points[-1] != self.last:
            points.append(self.last)
        return [(x, float(f"{y:.9g}")) for x, y in points]


def _extremes(points: list[tuple[int, float, float]]) -> list[tuple[int, float, float]]:
    return sorted({min(points, key=lambda point: point[2]), max(points, key=lambda point: point[2])})


class Charts:
    """A chart for each name, with a line for each rank or run that has a number of that name."""

    def __init__(self) -> None:
        self._curves: dict[str, dict[str, Curve]] = defaultdict(dict)
        self.left_out: set[str] = set()
        self.lines_left_out: set[str] = set()

    def add(self, name: str, line: str, x: Any, y: Any) -> None:
        """What is no number is passed over."""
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
