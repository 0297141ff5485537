"""A complete Debian system with systemd, on a virtio disk, as a protected guest."""

import shutil
from dataclasses import replace

import pytest
from eptilab.builders import debian, extras
from eptilab.cache import ensure_cache_entry
from eptilab.process import run_command
from support.busy_guest import (
    BUSY_GUEST_CONFIG,
    TIMEOUT_SECONDS,
    assert_intact_and_protected,
    boot_busy_guest,
)
from support.programs import GUEST_PROGRAMS_DIRECTORY

pytestmark = pytest.mark.full

PACKAGES = "dbus,kmod,psmisc,systemd-sysv,udev"
DISK_SIZE = "256M"


def build_debian_disk():
    def install_debian(output_directory):
        root_directory = output_directory / "tree"
        root_directory.mkdir()
        options = [
            "--variant=essential",
            f"--include={PACKAGES}",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
        ]
        debian.bootstrap_root("installing a guest's Debian", debian.SUITE, options, root_directory)
        e2fsprogs_root = extras.extract_packages("e2fsprogs")
        command = [
            # The calling user owns the files, but their owner in the image must be root.
            *("unshare", "--map-root-user", "env"),
            f"LD_LIBRARY_PATH={e2fsprogs_root}/usr/lib/x86_64-linux-gnu",
            *(e2fsprogs_root / "usr/sbin/mke2fs", "-t", "ext4", "-d", root_directory),
            *(output_directory / "disk", DISK_SIZE),
        ]
        run_command(debian.wrap_command(*command))
        shutil.rmtree(root_directory)

    return (
        ensure_cache_entry("guest-disk", [debian.SUITE, PACKAGES, DISK_SIZE], install_debian)
        / "disk"
    )


def test_debian_with_systemd_runs_and_stays_protected(host):
    config = replace(
        BUSY_GUEST_CONFIG,
        append="pti=off rdinit=/job/boot-debian",
        memory_mib=256,
        files=[*BUSY_GUEST_CONFIG.files, GUEST_PROGRAMS_DIRECTORY / "boot-debian"],
        modules=["virtio_pci", "virtio_blk"],
        qemu_arguments=["-drive", f"file={host.put(build_debian_disk())},format=raw,if=virtio"],
    )
    with boot_busy_guest(host, config) as guest:
        system_state = guest.run(
            "systemctl is-system-running --wait", TIMEOUT_SECONDS, check=False
        ).stdout
        assert system_state == "running\n", guest.run("systemctl --failed").stdout
        guest.run("systemctl is-active systemd-journald systemd-udevd systemd-logind dbus")
        assert_intact_and_protected(guest)

        # These options apply namespaces, seccomp and BPF filters, as for a sandboxed service.
        sandbox_options = (
            "-p DynamicUser=yes -p SystemCallFilter=@system-service -p IPAddressDeny=any"
        )
        result = guest.run(
            f"systemd-run --quiet --pipe {sandbox_options} probe read {guest.secret_address}"
        )
        assert "translates 0" in result.stdout

        guest.run("cp -a /usr/sbin /var/tmp && sync && echo 3 > /proc/sys/vm/drop_caches")
        guest.run("diff -r --no-dereference /usr/sbin /var/tmp/sbin")
        assert_intact_and_protected(guest)

        guest.start("systemctl poweroff")
        guest.qemu.wait(TIMEOUT_SECONDS)
        assert "reboot: Power down" in guest.read_console()
