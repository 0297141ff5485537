"""Assert that a guest works and returns to the fast path after an event."""

import pytest
from eptilab.abi import Status

from support.linux_guest import assert_kernel_hidden, get_status, is_secret_readable

# EPTI re-enables the fast path about four seconds after the last write near the entry code.
RECOVERY_TIMEOUT_SECONDS = 15
# This threshold is between the cost of a system call on the fast path and its cost on the trap
# path.
MAX_FAST_SYSCALL_TICKS = 1000
TAINT_DIE = 1 << 7
TAINT_WARN = 1 << 9


def assert_guest_works(guest):
    guest.run("echo | probe repeat exec 3 && echo | probe repeat switch 20")
    taint_flags = int(guest.run("cat /proc/sys/kernel/tainted").stdout)
    assert not taint_flags & (TAINT_DIE | TAINT_WARN), guest.run("dmesg | tail -n 60").stdout


def wait_for_fast_path(guest):
    fast_path_status = Status("auto", "protected", "none", "root")
    for _ in range(RECOVERY_TIMEOUT_SECONDS):
        if (
            guest.probe("count", "syscall")["ticks"] < MAX_FAST_SYSCALL_TICKS
            and get_status(guest) == fast_path_status
        ):
            return
        guest.run("sleep 1")
    pytest.fail(
        f"the guest is not on the fast path: status {get_status(guest)},"
        f" system call cost {guest.probe('count', 'syscall')}"
    )


def assert_recovers(guest, vcpus=1):
    """Assert that `guest` works, does not leak, and returns to the fast path in `root` mode."""
    assert not is_secret_readable(guest)
    assert_guest_works(guest)
    wait_for_fast_path(guest)
    assert_kernel_hidden(guest, vcpus)
