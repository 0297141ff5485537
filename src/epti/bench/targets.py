"""Evaluation of a run against the project's targets for EPTI's overhead."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from . import costs
from .analysis import (
    COUNTED,
    COUNTED_WITH_REST,
    COUNTING_METHODS,
    MIXES,
    SLOW_PATHS,
    Platform,
    Table,
)
from .configs import BASELINE, CONFIGS
from .stats import Estimate

TARGET_SUITES = ("lmbench", "apps")
MAX_RATIO_TO_KPTI = {"paper": 0.5, "behrens": 0.8}
MAX_RATIO_TO_KPTI_WITHOUT_PCID = 0.3
MAX_RATIO_TO_TWO_VMFUNCS = 1.05
MAX_DISABLED_OVERHEAD = 0.002
MAX_OFFLOAD_RATIO_INCREASE = 0.02
MAX_EXEMPT_RATIO_TO_KPTI = 0.15
MAX_MIX_OVERHEAD = 0.02
# A slow path may take at most 1.5 times as long as under KPTI.
MAX_SLOW_PATH_OVERHEAD = 0.5
NULL_CALL = "null-call"
# Results are rounded to this many decimal places, to remove the error of floating-point arithmetic.
COMPARISON_DECIMAL_PLACES = 12

# A function that returns a target's value, or None if the table lacks its data.
type Metric = Callable[[Table], Estimate | None]


class Verdict(StrEnum):
    MET = "met"
    MISSED = "missed"
    # The interval contains the limit, or there is no interval.
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Target:
    title: str
    table: Table
    limit: float
    estimate: Estimate
    verdict: Verdict
    as_percent: bool = False
    note: str = ""
    # The key of COUNTING_METHODS that gave `estimate`, and the undecided estimate from the times.
    counting_method: str = ""
    timed_estimate: Estimate | None = None


def compare_with_limit(estimate: Estimate, limit: float) -> Verdict:
    if estimate.ci95 is None:
        return Verdict.UNDECIDED
    if round(estimate.value + estimate.ci95, COMPARISON_DECIMAL_PLACES) <= limit:
        return Verdict.MET
    return Verdict.MISSED if estimate.value - estimate.ci95 > limit else Verdict.UNDECIDED


def _evaluate_metric(
    title: str,
    table: Table,
    limit: float,
    metric: Metric,
    *,
    as_percent: bool = False,
    counting_method: str | None = COUNTED,
) -> Iterator[Target]:
    """Compare `metric` with `limit`, using `counting_method` if the timed verdict is UNDECIDED."""
    if not (estimate := metric(table)):
        return
    target = Target(title, table, limit, estimate, compare_with_limit(estimate, limit), as_percent)
    if (
        counting_method
        and target.verdict is Verdict.UNDECIDED
        and (counted_table := table.build_counted_table(counting_method))
        and (counted_estimate := metric(counted_table))
        and (verdict := compare_with_limit(counted_estimate, limit)) is not Verdict.UNDECIDED
    ):
        target = replace(
            target,
            estimate=counted_estimate,
            verdict=verdict,
            counting_method=counting_method,
            timed_estimate=estimate,
        )
    yield target


def _evaluate_share(
    title: str,
    table: Table,
    limit: float,
    config: str,
    kpti_config: str = "kpti",
    reference_config: str = BASELINE,
) -> Iterator[Target]:
    """Evaluate the overhead of `config` beyond that of `reference_config`, as a share of KPTI's."""

    def compute_share(source_table: Table) -> Estimate | None:
        overhead, reference_overhead, kpti_overhead = (
            source_table.compute_overhead(name) for name in (config, reference_config, kpti_config)
        )
        if not (overhead and reference_overhead and kpti_overhead and kpti_overhead.value > 0):
            return None
        return (overhead - reference_overhead) / kpti_overhead

    # An exempt task executes more guest instructions, so those must be counted.
    method = COUNTED_WITH_REST if CONFIGS[config].exempt else COUNTED
    for target in _evaluate_metric(title, table, limit, compute_share, counting_method=method):
        divisor = table.compute_overhead(kpti_config)
        # A ratio's interval is invalid if the divisor's interval contains zero.
        is_significant = divisor and compare_with_limit(divisor, 0) is Verdict.MISSED
        yield target if is_significant else replace(target, verdict=Verdict.UNDECIDED)


def _build_overhead_metric(config: str, row: str | None, baseline_config: str) -> Metric:
    return lambda table: table.compute_overhead(config, row, baseline_config)


def _evaluate_each_row(table: Table) -> Iterator[Target]:
    title = "any row, over KPTI's time"
    targets_by_row = {
        row: target
        for row in table.cells
        for target in _evaluate_metric(
            title, table, 0, _build_overhead_metric("epti", row, "kpti"), as_percent=True
        )
    }
    if not targets_by_row:
        return
    worst_row = max(targets_by_row, key=lambda row: targets_by_row[row].estimate.value)
    unmet_rows = {
        verdict: row_names
        for verdict in (Verdict.MISSED, Verdict.UNDECIDED)
        if (row_names := [row for row in targets_by_row if targets_by_row[row].verdict is verdict])
    }
    summaries = [
        f"{verdict}: {', '.join(row_names) if len(row_names) < len(targets_by_row) else 'all'}"
        for verdict, row_names in unmet_rows.items()
    ]
    summaries += [
        f"{method}: {', '.join(row_names)}"
        for method in COUNTING_METHODS
        if (
            row_names := [
                row for row in targets_by_row if targets_by_row[row].counting_method == method
            ]
        )
    ]
    yield replace(
        targets_by_row[worst_row],
        verdict=next(iter(unmet_rows), Verdict.MET),
        note="; ".join([f"worst: {worst_row}", *summaries]),
    )


def _compute_null_call_ratio(table: Table) -> Estimate | None:
    """Return the time that EPTI adds to a null call, divided by the time of two VMFUNCs."""
    epti_time, baseline_time = (table.get_estimate(NULL_CALL, name) for name in ("epti", BASELINE))
    if not (epti_time and baseline_time and table.calibration in costs.EVENT_CYCLES):
        return None
    vmfunc_cycles = 2 * costs.get_event_cycles(table.calibration, "vmfunc")
    return (epti_time - baseline_time).scale(costs.CYCLES_PER_MICROSECOND / vmfunc_cycles)


def _evaluate_suite(table: Table) -> Iterator[Target]:
    """A calibration that is not in MAX_RATIO_TO_KPTI, such as hardware, uses the lowest limit."""
    limit = MAX_RATIO_TO_KPTI.get(table.calibration, min(MAX_RATIO_TO_KPTI.values()))
    yield from _evaluate_share("against KPTI with PCID", table, limit, "epti")
    yield from _evaluate_share(
        "against KPTI without PCID", table, MAX_RATIO_TO_KPTI_WITHOUT_PCID, "epti", "kpti-nopcid"
    )
    yield from _evaluate_each_row(table)
    yield from _evaluate_metric(
        "null call, against two VMFUNCs", table, MAX_RATIO_TO_TWO_VMFUNCS, _compute_null_call_ratio
    )
    yield from _evaluate_metric(
        "epti=off, over stock KVM's time",
        table,
        MAX_DISABLED_OVERHEAD,
        _build_overhead_metric(BASELINE, None, "stock"),
        as_percent=True,
    )
    yield from _evaluate_share(
        "offload, share beyond EPTI's",
        table,
        MAX_OFFLOAD_RATIO_INCREASE,
        "epti-offload",
        reference_config="epti",
    )
    yield from _evaluate_share(
        "exempt, against KPTI with PCID", table, MAX_EXEMPT_RATIO_TO_KPTI, "epti-exempt"
    )


def _evaluate_mixes(table: Table) -> Iterator[Target]:
    for row in table.cells:
        yield from _evaluate_metric(
            f"{row}, over EPTI's time",
            table,
            MAX_MIX_OVERHEAD,
            _build_overhead_metric("epti-exempt", row, "epti"),
            as_percent=True,
            counting_method=None,
        )


def _evaluate_slow_paths(table: Table) -> Iterator[Target]:
    for row, cells in table.cells.items():
        if not (estimate := table.compute_overhead("epti", row, "kpti")):
            continue
        exit_counts = [
            f"{config} {max(0, cells[config].counts.get('vm_exit', 0)):.2f}"
            for config in (BASELINE, "kpti", "epti")
            if config in cells and cells[config].counts
        ]
        note = f"VM exits: {', '.join(exit_counts)}" if exit_counts else ""
        title, limit = f"{row}, over KPTI's time", MAX_SLOW_PATH_OVERHEAD
        yield Target(title, table, limit, estimate, compare_with_limit(estimate, limit), True, note)


def evaluate_targets(platform: Platform) -> list[Target]:
    """Evaluate each target for which `platform` has data."""
    targets: list[Target] = []
    for table in platform.tables:
        if table.suite in TARGET_SUITES:
            targets += _evaluate_suite(table)
        elif table.suite == MIXES:
            targets += _evaluate_mixes(table)
        elif table.suite == SLOW_PATHS:
            targets += _evaluate_slow_paths(table)
    titles = [target.title for target in targets]
    return sorted(targets, key=lambda target: titles.index(target.title))
