"""Debian's and EPTI's KVM modules on disk, and the selection between them.

DKMS installs EPTI's modules under separate names, such as updates/dkms/kvm.epti.ko.xz. The file
/usr/lib/depmod.d/epti.conf selects Debian's modules, unless SELECTION_FILE masks it.
"""

import lzma
import os
import subprocess
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..core.errors import EptiError
from ..core.serialization import json_keys
from .local_host import LocalHost

# The KVM modules, in load order.
MODULE_NAMES = ("kvm", "kvm_intel", "kvm_amd", "kvmgt")
MODULES_DIRECTORY = "/usr/lib/modules"
SELECTION_FILE = "/etc/depmod.d/epti.conf"
SELECTION_TEXT = """\
# `epti host activate` created this file, and `epti host rollback` removes it.
# It masks /usr/lib/depmod.d/epti.conf, so that modprobe loads EPTI's KVM instead of Debian's.
"""


class ModuleVariant(StrEnum):
    STOCK = "stock"
    EPTI = "epti"


@json_keys("flavour", "version", flavour="variant")
@dataclass(frozen=True)
class LoadedModules:
    # The variant of the loaded modules, or None if kvm_intel is not loaded.
    variant: ModuleVariant | None
    # EPTI's MODULE_VERSION. None for the modules of release 0.1.0, which do not declare one.
    version: str | None = None


def get_loaded_modules(local_host: LocalHost) -> LoadedModules:
    if local_host.module_parameter:
        return LoadedModules(
            ModuleVariant.EPTI, local_host.read_text("/sys/module/kvm_intel/version")
        )
    return LoadedModules(
        ModuleVariant.STOCK if local_host.get_path("/sys/module/kvm_intel").exists() else None
    )


def run_tool(local_host: LocalHost, program_name: str, *arguments: str | Path) -> str:
    """Run `program_name`, a program in /usr/sbin or an absolute path, and return its output."""
    program_path = local_host.get_path(os.path.join("/usr/sbin", program_name))
    try:
        process = subprocess.run(
            [program_path, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise EptiError(f"cannot run {program_path}: {error.strerror}") from error
    if process.returncode:
        raise EptiError(
            " ".join(process.stderr.split())
            or f"{program_name} exited with status {process.returncode}"
        )
    return process.stdout


def get_module_name(module_path: str | Path) -> str:
    return Path(module_path).name.partition(".")[0].replace("-", "_")


def read_module_file(module_path: Path) -> bytes:
    """Return the decompressed content of `module_path`."""
    content = module_path.read_bytes()
    return lzma.decompress(content) if module_path.suffix == ".xz" else content


def read_build_id(local_host: LocalHost, module_name: str) -> bytes | None:
    """Return the ELF note with the build ID of a loaded module, or None if it is not loaded."""
    note_path = local_host.get_path(f"/sys/module/{module_name}/notes/.note.gnu.build-id")
    return note_path.read_bytes() if note_path.exists() else None


@dataclass(frozen=True)
class Kernel:
    local_host: LocalHost
    release: str

    @property
    def directory(self) -> Path:
        return self.local_host.get_path(MODULES_DIRECTORY) / self.release

    def _find_files(self, pattern: str) -> dict[str, Path]:
        return {
            get_module_name(module_path): module_path
            for module_path in self.directory.glob(pattern)
        }

    @property
    def epti_files(self) -> dict[str, Path]:
        return self._find_files("updates/dkms/*.epti.ko*")

    @property
    def stock_files(self) -> dict[str, Path]:
        return self._find_files("kernel/**/kvm*.ko*")

    @property
    def indexed_files(self) -> dict[str, Path]:
        """The files that modprobe would load."""
        dependency_lines = (
            self.local_host.read_text(f"{MODULES_DIRECTORY}/{self.release}/modules.dep") or ""
        ).splitlines()
        module_paths = (line.partition(":")[0] for line in dependency_lines if "kvm" in line)
        return {
            get_module_name(module_path): self.directory / module_path
            for module_path in module_paths
            if get_module_name(module_path) in MODULE_NAMES
        }

    @property
    def variant(self) -> ModuleVariant:
        """The variant that this kernel would load at boot."""
        epti_paths = set(self.epti_files.values())
        return (
            ModuleVariant.EPTI
            if epti_paths & set(self.indexed_files.values())
            else ModuleVariant.STOCK
        )


def get_running_kernel(local_host: LocalHost) -> Kernel:
    return Kernel(
        local_host, local_host.read_text("/proc/sys/kernel/osrelease") or os.uname().release
    )


def get_selected_variant(local_host: LocalHost) -> ModuleVariant:
    return (
        ModuleVariant.EPTI if local_host.get_path(SELECTION_FILE).exists() else ModuleVariant.STOCK
    )


def select_variant(local_host: LocalHost, variant: ModuleVariant) -> None:
    """Make modprobe load `variant` in every installed or future kernel that has those modules."""
    selection_file = local_host.get_path(SELECTION_FILE)
    if variant is ModuleVariant.EPTI:
        selection_file.parent.mkdir(parents=True, exist_ok=True)
        selection_file.write_text(SELECTION_TEXT)
    else:
        selection_file.unlink(missing_ok=True)
    for kernel_directory in sorted(local_host.get_path(MODULES_DIRECTORY).glob("*")):
        kernel = Kernel(local_host, kernel_directory.name)
        if kernel.epti_files and kernel.variant is not variant:
            run_tool(local_host, "depmod", kernel.release)
            if kernel.variant is not variant:
                raise EptiError(
                    f"depmod does not select the {variant} modules for Linux {kernel.release};"
                    " check /etc/depmod.d for a conflicting rule for KVM"
                )
    # Flush the selection to disk, because a host is often reset directly after maintenance.
    run_tool(
        local_host,
        "/usr/bin/sync",
        "--file-system",
        local_host.get_path("/etc"),
        local_host.get_path(MODULES_DIRECTORY),
    )
