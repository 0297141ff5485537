"""A guest's recent exit rates, and the geometry of their charts."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...virt import client

MAX_SAMPLES = 120
ROW_LENGTH = 1 + len(client.VCPU_COUNTERS)

CHART_COUNTERS = {
    "VM exits": {"exits": "All exits", "epti_exits": "Handled by EPTI"},
    "Slow transitions": {"epti_slow_entries": "Entries", "epti_slow_returns": "Returns"},
    "Trapped operations": {"epti_cr3_exits": "CR3 loads", "epti_table_writes": "Table writes"},
}
# The size of the SVG's viewBox. CSS scales it to the container.
CHART_WIDTH, CHART_HEIGHT = 600, 100


class RateSeries:
    """Rows of a timestamp and one rate per counter, in a flat array to limit memory use."""

    def __init__(self) -> None:
        self._rows = array("d")
        self._previous_sample: tuple[float, Mapping[str, int]] | None = None

    def add_counters(self, timestamp: float, counters: Mapping[str, int]) -> None:
        """Append the rates since the previous call. A counter missing from `counters` gets NaN."""
        if self._previous_sample and timestamp > self._previous_sample[0]:
            rates = client.compute_rates(
                self._previous_sample[1], counters, timestamp - self._previous_sample[0]
            )
            row = array(
                "d",
                [
                    timestamp,
                    *(rates.get(counter_name, math.nan) for counter_name in client.VCPU_COUNTERS),
                ],
            )
            # Replace the array instead of mutating it, so that readers need no lock.
            self._rows = self._rows[-(MAX_SAMPLES - 1) * ROW_LENGTH :] + row
        self._previous_sample = timestamp, counters

    def get_points(self, counter_name: str) -> list[tuple[float, float]]:
        rows, column_index = self._rows, 1 + client.VCPU_COUNTERS.index(counter_name)
        return list(zip(rows[::ROW_LENGTH], rows[column_index::ROW_LENGTH], strict=True))


@dataclass(frozen=True)
class ChartLine:
    label: str
    latest_rate: float | None
    peak_rate: float
    # The SVG path data of the line, and of the filled area below it.
    stroke: str
    area: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[ChartLine]
    # The upper limit of the y axis, and the duration that the x axis covers.
    max_rate: float
    span_seconds: float


def round_axis_limit(value: float) -> float:
    """Round `value` up to 1, 2, 4, 6 or 8 times a power of ten, for the axis labels."""
    power_of_ten = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(
        multiplier * power_of_ten
        for multiplier in (1, 2, 4, 6, 8, 10)
        if multiplier * power_of_ten >= value
    )


def _build_line(
    label: str, points: Sequence[tuple[float, float]], max_rate: float, span_seconds: float
) -> ChartLine:
    end_time, latest_rate = points[-1]
    segments: list[list[tuple[float, float]]] = [[]]
    for timestamp, rate in points:
        if math.isnan(rate):
            segments.append([])
        else:
            segments[-1].append(
                (
                    CHART_WIDTH * (1 - (end_time - timestamp) / span_seconds),
                    CHART_HEIGHT * (1 - rate / max_rate),
                )
            )
    stroke = area = ""
    for segment in filter(None, segments):
        path_data = "L".join(f"{x:.1f},{y:.1f}" for x, y in segment)
        # The zero-length line `h0` has a round cap, which makes a single sample visible.
        stroke += f"M{path_data}h0"
        area += f"M{path_data}V{CHART_HEIGHT}H{segment[0][0]:.1f}Z"
    return ChartLine(
        label,
        None if math.isnan(latest_rate) else latest_rate,
        _get_peak_rate(points),
        stroke,
        area,
    )


def _get_peak_rate(points: Sequence[tuple[float, float]]) -> float:
    return max((rate for _, rate in points if not math.isnan(rate)), default=math.nan)


def build_charts(series: RateSeries) -> list[Chart]:
    """Return the charts that have at least one sample. Stock KVM has only the counter `exits`."""
    charts = []
    for title, labels_by_counter in CHART_COUNTERS.items():
        points_by_label = {
            label: series.get_points(counter_name)
            for counter_name, label in labels_by_counter.items()
        }
        points_by_label = {
            label: points
            for label, points in points_by_label.items()
            if not math.isnan(_get_peak_rate(points))
        }
        if points_by_label:
            max_rate = round_axis_limit(max(map(_get_peak_rate, points_by_label.values())))
            span_seconds = 60 * round_axis_limit(
                max(points[-1][0] - points[0][0] for points in points_by_label.values()) / 60
            )
            chart_lines = [
                _build_line(label, points, max_rate, span_seconds)
                for label, points in points_by_label.items()
            ]
            charts.append(Chart(title, chart_lines, max_rate, span_seconds))
    return charts
