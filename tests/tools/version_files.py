"""The files of a fake host from which the versions of the modules and of QEMU are read."""

import lzma

RELEASE = "6.12.1"
STARTUP_LINE = (
    "2026-03-01 10:00:00.123+0000: starting up libvirt version: 11.3.0, package: 11.3.0-3 (Debian),"
    " qemu version: {0}Debian 1:{0}+ds-2+epti, kernel: 6.12.1, hostname: compute-1\n"
)


def install_modules(fake_host, version, build_id="installed-build"):
    """Install EPTI's modules for the running kernel. `version` is None for those of 0.1.0."""
    fake_host.write_file("/proc/sys/kernel/osrelease", RELEASE)
    version_entry = f"\0version={version}\0" if version else ""
    content = f"\x7fELF<{build_id}>\0srcversion=ABC\0{version_entry}"
    for file_name in ("kvm", "kvm-intel"):
        path = fake_host.get_path(f"/usr/lib/modules/{RELEASE}/updates/dkms/{file_name}.epti.ko.xz")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.compress(content.encode(), preset=0))


def load_modules(fake_host, version, build_id="installed-build"):
    fake_host.write_file("/sys/module/kvm_intel/version", version)
    for module_name in ("kvm", "kvm_intel"):
        fake_host.write_file(f"/sys/module/{module_name}/notes/.note.gnu.build-id", f"<{build_id}>")


def write_qemu_files(fake_host, domain_name, versions=("10.0.2",)):
    """Write the PID file of `domain_name`, and a log with one start for each of `versions`."""
    log_text = "LC_ALL=C qemu-system-x86_64\n".join(map(STARTUP_LINE.format, versions))
    fake_host.write_file(f"/var/log/libvirt/qemu/{domain_name}.log", log_text)
    fake_host.write_file(f"/run/libvirt/qemu/{domain_name}.pid", "42")
