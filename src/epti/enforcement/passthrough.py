"""Check assigned devices against the policy, and compute the DMA finding."""

import zlib

from ..core.domain_xml import Device, DeviceKind, DomainConfig
from ..core.model import Finding, PassthroughMode, QemuStatus, State, ToolReason
from ..policy.resolve import Policy
from ..system.local_host import LocalHost

BUS_DIRECTORIES = {DeviceKind.PCI: "/sys/bus/pci/devices", DeviceKind.MDEV: "/sys/bus/mdev/devices"}

# Drivers that perform no DMA. VFIO also allows them in an assigned IOMMU group.
NON_DMA_DRIVERS = ("pci-stub", "pcieport")

FAULT_MESSAGES = {
    ToolReason.NO_HOST_IOMMU: "the device does not exist on the host, or is in no IOMMU group",
    ToolReason.NO_IOMMU_MODE: "VFIO would assign it in no-IOMMU mode",
    ToolReason.NO_INTERRUPT_REMAPPING: "the host does not remap interrupts",
    ToolReason.SHARED_IOMMU_GROUP: "its IOMMU group has a device that is bound to a host driver",
}


def get_qemu_settings(policy: Policy) -> tuple[PassthroughMode, tuple[str, ...]]:
    """Return QEMU's mode and device list for `policy`. QEMU's `viommu` also accepts a list."""
    if policy.devices == ():
        return PassthroughMode.DENY, ()
    if policy.needs_guest_iommu:
        return PassthroughMode.VIOMMU, policy.devices or ()
    return (
        (PassthroughMode.LISTED, policy.devices) if policy.devices else (PassthroughMode.ALLOW, ())
    )


def is_enforced(policy: Policy, qemu_status: QemuStatus) -> bool:
    mode, devices = get_qemu_settings(policy)
    checksum = zlib.crc32("".join(f"{device}," for device in devices).encode())
    return (qemu_status.passthrough, qemu_status.devices) == (mode, checksum)


def find_isolation_fault(
    device: Device, domain: DomainConfig, local_host: LocalHost
) -> ToolReason | None:
    """Return why the host cannot isolate `device`, or None.

    VFIO's container and iommufd use the same IOMMU groups.
    """
    if device.kind not in BUS_DIRECTORIES:
        return None
    group_path = f"{BUS_DIRECTORIES[device.kind]}/{device.id}/iommu_group"
    # The parent driver isolates a mediated device and delivers its interrupts. Its IOMMU group is
    # emulated, and has the same name as in no-IOMMU mode.
    if device.kind is DeviceKind.MDEV:
        return None if local_host.get_path(group_path).is_dir() else ToolReason.NO_HOST_IOMMU
    if local_host.read_text(f"{group_path}/name") == "vfio-noiommu":
        return ToolReason.NO_IOMMU_MODE
    if not local_host.get_path(group_path).is_dir():
        # In no-IOMMU mode, the group is created only when libvirt binds the device to VFIO.
        allows_noiommu = (
            local_host.read_text("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode") == "Y"
        )
        return ToolReason.NO_IOMMU_MODE if allows_noiommu else ToolReason.NO_HOST_IOMMU
    if not local_host.interrupt_remapping:
        return ToolReason.NO_INTERRUPT_REMAPPING
    assigned_ids = {other_device.id for other_device in domain.devices}
    for driver_link in local_host.get_path(group_path).glob("devices/*/driver"):
        driver_name = driver_link.resolve().name
        if not (
            driver_link.parent.name in assigned_ids
            or "vfio" in driver_name
            or driver_name in NON_DMA_DRIVERS
        ):
            return ToolReason.SHARED_IOMMU_GROUP
    return None


def _find_policy_violation(device: Device, policy: Policy) -> str | None:
    if policy.passthrough.value == PassthroughMode.DENY:
        return "no device may be assigned"
    if policy.devices is not None and device.id not in policy.devices:
        return f"the admitted devices are {', '.join(policy.devices) or 'none'}"
    if policy.needs_guest_iommu and not device.behind_guest_iommu:
        return "it is not behind a guest IOMMU"
    return None


def get_refusal_reasons(domain: DomainConfig, policy: Policy, local_host: LocalHost) -> list[str]:
    if policy.passthrough.value == PassthroughMode.ALLOW:
        return []
    reasons = []
    for device in domain.devices:
        reason = _find_policy_violation(device, policy)
        if not reason and (fault := find_isolation_fault(device, domain, local_host)):
            reason = FAULT_MESSAGES[fault]
        if reason:
            reasons.append(f"passthrough={policy.passthrough} refuses {device.id}: {reason}")
    return reasons


def compute_finding(domain: DomainConfig, policy: Policy | None, local_host: LocalHost) -> Finding:
    """Return the DMA finding of `domain`. `policy` is None if the domain's policy is invalid."""
    if not domain.devices:
        return Finding(State.NOT_NEEDED, ToolReason.NO_DEVICES)
    for device in domain.devices:
        if fault := find_isolation_fault(device, domain, local_host):
            return Finding(State.EXPOSED, fault)
    # A policy change does not detach devices, and stock QEMU does not check hotplugged devices.
    if policy and any(_find_policy_violation(device, policy) for device in domain.devices):
        return Finding(State.EXPOSED, ToolReason.DEVICE_NOT_ADMITTED)
    if all(device.behind_guest_iommu for device in domain.devices):
        return Finding(State.NOT_NEEDED, ToolReason.GUEST_IOMMU)
    return Finding(State.EXPOSED, ToolReason.NO_GUEST_IOMMU)
