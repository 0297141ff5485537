"""Failed allocations cause no host warning, no memory leak and no exposure of the guest."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from eptilab.builders import debug_kernel, programs
from eptilab.guest import parse_counters
from eptilab.polling import wait_until_on_host_clock
from support.busy_guest import PROTECTED_STATUS, assert_intact_and_protected, boot_busy_guest
from support.guest_migration import migrate_guest, start_destination
from support.host_settings import override_host_setting, override_kvm_parameters
from support.programs import HOST_PROGRAMS_DIRECTORY, put_preload_library

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not debug_kernel.is_enabled(), reason="needs `make test-debug`"),
]

DEBUGFS = "/sys/kernel/debug"
# The number of stack frames from the allocator, through an XArray, to EPTI.
STACK_DEPTH = 10
# The slab allocator logs a warning if an allocation in these internal functions fails.
EXCLUDED_FUNCTIONS = {"failslab": "alloc_slab_obj_exts", "fail_page_alloc": "allocate_slab"}
# debugfs and vmalloc also log failures. kvzalloc() calls vmalloc after two consecutive failures.
EXPECTED_WARNINGS_PATTERN = re.compile(
    r"[^\n]*(debugfs: out of free dentries[^\n]*|vmalloc error.*? pages reserved)", re.DOTALL
)


def get_kvm_allocations(host):
    """Return the allocated bytes for each source location in KVM with a nonzero total."""
    lines = host.run("grep -F '[kvm' /proc/allocinfo").stdout.splitlines()
    assert any("/epti/" in line for line in lines)
    return {
        location: int(allocated_bytes)
        for allocated_bytes, _, location, *_ in map(str.split, lines)
        if int(allocated_bytes)
    }


@pytest.fixture(scope="module", autouse=True)
def _configure_fault_injection(host):
    """Restrict fault injection to allocations with an EPTI function in their call stack."""
    symbol_listing = host.run(r"grep -E ' [tT] epti_\w+\s\[kvm_intel' /proc/kallsyms").stdout
    epti_addresses = [int(line.split()[0], 16) for line in symbol_listing.splitlines()]
    for fault_type, function_name in EXCLUDED_FUNCTIONS.items():
        symbol_lines = host.run(
            f"grep -m1 -A1 ' {function_name}$' /proc/kallsyms"
        ).stdout.splitlines()
        start_address, end_address = (f"0x{line.split()[0]}" for line in symbol_lines)
        injection_settings = {
            "require-start": hex(min(epti_addresses)),
            "require-end": hex(max(epti_addresses)),
            "reject-start": start_address,
            "reject-end": end_address,
            "stacktrace-depth": STACK_DEPTH,
            "ignore-gfp-wait": "N",
            "verbose": 0,
        }
        host.run(
            " && ".join(
                f"echo {value} > {DEBUGFS}/{fault_type}/{name}"
                for name, value in injection_settings.items()
            )
        )
    host.run(f"echo 0 > {DEBUGFS}/fail_page_alloc/min-order")


@pytest.fixture(autouse=True)
def _check_memory_leaks(host):
    initial_allocations = get_kvm_allocations(host)
    yield
    # Some memory is freed after a grace period.
    host.run("sleep 2")
    assert get_kvm_allocations(host) == initial_allocations


@pytest.fixture(scope="module")
def _retrying_qemu(host, tmp_path_factory):
    library_name = put_preload_library(host, "retry_run")
    # The job's directory is first in PATH, so this wrapper replaces QEMU.
    wrapper_path = tmp_path_factory.mktemp("wrapper") / "qemu-system-x86_64"
    wrapper_path.write_text(
        f'#!/bin/sh\nLD_PRELOAD=/job/{library_name} exec /usr/bin/{wrapper_path.name} "$@"\n'
    )
    host.put(wrapper_path)


def assert_no_other_warnings(host):
    assert EXPECTED_WARNINGS_PATTERN.sub("", "\n".join(host.log.read_new_warnings())).strip() == ""


@contextmanager
def inject_failures(host, fault_type, failure_percent, max_failure_count):
    """Make `failure_percent`% of the allocations of `fault_type` fail.

    At most `max_failure_count` allocations fail. Yield a function that returns the number of
    remaining failures.
    """
    with (
        override_host_setting(host, f"{DEBUGFS}/{fault_type}/times", max_failure_count),
        override_host_setting(host, f"{DEBUGFS}/{fault_type}/probability", failure_percent),
    ):
        yield lambda: int(host.run(f"cat {DEBUGFS}/{fault_type}/times").stdout)
    assert_no_other_warnings(host)


def count_failed_runs(guest):
    return guest.read_console().count("KVM_RUN: ENOMEM")


def test_vm_creation_and_policy_changes_handle_allocation_failures(host):
    program_name = host.put(programs.prepare_job_file(HOST_PROGRAMS_DIRECTORY / "create_vm.c"))
    failure_counts = parse_counters(host.run(program_name).stdout)
    assert failure_counts["vm_failures"] > 0
    assert failure_counts["vcpu_failures"] > 0
    with override_kvm_parameters(host, epti="off"):
        assert parse_counters(host.run(program_name).stdout)["policy_failures"] > 0
    assert_no_other_warnings(host)


@pytest.mark.usefixtures("_retrying_qemu")
def test_activation_after_migration_handles_allocation_failures(host):
    """Each failure restarts activation, so only a lower rate reaches the later allocations."""
    with ExitStack() as stack:
        source = stack.enter_context(boot_busy_guest(host))
        for fault_type, failure_percent in (
            ("fail_page_alloc", 50),
            ("failslab", 10),
            ("failslab", 1),
        ):
            target = stack.enter_context(start_destination(host))
            with inject_failures(host, fault_type, failure_percent, max_failure_count=20):
                migrate_guest(source, target, live=False)
                source.qemu.kill()
                target.run("sleep 1")
            print(f"{fault_type} at {failure_percent}%: {count_failed_runs(target)} failed runs")
            # At the lowest rate, all of the few hundred allocations may succeed.
            assert count_failed_runs(target) > 0 or failure_percent == 1
            assert_intact_and_protected(target)
            source = target


@pytest.mark.usefixtures("_retrying_qemu")
def test_cr3_tracking_handles_allocation_failures(host):
    with boot_busy_guest(host, epti_tracking="cr3") as guest:
        with inject_failures(
            host, "failslab", failure_percent=2, max_failure_count=20
        ) as get_remaining_failures:

            def fork_and_check_completion():
                guest.run("echo | probe repeat fork 20")
                return not get_remaining_failures()

            wait_until_on_host_clock(host, fork_and_check_completion, "the failures")
        print(f"{count_failed_runs(guest)} failed runs")
        assert count_failed_runs(guest) > 0
        assert_intact_and_protected(guest, replace(PROTECTED_STATUS, tracking="cr3"))
