"""The conditions on a guest for offload, as far as its XML and its policy show them."""

import re
from collections.abc import Mapping

from ..core.domain_xml import DomainConfig, Element, find_32bit_setting
from ..core.model import MdsMode, MeltdownMode, OffloadBits, OffloadMode
from ..policy.settings import MDS, MELTDOWN, OFFLOAD, quote_value

LIBOSINFO_OS_PATH = "metadata/{http://libosinfo.org/xmlns/libvirt/domain/1.0}libosinfo/{*}os"
# The prefixes of libosinfo's IDs for operating systems other than Linux.
NON_LINUX_OS_ID = re.compile(
    r"https?://(microsoft\.com/(win|msdos)|(free|net|open|dragonfly)bsd\.org/|apple\.com/"
    r"|(sun|oracle)\.com/(open)?solaris|novell\.com/netware|haiku-os\.org/|freedos\.org/)"
)
# The values of Nova's image properties `os_type` and `os_distro` for such systems.
NON_LINUX_OS_NAMES = ("windows", "msdos", "freebsd", "netbsd", "openbsd", "opensolaris")

# The CPU modes in which a guest has VMX if kvm_intel.nested is set.
HOST_CPU_MODES = ("host-model", "host-passthrough", "maximum")


def has_fixed_cpu(domain: DomainConfig) -> bool:
    """Return whether libvirt would refuse a CPU feature that the XML of `domain` lacks.

    libvirt sets check='full' once a guest with a CPU model has started. So that is also how the
    hook distinguishes a restore or an incoming migration from a cold boot. A revert to an internal
    snapshot has the XML of a cold boot.
    """
    return domain.element.find("cpu[@check='full']") is not None


def has_vmx(domain_element: Element, *, is_nested_enabled: bool) -> bool:
    """Return whether the guest gets VMX on a host whose kvm_intel.nested is `is_nested_enabled`."""
    if not is_nested_enabled or (cpu := domain_element.find("cpu")) is None:
        return False
    if (feature := cpu.find("feature[@name='vmx']")) is not None:
        return feature.get("policy") not in ("disable", "forbid")
    return cpu.get("mode") in HOST_CPU_MODES


def find_unsupported_guest_reason(domain: DomainConfig) -> str | None:
    """Return the evidence in the XML of `domain` that its guest is not 64-bit Linux, or None."""
    if setting := find_32bit_setting(domain.element):
        return f"the guest is not 64-bit: its XML has {setting}"
    os_ids = [element.get("id", "") for element in domain.element.iterfind(LIBOSINFO_OS_PATH)]
    for os_id in filter(NON_LINUX_OS_ID.match, os_ids):
        return f"the guest is not Linux: its libosinfo ID is {quote_value(os_id)}"
    image_properties = (domain.nova and domain.nova.image_properties) or {}
    for key in ("os_type", "os_distro"):
        if (os_name := image_properties.get(key, "").lower()) in NON_LINUX_OS_NAMES:
            return f"the guest is not Linux: its image has {key}={os_name}"
    # A Linux guest can use Hyper-V's enlightenments too, so libosinfo's ID takes precedence.
    if not os_ids and domain.element.find("features/hyperv") is not None:
        return "the guest is probably Windows: its XML has <hyperv>, and no libosinfo ID"
    return None


def find_conflicting_keys(values: Mapping[str, str], offloaded: OffloadBits | None) -> list[str]:
    """Return the keys of the settings in `values` that would expose a running guest.

    `offloaded` contains the hazards whose mitigation that guest leaves to EPTI.
    """
    if not offloaded:
        return []
    needs_clearing = OffloadBits.MDS in offloaded
    # As in KVM, meltdown=off implies mds=off unless mds=clear is explicit.
    needs_views = OffloadBits.MELTDOWN in offloaded or values.get(MDS.key) != MdsMode.CLEAR
    conflicts_by_key = {
        MELTDOWN.key: needs_views and values.get(MELTDOWN.key) == MeltdownMode.OFF,
        MDS.key: needs_clearing and values.get(MDS.key) == MdsMode.OFF,
        OFFLOAD.key: values.get(OFFLOAD.key) == OffloadMode.OFF,
    }
    return [key for key, is_conflict in conflicts_by_key.items() if is_conflict]
