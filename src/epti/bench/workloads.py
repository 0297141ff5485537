"""The workloads in an image's rows.toml, and their measurement methods."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import EptiError
from . import costs
from .configs import Config
from .machines import DEFAULT_MACHINE, MACHINES
from .samples import Sample
from .vm import BenchGuest, build_output_error

# lmbench's children busy-wait for their parent, so the parent must preempt them without a tick.
REALTIME_PARENT_PREFIX = "chrt --reset-on-fork --fifo 1"
# A priority above the kernel's background threads, and below the server processes.
REALTIME_PREFIX = "chrt --fifo 1"
# In the lab, five intervals are shorter than the timer tick's period, so a tick is rarely in the
# median.
LMBENCH_REPETITIONS = 5
# The length of a timed interval, at a scale of 1.
INTERVAL_US = 400
# In the lab, bench/lmbench/clock.c gives lmbench a clock that is this many times as fast, at a
# scale of 1. An interval of LMBENCH_INTERVAL_US on that clock is 200 microseconds of modelled time.
LMBENCH_CLOCK_RATE = 10_000
# This value is at least the minimum interval of every lmbench program.
LMBENCH_INTERVAL_US = 2_000_000
# The work of the short run in the method `difference`, as a fraction of the long run's work.
SHORT_RUN_FRACTION = 0.2
# The method `difference` uses the fastest of this many runs of each length.
RUN_COUNT = 2
# An idle pause. It lets the previous command's background work finish, and refills the rate limits
# of exemption: 128 VM exits in 51 ms, and one cached process in 100 ms.
PAUSE_COMMAND = "sleep 0.4"


@dataclass(frozen=True)
class Row:
    name: str
    command: str
    setup: str = ":"
    expect: str = ""
    count: int = 1
    phases: Sequence[float] = (1,)
    length: int = 1
    machine: str = DEFAULT_MACHINE
    exempt_warmup_us: int = 0
    # Unused. The rows.toml of an older image has these keys.
    iterations: int = 1
    shortest_us: int = 0

    def __post_init__(self) -> None:
        if self.machine not in MACHINES:
            raise ValueError(f"row '{self.name}' has the unknown machine '{self.machine}'")


@dataclass(frozen=True)
class Suite:
    name: str
    method: str
    rows: Sequence[Row]
    setup: str = ":"
    cleanup: str = ":"
    # Whether the suite runs only if a pattern selects it.
    optional: bool = False


def load_suites(path: Path) -> list[Suite]:
    try:
        suites = [
            Suite(
                name,
                **{
                    **suite,
                    "rows": [Row(row_name, **row) for row_name, row in suite["rows"].items()],
                },
            )
            for name, suite in tomllib.loads(path.read_text("utf-8-sig")).items()
        ]
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise EptiError(f"{path}: {error}") from error
    for suite in suites:
        if suite.method not in METHODS:
            raise EptiError(f"{path}: suite '{suite.name}' has the unknown method '{suite.method}'")
    return suites


@dataclass(frozen=True)
class MeterRecord:
    """One output line of bench/guest/meter.c."""

    label: str
    operation_count: int
    # The emulator's event counts, and the elapsed nanoseconds under the key "ns".
    totals: Mapping[str, float]


def parse_meter_records(output: str) -> list[MeterRecord]:
    records = []
    for label, count, fields in re.findall(r"^reading (\S+) (\d+) (.*)", output, re.MULTILINE):
        totals = {key: int(value) for key, value in re.findall(r"(\w+)=(\S+)", fields)}
        records.append(MeterRecord(label, int(count), totals))
    if not records:
        raise build_output_error("the benchmark's output has no 'reading' line", output)
    return records


def compute_weighted_sum(*terms: tuple[float, MeterRecord]) -> dict[str, float]:
    keys = sorted({key for _, record in terms for key in record.totals})
    return {
        key: round(sum(weight * term_record.totals.get(key, 0) for weight, term_record in terms), 4)
        for key in keys
    }


def build_sample(
    suite_name: str, row_name: str, calibration: str, totals: dict[str, float]
) -> Sample:
    counts = {event: count for event, count in totals.items() if event != "ns"}
    return Sample(suite_name, row_name, calibration, totals["ns"] / 1000, counts=counts)


def build_per_operation_sample(
    suite_name: str, row_name: str, calibration: str, record: MeterRecord
) -> Sample:
    return build_sample(
        suite_name,
        row_name,
        calibration,
        compute_weighted_sum((1 / record.operation_count, record)),
    )


def _select_median_interval(intervals: Sequence[MeterRecord]) -> MeterRecord:
    """Return the interval that lmbench reports. Those before its repetitions are its warm-up."""
    timed_intervals = sorted(
        intervals[-LMBENCH_REPETITIONS:],
        key=lambda interval: interval.totals["ns"] / interval.operation_count,
    )
    return timed_intervals[len(timed_intervals) // 2]


def compute_lmbench_counts(output: str, phase_weights: Sequence[float]) -> dict[str, float]:
    """Return the event counts per operation, from the intervals that lmbench reports in `output`.

    Each phase is one process. The result is the sum of the phases, weighted by `phase_weights`.
    """
    intervals_by_phase: dict[str, list[MeterRecord]] = {}
    for record in parse_meter_records(output):
        intervals_by_phase.setdefault(record.label, []).append(record)
    if len(intervals_by_phase) != len(phase_weights):
        raise build_output_error(
            f"lmbench had {len(intervals_by_phase)} phases, expected {len(phase_weights)}", output
        )
    median_intervals = map(_select_median_interval, intervals_by_phase.values())
    totals = compute_weighted_sum(
        *(
            (weight / interval.operation_count, interval)
            for weight, interval in zip(phase_weights, median_intervals, strict=True)
        )
    )
    return {event: count for event, count in totals.items() if event != "ns"}


def convert_calibration(sample: Sample, calibration: str) -> Sample:
    """Return `sample` with its counted events charged at the cycle costs of `calibration`."""
    if calibration == sample.calibration:
        return sample
    added_cycles = costs.compute_cycles(calibration, sample.counts) - costs.compute_cycles(
        sample.calibration, sample.counts
    )
    time_us = sample.value + added_cycles / costs.CYCLES_PER_MICROSECOND
    return replace(sample, calibration=calibration, value=time_us, raw="")


@dataclass(frozen=True)
class Measurement:
    """The measurement of one row in one guest, under each calibration."""

    guest: BenchGuest
    config: Config
    suite: str
    row: Row
    calibrations: Sequence[str]
    # The workload's size multiplier.
    scale: int

    def _run_with_meter(self, calibration: str, command: str, *, pause: bool = False) -> str:
        script = f"{costs.format_environment(calibration)} {self.config.launcher} {command}"
        if pause or self.config.exempt:
            script = f"{PAUSE_COMMAND}; {script}"
        return self.guest.run_script(script)

    def _convert_to_each_calibration(self, sample: Sample) -> Iterator[Sample]:
        return (convert_calibration(sample, calibration) for calibration in self.calibrations)

    def measure_lmbench(self) -> Iterator[Sample]:
        row, calibration = self.row, self.calibrations[0]
        options = f"-N {LMBENCH_REPETITIONS}"
        if self.config.exempt and row.exempt_warmup_us:
            options += f" -W {row.exempt_warmup_us}"
        command = row.command.format(options=options)
        if calibration == costs.HARDWARE:
            clock_rate, loop_overhead_us = 1, 0
            environment = f"ENOUGH={INTERVAL_US * self.scale * row.length}"
        else:
            clock_rate, loop_overhead_us = LMBENCH_CLOCK_RATE // (self.scale * row.length), -1
            environment = f"LD_PRELOAD=/job/clock.so CLOCK_RATE={clock_rate}"
            environment += f" ENOUGH={LMBENCH_INTERVAL_US}"
        command = f"{environment} TIMING_O=0 LOOP_O={loop_overhead_us} {command}"
        output = self._run_with_meter(
            calibration, f"measure {REALTIME_PARENT_PREFIX} env {command}"
        ).partition("reading program")[0]

        lmbench_output = re.sub(r"(?m)^reading .*\n", "", output).strip()
        if not (time_match := re.search(r"\s(\d+(?:\.(\d+))?)( microseconds)?$", lmbench_output)):
            raise build_output_error(f"`{command}` printed no time", lmbench_output)
        time_us = (float(time_match[1]) + loop_overhead_us * sum(row.phases)) / clock_rate
        resolution = 0.1 ** len(time_match[2] or "") / clock_rate
        is_counted = calibration in costs.EVENT_CYCLES
        counts = compute_lmbench_counts(output, row.phases) if is_counted else {}
        raw_output = f"$ {command}\n{lmbench_output}"
        return self._convert_to_each_calibration(
            Sample(self.suite, row.name, calibration, time_us, "us", resolution, counts, raw_output)
        )

    def measure_record(self) -> Iterator[Sample]:
        command = self.row.command.format(microseconds=INTERVAL_US * self.scale * self.row.length)
        self.guest.run_script(self.row.setup)
        calibration = self.calibrations[0]
        record = parse_meter_records(self._run_with_meter(calibration, command))[-1]
        return self._convert_to_each_calibration(
            build_per_operation_sample(self.suite, self.row.name, calibration, record)
        )

    def measure_difference(self) -> Iterator[Sample]:
        """Subtract a short run from a long one, which cancels the startup and exit costs."""
        long_count = self.row.count * self.scale
        short_count = round(long_count * SHORT_RUN_FRACTION)
        weight = 1 / (long_count - short_count)
        totals = compute_weighted_sum(
            (-weight, self._measure_fastest_run(short_count)),
            (weight, self._measure_fastest_run(long_count)),
        )
        epti_exits = totals.pop("epti_exits")
        sample = build_sample(self.suite, self.row.name, self.calibrations[0], totals)
        return self._convert_to_each_calibration(replace(sample, epti_exits=epti_exits))

    def _measure_fastest_run(self, operation_count: int) -> MeterRecord:
        """Cold caches and the host's background work can only make a run slower."""
        records = [self._measure_run(operation_count) for _ in range(RUN_COUNT)]
        return min(records, key=lambda record: record.totals["ns"])

    def _measure_run(self, operation_count: int) -> MeterRecord:
        """Run the row's command. The totals also have KVM's counter `epti_exits`."""
        self.guest.run_script(f"{self.row.setup.format(count=operation_count)} && sync")
        command = f"measure {REALTIME_PREFIX} {self.row.command.format(count=operation_count)}"
        initial_exit_count = self.guest.get_vcpu_counter("epti_exits")
        output = self._run_with_meter(self.calibrations[0], command, pause=True)
        exit_count = self.guest.get_vcpu_counter("epti_exits") - initial_exit_count
        if not re.search(self.row.expect, output):
            raise build_output_error(
                f"the output of row '{self.row.name}' does not match {self.row.expect!r}", output
            )
        record = parse_meter_records(output)[-1]
        return replace(record, totals={**record.totals, "epti_exits": exit_count})

    def _collect_json_outputs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        command = self.row.command.format(count=self.row.count * self.scale)
        for calibration in self.calibrations:
            # epti-guest exits with status 3 if its result is inconclusive.
            output = self._run_with_meter(calibration, f"measure {command} || [ $? = 3 ]")
            yield calibration, json.loads(output.splitlines()[0])

    def measure_call_cost(self) -> Iterator[Sample]:
        for calibration, document in self._collect_json_outputs():
            for name, call in document["calls"].items():
                yield Sample(self.suite, name, calibration, call["median"], "cycles", 1)

    def measure_tlb_loss(self) -> Iterator[Sample]:
        for calibration, document in self._collect_json_outputs():
            if (lost_percent := document["lost_percent"]) is not None:
                yield Sample(self.suite, self.row.name, calibration, lost_percent, "%", 0.1)


METHODS = {
    "lmbench": Measurement.measure_lmbench,
    "reading": Measurement.measure_record,
    "difference": Measurement.measure_difference,
    "cost": Measurement.measure_call_cost,
    "tlb": Measurement.measure_tlb_loss,
}
