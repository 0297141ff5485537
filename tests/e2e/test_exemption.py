"""Exempt processes in Linux, while the emulator checks every other process's returns to user mode.

A failed check terminates the emulator, and so fails the test.
"""

import json
import os
from dataclasses import replace
from unittest.mock import patch

import pytest
from eptilab.abi import get_enum_names
from eptilab.builders import guest_tools
from eptilab.guest import GuestConfig, booted_guest, parse_counters
from support.guest_migration import migrate_guest, start_destination
from support.host_settings import override_kvm_parameters
from support.linux_guest import (
    assert_kernel_hidden,
    boot_linux,
    get_status,
    is_secret_readable,
    wait_for_guest,
)
from support.markers import build_old_kernel_param, skylake_by_default
from support.recovery import assert_guest_works, wait_for_fast_path

pytestmark = skylake_by_default

EXEMPT = "epti-guest run --exempt"
EXIT_RUN_FAILED, EXIT_NOT_FOUND = 125, 127
NMI_COUNT = 10
SWITCH_COUNT = 2000

# Each loop forks, executes and drops privileges, so PML4s and PCIDs pass between both kinds.
# The exempt one logs its leaks.
WORKLOAD_SCRIPT = """
cat > /tmp/loop <<'END'
until [ -e /tmp/stop ]; do echo | probe repeat switch 20; probe read $1; done > $2
END
{exempt} -- sh -e /tmp/loop {address} /tmp/exempt.log & sh -e /tmp/loop {address} /tmp/isolated.log
wait $!
"""


@pytest.fixture(scope="module", autouse=True)
def check_returns_to_user_mode():
    with patch.dict(os.environ, BOCHS_WATCH="1"):
        yield


@pytest.fixture(scope="module")
def config():
    return GuestConfig(memory_mib=128, files=[guest_tools.build_program()])


def get_exemption_state(guest):
    return get_enum_names("exemptions")[guest.stats()["epti_exemptions"]]


def is_exempt(guest, launcher=EXEMPT):
    return json.loads(guest.run(f"{launcher} epti-guest status --json", check=False).stdout)[
        "exempt"
    ]


def count_leaks(guest, log_name):
    """Return the number of leaks in the workload's log `log_name`, and the number of reads."""
    lines = guest.run(f"grep leaked /tmp/{log_name}.log", check=False).stdout.splitlines()
    return lines.count("leaked 1"), len(lines)


def start_workload(guest):
    guest.run("rm -f /tmp/stop /tmp/*.log")
    return guest.start(WORKLOAD_SCRIPT.format(exempt=EXEMPT, address=guest.secret_address))


def wait_for_leak(guest):
    """Wait until the exempt loop leaks once more, which is the control."""
    leak_count, _ = count_leaks(guest, "exempt")
    wait_for_guest(lambda: count_leaks(guest, "exempt")[0] > leak_count, "an exempt leak")


def assert_only_exempt_loop_leaked(guest):
    guest.run("touch /tmp/stop")
    leak_count, read_count = count_leaks(guest, "isolated")
    assert (leak_count, read_count > 0) == (0, True)
    assert get_exemption_state(guest) == "in-use"
    assert_guest_works(guest)


def run_mixed_workload(guest):
    workload = start_workload(guest)
    for _ in range(NMI_COUNT):
        guest.qmp.execute("inject-nmi")
    wait_for_leak(guest)
    assert_only_exempt_loop_leaked(guest)
    workload.wait()


def assert_steady_state_has_no_exit(guest):
    """Two exempt processes switch to each other, while no other process runs."""
    guest.run("sleep 1")
    initial_stats = guest.stats()
    guest.run(f"echo | {EXEMPT} probe repeat switch {SWITCH_COUNT}")
    stats = guest.stats()
    assert stats["epti_cr3_exits"] - initial_stats["epti_cr3_exits"] < SWITCH_COUNT / 20


def test_only_processes_that_root_exempts_can_read_the_kernel(host, config):
    with boot_linux(host, config, epti_exemptions="allow") as guest:
        wait_for_fast_path(guest)
        guest.run("mkdir -p /etc; echo nobody:x:65534:65534::/: > /etc/passwd")
        guest.run("echo staff:x:50:root,nobody > /etc/group")
        assert (get_exemption_state(guest), is_exempt(guest, "")) == ("allow", False)

        as_nobody = f"{EXEMPT} --user nobody --"
        assert guest.run(f"{as_nobody} sh -c 'id -u; id -G'").stdout == "65534\n65534 50\n"
        assert is_exempt(guest, as_nobody)
        read_result = guest.run(f"{EXEMPT} probe read {guest.secret_address}")
        assert parse_counters(read_result.stdout)["leaked"]
        assert (get_exemption_state(guest), get_status(guest).state) == ("in-use", "protected")

        result = guest.run(f"su -s /bin/sh nobody -c '{EXEMPT} true'", check=False)
        assert (result.status, "CAP_SYS_RAWIO" in result.stderr) == (EXIT_RUN_FAILED, True)
        assert guest.run(f"{EXEMPT} --user none true", check=False).status == EXIT_RUN_FAILED
        assert guest.run(f"{EXEMPT} no-such-command", check=False).status == EXIT_NOT_FOUND

        assert_steady_state_has_no_exit(guest)
        run_mixed_workload(guest)
        assert not is_secret_readable(guest)


@pytest.mark.parametrize("kernel", [build_old_kernel_param()])
def test_exemption_works_on_an_old_kernel(host, config, kernel):
    """The selftest needs no /proc/kcore."""
    with (
        override_kvm_parameters(host, epti_exemptions="allow"),
        booted_guest(host, replace(config, kernel=kernel)) as guest,
    ):
        for _ in range(3):
            assert guest.run(f"{EXEMPT} epti-guest selftest", check=False).status == 2
            assert guest.run("epti-guest selftest", check=False).status == 0
        assert_steady_state_has_no_exit(guest)


@pytest.mark.full
def test_other_processes_stay_isolated_on_two_vcpus_and_across_a_migration(host, config):
    config = replace(config, vcpus=2)
    with boot_linux(host, config, epti_exemptions="allow") as source:
        wait_for_fast_path(source)
        run_mixed_workload(source)
        source.run("rm /tmp/stop")
        script = WORKLOAD_SCRIPT.format(exempt=EXEMPT, address=source.secret_address)
        source.run(f"(\n{script}\n) < /dev/null > /dev/null 2>&1 &")

        with start_destination(host, config, epti_exemptions="allow") as target:
            migrate_guest(source, target, live=False)
            wait_for_leak(target)
            assert_only_exempt_loop_leaked(target)
            assert_kernel_hidden(target, vcpus=2)


@pytest.mark.full
def test_deny_revokes_at_once(host, config):
    def set_exemptions(mode):
        guest.qmp.execute("epti-set-policy", {"exemptions": mode})

    def is_leaked():
        reader.write(b"\n")
        return reader.read_line() == "leaked 1"

    with boot_linux(host, replace(config, qemu="epti")) as guest:
        reader = guest.start(
            f"{EXEMPT} sh -c 'while read line; do"
            f" probe read {guest.secret_address} | grep leaked; done'"
        )
        assert (get_exemption_state(guest), is_leaked()) == ("deny", False)

        set_exemptions("allow")
        wait_for_guest(is_leaked, "an exempt leak")
        set_exemptions("deny")
        entry_count = guest.stats()["epti_exempt_entries"]
        assert (get_exemption_state(guest), is_leaked()) == ("deny", False)
        assert guest.stats()["epti_exempt_entries"] == entry_count

        reader.close_stdin()
        assert "the host does not allow exemptions" in reader.wait().stderr
