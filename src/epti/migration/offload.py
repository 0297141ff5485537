"""Check that a destination provides the mitigations that a guest leaves to its host."""

from copy import deepcopy

from lxml import etree

from ..core.model import HostBits, OffloadBits, OffloadMode, Status
from ..host.readiness import Readiness
from ..virt import client

NO_HAZARDS = OffloadBits(0)
# libvirt's names of the CPU features that EPTI's QEMU accepts for each offloaded hazard. The first
# is the one that reports immunity.
FEATURES_BY_HAZARD = {OffloadBits.MELTDOWN: ("rdctl-no",), OffloadBits.MDS: ("mds-no", "fb-clear")}
NO_OFFLOAD_QEMU = "its QEMU is not EPTI's, or is a version without offload"


def _get_required_features(xml: client.Element | None) -> set[str | None]:
    features = () if xml is None else xml.iterfind("cpu/feature[@policy='require']")
    return {feature.get("name") for feature in features}


def _get_stream_hazards(status: Status) -> OffloadBits:
    return (status.qemu.stream_offload if status.qemu else None) or NO_HAZARDS


def get_needed_hazards(
    status: Status, xml: client.Element | None, destination: Readiness
) -> OffloadBits:
    """Return the hazards of the destination's CPU to which the guest's CPU reports immunity.

    `xml` does not list a feature that its CPU model implies. libvirt's comparison of the CPU covers
    that case.
    """
    hazards = (status.offload or NO_HAZARDS) | _get_stream_hazards(status)
    required_features = _get_required_features(xml)
    for hazard, features in FEATURES_BY_HAZARD.items():
        if features[0] in required_features:
            hazards |= hazard
    if not destination.affected:
        hazards &= ~OffloadBits.MELTDOWN
    host_bits = destination.host
    if not (destination.cpu.has_mds if host_bits is None else HostBits.MDS_AFFECTED in host_bits):
        hazards &= ~OffloadBits.MDS
    return hazards


def get_provided_hazards(destination: Readiness) -> OffloadBits:
    """Return the hazards that the probe domain offloaded, under the guest's policy."""
    if destination.probe is None or destination.refusal:
        return NO_HAZARDS
    return destination.probe.offload or NO_HAZARDS


def find_offload_refusal(
    status: Status, xml: client.Element | None, destination: Readiness
) -> str | None:
    """Return why `destination` would refuse the guest because of its offload, or None."""
    probe = destination.probe
    if probe is None or destination.refusal:
        return None
    qemu_mode = probe.qemu.offload if probe.qemu else None
    needed_hazards = get_needed_hazards(status, xml, destination)
    if needed_hazards and "vmx" in _get_required_features(xml):
        return "the guest has VMX, and EPTI does not protect nested guests"
    if needed_hazards in get_provided_hazards(destination):
        return NO_OFFLOAD_QEMU if qemu_mode is None and _get_stream_hazards(status) else None

    host_bits = probe.host or HostBits(0)
    conditions_by_cause = {
        "its KVM has no EPTI, or a version without offload": HostBits.OFFLOAD in host_bits,
        NO_OFFLOAD_QEMU: qemu_mode is not None,
        "the domain's policy there is offload=off": qemu_mode is not OffloadMode.OFF,
        "its CPU has no microcode to clear its buffers": HostBits.MD_CLEAR in host_bits,
    }
    return next(
        (cause for cause, is_met in conditions_by_cause.items() if not is_met),
        "the domain's policy there disables clearing, or sibling threads are not isolated",
    )


def remove_provided_features(cpu: client.Element, hazards: OffloadBits) -> client.Element:
    """Return a copy of `cpu` that disables the features which offload of `hazards` provides."""
    cpu = deepcopy(cpu)
    for name in (name for hazard in hazards for name in FEATURES_BY_HAZARD[hazard]):
        for feature in cpu.findall(f"feature[@name='{name}']"):
            cpu.remove(feature)
        etree.SubElement(cpu, "feature", policy="disable", name=name)
    return cpu
