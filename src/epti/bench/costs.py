"""The cycle costs of the lab's cost model. They are inputs: never tune one to improve a result."""

from collections.abc import Mapping

CYCLES_PER_MICROSECOND = 3600
HARDWARE = "hardware"
# The emulator's clock without the cost model, on two CPUs: 400 instructions per microsecond.
INSTRUCTIONS = "instructions"

# The cycles per event. docs/figures.md lists the sources.
_COMMON_CYCLES = {
    "instruction": 0.5,
    "vmfunc": 160,
    "syscall": 42,
    "verw": 518,
    "ibpb": 4537,
    "vm_exit": 1200,
    "tlb_miss": 60,
    "invalidation": 200,
    # A flush is charged through the TLB misses that it causes.
    "flush": 0,
}
EVENT_CYCLES: Mapping[str, Mapping[str, float]] = {
    "paper": {**_COMMON_CYCLES, "cr3_write": 300},
    "behrens": {**_COMMON_CYCLES, "cr3_write": 191},
}
CALIBRATIONS = (*EVENT_CYCLES, INSTRUCTIONS, HARDWARE)

# Host instruction counts measured in the lab: the total for one exit on the trap path, and the
# number that EPTI adds to any other exit. See docs/figures.md.
EPTI_EXIT_INSTRUCTIONS = 1550
ADDED_INSTRUCTIONS = 230

_HOST_EVENTS = ("instruction", "cr3_write", "syscall", "verw", "ibpb", "invalidation", "tlb_miss")

# The components of an overhead, each with its emulator events.
COMPONENTS = {
    "switches": ("vmfunc", "cr3_write"),
    "stubs": ("stub_instruction",),
    "exits": ("vm_exit", *(f"host_{event}" for event in _HOST_EVENTS)),
    "TLB": ("tlb_miss", "invalidation"),
    "VERW": ("verw",),
}
# The overhead outside COMPONENTS: the guest's own instructions, including KPTI's, and noise.
RESIDUAL = "rest"
RESIDUAL_EVENTS = ("guest_instruction", "syscall", "ibpb", "flush", "host_flush")

EVENTS = (*RESIDUAL_EVENTS, *(event for events in COMPONENTS.values() for event in events))


def get_event_cycles(calibration: str, event: str) -> float:
    """Return the cycles of `event`, which are equal in the guest, in a stub and in the host."""
    for prefix in ("guest_", "stub_", "host_"):
        event = event.removeprefix(prefix)
    return EVENT_CYCLES[calibration][event]


def compute_cycles(calibration: str, counts: Mapping[str, float]) -> float:
    """Return the total cycles of the events in `counts`."""
    return sum(count * get_event_cycles(calibration, event) for event, count in counts.items())


def compute_epti_host_cycles(calibration: str, exit_count: float, epti_exit_count: float) -> float:
    """Return EPTI's cycles for `exit_count` VM exits, of which it caused `epti_exit_count`."""
    other_exit_count = max(exit_count - epti_exit_count, 0)
    instruction_count = (
        epti_exit_count * EPTI_EXIT_INSTRUCTIONS + other_exit_count * ADDED_INSTRUCTIONS
    )
    # A CPU with Meltdown also has MDS, so the host executes VERW before each VM entry.
    return compute_cycles(
        calibration,
        {"vm_exit": epti_exit_count, "verw": epti_exit_count, "instruction": instruction_count},
    )


def format_environment(calibration: str) -> str:
    """Return the PRICES assignment for bench/guest/meter.c, in half cycles.

    Return "" if `calibration` has no cycle costs.
    """
    if calibration not in EVENT_CYCLES:
        return ""
    return "PRICES=" + ",".join(
        f"{event}:{round(2 * get_event_cycles(calibration, event))}" for event in EVENTS
    )
