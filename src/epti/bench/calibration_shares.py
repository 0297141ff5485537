"""Prediction of KPTI's and EPTI's overheads, from cycle costs and the benchmarks' event counts."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.serialization import json_keys

# bench/event_counts.py writes this file from a run of the benchmarks.
COUNTS_PATH = Path(__file__).with_name("event_counts.json")

# One operation's count of each event, by configuration. The counts of "kpti" and "epti" are those
# that the mitigation adds to the counts of "none".
type RowCounts = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class EventCounts:
    # A description of the run that the counts are from.
    source: str
    # The keys are the suite's name, then the row's name.
    suites: Mapping[str, Mapping[str, RowCounts]]


@json_keys("workload", "kpti_overhead", "epti_overhead", "share")
@dataclass(frozen=True)
class Prediction:
    """The overheads are fractions. A field is None if it depends on an unmeasured event."""

    workload: str
    kpti_overhead: float | None
    epti_overhead: float | None
    share: float | None


def load_event_counts() -> EventCounts:
    return EventCounts(**json.loads(COUNTS_PATH.read_bytes()))


def _predict_overhead(
    rows: Sequence[RowCounts], config: str, event_cycles: Mapping[str, float]
) -> float | None:
    """Return the geometric mean of the time ratios of `config` to no mitigation, minus one."""
    if any(event not in event_cycles for row in rows for event in (*row["none"], *row[config])):
        return None

    def sum_cycles(counts: Mapping[str, float]) -> float:
        return sum(count * event_cycles[event] for event, count in counts.items())

    row_cycles = [(sum_cycles(row["none"]), sum_cycles(row[config])) for row in rows]
    if any(min(baseline, baseline + added) <= 0 for baseline, added in row_cycles):
        return None
    return statistics.geometric_mean(1 + added / baseline for baseline, added in row_cycles) - 1


def predict_overheads(counts: EventCounts, event_cycles: Mapping[str, float]) -> list[Prediction]:
    """Return the prediction for a null call, and for each suite of `counts`."""
    rows_by_workload = {
        "null-call": [counts.suites["lmbench"]["null-call"]],
        **{suite: list(rows.values()) for suite, rows in counts.suites.items()},
    }
    predictions = []
    for workload, rows in rows_by_workload.items():
        kpti_overhead = _predict_overhead(rows, "kpti", event_cycles)
        epti_overhead = _predict_overhead(rows, "epti", event_cycles)
        share = None
        if epti_overhead is not None and kpti_overhead is not None and kpti_overhead > 0:
            share = epti_overhead / kpti_overhead
        values = (
            None if value is None else round(value, 4)
            for value in (kpti_overhead, epti_overhead, share)
        )
        predictions.append(Prediction(workload, *values))
    return predictions
