"""The installed and loaded versions of the KVM modules, and the version of a guest's QEMU."""

import lzma
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from weakref import WeakKeyDictionary

from ..core.domain_xml import DomainConfig
from ..core.serialization import json_keys
from .kvm_modules import (
    Kernel,
    ModuleVariant,
    get_loaded_modules,
    get_running_kernel,
    read_build_id,
    read_module_file,
)
from .local_host import LocalHost, get_file_version

# The modules of this release do not declare their version.
UNDECLARED_VERSION = "0.1.0"
# An entry of the section .modinfo, whose entries are NUL-terminated.
MODULE_VERSION_PATTERN = re.compile(rb"\0version=([!-~]+)\0")

# The line that libvirt's qemuLogOperation writes before each start of QEMU.
STARTUP_LINE_PATTERN = re.compile(
    rb"^[-+:. \d]+: starting up libvirt .{0,500}?, qemu version: (\d+\.\d+\.\d+)(.{0,200}?),"
    rb" kernel: ",
    re.MULTILINE,
)
# The size at which virtlogd rotates a log, by default.
MAX_LOG_BYTES = 2 << 20


@json_keys("flavour", "loaded", "installed", "outdated", flavour="variant", outdated="is_outdated")
@dataclass(frozen=True)
class ModuleVersions:
    # The variant of the loaded modules, or None if kvm_intel is not loaded.
    variant: ModuleVariant | None
    # EPTI's versions. Each is None if EPTI's modules are not loaded, or not installed.
    loaded: str | None = None
    installed: str | None = None
    # Whether the loaded modules are another build than the installed ones. None unless both exist
    # for the running kernel.
    is_outdated: bool | None = None

    def format_loaded(self) -> str:
        if self.variant is not ModuleVariant.EPTI:
            return self.variant or "none"
        return f"{self.variant} {self.loaded}{' (outdated)' if self.is_outdated else ''}"


@json_keys("flavour", "version", "package", "outdated", flavour="variant", outdated="is_outdated")
@dataclass(frozen=True)
class QemuVersion:
    """The QEMU process of a running domain. An unknown field is None."""

    variant: ModuleVariant | None = None
    version: str | None = None
    # The value of QEMU's --with-pkgversion, such as "Debian 1:10.0.2+ds-2+epti".
    package: str | None = None
    # Whether the binary was replaced after the process started.
    is_outdated: bool | None = None

    def __str__(self) -> str:
        words = (self.variant, self.version, "(outdated)" if self.is_outdated else None)
        return " ".join(filter(None, words)) or "unknown"


_module_versions: WeakKeyDictionary[LocalHost, ModuleVersions] = WeakKeyDictionary()


def get_module_versions(local_host: LocalHost) -> ModuleVersions:
    """Return the versions for the running kernel. They are read once for each `local_host`."""
    if local_host not in _module_versions:
        _module_versions[local_host] = read_module_versions(get_running_kernel(local_host))
    return _module_versions[local_host]


def read_module_versions(kernel: Kernel) -> ModuleVersions:
    """Return the loaded version, and the version that is installed for `kernel`."""
    loaded_modules = get_loaded_modules(kernel.local_host)
    is_epti_loaded = loaded_modules.variant is ModuleVariant.EPTI
    loaded_version = (loaded_modules.version or UNDECLARED_VERSION) if is_epti_loaded else None
    epti_files = kernel.epti_files
    try:
        (_, is_kvm_loaded), (installed_version, is_kvm_intel_loaded) = (
            _inspect_module(
                epti_files[module_name],
                read_build_id(kernel.local_host, module_name),
                get_file_version(epti_files[module_name].stat()),
            )
            for module_name in ("kvm", "kvm_intel")
        )
    except (KeyError, OSError, EOFError, lzma.LZMAError):
        # `epti check --next-boot` reports a missing or corrupt file.
        return ModuleVersions(loaded_modules.variant, loaded_version)
    is_comparable = is_epti_loaded and kernel == get_running_kernel(kernel.local_host)
    is_outdated = not (is_kvm_loaded and is_kvm_intel_loaded) if is_comparable else None
    return ModuleVersions(loaded_modules.variant, loaded_version, installed_version, is_outdated)


@lru_cache(maxsize=16)
def _inspect_module(path: Path, build_id: bytes | None, _cache_key: object) -> tuple[str, bool]:
    """Return the version of the module at `path`, and whether it has the build ID `build_id`."""
    content = read_module_file(path)
    version_match = MODULE_VERSION_PATTERN.search(content)
    return (
        version_match[1].decode() if version_match else UNDECLARED_VERSION,
        build_id is not None and build_id in content,
    )


def read_qemu_version(domain: DomainConfig, local_host: LocalHost) -> QemuVersion | None:
    """Return the version of the QEMU process of `domain`, or None if it has no process.

    The version is from libvirt's log, which only root can read, because QMP's query-version would
    taint the domain. `variant` is None: only the domain's statistics show it.
    """
    if domain.domain_id is None:
        return None
    try:
        start_time = local_host.get_path(f"/run/libvirt/qemu/{domain.name}.pid").stat().st_mtime
    except OSError:
        return None
    try:
        # dpkg sets a file's mtime to the time of its build, but cannot set its ctime.
        is_outdated = local_host.get_path(domain.emulator).stat().st_ctime > start_time
    except OSError:
        is_outdated = None
    log_path = local_host.get_path(f"/var/log/libvirt/qemu/{domain.name}.log")
    return QemuVersion(None, *_read_logged_version(log_path, start_time), is_outdated)


@lru_cache(maxsize=4096)
def _read_logged_version(log_path: Path, _cache_key: object) -> tuple[str | None, str | None]:
    """Return QEMU's version and package at the latest start in `log_path`."""
    try:
        with log_path.open("rb") as log_file:
            log_file.seek(max(os.fstat(log_file.fileno()).st_size - MAX_LOG_BYTES, 0))
            *_, (version, package) = (b"", b""), *STARTUP_LINE_PATTERN.findall(log_file.read())
    except OSError:
        return None, None
    return version.decode() or None, package.decode(errors="replace").strip(" ()") or None
