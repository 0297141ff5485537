"""A guest that runs memory_checker, which detects lost writes and leaks of the secret."""

from contextlib import contextmanager

from eptilab.abi import Status
from eptilab.guest import GuestConfig, parse_counters

from support.linux_guest import assert_kernel_hidden, boot_linux, get_status, is_secret_readable
from support.programs import GUEST_PROGRAMS_DIRECTORY
from support.recovery import RECOVERY_TIMEOUT_SECONDS

BUSY_GUEST_CONFIG = GuestConfig(files=[GUEST_PROGRAMS_DIRECTORY / "memory_checker.c"])
PROTECTED_STATUS = Status("auto", "protected", "none", "root")
TIMEOUT_SECONDS = 900


@contextmanager
def boot_busy_guest(host, config=BUSY_GUEST_CONFIG, **parameters):
    with boot_linux(host, config, **parameters) as guest:
        guest.run(f"memory_checker {guest.secret_address}")
        yield guest


def check_guest_memory(guest):
    """Assert that memory_checker has lost no write, and return its counters.

    Each call resets the counter "leaks".
    """
    counters = parse_counters(
        guest.run("killall -USR1 memory_checker && cat /tmp/memory_checker").stdout
    )
    assert counters["lost"] == 0
    assert counters["passes"] > 0
    return counters


def assert_intact_and_protected(guest, expected_status=PROTECTED_STATUS, vcpus=1):
    """Assert that no write was lost, nothing has leaked, and the status is `expected_status`."""
    assert_kernel_hidden(guest, vcpus)
    assert check_guest_memory(guest)["leaks"] == 0
    for _ in range(RECOVERY_TIMEOUT_SECONDS):
        if get_status(guest) == expected_status:
            break
        # EPTI re-enables the fast path only after a delay.
        guest.run("sleep 1")
    assert get_status(guest) == expected_status


def assert_intact_and_exposed(guest):
    assert is_secret_readable(guest)
    assert check_guest_memory(guest)["leaks"] > 0
    assert get_status(guest).state == "exposed"
