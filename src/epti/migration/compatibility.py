"""Check that a destination supports a guest's machine type and CPU."""

from dataclasses import dataclass, replace
from typing import Self

import libvirt
from lxml import etree

from ..core.model import OffloadBits
from ..host.readiness import HostIssue, Impact
from ..virt import client
from .offload import NO_HAZARDS, remove_provided_features
from .plan import MigrationBlocker

# The CPU modes that give the guest every feature of the host on which QEMU starts.
HOST_CPU_MODES = ("host-passthrough", "maximum")
CPU_DIFFERS = HostIssue(
    "cpu-differs",
    Impact.NOTE,
    "a guest that has the source's CPU loses features, and can crash if it uses one",
    "use a destination with the same CPU and microcode",
)


@dataclass(frozen=True)
class Platform:
    """The arguments with which libvirt selects a hypervisor."""

    emulator: str | None
    arch: str | None
    machine: str | None
    virt_type: str | None

    @classmethod
    def from_xml(cls, xml: client.Element) -> Self | None:
        if (os_type := xml.find("os/type[@machine]")) is None:
            return None
        emulator = xml.findtext("devices/emulator")
        return cls(emulator, os_type.get("arch"), os_type.get("machine"), xml.get("type"))

    def get_capabilities(self, connection: client.Connection) -> client.Element:
        return client.parse_xml(
            connection.getDomainCapabilities(self.emulator, self.arch, self.machine, self.virt_type)
        )

    def find_cpu_mismatch(self, connection: client.Connection, cpu: client.Element) -> str | None:
        """Return libvirt's reason why the hypervisor of `connection` cannot provide `cpu`."""
        try:
            connection.compareHypervisorCPU(
                self.emulator,
                self.arch,
                self.machine,
                self.virt_type,
                etree.tostring(cpu, encoding="unicode"),
                libvirt.VIR_CONNECT_COMPARE_CPU_FAIL_INCOMPATIBLE,
            )
        except libvirt.libvirtError as error:
            is_incompatible = error.get_error_code() == libvirt.VIR_ERR_CPU_INCOMPATIBLE
            # An older libvirt reports a model that it does not know as an internal error.
            if not (is_incompatible or "Unknown CPU model" in str(error)):
                raise
            return str(error)
        return None


def check_compatibility(
    xml: client.Element,
    source: client.Connection,
    destination: client.Connection,
    check_cpu: bool,
    provided_hazards: OffloadBits = NO_HAZARDS,
) -> MigrationBlocker | HostIssue | None:
    """Check the running guest in `xml`. Return a blocker, a note, or None if it is compatible.

    `destination` provides the CPU features for `provided_hazards`, although it does not list them.
    """
    if (platform := Platform.from_xml(xml)) is None:
        return None
    try:
        try:
            platform.get_capabilities(destination)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_INVALID_ARG:
                raise
            return MigrationBlocker(
                "machine-type",
                f"the destination does not support the machine type {platform.machine}: {error}",
            )
        return (
            _check_cpu(platform, xml, source, destination, provided_hazards) if check_cpu else None
        )
    except libvirt.libvirtError as error:
        return HostIssue(
            "compatibility-unchecked",
            Impact.NOTE,
            f"the machine type and CPU could not be checked: {error}",
            "compare the output of `virsh domcapabilities` on both hosts",
        )


def _check_cpu(
    platform: Platform,
    xml: client.Element,
    source: client.Connection,
    destination: client.Connection,
    provided_hazards: OffloadBits,
) -> MigrationBlocker | HostIssue | None:
    # In the XML of a running domain, libvirt has expanded host-model to a custom CPU.
    if (cpu := xml.find("cpu")) is None:
        return None
    if cpu.get("mode") not in HOST_CPU_MODES:
        cpu = remove_provided_features(cpu, provided_hazards)
        if cpu.find("model") is None or not (
            mismatch := platform.find_cpu_mismatch(destination, cpu)
        ):
            return None
        return MigrationBlocker(
            "cpu-incompatible", f"the destination cannot provide the guest's CPU: {mismatch}"
        )
    # The XML does not list the guest's features, so compare those of the source's CPU.
    host_cpu = etree.Element("cpu", mode="custom", match="exact")
    host_cpu.extend(platform.get_capabilities(source).findall("cpu/mode[@name='host-model']/*"))
    if host_cpu.find("model") is None or not (
        mismatch := platform.find_cpu_mismatch(destination, host_cpu)
    ):
        return None
    return replace(CPU_DIFFERS, problem=f"{CPU_DIFFERS.problem}: {mismatch}")
