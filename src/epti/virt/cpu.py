"""A host's processor, from libvirt's capabilities."""

from dataclasses import dataclass
from typing import Self

import libvirt
from lxml import etree

from ..core.model import Reason, State, Status, ToolReason
from . import client


@dataclass(frozen=True)
class Cpu:
    """The vendor, model, microcode version and features of a host's CPU."""

    vendor: str | None
    model: str | None
    microcode: str | None
    features: tuple[str, ...]

    @classmethod
    def from_connection(cls, connection: client.Connection) -> Self:
        cpu_element = client.parse_xml(connection.getCapabilities()).findall("host/cpu")[0]
        # The capabilities omit the features that the named model implies.
        try:
            cpu_xml = etree.tostring(cpu_element, encoding="unicode")
            flags = libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
            implied_features = client.parse_xml(connection.baselineCPU([cpu_xml], flags)).findall(
                "feature"
            )
        except libvirt.libvirtError:
            implied_features = []
        features = {
            feature.get("name", "")
            for feature in (*cpu_element.findall("feature"), *implied_features)
            if feature.get("policy") != "disable"
        }
        microcode = next(
            (element.get("version") for element in cpu_element.findall("microcode")), None
        )
        return cls(
            cpu_element.findtext("vendor"),
            cpu_element.findtext("model"),
            microcode,
            tuple(sorted(features)),
        )

    def _is_affected(self, not_affected_feature: str) -> bool:
        return self.vendor not in ("AMD", "Hygon") and not_affected_feature not in self.features

    @property
    def has_meltdown(self) -> bool:
        return self._is_affected("rdctl-no")

    @property
    def has_mds(self) -> bool:
        return self._is_affected("mds-no")

    @property
    def vmfunc(self) -> bool | None:
        """Whether the CPU supports EPTP switching.

        None if libvirt lists no VMX features, as with kvm_intel.nested=0.
        """
        if not any(feature_name.startswith("vmx-") for feature_name in self.features):
            return None
        return "vmx-eptp-switching" in self.features

    def refine_status(self, status: Status) -> Status:
        """Return `status`, with no-modules replaced by not-needed if the CPU is not affected."""
        if status.reason is ToolReason.NO_MODULES and not self.has_meltdown:
            return Status(State.NOT_NEEDED, Reason.CPU_NOT_AFFECTED, qemu=status.qemu)
        return status
