"""Measurement of the local host's cycle costs, from the loop times that epti-calibrate prints."""

import json
import statistics
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import EptiError
from ..core.serialization import json_keys
from ..system.local_host import LocalHost
from .calibration_shares import Prediction, load_event_counts, predict_overheads
from .costs import EVENT_CYCLES
from .kvm import Kvm

PACKAGE_PROGRAM = Path("/usr/libexec/epti/epti-calibrate")
CHECKOUT_PROGRAM = Path(__file__).parents[3] / "build/calibrate/epti-calibrate"
TIMEOUT_SECONDS = 50
PARAMETER_DIRECTORY = "/sys/module/kvm_intel/parameters"

EVENT_TITLES = {
    "vmfunc": "VMFUNC",
    "cr3_write": "CR3 write",
    "syscall": "SYSCALL or SYSRET",
    "verw": "VERW",
    "vm_exit": "VM exit and entry",
    "tlb_miss": "TLB miss",
    "invalidation": "TLB invalidation",
    "instruction": "Other instruction",
}
# The events whose loop is the loop "empty" with the event's instruction added.
_INSTRUCTION_EVENTS = ("vmfunc", "cr3_write", "syscall", "verw", "invalidation")

# The host's instructions for one VM exit of the guest's loop, as the emulator counts them on
# Debian's Linux 6.12. tests/e2e/test_bench.py repeats that count.
EXIT_INSTRUCTION_COUNT = 1362
# The latency of a 32-bit IMUL on every Intel core with VMFUNC. That of an ADD is one cycle.
MULTIPLY_CYCLES = 3

# The TSC ticks for one operation of each loop in bench/calibrate/main.c.
type Round = Mapping[str, float]


@json_keys("event", "cycles", "interquartile_range", "nanoseconds", "model_cycles")
@dataclass(frozen=True)
class EventCost:
    event: str
    # The median of the rounds. This and the next two fields are None for an unmeasured event.
    cycles: float | None
    interquartile_range: float | None
    nanoseconds: float | None
    # The cost model's input under each calibration, for comparison.
    model_cycles: Mapping[str, float]


@json_keys("cpu", "clock", "clock_mhz", "costs", "predictions", "counts_source", "notes")
@dataclass(frozen=True)
class HostCalibration:
    cpu: str
    # The clock whose cycles `costs` counts: "core" or "tsc".
    clock: str
    clock_mhz: float
    costs: Sequence[EventCost]
    predictions: Sequence[Prediction]
    counts_source: str
    notes: Sequence[str]


def check_host(host: LocalHost) -> None:
    """Raise EptiError if `host` cannot run the guest of epti-calibrate."""
    ept_parameter = host.read_text(f"{PARAMETER_DIRECTORY}/ept")
    if ept_parameter is None:
        raise EptiError("calibration needs an Intel host with kvm_intel loaded")
    if ept_parameter != "Y":
        raise EptiError(f"calibration needs EPT, but kvm_intel.ept is {ept_parameter}")
    if "pcid" not in host.cpu_flags:
        raise EptiError("calibration needs PCID, which this CPU lacks or the kernel has disabled")


def find_program() -> Path:
    for program in (CHECKOUT_PROGRAM, PACKAGE_PROGRAM):
        if program.exists():
            return program
    raise EptiError(
        f"{PACKAGE_PROGRAM} does not exist; install the package epti-calibrate, or run"
        " `make calibrate` in a checkout and pass --program build/calibrate/epti-calibrate"
    )


def run_program(program: Path) -> bytes:
    """Return the output of the epti-calibrate at `program`."""
    try:
        result = subprocess.run(
            [program.absolute()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        raise EptiError(f"cannot run {program}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise EptiError(f"{program} did not finish within {TIMEOUT_SECONDS} s") from error
    if result.returncode:
        message = result.stderr.decode(errors="replace").strip()
        raise EptiError(message or f"{program} failed with status {result.returncode}")
    return result.stdout


def _clears_buffers_at_entry(host: LocalHost) -> bool:
    """Return whether the kernel of `host` executes VERW before each VM entry."""
    statuses = (
        host.read_text(f"/sys/devices/system/cpu/vulnerabilities/{vulnerability}") or ""
        for vulnerability in ("mds", "tsx_async_abort", "reg_file_data_sampling")
    )
    return any(
        "Clear CPU buffers" in status or "Clear Register File" in status for status in statuses
    )


def _compute_event_ticks(loop_ticks: Round, clears_buffers: bool) -> dict[str, float]:
    """Return the TSC ticks of each event, from the loops of one round."""
    net_ticks = {loop: ticks - loop_ticks["empty"] for loop, ticks in loop_ticks.items()}
    # The model charges the host's instructions and its VERW separately from the VM exit.
    host_ticks = EXIT_INSTRUCTION_COUNT * loop_ticks["instruction"]
    host_ticks += net_ticks["verw"] if clears_buffers else 0
    return {
        **{event: net_ticks[event] for event in _INSTRUCTION_EVENTS if event in net_ticks},
        "vm_exit": net_ticks["vm_exit"] - host_ticks,
        "tlb_miss": loop_ticks["tlb_miss"] - loop_ticks["tlb_hit"],
        "instruction": loop_ticks["instruction"],
    }


def _has_known_latencies(rounds: Sequence[Round]) -> bool:
    """Return whether a chain of IMULs has the latency from which the core's clock follows."""
    latency_ratio = statistics.median(ticks["multiply"] / ticks["add"] for ticks in rounds)
    # A busy sibling thread delays the ADDs more than the IMULs.
    return MULTIPLY_CYCLES - 1 < latency_ratio < MULTIPLY_CYCLES + 0.5


def _summarize_event(event: str, round_cycles: Sequence[float], clock_mhz: float) -> EventCost:
    model_cycles = {name: event_cycles[event] for name, event_cycles in EVENT_CYCLES.items()}
    if not round_cycles:
        return EventCost(event, None, None, None, model_cycles)
    lower_quartile, median, upper_quartile = statistics.quantiles(round_cycles)
    cycles = max(median, 0)
    return EventCost(
        event,
        round(cycles, 3),
        round(upper_quartile - lower_quartile, 3),
        round(cycles / clock_mhz * 1000, 3),
        model_cycles,
    )


def _list_notes(host: LocalHost, has_vmfunc: bool, uses_core_clock: bool) -> list[str]:
    vmfunc_cause = (
        "EPTI does not support this host; see `epti check`"
        if host.module_parameter
        else "it needs EPTI's modules, and stock KVM is loaded"
    )
    conditions_by_note = {
        f"VMFUNC is not measured, so EPTI's overhead is not predicted: {vmfunc_cause}.": (
            not has_vmfunc
        ),
        "Cycles are the TSC's, because the core's frequency could not be determined.": (
            not uses_core_clock
        ),
        "VERW clears no buffers, because the CPU lacks MD_CLEAR.": "md_clear" not in host.cpu_flags,
        "The host is a VM, so the costs include its hypervisor's work.": (
            "hypervisor" in host.cpu_flags
        ),
    }
    return [note for note, applies in conditions_by_note.items() if applies]


def _analyse_rounds(host: LocalHost, rounds: Sequence[Round], tsc_mhz: float) -> HostCalibration:
    uses_core_clock = _has_known_latencies(rounds)
    # The core's frequency can change, so each round has its own conversion.
    cycle_ticks = [
        ticks["multiply"] / MULTIPLY_CYCLES if uses_core_clock else 1 for ticks in rounds
    ]
    clock_mhz = tsc_mhz / statistics.median(cycle_ticks)
    clears_buffers = _clears_buffers_at_entry(host)
    cycles_by_event: dict[str, list[float]] = {event: [] for event in EVENT_TITLES}
    for loop_ticks, ticks_per_cycle in zip(rounds, cycle_ticks, strict=True):
        for event, ticks in _compute_event_ticks(loop_ticks, clears_buffers).items():
            cycles_by_event[event].append(ticks / ticks_per_cycle)

    costs = [_summarize_event(*item, clock_mhz) for item in cycles_by_event.items()]
    measured_cycles = {cost.event: cost.cycles for cost in costs if cost.cycles is not None}
    event_counts = load_event_counts()
    return HostCalibration(
        Kvm(host.root).get_cpu_model(),
        "core" if uses_core_clock else "tsc",
        round(clock_mhz, 1),
        costs,
        predict_overheads(event_counts, measured_cycles),
        event_counts.source,
        _list_notes(host, "vmfunc" in measured_cycles, uses_core_clock),
    )


def calibrate_host(host: LocalHost, program: Path | None) -> HostCalibration:
    """Measure `host` with the epti-calibrate at `program`, or else with the installed one."""
    check_host(host)
    program = program or find_program()
    try:
        output = json.loads(run_program(program))
        return _analyse_rounds(host, output["rounds"], output["tsc_khz"] / 1000)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise EptiError(
            f"{program} is not this version's epti-calibrate; its output causes {error!r:.100}"
        ) from error
