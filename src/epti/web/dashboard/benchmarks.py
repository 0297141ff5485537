"""Discovery and loading of `epti bench` runs: directories with results.json and report.html."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...bench.configs import BASELINE
from ...bench.costs import HARDWARE
from ...bench.results import RESULTS_FILE, Result, load_results
from ...bench.run_directory import REPORT_FILE
from ...core.errors import EptiError

MAX_RESULTS_BYTES = 8 << 20
MAX_CONFIGS = 32


@dataclass(frozen=True)
class Run:
    key: str
    directory: Path
    modification_time: float

    @property
    def report_path(self) -> Path | None:
        return report_path if (report_path := self.directory / REPORT_FILE).is_file() else None


@dataclass
class Table:
    suite: str
    calibration: str
    configs: list[str] = field(default_factory=list)
    # The results, keyed by benchmark and unit, and then by configuration.
    rows: dict[tuple[str, str], dict[str, Result]] = field(default_factory=dict)

    @property
    def is_modelled(self) -> bool:
        return self.calibration != HARDWARE

    @property
    def base_configs(self) -> list[str]:
        """The names in `configs`, without their platform suffixes."""
        return [config.partition("@")[0] for config in self.configs]

    def compute_overhead(self, result: Result) -> float | None:
        """Return the overhead of `result` over the baseline with the same platform suffix."""
        config, separator, platform = result.config.partition("@")
        baseline = self.rows[result.benchmark, result.unit].get(BASELINE + separator + platform)
        if not baseline or not baseline.value or config == BASELINE:
            return None
        return result.value / baseline.value - 1


def find_runs(report_directories: Sequence[Path]) -> dict[str, Run]:
    """Return the runs in `report_directories` or their subdirectories, newest first.

    The result is keyed by `Run.key`. Requests identify a run by that key, so that they never supply
    a path.
    """
    runs = []
    for report_directory in report_directories:
        for results_path in (
            report_directory / RESULTS_FILE,
            *report_directory.glob(f"*/{RESULTS_FILE}"),
        ):
            with suppress(OSError):
                if results_path.is_file():
                    run_directory = results_path.parent.resolve()
                    run_key = hashlib.sha256(os.fsencode(run_directory)).hexdigest()[:12]
                    runs.append(Run(run_key, run_directory, results_path.stat().st_mtime))
    return {run.key: run for run in sorted(runs, key=lambda run: -run.modification_time)}


def load_tables(run: Run) -> list[Table]:
    results_path = run.directory / RESULTS_FILE
    tables: dict[tuple[str, str], Table] = {}
    for result in load_results(results_path, MAX_RESULTS_BYTES):
        table_key = result.suite, result.calibration
        table = tables.setdefault(table_key, Table(*table_key))
        if result.config not in table.configs:
            table.configs.append(result.config)
        if len(table.configs) > MAX_CONFIGS:
            raise EptiError(
                f"{results_path}: suite {result.suite!r:.40} has more than"
                f" {MAX_CONFIGS} configurations"
            )
        table.rows.setdefault((result.benchmark, result.unit), {})[result.config] = result
    return list(tables.values())
