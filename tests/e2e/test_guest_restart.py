"""Reboot, kexec, kdump, suspend, hibernation and UEFI boot of a protected guest."""

from contextlib import contextmanager

import pytest
from eptilab.agent import DEFAULT_TIMEOUT_SECONDS
from eptilab.builders import extras, kernels
from eptilab.guest import KERNEL_ARGUMENTS, GuestConfig, booted_guest, start_guest
from support.host_settings import use_kvm_without_epti
from support.linux_guest import (
    boot_linux,
    get_status,
    is_secret_readable,
    wait_for_guest,
    write_secret,
)
from support.markers import build_old_kernel_param
from support.programs import build_kexec_archive
from support.recovery import assert_guest_works, assert_recovers, wait_for_fast_path

pytestmark = pytest.mark.full

SWAP_DISK_OPTIONS = ("-drive", "file=swap.img,format=raw,if=virtio,cache=unsafe")


def get_boot_id(guest):
    return guest.run("cat /proc/sys/kernel/random/boot_id").stdout


def restart_guest(guest, command):
    """Run `command`, which boots a new kernel, and write a secret to that kernel's memory."""
    previous_boot_id = get_boot_id(guest)
    process = guest.start(f"read go; {command}")
    guest.expect_new_agent()
    process.write(b"\n")
    guest.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
    assert get_boot_id(guest) != previous_boot_id
    write_secret(guest)


def build_kexec_files(kernel, staging_directory):
    (staging_directory / "kernel").symlink_to(kernels.find_kernel(kernel).image)
    (staging_directory / "initrd").write_bytes(GuestConfig(kernel).build_initrd())
    return [build_kexec_archive(), staging_directory / "kernel", staging_directory / "initrd"]


def load_next_kernel(guest, load_option):
    kernel_arguments = " ".join((*KERNEL_ARGUMENTS, "pti=off"))
    guest.run("tar -xf kexec.tar -C /")
    guest.run(f"kexec {load_option} kernel --initrd=initrd --append='{kernel_arguments}'")


def test_guest_is_protected_after_a_reboot(host):
    with boot_linux(host) as guest:
        wait_for_fast_path(guest)
        guest.qmp.execute("set-action", {"reboot": "reset"})
        restart_guest(guest, "reboot -f")
        assert_recovers(guest)


@pytest.mark.parametrize(
    ("first_kernel", "second_kernel"), [("6.12", "6.1"), build_old_kernel_param("6.12")]
)
def test_guest_is_protected_after_kexec(host, tmp_path, first_kernel, second_kernel):
    config = GuestConfig(
        first_kernel, memory_mib=256, files=build_kexec_files(second_kernel, tmp_path)
    )
    with boot_linux(host, config) as guest:
        load_next_kernel(guest, "--load")
        wait_for_fast_path(guest)
        restart_guest(guest, "kexec --exec")
        assert guest.run("uname -r").stdout.startswith(f"{second_kernel}.")
        assert_recovers(guest)


def test_guest_is_protected_after_kexec_from_a_kpti_kernel(host, tmp_path):
    config = GuestConfig(
        "6.12", "pti=on", memory_mib=256, files=build_kexec_files("6.12", tmp_path)
    )
    with boot_linux(host, config) as guest:
        assert get_status(guest).state == "not-needed"
        load_next_kernel(guest, "--load")
        restart_guest(guest, "kexec --exec")
        assert_recovers(guest)


def test_kdump_kernel_is_protected(host, tmp_path):
    kexec_files = build_kexec_files("6.12", tmp_path)
    config = GuestConfig("6.12", "pti=off crashkernel=160M", memory_mib=384, files=kexec_files)
    # boot_linux() would fail on the panic message in the console log.
    with booted_guest(host, config) as guest:
        load_next_kernel(guest, "--load-panic")
        wait_for_fast_path(guest)
        restart_guest(guest, "echo c > /proc/sysrq-trigger")
        assert "OSRELEASE=6.12." in guest.run("head -c 8192 /proc/vmcore | strings").stdout
        assert_recovers(guest)


def test_guest_is_protected_after_suspend_and_resume(host):
    with boot_linux(host) as guest:
        wait_for_fast_path(guest)
        suspend_process = guest.start(
            "echo deep > /sys/power/mem_sleep && echo mem > /sys/power/state"
        )
        wait_for_guest(lambda: guest.qmp.execute("query-status")["status"] == "suspended", "S3")
        guest.qmp.execute("system_wakeup")
        suspend_process.wait()
        assert_recovers(guest)


HIBERNATION_CONFIG = GuestConfig(
    qemu_arguments=SWAP_DISK_OPTIONS, modules=["virtio_pci", "virtio_blk"]
)


@contextmanager
def resume_from_hibernation(host, expected_boot_id):
    host.run("cp hibernated.img swap.img")
    with booted_guest(host, HIBERNATION_CONFIG) as guest:
        # The agent in the hibernation image resumes, and reports the exit of the hibernation
        # command on the same channel.
        guest.run("cat /sys/block/vda/dev > /sys/power/resume; false")
        assert get_boot_id(guest) == expected_boot_id
        # Hibernation may have moved the previous secret to swap.
        write_secret(guest)
        yield guest


def test_hibernation_resumes_with_and_without_epti(host):
    host.run("truncate -s 128M swap.img")
    with boot_linux(host, HIBERNATION_CONFIG) as guest:
        guest.run("mkswap /dev/vda && swapon /dev/vda")
        boot_id = get_boot_id(guest)
        wait_for_fast_path(guest)
        guest.start("echo shutdown > /sys/power/disk && echo disk > /sys/power/state")
        guest.qemu.wait()
    host.run("mv swap.img hibernated.img")

    with use_kvm_without_epti(host), resume_from_hibernation(host, boot_id) as exposed_guest:
        assert_guest_works(exposed_guest)
        assert is_secret_readable(exposed_guest)

    with resume_from_hibernation(host, boot_id) as protected_guest:
        assert_recovers(protected_guest)
    host.run("rm swap.img hibernated.img")


def test_guest_is_protected_after_uefi_boot_and_runtime_service_calls(host):
    firmware_name = host.put_once(extras.extract_packages("ovmf") / "usr/share/ovmf/OVMF.fd")
    config = GuestConfig(
        memory_mib=256, qemu_arguments=["-bios", firmware_name], modules=["efivarfs"]
    )
    with start_guest(host, config) as guest:
        # The firmware writes to both serial lines.
        guest.expect_new_agent()
        guest.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
        write_secret(guest)
        assert_recovers(guest)

        # Each read calls the firmware, which runs on separate page tables.
        guest.run("mount -t efivarfs efivars /mnt")
        assert int(guest.run("set -o pipefail; cat /mnt/* | wc -c").stdout) > 0
        assert_recovers(guest)
