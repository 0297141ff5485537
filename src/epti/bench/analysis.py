"""Aggregation of samples into tables of means, overheads and overhead components."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from . import costs
from .configs import BASELINE, CONFIGS
from .samples import Boot, Sample
from .stats import Estimate, compute_geometric_mean

MIXES = "mixes"
SLOW_PATHS = "slow-paths"
SUITE_TITLES = {
    "lmbench": "lmbench",
    "apps": "Applications",
    MIXES: "Mixes of exempt and isolated processes",
    "micro": "OS operations by size",
    "calls": "Cost of a system call",
    "tlb": "Translations lost in a system call",
    SLOW_PATHS: "Slow paths",
    "after-boot": "A request after boot",
    "after-migration": "A request after a migration",
}
COUNTED_WITH_REST = "counted with rest"
COUNTED = "counted"
# The overhead components that each method includes, in order of decreasing noise.
COUNTING_METHODS = {
    COUNTED_WITH_REST: (*costs.COMPONENTS, costs.RESIDUAL),
    COUNTED: tuple(costs.COMPONENTS),
}


@dataclass(frozen=True)
class Cell:
    estimate: Estimate
    # The emulator's event counts per operation.
    counts: Mapping[str, float]
    boot_count: int
    # The time of the events of each key of COUNTING_METHODS. It is empty without counts.
    counted_times: Mapping[str, Estimate]


@dataclass(frozen=True)
class Table:
    """One suite on one platform, under one calibration. Overheads are fractions."""

    suite: str
    calibration: str
    unit: str
    # The keys are the row name, then the configuration name.
    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return SUITE_TITLES.get(self.suite, self.suite)

    @property
    def is_time(self) -> bool:
        return self.unit != "%"

    @property
    def configs(self) -> list[str]:
        return [name for name in CONFIGS if any(name in row for row in self.cells.values())]

    def get_estimate(self, row: str, config: str) -> Estimate | None:
        cell = self.cells.get(row, {}).get(config)
        return cell.estimate if cell else None

    def compute_overhead(
        self, config: str, row: str | None = None, baseline_config: str = BASELINE
    ) -> Estimate | None:
        """Return the overhead of `config` in `row`, as a fraction.

        If `row` is None, return the geometric mean over all rows.
        Return None if a value is missing or not positive, or if the unit is not a time.
        """
        ratios = []
        for row_name in [row] if row else self.cells:
            measured_time = self.get_estimate(row_name, config)
            baseline_time = self.get_estimate(row_name, baseline_config)
            if not (self.is_time and measured_time and baseline_time):
                return None
            if min(measured_time.value, baseline_time.value) <= 0:
                return None
            ratios.append(measured_time / baseline_time)
        return compute_geometric_mean(ratios).scale(1, -1)

    def build_counted_table(self, method: str) -> "Table | None":
        """Return the table in which only `method`'s events make a time differ from the baseline's.

        Return None if a cell has no counts.
        """
        counted_table = replace(self, cells={})
        for row, cells in self.cells.items():
            baseline = cells.get(BASELINE)
            for config, cell in cells.items():
                if not (baseline and baseline.counted_times and cell.counted_times):
                    return None
                saved_time = baseline.counted_times[method] - cell.counted_times[method]
                estimate = baseline.estimate - saved_time
                counted_table.cells.setdefault(row, {})[config] = replace(cell, estimate=estimate)
        return counted_table

    def compute_breakdown(self, config: str, row: str | None = None) -> dict[str, float]:
        """Return the overhead by component, or {} if the cells have no event counts."""
        overhead = self.compute_overhead(config, row)
        if not overhead:
            return {}
        if row:
            return self._compute_row_breakdown(self.cells[row][config], self.cells[row][BASELINE])
        breakdowns = [self.compute_breakdown(config, row_name) for row_name in self.cells]
        if not all(breakdowns):
            return {}
        # A geometric mean sums logarithms, so divide each row's logarithm among its components.
        return {
            component: statistics.fmean(
                breakdown[component] * _compute_log_ratio(sum(breakdown.values()))
                for breakdown in breakdowns
            )
            / _compute_log_ratio(overhead.value)
            for component in breakdowns[0]
        }

    def _compute_row_breakdown(self, measured_cell: Cell, baseline_cell: Cell) -> dict[str, float]:
        if not (measured_cell.counts and baseline_cell.counts):
            return {}
        components = {
            component: sum(
                (measured_cell.counts.get(event, 0) - baseline_cell.counts.get(event, 0))
                * costs.get_event_cycles(self.calibration, event)
                for event in events
            )
            / (baseline_cell.estimate.value * costs.CYCLES_PER_MICROSECOND)
            for component, events in costs.COMPONENTS.items()
        }
        overhead = measured_cell.estimate.value / baseline_cell.estimate.value - 1
        return {**components, costs.RESIDUAL: overhead - sum(components.values())}


def _compute_log_ratio(overhead: float) -> float:
    return math.log1p(overhead) / overhead if overhead else 1


@dataclass(frozen=True)
class Platform:
    cpu: str
    kernel: str
    # Appended to the configuration names in results.json. It is empty for the first platform.
    suffix: str
    tables: Sequence[Table]

    def __str__(self) -> str:
        return f"{self.cpu}, guest kernel {self.kernel}"

    @property
    def calibrations(self) -> list[str]:
        return list(dict.fromkeys(table.calibration for table in self.tables))

    def get_table(self, suite: str, calibration: str) -> Table | None:
        matching_tables = (
            table
            for table in self.tables
            if (table.suite, table.calibration) == (suite, calibration)
        )
        return next(matching_tables, None)


def _compute_counted_time(config: str, sample: Sample, components: Sequence[str]) -> float:
    """Return the microseconds of the events of `components` in `sample`."""
    cycles_by_component = {
        component: costs.compute_cycles(
            sample.calibration, {event: sample.counts.get(event, 0) for event in events}
        )
        for component, events in {**costs.COMPONENTS, costs.RESIDUAL: costs.RESIDUAL_EVENTS}.items()
    }
    if sample.epti_exits is not None:
        # Replace the host's events, which include timer ticks and QEMU's work, with EPTI's part.
        exit_count = sample.counts.get("vm_exit", 0) if CONFIGS[config].tracking else 0
        cycles_by_component["exits"] = costs.compute_epti_host_cycles(
            sample.calibration, exit_count, max(sample.epti_exits, 0)
        )
    return sum(cycles_by_component[name] for name in components) / costs.CYCLES_PER_MICROSECOND


def _build_cell(config: str, samples_by_boot: Mapping[int, Sample]) -> Cell:
    samples = samples_by_boot.values()
    counted_times = {
        method: Estimate.from_boots(
            {
                index: _compute_counted_time(config, boot_sample, components)
                for index, boot_sample in samples_by_boot.items()
            }
        )
        for method, components in COUNTING_METHODS.items()
        if all(sample.counts for sample in samples)
    }
    events = sorted({event for sample in samples for event in sample.counts})
    return Cell(
        Estimate.from_boots(
            {index: boot_sample.value for index, boot_sample in samples_by_boot.items()},
            max(boot_sample.resolution for boot_sample in samples),
        ),
        {
            event: statistics.fmean(sample.counts.get(event, 0) for sample in samples)
            for event in events
        },
        len(samples_by_boot),
        counted_times,
    )


def _build_tables(boots: Sequence[Boot]) -> list[Table]:
    groups: dict[tuple[str, str, str, str, str], dict[int, Sample]] = defaultdict(dict)
    for boot_index, boot in enumerate(boots):
        for sample in boot.samples:
            key = sample.suite, sample.calibration, sample.unit, sample.benchmark, boot.config
            groups[key][boot_index] = sample
    tables: dict[tuple[str, str], Table] = {}
    for (suite, calibration, unit, row, config), samples_by_boot in groups.items():
        table = tables.setdefault((suite, calibration), Table(suite, calibration, unit))
        table.cells.setdefault(row, {})[config] = _build_cell(config, samples_by_boot)
    suite_order = [*SUITE_TITLES, *(suite for suite, _ in tables)]
    return sorted(
        tables.values(),
        key=lambda table: (
            suite_order.index(table.suite),
            costs.CALIBRATIONS.index(table.calibration),
        ),
    )


def analyse_boots(boots: Sequence[Boot]) -> list[Platform]:
    """Group `boots` by CPU and kernel, in order of first occurrence, and build their tables."""
    groups: dict[tuple[str, str], list[Boot]] = defaultdict(list)
    for boot in boots:
        groups[boot.cpu, boot.kernel].append(boot)
    first_key = next(iter(groups), ())
    return [
        Platform(
            *key, "".join(f"@{name}" for name in key if name not in first_key), _build_tables(group)
        )
        for key, group in groups.items()
    ]


def generate_results(platforms: Sequence[Platform]) -> Iterator[dict[str, object]]:
    """Yield the entries of results.json. Tables whose unit is not a time are omitted."""
    for platform in platforms:
        for table in filter(lambda table: table.is_time, platform.tables):
            for row, cells in table.cells.items():
                for config, cell in cells.items():
                    ci95 = cell.estimate.ci95
                    yield {
                        "suite": table.suite,
                        "benchmark": row,
                        "config": config + platform.suffix,
                        "calibration": table.calibration,
                        "value": round(cell.estimate.value, 6),
                        "unit": table.unit,
                        "ci95": None if ci95 is None else round(ci95, 6),
                    }
