"""Check whether a guest's returns to user mode clear the CPU buffers."""

from contextlib import contextmanager

from eptilab.abi import get_enum_names
from eptilab.builders import programs
from eptilab.guest import GuestConfig

from support.linux_guest import boot_linux, run_and_parse_counters
from support.programs import GUEST_PROGRAMS_DIRECTORY, build_guest_program

# The guest executes VERW if any of these mitigations is on.
NO_VERW_ARGUMENTS = "mds=off mmio_stale_data=off tsx_async_abort=off reg_file_data_sampling=off"
UNMITIGATED_ARGUMENTS = f"pti=off {NO_VERW_ARGUMENTS}"

CLEARING_COMMANDS = [
    f"{program_name} {entry_path}"
    for program_name in ("clearing", "clearing32")
    for entry_path in ("syscall", "int80", "fault", "interrupt", "signal", "fork")
]


def build_clearing_programs():
    """Build the 64-bit and 32-bit programs that `measure_clearing` runs in a guest."""
    compat_program = programs.build_program(
        "clearing32", GUEST_PROGRAMS_DIRECTORY / "clearing.c", flags=("-Werror", "-m32")
    )
    return [build_guest_program("clearing"), compat_program]


@contextmanager
def boot_mds_guest(host, append=UNMITIGATED_ARGUMENTS, kernel="6.12", qemu="stock", **parameters):
    config = GuestConfig(kernel, append, files=build_clearing_programs(), qemu=qemu)
    with boot_linux(host, config, **parameters) as guest:
        yield guest


def get_mds_status(guest):
    stats = guest.stats()
    enum_names = {"policy": "mds", "state": "state", "reason": "reason"}
    return tuple(
        get_enum_names(enum_name)[stats[f"epti_mds_{field}"]]
        for field, enum_name in enum_names.items()
    )


def measure_clearing(guest, command):
    clearing_counts = run_and_parse_counters(guest, command)
    assert clearing_counts["returns"] >= clearing_counts["runs"], command
    return clearing_counts


def assert_buffers_always_cleared(guest):
    results = {command: measure_clearing(guest, command) for command in CLEARING_COMMANDS}
    assert {
        command: clearing_counts
        for command, clearing_counts in results.items()
        if clearing_counts["uncleared"]
    } == {}


def assert_buffers_never_cleared(guest):
    results = {command: measure_clearing(guest, command) for command in CLEARING_COMMANDS}
    assert [
        command
        for command, clearing_counts in results.items()
        if clearing_counts["uncleared"] < clearing_counts["runs"]
    ] == []


def count_verws_per_syscall(guest):
    return measure_clearing(guest, "clearing syscall")["min_clears"]
