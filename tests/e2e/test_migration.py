"""A guest loses no write and stays protected with each method of transferring its state."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import pytest
from eptilab.builders import programs
from eptilab.migration import (
    add_qemu_arguments,
    enable_capabilities,
    listen_for_migration,
    query_migration,
    wait_for_status,
)
from eptilab.polling import wait_until_on_host_clock
from support.busy_guest import (
    BUSY_GUEST_CONFIG,
    assert_intact_and_exposed,
    assert_intact_and_protected,
    boot_busy_guest,
    check_guest_memory,
)
from support.guest_migration import (
    CONVERGING_PARAMETERS,
    finish_migration,
    start_deferred_destination,
    start_destination,
    start_migration,
)
from support.linux_guest import get_status, get_symbol_address, run_and_parse_counters
from support.markers import build_full_param, skylake_by_default
from support.programs import HOST_PROGRAMS_DIRECTORY, build_guest_program

ROUND_TRIP_COUNT = 20
DIRTY_RING_ACCEL = "kvm,dirty-ring-size=4096"
# At this bandwidth, the destination must request the pages that the guest accesses.
LOW_BANDWIDTH_PARAMETERS = {"max-bandwidth": 4 << 20, "max-postcopy-bandwidth": 4 << 20}
SHORT_DOWNTIME_PARAMETERS = {"max-bandwidth": 1 << 40, "downtime-limit": 50}

STUB_ADDRESSES = range(0xFFFF_FFFF_4000_0000, 0xFFFF_FFFF_8000_0000)
SWAPGS_BYTES = "0x0f 0x01 0xf8"
MAX_ATTEMPT_COUNT = 10
STOP_AT_HOLD_SCRIPT = """
chrt --fifo -p 1 $$
{{ echo '{{"execute": "qmp_capabilities"}}'; sleep 0.05; {release_hold};
   echo '{{"execute": "stop"}}'; sleep 0.05; }} | socat - UNIX-CONNECT:{socket} > /dev/null
"""


def resume_guest(guest):
    wait_until_on_host_clock(
        guest.host,
        lambda: guest.qmp.execute("query-status")["status"] != "inmigrate",
        "the end of the incoming migration",
    )
    guest.qmp.execute("cont")


# Each of the following transfer functions calls `before_switchover` just before the guest stops on
# the source.


@contextmanager
def migrate_precopy(source, config, before_switchover):
    with start_destination(source.host, config) as target:
        start_migration(source, target.uri)
        before_switchover()
        finish_migration(source, target)
        resume_guest(target)
        yield target


@contextmanager
def migrate_postcopy(source, config, before_switchover):
    with start_deferred_destination(source.host, config) as target:
        enable_capabilities(source, "postcopy-ram")
        enable_capabilities(target, "postcopy-ram")
        source.qmp.execute("migrate-set-parameters", LOW_BANDWIDTH_PARAMETERS)
        source.qmp.execute("migrate", {"uri": listen_for_migration(target)})
        wait_for_status(source, "active")
        before_switchover()
        source.qmp.execute("migrate-start-postcopy")
        wait_for_status(target, "postcopy-active")
        resume_guest(target)
        wait_until_on_host_clock(
            source.host, lambda: get_status(target).state == "protected", "the trampolines"
        )
        assert query_migration(source)["status"] == "postcopy-active"
        assert query_migration(source)["ram"]["postcopy-requests"] > 0
        source.qmp.execute("migrate-set-parameters", {"max-postcopy-bandwidth": 0})
        finish_migration(source, target)
        yield target


@contextmanager
def save_and_restore(source, config, before_switchover):
    before_switchover()
    source.qmp.execute("stop")
    source.qmp.execute("migrate-set-parameters", CONVERGING_PARAMETERS)
    source.qmp.execute("migrate", {"uri": "file:saved"})
    wait_for_status(source, "completed")
    with start_deferred_destination(source.host, config) as target:
        listen_for_migration(target, "file:saved")
        resume_guest(target)
        source.host.run("rm saved")
        target.secret_address = source.secret_address
        yield target


@contextmanager
def revert_snapshot(guest, config, before_switchover):
    before_switchover()
    assert guest.qmp.execute_hmp("savevm before") == ""
    resume_guest(guest)
    guest.run("touch /tmp/after && echo | probe repeat exec 20")
    assert guest.qmp.execute_hmp("loadvm before") == ""
    guest.run("[ ! -e /tmp/after ]")
    yield guest


def build_config(host, transfer, accel):
    config = replace(
        BUSY_GUEST_CONFIG,
        files=[*BUSY_GUEST_CONFIG.files, build_guest_program("suspended_syscall")],
        accel=accel,
    )
    if transfer is revert_snapshot:
        host.run("qemu-img create -f qcow2 state.qcow2 1M")
        config = add_qemu_arguments(config, "-drive", "if=none,file=state.qcow2")
    return config


def stop_in_stub(guest, stub):
    """Stop the VM at a VM exit from inside a system call's `stub`, "entry" or "exit"."""
    host = guest.host
    release_program = host.put_once(
        programs.prepare_job_file(HOST_PROGRAMS_DIRECTORY / "release_hold.c")
    )
    syscall_entry_address = get_symbol_address(guest, "entry_SYSCALL_64")
    # The vCPU must not run between the VM exit from the stub and the `stop` command.
    vcpu_thread_id = guest.qmp.execute("query-cpus-fast")[0]["thread-id"]
    host.run(f"chrt --all-tasks --fifo -p 1 {vcpu_thread_id} && chrt --other -p 0 {vcpu_thread_id}")

    for _ in range(MAX_ATTEMPT_COUNT):
        guest.run(f"suspended_syscall {stub} > /tmp/result 2>&1 &")
        guest.qmp.close()
        host.run(
            STOP_AT_HOLD_SCRIPT.format(release_hold=release_program, socket=f"{guest.name}.qmp")
        )
        # QEMU serves one QMP client at a time. The next access to guest.qmp reconnects.
        del guest.qmp
        rip = int(re.search(r"RIP=(\w+)", guest.qmp.execute_hmp("info registers"))[1], 16)
        if (
            (rip == syscall_entry_address)
            if stub == "entry"
            else (SWAPGS_BYTES in guest.qmp.execute_hmp(f"x /3xb {rip}"))
        ):
            host.run(f"chrt --all-tasks --other -p 0 {vcpu_thread_id}")
            return
        guest.qmp.execute("cont")
        read_suspended_call_result(guest)
    pytest.fail(f"the VM did not stop in the {stub} stub in {MAX_ATTEMPT_COUNT} attempts")


def read_suspended_call_result(guest):
    return run_and_parse_counters(
        guest, "until [ -s /tmp/result ]; do sleep 0.1; done; cat /tmp/result"
    )


@skylake_by_default
@pytest.mark.parametrize(
    ("transfer", "accel"),
    [
        pytest.param(migrate_precopy, "kvm", id="precopy"),
        build_full_param(migrate_precopy, DIRTY_RING_ACCEL, id="dirty-ring"),
        pytest.param(migrate_postcopy, "kvm", id="postcopy"),
        build_full_param(save_and_restore, "kvm", id="save"),
        build_full_param(revert_snapshot, "kvm", id="snapshot"),
    ],
)
@pytest.mark.parametrize(
    "stubs", [[None], build_full_param(["entry", "exit"])], ids=["running", "in-stubs"]
)
def test_state_transfer_preserves_memory_and_protection(host, transfer, accel, stubs):
    config = build_config(host, transfer, accel)
    with ExitStack() as stack:
        guest = stack.enter_context(boot_busy_guest(host, config))
        for stub in stubs:
            before_switchover = partial(stop_in_stub, guest, stub) if stub else lambda: None
            source, guest = guest, stack.enter_context(transfer(guest, config, before_switchover))
            if source is not guest:
                source.stop()
            assert_intact_and_protected(guest)
            if stub:
                call_result = read_suspended_call_result(guest)
                assert call_result["passed"]
                # The emulator reports the RIP only once, and a reverted guest queries it twice.
                assert call_result["rip"] in STUB_ADDRESSES or transfer is revert_snapshot


@pytest.mark.full
@pytest.mark.parametrize("round_trip_count", [1, ROUND_TRIP_COUNT])
def test_round_trips_from_a_vm_without_epti(host, round_trip_count):
    config = replace(BUSY_GUEST_CONFIG, vcpus=2)
    with ExitStack() as stack:
        guest = stack.enter_context(boot_busy_guest(host, config, epti="off"))
        for policy in ["auto", "off"] * round_trip_count:
            initial_pass_count = check_guest_memory(guest)["passes"]
            source, guest = guest, stack.enter_context(start_destination(host, config, epti=policy))
            source.qmp.execute("migrate-set-parameters", SHORT_DOWNTIME_PARAMETERS)
            source.qmp.execute("migrate", {"uri": guest.uri})
            wait_for_status(source, "completed")
            finish_migration(source, guest)
            source.stop()
            if policy == "auto":
                # These leaks occurred before the migration.
                assert check_guest_memory(guest)["leaks"] > 0
                assert_intact_and_protected(guest, vcpus=2)
            else:
                assert_intact_and_exposed(guest)
            assert check_guest_memory(guest)["passes"] > initial_pass_count
