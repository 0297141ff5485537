"""Change a running VM's policy, on two host CPUs."""

import random
from dataclasses import replace

import pytest
from eptilab.builders import programs
from eptilab.guest import parse_counters
from eptilab.migration import add_qemu_arguments
from support.busy_guest import (
    BUSY_GUEST_CONFIG,
    assert_intact_and_protected,
    boot_busy_guest,
    check_guest_memory,
)
from support.linux_guest import get_status, is_secret_readable
from support.programs import HOST_PROGRAMS_DIRECTORY
from support.recovery import assert_guest_works

CPU_COUNT = 2
SWITCHES_PER_CHECK = 50
# The shortest delay ends before a vCPU handles the policy change, and the longest ends after the
# trampolines are built.
DELAYS_SECONDS = [0, 0, 0.0003, 0.001, 0.003, 0.01, 0.03]
LOAD_ROUND_COUNT = 20
TIMEOUT_SECONDS = 1800

# Bash's `read -t` on an empty pipe sleeps without a fork.
SWITCH_SCRIPT = r"""
coproc socat - UNIX-CONNECT:switch.qmp
exec 3<> <(:)
execute() {
    echo "{\"execute\": \"$1\", \"arguments\": {$2}}" >&"${COPROC[1]}"
    while read -ru "${COPROC[0]}" reply; do
        case $reply in '{"return"'*) return ;; '{"error"'*) break ;; esac
    done
    echo "$reply" >&2
    return 1
}
set_policy() {
    execute epti-set-policy "\"meltdown\": \"$1\""
    read -t "$2" -u 3 || true
}
execute qmp_capabilities
"""

# The KVM_EPTI_HOST_* bits IOCTLS, AFFECTED, SUPPORTED and VMFUNC. MBEC depends on the CPU model.
EXPECTED_HOST_FLAGS = 0b1111


@pytest.fixture(scope="module")
def host_cpus():
    return CPU_COUNT


@pytest.mark.full
@pytest.mark.parametrize("kvm", ["stock", "epti"])
def test_ioctls_exist_only_with_the_epti_modules(host, kvm):
    host.load_kvm(kvm)
    result = host.run(
        host.put_once(programs.prepare_job_file(HOST_PROGRAMS_DIRECTORY / "control.c"))
    )
    assert result.stderr == ""
    counters = parse_counters(result.stdout)
    assert counters["bits"] & EXPECTED_HOST_FLAGS == (EXPECTED_HOST_FLAGS if kvm == "epti" else 0)
    assert counters["checks"] > 1
    assert ("refused IA32_ARCH_CAPABILITIES" in host.run("dmesg").stdout) == (kvm == "epti")


def set_policy(guest, policy):
    guest.qmp.execute("epti-set-policy", {"meltdown": policy})


def toggle_protection(guest, random_generator, toggle_count):
    """Enable and disable protection `toggle_count` times from a host script.

    The script makes the delays exact.
    """
    commands = []
    for _ in range(toggle_count):
        for policy in (random_generator.choice(["auto", "require", "force"]), "off"):
            commands.append(f"set_policy {policy} {random_generator.choice(DELAYS_SECONDS)}")
    process = guest.host.start("exec bash -e")
    process.write((SWITCH_SCRIPT + "\n".join(commands) + "\n").encode())
    process.close_stdin()
    process.wait(TIMEOUT_SECONDS)


@pytest.mark.full
@pytest.mark.parametrize("switch_count", [10, 1000])
def test_guest_memory_stays_intact_while_protection_toggles_under_load(host, switch_count):
    host.run("truncate -s 4M disk")
    config = add_qemu_arguments(
        replace(
            BUSY_GUEST_CONFIG, vcpus=CPU_COUNT, qemu="epti", modules=["virtio_pci", "virtio_blk"]
        ),
        *("-drive", "file=disk,format=raw,if=virtio", "-qmp", "unix:switch.qmp,server=on,wait=off"),
    )
    random_generator = random.Random(1)
    with boot_busy_guest(host, config, epti="off") as guest:
        workload = guest.start(
            f"until [ -e /tmp/stop ]; do probe load {guest.secret_address}"
            f" /dev/vda {LOAD_ROUND_COUNT}"
            " > /dev/null || exit; done"
        )
        for completed_count in range(0, switch_count, SWITCHES_PER_CHECK):
            toggle_protection(
                guest, random_generator, min(SWITCHES_PER_CHECK, switch_count - completed_count)
            )
            assert is_secret_readable(guest)
            set_policy(guest, "require")
            check_guest_memory(guest)
            assert not is_secret_readable(guest)
            assert check_guest_memory(guest)["leaks"] == 0
            set_policy(guest, "off")
        guest.run("touch /tmp/stop")
        workload.wait(TIMEOUT_SECONDS)

        assert guest.stats()["epti_sequence"] > 2 * switch_count
        assert get_status(guest).reason == "policy-off"
        exit_count = guest.stats()["epti_exits"]
        assert_guest_works(guest)
        assert guest.stats()["epti_exits"] == exit_count

        set_policy(guest, "auto")
        check_guest_memory(guest)
        assert_intact_and_protected(guest, vcpus=CPU_COUNT)
