"""Write the event counts from which `epti bench calibrate` predicts overheads.

The run must have the suites lmbench and apps, for none, kpti and epti, under the calibration paper.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from epti.bench import analysis, costs, samples
from epti.bench.analysis import Cell, Platform
from epti.bench.calibration import EVENT_TITLES
from epti.bench.calibration_shares import COUNTS_PATH, RowCounts
from epti.bench.configs import BASELINE
from epti.core.errors import EptiError

SUITES = ("lmbench", "apps")
MITIGATIONS = ("kpti", "epti")
CALIBRATION = "paper"
# Neither mitigation causes VM exits in these suites. The difference between two runs' exits, and
# between the guest's own instructions, is mostly background work, so it is omitted.
ADDED_COMPONENTS = ("switches", "stubs", "TLB")


def merge_counts(counts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Sum the guest's, the stubs' and the host's `counts` of each event that has a cost."""
    totals: dict[str, float] = defaultdict(float)
    for event, count in counts:
        totals[re.sub("^(guest|stub|host)_", "", event)] += count
    return {event: total for event in EVENT_TITLES if (total := round(totals[event], 3))}


def build_row_counts(cells: Mapping[str, Cell]) -> RowCounts:
    """Return the baseline's counts, and those that each mitigation adds."""
    baseline_counts = cells[BASELINE].counts
    added_counts = {
        config: [
            (event, cells[config].counts.get(event, 0) - baseline_counts.get(event, 0))
            for component in ADDED_COMPONENTS
            for event in costs.COMPONENTS[component]
        ]
        for config in MITIGATIONS
    }
    exit_instruction_count = costs.ADDED_INSTRUCTIONS * baseline_counts.get("vm_exit", 0)
    added_counts["epti"].append(("host_instruction", exit_instruction_count))
    return {
        BASELINE: merge_counts(baseline_counts.items()),
        **{config: merge_counts(counts) for config, counts in added_counts.items()},
    }


def format_counts(platform: Platform) -> str:
    suites, boot_counts = {}, []
    for suite in SUITES:
        if not (table := platform.get_table(suite, CALIBRATION)):
            raise EptiError(f"the run lacks the suite '{suite}' under '{CALIBRATION}'")
        for row, cells in table.cells.items():
            if missing_configs := {BASELINE, *MITIGATIONS} - cells.keys():
                raise EptiError(f"the run lacks '{min(missing_configs)}' for {suite}/{row}")
            boot_counts += [cells[config].boot_count for config in (BASELINE, *MITIGATIONS)]
        suites[suite] = {row: build_row_counts(cells) for row, cells in table.cells.items()}
    source = f"`make bench` on {platform}; boots for each configuration: {min(boot_counts)}"
    return json.dumps({"source": source, "suites": suites}, indent=1) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a directory that `make bench` wrote")
    parser.add_argument("--output", type=Path, default=COUNTS_PATH, help="default: %(default)s")
    args = parser.parse_args()
    args.output.write_text(format_counts(analysis.analyse_boots(samples.load_boots(args.run))[0]))


if __name__ == "__main__":
    try:
        main()
    except EptiError as error:
        sys.exit(f"event_counts: {error}")
