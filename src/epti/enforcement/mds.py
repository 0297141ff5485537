"""The host-side inputs of the MDS finding, including the isolation of sibling threads."""

from ..core.domain_xml import DomainConfig
from ..core.model import Finding, MdsMode, MeltdownMode, Reason, State, Status, ToolReason
from ..policy.resolve import Policy
from ..policy.settings import SmtMode
from ..system import core_scheduling
from ..system.local_host import QEMU_CONF_PATH, LocalHost

SHARED_SIBLINGS = Finding(State.EXPOSED, ToolReason.SHARED_SIBLINGS)
UNVERIFIED_REASON = f"SMT is on, and reading sched_core from {QEMU_CONF_PATH} requires root"


def needs_core_scheduling(policy: Policy, local_host: LocalHost) -> bool:
    """Return whether QEMU must give each vCPU its own core-scheduling cookie.

    A cookie idles the sibling thread, so smt=auto assigns cookies only if the CPU may be affected.
    """
    if not local_host.core_scheduling or policy.smt.value == SmtMode.SHARE:
        return False
    # As in KVM, meltdown=off implies mds=off unless mds=clear is explicit.
    is_mds_off = policy.mds.value == MdsMode.OFF or (
        policy.mds.value == MdsMode.AUTO and policy.meltdown.value == MeltdownMode.OFF
    )
    return policy.smt.value == SmtMode.ISOLATE or (
        local_host.has_mds is not False and not is_mds_off
    )


def get_sibling_sharing_reason(domain: DomainConfig, local_host: LocalHost) -> str | None:
    """Return why the host does not isolate the sibling threads of `domain` without QEMU.

    Return None if the host isolates them.
    """
    if not local_host.smt_active:
        return None
    if not local_host.core_scheduling:
        return "SMT is on, and the kernel has no core scheduling"
    if local_host.libvirt_core_scheduling is False:
        return "SMT is on, and neither the domain's QEMU nor libvirt uses core scheduling"
    # libvirt assigns one cookie to a VM, so a guest process could share a core with that guest's
    # kernel.
    if domain.max_vcpus > 1:
        return "SMT is on, and libvirt's core scheduling lets the vCPUs of one VM share a core"
    return None if local_host.libvirt_core_scheduling else UNVERIFIED_REASON


def is_unverified_refusal(reason: str) -> bool:
    """Return whether an unreadable qemu.conf is the only cause of the refusal `reason`."""
    return reason.endswith(UNVERIFIED_REASON)


def are_siblings_isolated(domain: DomainConfig, local_host: LocalHost) -> bool | None:
    """Return whether the host isolates the vCPUs of `domain`, independently of QEMU.

    qemu.conf applies only to new guests, so query the thread cookies of a running domain. Return
    None if the result depends on an input that this process cannot read.
    """
    reason = get_sibling_sharing_reason(domain, local_host)
    if reason not in (None, UNVERIFIED_REASON):
        return False
    has_cookies: bool | None = True
    if local_host.smt_active and domain.domain_id is not None:
        has_cookies = core_scheduling.has_vcpu_cookies(domain.name, local_host)
    return None if reason and has_cookies else has_cookies


def get_refusal_reasons(
    domain: DomainConfig, policy: Policy, local_host: LocalHost, *, qemu_can_isolate: bool = False
) -> list[str]:
    if policy.smt.value != SmtMode.ISOLATE or (qemu_can_isolate and local_host.core_scheduling):
        return []
    reason = get_sibling_sharing_reason(domain, local_host)
    return [f"smt={policy.smt} cannot be met: {reason}"] if reason else []


def compute_host_finding(domain: DomainConfig, local_host: LocalHost) -> Finding | None:
    """Return the finding that the host determines, or None if it depends on buffer clearing.

    SHARED_SIBLINGS is provisional: it also covers unknown isolation, and ignores QEMU's own core
    scheduling. epti.status.report resolves both cases.
    """
    if local_host.has_mds is None:
        return Finding(State.UNKNOWN, ToolReason.UNREADABLE)
    if not local_host.has_mds:
        return Finding(State.NOT_NEEDED, Reason.CPU_NOT_AFFECTED)
    if "md_clear" not in local_host.cpu_flags:
        return Finding(State.EXPOSED, Reason.NO_MICROCODE)
    if not are_siblings_isolated(domain, local_host):
        return SHARED_SIBLINGS
    return None


def compute_finding(status: Status, host_finding: Finding | None) -> Finding:
    """Return KVM's MDS finding in `status`, overridden by a more severe `host_finding`."""
    if status.mds is None:
        if status.state is State.UNKNOWN:
            return host_finding or Finding(status.state, status.reason)
        return host_finding or Finding(State.EXPOSED, ToolReason.NO_MODULES)
    is_final = status.mds.state is State.EXPOSED or status.mds.reason is Reason.CPU_NOT_AFFECTED
    return (
        status.mds
        if is_final or not host_finding or host_finding.state is State.NOT_NEEDED
        else host_finding
    )
