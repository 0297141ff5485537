"""The kinds of host for which a verdict can be predicted."""

from ..core.errors import EptiError
from ..core.model import HostBits
from ..virt.cpu import Cpu

# The target that represents each guest's own host, once that has EPTI.
CURRENT_TARGET = "current"

SUPPORTED = HostBits.SUPPORTED | HostBits.VMFUNC
AFFECTED = HostBits.AFFECTED | HostBits.MDS_AFFECTED

TARGET_FEATURES = {
    "meltdown": SUPPORTED | AFFECTED | HostBits.MD_CLEAR,
    "no-microcode": SUPPORTED | AFFECTED,
    "nested": SUPPORTED | AFFECTED | HostBits.MD_CLEAR | HostBits.NESTED,
    "no-vmfunc": AFFECTED | HostBits.MD_CLEAR,
    "mds-only": SUPPORTED | HostBits.MDS_AFFECTED | HostBits.MD_CLEAR,
    "immune": SUPPORTED | HostBits.MD_CLEAR,
}

# For each hazard: the bit of an affected CPU, and a host on which KVM reports `not-needed` exactly
# if it finds the guest's own mitigation.
HAZARD_BITS = {"meltdown": HostBits.AFFECTED, "mds": HostBits.MDS_AFFECTED}
REFERENCE_FEATURES = {"meltdown": TARGET_FEATURES["meltdown"], "mds": TARGET_FEATURES["mds-only"]}


def get_host_features(cpu: Cpu) -> HostBits:
    """Return the features that EPTI's modules would report on `cpu`.

    Raise EptiError if `cpu` is affected, and its support for VMFUNC cannot be determined.
    """
    is_nested = "hypervisor" in cpu.features
    has_vmfunc = cpu.vmfunc
    # With kvm_intel.nested=0, libvirt lists no VMX features. Haswell added INVPCID and VMFUNC.
    if has_vmfunc is None and not is_nested:
        has_vmfunc = "invpcid" in cpu.features
    if has_vmfunc is None and (cpu.has_meltdown or cpu.has_mds):
        raise EptiError("libvirt does not show whether this host has VMFUNC; specify --target")
    conditions = {
        SUPPORTED: has_vmfunc,
        HostBits.AFFECTED: cpu.has_meltdown,
        HostBits.MDS_AFFECTED: cpu.has_mds,
        HostBits.MD_CLEAR: "md-clear" in cpu.features,
        HostBits.NESTED: is_nested,
    }
    return HostBits(sum(bits for bits, is_set in conditions.items() if is_set))
