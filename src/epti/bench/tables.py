"""The report's tables as text cells, shared by the terminal output and the HTML report."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal, localcontext

from . import costs, paper
from .analysis import Platform, Table
from .configs import BASELINE
from .stats import Estimate
from .targets import Target, evaluate_targets

MEAN = "geometric mean"
MEDIAN = "median"
UNITS = {"us": "µs"}


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_number(value: float, ci95: float | None) -> str:
    """Format `value` with four significant digits, followed by `ci95` unless it is None."""
    decimal_places = max(0, 3 - math.floor(math.log10(abs(value)))) if value else 0
    return _append_interval(f"{value:.{decimal_places}f}", ci95, decimal_places)


def _append_interval(text: str, ci95: float | None, decimal_places: int) -> str:
    # Round up, so that the printed interval is never narrower than `ci95`.
    with localcontext(rounding=ROUND_CEILING):
        return text if ci95 is None else f"{text} ±{Decimal(str(ci95)):.{decimal_places}f}"


def format_percent(estimate: Estimate | None, decimal_places: int = 1) -> str:
    if not estimate:
        return ""
    percentage = estimate.scale(100)
    return _append_interval(
        f"{percentage.value:+.{decimal_places}f}%", percentage.ci95, decimal_places
    )


def _format_time(estimate: Estimate | None) -> str:
    return format_number(estimate.value, estimate.ci95) if estimate else ""


def _get_row_keys(table: Table) -> list[str | None]:
    """Return the row names, followed by None for the mean if `table` has several rows."""
    return [*table.cells, *([None] if len(table.cells) > 1 else [])]


def get_compared_configs(table: Table) -> list[str]:
    """Return the configurations for which `table` has an overhead."""
    has_baseline = table.is_time and BASELINE in table.configs
    return [config for config in table.configs if has_baseline and config != BASELINE]


def build_value_table(table: Table) -> TextTable:
    return TextTable(
        [UNITS.get(table.unit, table.unit), *table.configs],
        [
            [row, *(_format_time(table.get_estimate(row, config)) for config in table.configs)]
            for row in table.cells
        ],
    )


def build_overhead_table(table: Table) -> TextTable:
    configs = get_compared_configs(table)
    if not configs:
        return build_value_table(table)
    return TextTable(
        ["", f"{BASELINE}, {UNITS.get(table.unit, table.unit)}", *configs],
        [
            [
                row or MEAN,
                _format_time(table.get_estimate(row, BASELINE)) if row else "",
                *(format_percent(table.compute_overhead(config, row)) for config in configs),
            ]
            for row in _get_row_keys(table)
        ],
    )


def build_breakdown_table(table: Table) -> TextTable:
    """Tabulate the components of each overhead, in percentage points."""
    return TextTable(
        ["", "", "overhead", *costs.COMPONENTS, costs.RESIDUAL],
        [
            [row or MEAN, config, format_percent(table.compute_overhead(config, row))]
            + [f"{100 * fraction:.2f}" for fraction in breakdown.values()]
            for row in _get_row_keys(table)
            for config in get_compared_configs(table)
            if (breakdown := table.compute_breakdown(config, row))
        ],
    )


def build_event_table(table: Table) -> TextTable:
    """Tabulate the emulator's event counts per operation."""
    cells = [
        (row, config, table.cells[row].get(config))
        for row in table.cells
        for config in table.configs
    ]
    counted_cells = [
        (row, config, cell.counts) for row, config, cell in cells if cell and cell.counts
    ]
    events = [
        event
        for event in costs.EVENTS
        if any(abs(counts.get(event, 0)) > 0.005 for *_, counts in counted_cells)
    ]
    return TextTable(
        ["", "", *events],
        [
            [row, config, *(f"{counts.get(event, 0):.2f}" for event in events)]
            for row, config, counts in counted_cells
        ],
    )


def _format_target_value(target: Target, estimate: Estimate) -> str:
    if target.as_percent:
        return format_percent(estimate, 2)
    return _append_interval(f"{estimate.value:.3f}", estimate.ci95, 3)


def _format_target_note(target: Target) -> str:
    if not target.timed_estimate:
        return target.note
    timed_value = _format_target_value(target, target.timed_estimate)
    return f"{target.note or target.counting_method}; timed: {timed_value}"


def build_target_table(platform: Platform) -> TextTable:
    return TextTable(
        ["EPTI's overhead", "suite", "calibration", "limit", "value", "verdict", ""],
        [
            [
                target.title,
                target.table.suite,
                target.table.calibration,
                f"{target.limit:+.1%}" if target.as_percent else f"{target.limit:g}",
                _format_target_value(target, target.estimate),
                target.verdict,
                _format_target_note(target),
            ]
            for target in evaluate_targets(platform)
        ],
    )


def build_paper_lmbench_table(table: Table) -> TextTable:
    """Compare each time, and the time that each mitigation adds, with the paper's values."""
    rows = []
    time_ratios: dict[str, list[float]] = defaultdict(list)
    added_ratios: dict[str, list[float]] = defaultdict(list)
    for row, paper_values in paper.LMBENCH.items():
        baseline = table.get_estimate(row, BASELINE)
        for config, paper_time in paper_values.items():
            if not (baseline and (estimate := table.get_estimate(row, config))):
                continue
            time_ratios[config].append(estimate.value / paper_time)
            time_ratio = f"{time_ratios[config][-1]:.2f}"
            cells = [row, config, f"{paper_time:g}", _format_time(estimate), time_ratio]
            added_cells = ["", "", ""]
            if config != BASELINE:
                added_time, paper_added_time = (
                    estimate - baseline,
                    paper_time - paper_values[BASELINE],
                )
                added_ratios[config].append(added_time.value / paper_added_time)
                added_cells = [
                    f"{paper_added_time:.2f}",
                    _format_time(added_time),
                    f"{added_ratios[config][-1]:.2f}",
                ]
            rows.append(cells + added_cells)

    def format_median(ratios: Sequence[float]) -> str:
        return f"{statistics.median(ratios):.2f}" if ratios else ""

    rows += [
        [
            MEDIAN,
            config,
            "",
            "",
            format_median(time_ratios[config]),
            "",
            "",
            format_median(added_ratios[config]),
        ]
        for config in time_ratios
    ]
    return TextTable(
        ["µs", "", "paper", "run", "ratio", "added in paper", "added in run", "ratio"], rows
    )


def build_paper_application_table(table: Table) -> TextTable:
    return TextTable(
        ["overhead", "", "paper", "run"],
        [
            [row, config, f"{paper_overhead:+.1%}", format_percent(overhead)]
            for row, paper_values in paper.APPLICATIONS.items()
            for config, paper_overhead in paper_values.items()
            if (overhead := table.compute_overhead(config, row))
        ],
    )
