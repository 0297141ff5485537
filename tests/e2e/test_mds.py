"""VERW on returns to user mode. The host executes no VERW, so each observed one is EPTI's."""

import pytest
from eptilab.abi import Status
from eptilab.builders import programs
from eptilab.guest import parse_counters
from support.cpu_buffers import (
    CLEARING_COMMANDS,
    NO_VERW_ARGUMENTS,
    assert_buffers_always_cleared,
    assert_buffers_never_cleared,
    boot_mds_guest,
    count_verws_per_syscall,
    get_mds_status,
    measure_clearing,
)
from support.linux_guest import get_status, is_secret_readable, measure_stat_deltas
from support.markers import build_full_param, build_old_kernel_param, skylake_by_default
from support.programs import HOST_PROGRAMS_DIRECTORY
from support.recovery import wait_for_fast_path

pytestmark = skylake_by_default

MDS_AFFECTED_AND_MD_CLEAR = 0b11 << 5
KERNELS = ["6.12", build_full_param("6.1"), build_full_param("5.10")]


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True, "append": NO_VERW_ARGUMENTS}


def measure_syscall_ticks(guest):
    wait_for_fast_path(guest)
    return guest.probe("count", "syscall")["ticks"]


def test_ioctls_report_the_mds_status(host):
    result = host.run(
        host.put_once(programs.prepare_job_file(HOST_PROGRAMS_DIRECTORY / "control.c"))
    )
    assert result.stderr == ""
    assert (
        parse_counters(result.stdout)["bits"] & MDS_AFFECTED_AND_MD_CLEAR
        == MDS_AFFECTED_AND_MD_CLEAR
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_trampolines_clear_cpu_buffers_with_one_additional_instruction(host, kernel):
    with boot_mds_guest(host, kernel=kernel, epti_mds="off") as guest:
        syscall_ticks = measure_syscall_ticks(guest)
        assert get_mds_status(guest) == ("off", "exposed", "policy-off")
        assert_buffers_never_cleared(guest)

    with boot_mds_guest(host, kernel=kernel) as guest:
        assert measure_syscall_ticks(guest) == syscall_ticks + 1
        assert get_mds_status(guest) == ("auto", "protected", "none")
        assert_buffers_always_cleared(guest)
        assert count_verws_per_syscall(guest) == 1


@pytest.mark.full
def test_the_trap_path_clears_cpu_buffers(host):
    with boot_mds_guest(host, epti_trampolines="N", epti_mds="off") as guest:
        assert_buffers_never_cleared(guest)

    with boot_mds_guest(host, epti_trampolines="N") as guest:
        assert get_mds_status(guest) == ("auto", "protected-slow", "trampolines-off")
        assert_buffers_always_cleared(guest)
        assert count_verws_per_syscall(guest) == 0


@pytest.mark.full
def test_epti_adds_no_verw_if_the_guest_executes_verw(host):
    syscall_ticks = {}
    for mds_mode in ("off", "auto"):
        with boot_mds_guest(host, "pti=off", epti_mds=mds_mode) as guest:
            syscall_ticks[mds_mode] = measure_syscall_ticks(guest)
            assert count_verws_per_syscall(guest) == 1
            assert_buffers_always_cleared(guest)
    assert syscall_ticks["auto"] == syscall_ticks["off"]


@pytest.mark.full
def test_only_mds_clear_applies_under_epti_off(host):
    with boot_mds_guest(host, epti="off") as guest:
        assert get_mds_status(guest) == ("auto", "exposed", "policy-off")
        assert_buffers_never_cleared(guest)

    with boot_mds_guest(host, epti="off", epti_mds="clear") as guest:
        assert_buffers_always_cleared(guest)
        assert get_mds_status(guest) == ("clear", "protected", "none")
        assert get_status(guest) == Status("off", "exposed", "policy-off", "root")


def assert_verw_precedes_every_return(guest):
    """Under KPTI, IRET reads the entry stack after the VERW, as it does after Linux's own."""
    results = {command: measure_clearing(guest, command) for command in CLEARING_COMMANDS}
    assert [command for command, counts in results.items() if not counts["min_clears"]] == []


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["6.12", "5.10", build_old_kernel_param()])
def test_a_kpti_guest_without_verw_gets_one_without_a_vm_exit(host, kernel):
    arguments = f"pti=on {NO_VERW_ARGUMENTS}"
    with boot_mds_guest(host, arguments, kernel, epti_mds="off") as guest:
        if get_status(guest).reason != "guest-kpti":
            pytest.skip(f"{kernel} has no KPTI")
        assert_buffers_never_cleared(guest)

    with boot_mds_guest(host, arguments, kernel) as guest:
        assert get_status(guest) == Status("auto", "not-needed", "guest-kpti", "none")
        assert get_mds_status(guest) == ("auto", "protected", "none")
        assert_verw_precedes_every_return(guest)
        assert count_verws_per_syscall(guest) == 1
        for operation in ("syscall", "fault", "switch", "exec"):
            assert measure_stat_deltas(guest, operation, 20)["epti_exits"] == 0, operation
        assert not is_secret_readable(guest)


@pytest.mark.full
def test_epti_deactivates_for_a_kpti_guest_with_verw(host):
    with boot_mds_guest(host, "pti=on") as guest:
        clearing_counts = measure_clearing(guest, "clearing syscall")
        assert (clearing_counts["uncleared"], clearing_counts["min_clears"]) == (0, 1)
        assert get_mds_status(guest) == ("auto", "not-needed", "guest-clears")
        assert get_status(guest).state == "not-needed"
