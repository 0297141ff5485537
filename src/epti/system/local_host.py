"""The local host's kernel state and files.

LocalHost caches values, so create one instance for each operation.
"""

import ctypes
import mmap
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from fcntl import ioctl
from functools import cached_property, lru_cache
from pathlib import Path
from stat import S_ISREG

from ..core.model import ExemptionMode, HostBits, MdsMode, MeltdownMode
from ..policy import config

ROOT = Path("/")
RUN_DIRECTORY = "/run/epti"

KVM_CHECK_EXTENSION = 0xAE03
KVM_CAP_EPTI = 0x45505449
# The number of bytes that covers one CPU's entry. Reading all of /proc/cpuinfo is slow on a large
# host.
CPUINFO_READ_LIMIT = 8192
PR_SCHED_CORE = 62
PR_SCHED_CORE_GET = 0
SECURE_BOOT_VARIABLE = "SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
HOOK_PATH = "/etc/libvirt/hooks/qemu.d/epti"
QEMU_CONF_PATH = "/etc/libvirt/qemu.conf"
# The link target of a VM's file descriptor in /proc/PID/fd.
VM_FD_TARGET = "anon_inode:kvm-vm"

# A property of the accelerator that only EPTI's QEMU has.
QEMU_MARKER = b"epti-policy-dir\0"
# A property that only a QEMU with offload and exemptions has.
OFFLOAD_QEMU_MARKER = b"epti-offload\0"


@dataclass(eq=False)
class LocalHost:
    root: Path = field(default_factory=lambda: ROOT)
    # A file to read instead of the host's epti.toml.
    config_override: Path | None = None

    def get_path(self, host_path: str) -> Path:
        return self.root / host_path.lstrip("/")

    def read_text(self, host_path: str, max_length: int = -1) -> str | None:
        try:
            with self.get_path(host_path).open(errors="replace") as file:
                return file.read(max_length).strip()
        except OSError:
            return None

    def read_restricted_text(self, host_path: str) -> str | None:
        """Return the content of `host_path`, "" if it is missing, or None if it is unreadable."""
        try:
            return self.get_path(host_path).read_text(errors="replace")
        except FileNotFoundError:
            return ""
        except OSError:
            return None

    @property
    def config_path(self) -> Path:
        return self.get_path("/etc/epti/epti.toml")

    @cached_property
    def config(self) -> config.Config:
        if self.config_override:
            return config.load_config(self.config_override)
        return config.load_config(self.config_path, optional=True)

    @cached_property
    def module_parameter(self) -> MeltdownMode | None:
        """The value of kvm_intel.epti, or None unless EPTI's modules are loaded."""
        value = self.read_text("/sys/module/kvm_intel/parameters/epti")
        return MeltdownMode(value) if value else None

    @cached_property
    def mds_parameter(self) -> MdsMode | None:
        value = self.read_text("/sys/module/kvm_intel/parameters/epti_mds")
        return MdsMode(value) if value else None

    @cached_property
    def exemptions_parameter(self) -> ExemptionMode | None:
        """The value of kvm_intel.epti_exemptions, or None if the modules lack that parameter."""
        value = self.read_text("/sys/module/kvm_intel/parameters/epti_exemptions")
        return ExemptionMode(value) if value else None

    @cached_property
    def kvm_bits(self) -> HostBits | None:
        """The capabilities of the loaded modules, or None if /dev/kvm cannot be queried."""
        if self.module_parameter is None:
            return HostBits(0)
        try:
            with self.get_path("/dev/kvm").open("rb", buffering=0) as kvm_device:
                return HostBits(ioctl(kvm_device, KVM_CHECK_EXTENSION, KVM_CAP_EPTI))
        except OSError:
            return None

    @cached_property
    def hook_installed(self) -> bool | None:
        """Whether EPTI's libvirt hook is installed and executable, or None if access is denied."""
        try:
            return bool(self.get_path(HOOK_PATH).stat().st_mode & 0o111)
        except PermissionError:
            return None
        except OSError:
            return False

    def _is_affected_by(self, vulnerability: str) -> bool | None:
        status = self.read_text(f"/sys/devices/system/cpu/vulnerabilities/{vulnerability}")
        return None if status is None else status != "Not affected"

    @cached_property
    def has_meltdown(self) -> bool | None:
        return self._is_affected_by("meltdown")

    @cached_property
    def has_mds(self) -> bool | None:
        return self._is_affected_by("mds")

    @cached_property
    def cpu_flags(self) -> frozenset[str]:
        """The first CPU's flags and VMX flags."""
        first_cpu_entry = (self.read_text("/proc/cpuinfo", CPUINFO_READ_LIMIT) or "").partition(
            "\n\n"
        )[0]
        flag_lines = re.findall(r"^(?:vmx )?flags\s*:(.*)", first_cpu_entry, re.MULTILINE)
        return frozenset(" ".join(flag_lines).split())

    @cached_property
    def smt_active(self) -> bool:
        return self.read_text("/sys/devices/system/cpu/smt/active") != "0"

    @cached_property
    def core_scheduling(self) -> bool:
        """Whether the kernel supports core scheduling and the CPU has sibling threads."""
        return _kernel_has_core_scheduling()

    @cached_property
    def libvirt_core_scheduling(self) -> bool | None:
        """Whether libvirt gives each VM one cookie, or None if qemu.conf is unreadable."""
        if (qemu_conf_text := self.read_restricted_text(QEMU_CONF_PATH)) is None:
            return None
        sched_core_match = re.search(
            r"""^\s*sched_core\s*=\s*["'](vcpus|emulator|full)["']""", qemu_conf_text, re.M
        )
        return sched_core_match is not None and self.core_scheduling

    @cached_property
    def interrupt_remapping(self) -> bool:
        """Whether an interrupt controller has the prefix IR-, which indicates remapping."""
        return re.search(r"\sIR-", self.read_text("/proc/interrupts") or "") is not None

    @cached_property
    def secure_boot(self) -> bool | None:
        if not self.get_path("/sys/firmware/efi").exists():
            return False
        efi_variable = self.read_text(f"/sys/firmware/efi/efivars/{SECURE_BOOT_VARIABLE}")
        return None if efi_variable is None else efi_variable.endswith("\x01")

    @cached_property
    def signatures_enforced(self) -> bool | None:
        """Whether the kernel loads only modules that are signed by a key which it trusts."""
        if self.read_text("/sys/module/module/parameters/sig_enforce") == "Y":
            return True
        lockdown = self.read_text("/sys/kernel/security/lockdown") or "[none]"
        return "[none]" not in lockdown or self.secure_boot

    def find_pids_with_open_files(self, *file_paths: str) -> set[int]:
        """Return the PIDs that have one of `file_paths` open. Skip processes that exit."""
        pids = set()
        for process_directory in self.get_path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                for descriptor_path in (process_directory / "fd").iterdir():
                    with suppress(OSError):
                        if os.readlink(descriptor_path) in file_paths:
                            pids.add(int(process_directory.name))
        return pids

    def is_epti_qemu(self, emulator: str, marker: bytes = QEMU_MARKER) -> bool:
        """Return whether `emulator` contains `marker`. The untrusted file is not executed."""
        program_path = self.get_path(emulator)
        try:
            file_status = program_path.stat()
            return S_ISREG(file_status.st_mode) and _contains_marker(
                program_path, marker, get_file_version(file_status)
            )
        except (OSError, ValueError):
            return False


def get_file_version(file_status: os.stat_result) -> object:
    return file_status.st_dev, file_status.st_ino, file_status.st_size, file_status.st_ctime_ns


@lru_cache(maxsize=16)
def _contains_marker(program_path: Path, marker: bytes, _cache_key: object) -> bool:
    with (
        program_path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped_file,
    ):
        return mapped_file[:4] == b"\x7fELF" and mapped_file.find(marker) >= 0


def _kernel_has_core_scheduling() -> bool:
    cookie = ctypes.c_uint64()
    arguments = map(ctypes.c_ulong, (PR_SCHED_CORE_GET, os.getpid(), 0))
    return bool(ctypes.CDLL(None).prctl(PR_SCHED_CORE, *arguments, ctypes.byref(cookie)) == 0)
