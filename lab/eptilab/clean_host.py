"""A Debian 13 host without EPTI, with systemd, libvirtd and AppArmor, for tests of the packages.

Tests run commands in its root natively, because a DKMS build is too slow in the emulator, and then
boot the root.
"""

import subprocess
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .agent import Result
from .builders import debian, images
from .errors import LabError
from .host import EmulatedHost, HostConfig, emulated_host
from .libvirt_host import TIMEOUT_SECONDS, Libvirt
from .paths import CACHE_DIR
from .process import get_last_lines, run_command

HOST_PACKAGES = """
    apparmor dbus e2fsprogs iproute2 kmod libvirt-clients libvirt-daemon libvirt-daemon-driver-qemu
    libvirt-daemon-log linux-image-amd64 polkitd procps qemu-system-x86 socat systemd-sysv udev
""".split()  # noqa: SIM905

# Only these modules are installed, because depmod on all modules would take many minutes in the
# emulator.
INCLUDED_MODULES = """
    arch/x86/kvm/* virt/* drivers/acpi/video.* drivers/crypto/ccp/ccp.* drivers/gpu/drm/display/*
    drivers/gpu/drm/drm* drivers/gpu/drm/i915/* drivers/gpu/drm/ttm/* drivers/i2c/algos/*
    drivers/media/cec/core/* drivers/media/rc/rc-core.* drivers/platform/x86/wmi.*
    drivers/vfio/mdev/* drivers/vfio/vfio.*
""".split()  # noqa: SIM905

BOOTSTRAP_OPTIONS = [
    "--variant=apt",
    f"--include={','.join(HOST_PACKAGES)}",
    "--aptopt=APT::Get::Assume-Yes true",
    "--aptopt=APT::Install-Recommends false",
    "--aptopt=APT::Sandbox::User root",
    "--dpkgopt=force-unsafe-io",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    # libvirt would also probe qemu-system-i386, which doubles its startup time.
    "--dpkgopt=path-exclude=/usr/bin/qemu-system-i386",
    "--dpkgopt=path-exclude=/usr/lib/modules/*/kernel/*",
    *(f"--dpkgopt=path-include=/usr/lib/modules/*/kernel/{name}" for name in INCLUDED_MODULES),
]

DISK_SIZE_BYTES = 4 << 30
NATIVE_TIMEOUT_SECONDS = 3600


def build_base_root() -> Path:
    """Return the unmodified root. It is rebuilt if Debian's kernel or QEMU has a new version."""
    package_versions = map(debian.query_archive_version, ("linux-image-amd64", "qemu-system-x86"))
    cache_inputs = [*package_versions, *BOOTSTRAP_OPTIONS]
    return debian.ensure_root(
        "clean-host", cache_inputs, "installing a clean host", BOOTSTRAP_OPTIONS
    )


@dataclass
class Root:
    """A root file system in which commands run in a user namespace, unable to load modules."""

    directory: Path
    # Maps each mount point in the root to the local directory that is bind-mounted there. By
    # default /sys is empty.
    mounts: Mapping[str, Path] = field(default_factory=dict)

    def get_path(self, path_in_root: str) -> Path:
        """Return the local path of `path_in_root`."""
        return self.directory / path_in_root.lstrip("/")

    @property
    def kernel_release(self) -> str:
        return debian.get_kernel_release(self.directory)

    def run(self, script: str, check: bool = True) -> Result:
        """Run `script` as root. If `check` is true, a nonzero exit status raises LabError."""
        environment = {
            "PATH": "/usr/sbin:/usr/bin",
            "HOME": "/root",
            "LC_ALL": "C.UTF-8",
            "DEBIAN_FRONTEND": "noninteractive",
            "INITRD": "No",
        }
        command: list[str | Path] = ["bwrap", "--die-with-parent", "--unshare-pid", "--clearenv"]
        command += ["--unshare-user", "--uid", "0", "--gid", "0", "--bind", self.directory, "/"]
        command += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/root"]
        for mount_point, local_directory in self.mounts.items():
            command += ["--bind", local_directory, mount_point]
        for name, value in environment.items():
            command += ["--setenv", name, value]
        result = subprocess.run(
            [*command, "sh", "-ec", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=NATIVE_TIMEOUT_SECONDS,
            check=False,
        )
        if check and result.returncode:
            output = get_last_lines(result.stdout) + "\n" + get_last_lines(result.stderr)
            raise LabError(f"`{script}` exited with status {result.returncode}:\n{output}")
        return Result(result.returncode, result.stdout, result.stderr)


def copy_root(source_root: Path, target_directory: Path) -> Root:
    """Copy `source_root` to `target_directory`. Both paths must be in the cache's file system.

    /usr is hard-linked, which is safe because dpkg replaces files and never modifies them.
    """
    entries_to_copy = [entry for entry in source_root.iterdir() if entry.name != "usr"]
    run_command(["cp", "--archive", *entries_to_copy, target_directory])
    run_command(["cp", "--archive", "--link", source_root / "usr", target_directory])
    return Root(target_directory)


@contextmanager
def create_temporary_root(source_root: Path) -> Iterator[Root]:
    """Yield a copy of `source_root` that is deleted on exit."""
    with tempfile.TemporaryDirectory(
        prefix="temporary-root-", dir=CACHE_DIR
    ) as temporary_directory:
        yield copy_root(source_root, Path(temporary_directory))


@contextmanager
def create_disk(source_root: Path) -> Iterator[Path]:
    """Yield a temporary disk image with a copy of `source_root`, for `boot_disk`."""
    with create_temporary_root(source_root) as tool_root:
        if tool_root.kernel_release != debian.get_kernel_release():
            raise LabError(
                f"the root {source_root} has kernel {tool_root.kernel_release}, but the lab boots"
                f" {debian.get_kernel_release()}; delete {CACHE_DIR}"
            )
        disk_image = tool_root.get_path("/root/disk.img")
        disk_image.touch()
        images.pad_to_cylinder(disk_image, DISK_SIZE_BYTES)
        tool_root.mounts = {"/mnt": source_root}
        tool_root.run(f"mke2fs -q -t ext4 -E lazy_itable_init=0 -d /mnt {disk_image.name}")
        yield disk_image


class SystemLibvirt(Libvirt):
    """The libvirtd that systemd runs, as Debian configures it."""

    def __init__(self, host: EmulatedHost, name: str) -> None:
        self.host = host
        self.name = name
        self.uri = f"qemu+tcp://{name}/system"

    def listen_on_tcp(self) -> None:
        """Accept TCP connections without authentication. Only the lab's other host can connect.

        host_uuid is set because all emulated hosts have the same SMBIOS UUID.
        """
        libvirtd_settings = (
            f'auth_tcp = "none"\nhost_uuid = "{uuid.uuid4()}"\nkeepalive_interval = -1\n'
        )
        self.write_file("/etc/libvirt/libvirtd.conf", libvirtd_settings)
        self.host.run(
            "systemctl stop libvirtd && systemctl start libvirtd-tcp.socket libvirtd",
            TIMEOUT_SECONDS,
        )

    def save_logs(self) -> None:
        """Copy the journal and QEMU's logs to journal.log in the run directory."""
        self.host.run("journalctl -b > logs; tail -n 200 /var/log/libvirt/qemu/* >> logs || :")
        (self.host.directory / "journal.log").write_bytes(self.host.read("logs"))


@contextmanager
def boot_disk(disk_image: Path, hostname: str) -> Iterator[SystemLibvirt]:
    """Boot `disk_image` as the host `hostname`.

    On exit, the host shuts down cleanly, so that `disk_image` can boot again.
    """
    kernel_arguments = (
        f"systemd.hostname={hostname} kvm_intel.enable_apicv=0"
        " systemd.default_timeout_start_sec=900"
    )
    with emulated_host(HostConfig(kvm="none", append=kernel_arguments, disk=disk_image)) as host:
        libvirt = SystemLibvirt(host, hostname)
        try:
            host.run("systemctl is-system-running --wait", TIMEOUT_SECONDS, check=False)
            yield libvirt
        finally:
            with suppress(LabError):
                libvirt.save_logs()
        host.start("systemctl reboot")
        host.wait_for(lambda: host.disconnect_reason is not None, "the shutdown", TIMEOUT_SECONDS)
