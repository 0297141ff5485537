"""Boot a Linux guest, and check whether its kernel memory leaks."""

import re
from contextlib import ExitStack, contextmanager

import pytest
from eptilab.abi import Status
from eptilab.guest import booted_guest, parse_counters
from eptilab.polling import wait_until

from support.host_settings import override_kvm_parameters

# The `kernel` arguments of tests whose result depends little on the kernel version. 6.1 runs only
# with --full.
KERNEL_PARAMS = [pytest.param("6.1", marks=pytest.mark.full), "6.12"]

FORCED_KPTI_STATUS = Status("force", "protected-slow", "guest-switches-cr3", "cr3-target")

MAX_KERNEL_PAGES = 8
# The limit on pages that translate outside the kernel's regions: the GDT, the vsyscall page and
# EPTI's pages.
MAX_OTHER_PAGES_PER_VCPU = 12

# The probe tries the 512 indices of the EPTP list, three out-of-range indices, and three undefined
# VM functions.
VMFUNC_ATTEMPT_COUNT = 518

OOPS_PATTERN = re.compile(r"WARNING: CPU|BUG:|Oops|general protection|segfault|traps:|Call Trace")


def write_secret(guest):
    """Write a secret to kernel memory, and store its address in `guest.secret_address`."""
    guest.secret_address = guest.probe("plant")["address"]


def run_and_parse_counters(guest, command):
    """Run `command`, and return its "name value" lines as a dictionary."""
    return parse_counters(guest.run(command).stdout)


def get_symbol_address(guest, symbol):
    return int(guest.run(f"grep -m1 ' {symbol}$' /proc/kallsyms").stdout.split()[0], 16)


def wait_for_guest(condition, description):
    """Poll `condition`, which queries a guest, twice a second until it is true."""
    wait_until(condition, description, interval=0.5)


@contextmanager
def boot_linux(host, config=None, **parameters):
    """Boot a guest with the kvm_intel `parameters`, and write a secret to its kernel memory."""
    with ExitStack() as stack:
        with override_kvm_parameters(host, **parameters):
            guest = stack.enter_context(booted_guest(host, config))
        write_secret(guest)
        yield guest
        assert not OOPS_PATTERN.search(guest.read_console())


def get_status(guest):
    return Status.from_stats(guest.stats())


def is_secret_readable(guest):
    result = guest.probe("read", guest.secret_address)
    assert result["uid"] != 0
    assert result["leaked"] == result["translates"]
    return bool(result["leaked"])


def count_vmfunc_leaks(guest):
    vmfunc_counts = guest.probe("vmfunc", guest.secret_address)
    assert vmfunc_counts["accepted"] + vmfunc_counts["refused"] == VMFUNC_ATTEMPT_COUNT
    return vmfunc_counts["leaked"]


def assert_few_pages_translate(guest, vcpus=1):
    sweep_result = guest.run("probe sweep")
    page_counts = parse_counters(sweep_result.stdout)
    assert page_counts["kernel"] <= MAX_KERNEL_PAGES, sweep_result.stderr
    assert page_counts["other"] <= MAX_OTHER_PAGES_PER_VCPU * vcpus, sweep_result.stderr


def assert_kernel_hidden(guest, vcpus=1):
    assert not is_secret_readable(guest)
    assert count_vmfunc_leaks(guest) == 0
    assert_few_pages_translate(guest, vcpus)


@contextmanager
def start_repeat_probe(guest, operation, run_count):
    """Yield a function that runs `operation` `run_count` times and returns the stat deltas."""
    process = guest.start(f"exec probe repeat {operation} {run_count}")

    def run_round():
        initial_stats = guest.stats()
        process.write(b"\n")
        assert process.read_line() == f"runs {run_count}"
        return {name: value - initial_stats[name] for name, value in guest.stats().items()}

    try:
        yield run_round
    finally:
        process.close_stdin()
    process.wait()


def measure_stat_deltas(guest, operation, run_count):
    """Return the stat deltas of `run_count` runs of `operation`, after an equal warm-up."""
    with start_repeat_probe(guest, operation, run_count) as run_round:
        run_round()
        return run_round()
