"""The explanation and remedy for each reason code.

Commands are in backticks, with the placeholders `DOMAIN` and `-c URI` for `fill_commands`.
"""

import re
import shlex

from .model import Reason, ToolReason

PLACEHOLDER_PATTERN = re.compile(r" DOMAIN\b| -c URI\b")
# A name that needs no quoting, and that virsh cannot parse as an option or a domain ID.
PLAIN_NAME_PATTERN = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)

KERNEL_REMEDY = "Run a guest kernel with KPTI, or migrate the guest to an unaffected CPU."
QEMU_REMEDY = "Install EPTI's QEMU, then restart or migrate the guest."

EXPLANATIONS: dict[Reason | ToolReason, str] = {
    Reason.NONE: "",
    Reason.POLICY_OFF: (
        "The mode is off. Set it to auto in the source that `epti policy show DOMAIN -c URI` names."
    ),
    Reason.CPU_NOT_AFFECTED: "The host's CPU is not affected.",
    Reason.GUEST_KPTI: (
        "The guest uses KPTI against Meltdown. If it is exposed to MDS, EPTI found no VERW in it"
        " and cannot add one: update its kernel."
    ),
    Reason.HOST_UNSUPPORTED: (
        "The CPU or KVM lacks a feature that EPTI requires. Run `epti check -c URI`."
    ),
    Reason.GUEST_32BIT: f"The guest's kernel is 32-bit. {KERNEL_REMEDY}",
    Reason.GUEST_LA57: "The guest uses five-level paging. Remove la57 from its CPU model.",
    Reason.KERNEL_IN_LOWER_HALF: f"The guest's kernel is mapped in the lower half. {KERNEL_REMEDY}",
    Reason.KERNEL_ON_USER_PAGES: f"The guest's kernel is mapped as user pages. {KERNEL_REMEDY}",
    Reason.RECURSIVE_TABLES: f"The guest's PML4 has a recursive entry. {KERNEL_REMEDY}",
    Reason.UNTRACKABLE_WRITE: (
        f"KVM could not emulate a write to a guest page table. {KERNEL_REMEDY}"
    ),
    Reason.NO_ADDRESS_SPACE: (
        "No guest-physical address range is free for EPTI's pages. Relocate guest memory or"
        " devices."
    ),
    Reason.TRAMPOLINES_OFF: "Trampolines are disabled. Set kvm_intel.epti_trampolines=Y.",
    Reason.LAYOUT_CHANGED: "The guest changed its entry code. EPTI will reinstall the trampolines.",
    Reason.UNFAMILIAR_KERNEL: (
        "The guest kernel's entry code is not recognized. `epti top DOMAIN -c URI` shows the VM"
        " exit rates."
    ),
    Reason.GUEST_SWITCHES_CR3: (
        "The guest also uses KPTI. Under meltdown=auto, EPTI would be inactive."
    ),
    Reason.GUEST_WITHOUT_NX: "The guest does not use NX. Upgrade EPTI's modules.",
    Reason.CALL_GATES: f"The guest uses call gates. {KERNEL_REMEDY}",
    Reason.WARMING_UP: (
        "The guest was just migrated or restored. EPTI will install the trampolines."
    ),
    Reason.NO_MICROCODE: "The host's microcode has no MD_CLEAR. Update the microcode.",
    Reason.GUEST_CLEARS: "The guest clears the CPU's buffers itself.",
    Reason.NESTED_HOST: (
        "The host is itself a VM, where each VMFUNC may cause a VM exit. Use a bare-metal host."
    ),
    Reason.OFFLOAD_VMX: (
        "The guest has both offload and VMX, so its own guests would run without any mitigation."
        " Remove vmx from its CPU model, or disable offload."
    ),
    Reason.OFFLOAD_UNCLEARED: (
        "The guest's CPU reports immunity to MDS, but EPTI cannot clear the CPU's buffers for this"
        " guest. Disable offload, so that the guest clears them itself."
    ),
    ToolReason.NO_MODULES: "The host runs stock KVM. Load EPTI's modules, or migrate the guest.",
    ToolReason.NOT_RUNNING: "The domain is not running.",
    ToolReason.UNREADABLE: (
        "The domain's monitor is busy, its statistics are unknown to this version, or a host file"
        " is unreadable. Retry, or run epti as root."
    ),
    ToolReason.STATS_UNSUPPORTED: (
        "VM statistics need libvirt 8.9 and QEMU 7.1 or later. Upgrade the host, then restart or"
        " migrate the guest."
    ),
    ToolReason.NOT_KVM: "The domain uses software emulation, and EPTI requires KVM.",
    ToolReason.NO_HOST_RECORD: (
        "The remote host has no valid host record. Start the epti service there, or run epti on"
        " that host."
    ),
    ToolReason.STOCK_QEMU: (
        "The guest's QEMU is not EPTI's, so kvm_intel.epti applies. Install EPTI's QEMU, then"
        " restart or migrate the guest."
    ),
    ToolReason.NOT_APPLIED: (
        "QEMU has not applied the policy: start or reload the epti service. A guest that migrated"
        " in under `require`, or started with other kvm_intel parameters, keeps its mode until"
        " `epti policy set DOMAIN --meltdown MODE --live -c URI`."
    ),
    ToolReason.SHARED_SIBLINGS: (
        "Sibling threads share CPU buffers. Disable SMT on the host, or use core scheduling, which"
        " requires CONFIG_SCHED_CORE, EPTI's QEMU, and an smt mode other than `share`."
    ),
    ToolReason.HOST_WIDE_ONLY: (
        "The guest's QEMU does not support this setting, so kvm_intel.epti_mds or"
        f" kvm_intel.epti_exemptions applies. {QEMU_REMEDY}"
    ),
    ToolReason.NEEDS_COLD_BOOT: (
        "A guest keeps its offload setting, and the modes that offload requires, until a cold boot."
        " Run `virsh -c URI shutdown DOMAIN`, then `virsh -c URI start DOMAIN`."
    ),
    ToolReason.OUTDATED_MODULES: (
        "The loaded modules do not support this setting. Upgrade EPTI, drain the host, and activate"
        " the new modules."
    ),
    ToolReason.AT_START_ONLY: (
        f"The guest's QEMU does not check hotplugged devices. {QEMU_REMEDY}"
    ),
    ToolReason.NO_DEVICES: "No device is assigned.",
    ToolReason.GUEST_IOMMU: (
        "Every device is behind a guest IOMMU, but the host cannot verify that the guest uses it."
        " If the guest disables it or boots with iommu=pt, a device can access all guest memory."
    ),
    ToolReason.NO_GUEST_IOMMU: (
        "A device can access all guest memory by DMA. Add an <iommu>, and enable it in the guest."
    ),
    ToolReason.DEVICE_NOT_ADMITTED: (
        "The policy forbids a device that was hotplugged, or assigned before the policy changed."
        " Detach it."
    ),
    ToolReason.NO_HOST_IOMMU: "A device is in no IOMMU group. Enable the host's IOMMU.",
    ToolReason.NO_IOMMU_MODE: "VFIO runs a device in no-IOMMU mode. Enable the host's IOMMU.",
    ToolReason.NO_INTERRUPT_REMAPPING: (
        "The host does not remap interrupts. Enable interrupt remapping."
    ),
    ToolReason.SHARED_IOMMU_GROUP: (
        "A device shares its IOMMU group with a device that is bound to a host driver. Assign both,"
        " or neither."
    ),
}


def fill_commands(text: str, name: str, uuid: str, uri: str | None) -> str:
    """Replace the placeholders in the commands of `text`, so that a shell can run them.

    DOMAIN becomes `name`, or `uuid` if `name` would need quoting. If `uri` is None, `-c URI` is
    removed.
    """
    replacements = {
        " DOMAIN": f" {name if PLAIN_NAME_PATTERN.fullmatch(name) else uuid}",
        " -c URI": f" -c {shlex.quote(uri)}" if uri else "",
    }
    return PLACEHOLDER_PATTERN.sub(lambda match: replacements[match[0]], text)
