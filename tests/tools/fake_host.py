"""A fake host file system in a temporary directory, and builders for domain XML."""

import errno
import io
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from epti import hook
from epti.core.domain_xml import DomainConfig
from epti.system.local_host import LocalHost

UUID = "0b1f3c52-7a1e-4c0d-9d55-3f6a2b7c8e90"
QEMU_PATH = "/usr/bin/qemu-system-x86_64"
CPU_SYSFS = "/sys/devices/system/cpu"
MODE_PARAMETER = "/sys/module/kvm_intel/parameters/epti"

GUEST_IOMMU_XML = "<iommu model='intel'><driver caching_mode='on'/></iommu>"


def build_hostdev_xml(bus, function=0):
    address_xml = (
        f"<address domain='0x0000' bus='{bus:#04x}' slot='0x00' function='{function:#x}'/>"
    )
    return f"<hostdev mode='subsystem' type='pci'><source>{address_xml}</source></hostdev>"


def build_domain_xml(
    metadata="", devices="", name="web-1", uuid=UUID, domain_type="kvm", vcpu_count=1, extra_xml=""
):
    emulator_xml = f"<emulator>{QEMU_PATH}</emulator>"
    return (
        f"<domain type='{domain_type}'><name>{escape(name)}</name><uuid>{uuid}</uuid>"
        f"<metadata>{metadata}</metadata><memory>8192</memory><vcpu>{vcpu_count}</vcpu>"
        f"<os><type>hvm</type></os><devices>{emulator_xml}{devices}</devices>{extra_xml}</domain>"
    )


def build_domain_config(*arguments, **options):
    return DomainConfig.from_xml(build_domain_xml(*arguments, **options))


class FakeHost:
    """An affected host with EPTI's modules and QEMU, MD_CLEAR, an IOMMU and SMT disabled."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.monkeypatch = monkeypatch
        monkeypatch.setattr("epti.system.local_host.ROOT", root)
        (root / "run").mkdir(parents=True)
        self.write_file(MODE_PARAMETER, "auto\n")
        self.write_file(f"{CPU_SYSFS}/vulnerabilities/meltdown", "Mitigation: PTI\n")
        self.write_file(f"{CPU_SYSFS}/vulnerabilities/mds", "Mitigation: Clear CPU buffers\n")
        self.write_file(f"{CPU_SYSFS}/smt/active", "0\n")
        self.write_file("/proc/cpuinfo", "flags\t: vmx md_clear\nvmx flags\t: ept\n")
        self.write_file("/proc/interrupts", "  9:  0  IR-IO-APIC  9-fasteoi  acpi\n")
        self.write_file(QEMU_PATH, "\x7fELF epti-policy-dir\0")
        self.write_file("/dev/kvm", "")
        self.set_kvm_capabilities(0b11111)

    def get_path(self, host_path):
        return self.root / host_path.lstrip("/")

    def write_file(self, host_path, text):
        self.get_path(host_path).parent.mkdir(parents=True, exist_ok=True)
        self.get_path(host_path).write_text(text)

    def set_kvm_capabilities(self, capability_bits):
        self.monkeypatch.setattr("epti.system.local_host.ioctl", lambda *_: capability_bits)

    def write_config(self, text):
        self.write_file("/etc/epti/epti.toml", text)

    def use_stock_modules(self):
        self.get_path(MODE_PARAMETER).unlink()

    def add_mds_parameter(self):
        self.write_file(f"{MODE_PARAMETER}_mds", "auto\n")

    def enable_smt(self, core_scheduling=False):
        self.write_file(f"{CPU_SYSFS}/smt/active", "1\n")
        self.monkeypatch.setattr(
            "epti.system.local_host._kernel_has_core_scheduling", lambda: core_scheduling
        )

    def deny_read_access(self, *host_paths):
        """Make opening `host_paths` fail with EACCES. File modes would not restrict root."""
        denied_paths, open_path = set(map(self.get_path, host_paths)), Path.open

        def open_unprivileged(path, *arguments, **options):
            if path in denied_paths:
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return open_path(path, *arguments, **options)

        self.monkeypatch.setattr(Path, "open", open_unprivileged)

    def use_stock_qemu(self):
        self.write_file(QEMU_PATH, "\x7fELF kvm-shadow-mem\0")

    def add_device(self, name, iommu_group_id=None, driver=None, bus="pci"):
        device_directory = self.get_path(f"/sys/bus/{bus}/devices/{name}")
        device_directory.mkdir(parents=True)
        if driver:
            (device_directory / "driver").symlink_to(Path("../../drivers") / driver)
            self.get_path(f"/sys/bus/{bus}/drivers/{driver}").mkdir(parents=True, exist_ok=True)
        if iommu_group_id is not None:
            group_devices_directory = self.get_path(
                f"/sys/kernel/iommu_groups/{iommu_group_id}/devices"
            )
            group_devices_directory.mkdir(parents=True, exist_ok=True)
            (group_devices_directory / name).symlink_to(device_directory)
            (device_directory / "iommu_group").symlink_to(group_devices_directory.parent)

    def create_local_host(self):
        return LocalHost()

    def run_hook(self, operation, xml):
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(xml.encode())))
        return hook.main(["web-1", operation, "begin", "-"])

    def read_policy_file(self, uuid=UUID):
        path = self.get_path(f"/run/epti/{uuid}")
        return path.read_text() if path.exists() else None
