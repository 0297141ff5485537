"""The tracking modes, the trap path and the policies. test_protection.py has the controls."""

import pytest
from eptilab.abi import Status
from eptilab.guest import GuestConfig
from support.linux_guest import (
    FORCED_KPTI_STATUS,
    assert_kernel_hidden,
    boot_linux,
    get_status,
    is_secret_readable,
    measure_stat_deltas,
)
from support.markers import build_full_param, skylake_by_default

RUN_COUNT = 100

# KPTI maps the 2 MiB around its entry code.
KPTI_PAGE_COUNT_RANGE = range(512, 1024)

# The other files use 6.12 by default.
pytestmark = [
    skylake_by_default,
    pytest.mark.parametrize("kernel", ["6.1", build_full_param("6.12")]),
]


@pytest.mark.full
def test_cr3_tracking_traps_every_context_switch(host, kernel):
    with boot_linux(host, GuestConfig(kernel), epti_tracking="cr3") as guest:
        assert measure_stat_deltas(guest, "switch", RUN_COUNT)["epti_cr3_exits"] >= 2 * RUN_COUNT
        measure_stat_deltas(guest, "exec", 10)
        assert_kernel_hidden(guest)
        assert get_status(guest) == Status("auto", "protected", "none", "cr3")


@pytest.mark.full
def test_cr3_target_tracking_avoids_exits_for_frequent_context_switches(host, kernel):
    with boot_linux(host, GuestConfig(kernel), epti_tracking="cr3-target") as guest:
        assert measure_stat_deltas(guest, "switch", 10 * RUN_COUNT)["epti_cr3_exits"] < RUN_COUNT
        assert measure_stat_deltas(guest, "exec", 10)["epti_cr3_exits"] > 0
        assert_kernel_hidden(guest)
        assert get_status(guest) == Status("auto", "protected", "none", "cr3-target")


def test_trap_path_protects_a_guest_without_trampolines(host, kernel):
    with boot_linux(host, GuestConfig(kernel), epti_trampolines="N") as guest:
        for operation in ("syscall", "fault"):
            stat_deltas = measure_stat_deltas(guest, operation, RUN_COUNT)
            assert stat_deltas["epti_slow_entries"] >= RUN_COUNT
            assert stat_deltas["epti_slow_returns"] >= RUN_COUNT
            assert stat_deltas["epti_exits"] >= 2 * RUN_COUNT
        measure_stat_deltas(guest, "exec", 10)
        assert_kernel_hidden(guest)
        assert get_status(guest) == Status("auto", "protected-slow", "trampolines-off", "root")
        assert guest.stats()["epti_patched_sites"] == 0


@pytest.mark.full
def test_the_trap_path_has_tracepoints(host, kernel):
    tracefs = "/sys/kernel/tracing"
    with boot_linux(host, GuestConfig(kernel), epti_trampolines="N") as guest:
        host.run(f"echo > {tracefs}/trace; echo 1 > {tracefs}/events/kvm_epti/enable")
        try:
            guest.run(f"echo | probe repeat syscall {RUN_COUNT}")
        finally:
            host.run(f"echo 0 > {tracefs}/events/kvm_epti/enable")
    assert (
        int(host.run(f"head -n {10 * RUN_COUNT} {tracefs}/trace | grep -vc '^#'").stdout)
        >= RUN_COUNT
    )


def test_a_supported_guest_runs_under_require(host, kernel):
    with boot_linux(host, GuestConfig(kernel), epti="require") as guest:
        assert_kernel_hidden(guest)
        assert get_status(guest) == Status("require", "protected", "none", "root")


def test_auto_deactivates_for_a_kpti_guest(host, kernel):
    with boot_linux(host, GuestConfig(kernel, "pti=on")) as guest:
        assert measure_stat_deltas(guest, "fork", RUN_COUNT)["epti_exits"] == 0
        assert get_status(guest) == Status("auto", "not-needed", "guest-kpti", "none")
        assert not is_secret_readable(guest)
        assert guest.probe("sweep")["kernel"] in KPTI_PAGE_COUNT_RANGE


@pytest.mark.full
def test_force_hides_the_pages_that_kpti_maps(host, kernel):
    with boot_linux(host, GuestConfig(kernel, "pti=on"), epti="force") as guest:
        measure_stat_deltas(guest, "exec", 10)
        assert_kernel_hidden(guest)
        # KPTI's user PML4s have entries that the reference PML4 never has.
        assert get_status(guest) == FORCED_KPTI_STATUS
