"""The geometry of a line chart, for the report's template to draw."""

import math
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 46, 388, 8, 190  # the plot's edges in a picture of 400 by 214
MAX_POINTS = 300
Point = tuple[float, float]


@dataclass
class Series:
    run: int
    points: list[Point]
    baseline: float | None = None


class Chart:
    def __init__(self, title: str, hint: str, series: list[Series], share: bool = False) -> None:
        self.title, self.hint, self.series = title, hint, series
        values = [y for own in series for _, y in own.points] + [s.baseline for s in series if s.baseline is not None]
        self.y_ticks = _ticks(0, 1) if share else _ticks(min(0, *values), max(0, *values))
        self.last_step = max(1, *(x for own in series for x, _ in own.points))
        self.x_ticks = [tick for tick in _ticks(0, self.last_step) if tick <= self.last_step]

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / self.last_step, 1)

    def y(self, value: float) -> float:
        low, high = self.y_ticks[0], self.y_ticks[-1]
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def line(self, series: Series) -> list[Point]:
        """A long run is averaged in bins, so that the file stays small."""
        size = math.ceil(len(series.points) / MAX_POINTS) or 1
        bins = [series.points[start : start + size] for start in range(0, len(series.points), size)]
        return [(self.x(points[-1][0]), self.y(sum(y for _, y in points) / len(points))) for points in bins]


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that span the range."""
    high = high if high - low > 1e-12 else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
