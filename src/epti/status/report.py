"""A domain's Meltdown, MDS and DMA findings, with its requested and effective settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.caveats import get_dropped_mitigations
from ..core.domain_xml import Device, DomainConfig
from ..core.model import (
    Caveat,
    ExemptionMode,
    ExemptionState,
    Finding,
    HostBits,
    MdsMode,
    MeltdownMode,
    OffloadMode,
    PassthroughMode,
    State,
    Status,
    ToolReason,
    Tracking,
)
from ..core.serialization import json_keys
from ..enforcement import mds, passthrough
from ..policy import metadata
from ..policy.resolve import Policy
from ..policy.settings import (
    EXEMPTIONS,
    MDS,
    MELTDOWN,
    OFFLOAD,
    PASSTHROUGH,
    SMT,
    PolicyError,
    SmtMode,
)
from ..system.kvm_modules import ModuleVariant
from ..system.versions import ModuleVersions, QemuVersion
from .assessment import Assessment

HAZARDS = {"meltdown": "Meltdown", "mds": "MDS", "dma": "DMA"}
NOT_COVERED = ("Spectre", "L1TF inside the guest", "refusing vDPA devices at hotplug")


@json_keys(
    "name",
    "uuid",
    "running",
    "meltdown",
    "mds",
    "dma",
    "policy",
    "policy_error",
    "in_effect",
    "drift",
    "tracking",
    "devices",
    "recorded",
    "required",
    "project",
    "flavor",
    "stats_error",
    "instance_name",
    "qemu",
    "offload",
    "exemptions",
    "caveats",
    "dropped_mitigations",
)
@dataclass(frozen=True)
class DomainReport:
    name: str
    uuid: str
    running: bool
    meltdown: Finding
    mds: Finding
    dma: Finding
    # The requested policy. None if it is invalid, or if a remote host has no valid host record.
    policy: Policy | None = None
    policy_error: str | None = None
    # The effective value of each setting, by key. Unknown values are omitted.
    in_effect: Mapping[str, str] = field(default_factory=dict)
    # The reason code for each setting whose effective value differs from the requested one.
    drift: Mapping[str, str] = field(default_factory=dict)
    tracking: Tracking | None = None
    devices: tuple[Device, ...] = ()
    # The timestamp of the host record, if the assessment was read from a host record.
    recorded: str | None = None
    # Whether `require` is known to be requested or in effect. Meltdown offload implies it.
    required: bool = False
    # The names and IDs from Nova's metadata.
    project: tuple[str, ...] = ()
    flavor: tuple[str, ...] = ()
    # For `stats-unsupported`, the required and the installed versions.
    stats_error: str | None = None
    # Nova's display name.
    instance_name: str | None = None
    # The QEMU process, or None if the domain is not running.
    qemu: QemuVersion | None = None
    # The versions of the host's modules, and None if the domain has no assessment.
    module_versions: ModuleVersions | None = None
    # The offloaded hazards and the exemption state. Each is None if KVM does not report it.
    offload: tuple[str, ...] | None = None
    exemptions: ExemptionState | None = None
    caveats: tuple[Caveat, ...] = ()

    @property
    def dropped_mitigations(self) -> list[str]:
        """The codes of the mitigations that Linux disables under `offload`."""
        return [mitigation.code for mitigation in get_dropped_mitigations(self.offload or ())]

    def get_findings(self) -> dict[str, Finding]:
        return {hazard: getattr(self, hazard) for hazard in HAZARDS}


def build_report(
    name: str,
    uuid: str,
    status: Status,
    domain: DomainConfig | None,
    assessment: Assessment | None,
    stats_error: str | None = None,
) -> DomainReport:
    """Build a domain's report.

    `domain` is None if the domain is busy or XMLDesc timed out. `assessment` is None if a remote
    host has no valid record.
    """
    is_running = status.reason is not ToolReason.NOT_RUNNING
    if is_running and domain and not domain.uses_kvm:
        status = Status(State.UNKNOWN, ToolReason.NOT_KVM)
    meltdown_finding = Finding(status.state, status.reason)
    host_mds_finding, dma_finding = (
        _get_host_findings(status, domain, assessment)
        if is_running
        else (meltdown_finding, meltdown_finding)
    )
    requested_mode, policy_error = _get_requested_mode(domain, assessment)
    caveats = status.caveats
    return DomainReport(
        name,
        uuid,
        is_running,
        meltdown_finding,
        mds.compute_finding(status, host_mds_finding),
        dma_finding,
        policy=assessment.policy if assessment else None,
        policy_error=policy_error,
        in_effect=_get_effective_settings(status, assessment) if is_running else {},
        drift=_compute_drift(status, assessment) if is_running and assessment else {},
        tracking=status.tracking,
        devices=domain.devices if domain else (),
        recorded=assessment.recorded if assessment else None,
        required=MeltdownMode.REQUIRE in (requested_mode, status.policy)
        or Caveat.MELTDOWN_OFFLOAD in caveats,
        project=domain.project if domain else (),
        flavor=domain.flavor if domain else (),
        stats_error=stats_error if status.reason is ToolReason.STATS_UNSUPPORTED else None,
        instance_name=domain.instance_name if domain else None,
        qemu=_get_qemu_version(status, assessment) if is_running else None,
        module_versions=assessment.modules if assessment else None,
        offload=status.offloaded_hazards,
        exemptions=status.exemptions,
        caveats=caveats,
    )


def _get_qemu_version(status: Status, assessment: Assessment | None) -> QemuVersion:
    variant = None
    if status.qemu or status.managed:
        variant = ModuleVariant.EPTI
    elif status.state is not State.UNKNOWN:
        variant = ModuleVariant.STOCK
    if assessment and (qemu := assessment.qemu):
        return QemuVersion(variant, qemu.version, qemu.package, qemu.is_outdated)
    return QemuVersion(variant)


def _are_siblings_isolated(status: Status, assessment: Assessment) -> bool | None:
    """Return whether the domain's sibling threads are isolated, or None if that is unknown.

    `status.qemu` takes precedence over `assessment`, because it reflects the cookies of QEMU's
    threads.
    """
    if status.qemu:
        return status.qemu.core_scheduling or not assessment.smt_active
    return assessment.siblings_isolated


def _get_host_findings(
    status: Status, domain: DomainConfig | None, assessment: Assessment | None
) -> tuple[Finding | None, Finding]:
    if assessment and assessment.mds in (None, mds.SHARED_SIBLINGS):
        is_isolated = _are_siblings_isolated(status, assessment)
        if is_isolated is None and status.mds:
            return Finding(State.UNKNOWN, ToolReason.UNREADABLE), assessment.dma
        return (mds.SHARED_SIBLINGS if is_isolated is False else None), assessment.dma
    if assessment:
        return assessment.mds, assessment.dma
    unknown_finding = Finding(
        State.UNKNOWN, ToolReason.NO_HOST_RECORD if domain else ToolReason.UNREADABLE
    )
    if domain and not domain.devices:
        return unknown_finding, Finding(State.NOT_NEEDED, ToolReason.NO_DEVICES)
    return unknown_finding, unknown_finding


def _get_requested_mode(
    domain: DomainConfig | None, assessment: Assessment | None
) -> tuple[str | None, str | None]:
    """Return the requested Meltdown mode and the policy's error message. Each may be None."""
    if assessment and assessment.policy:
        return assessment.policy.meltdown.value, None
    try:
        mode = metadata.parse_domain_policy(domain).values.get(MELTDOWN.key) if domain else None
    except PolicyError as error:
        return None, assessment.error if assessment else str(error)
    return mode, assessment.error if assessment else None


def _get_effective_settings(status: Status, assessment: Assessment | None) -> dict[str, str]:
    effective_values: dict[str, str] = {MELTDOWN.key: status.policy} if status.policy else {}
    if status.mds_policy:
        effective_values[MDS.key] = status.mds_policy
    if assessment and (is_isolated := _are_siblings_isolated(status, assessment)) is not None:
        effective_values[SMT.key] = SmtMode.ISOLATE if is_isolated else SmtMode.SHARE
    if passthrough_mode := _get_effective_passthrough(
        status, assessment.policy if assessment else None
    ):
        effective_values[PASSTHROUGH.key] = passthrough_mode
    # An unaffected CPU reports its immunity under either offload setting.
    if status.offload or (status.offload is not None and _is_host_affected(status)):
        effective_values[OFFLOAD.key] = OffloadMode.ON if status.offload else OffloadMode.OFF
    if status.exemptions:
        effective_values[EXEMPTIONS.key] = (
            ExemptionMode.ALLOW if _allows_exemptions(status) else ExemptionMode.DENY
        )
    return effective_values


def _is_host_affected(status: Status) -> bool:
    return status.host is not None and HostBits.AFFECTED in status.host


def _allows_exemptions(status: Status) -> bool:
    return status.exemptions in (ExemptionState.ALLOW, ExemptionState.IN_USE)


def _get_effective_passthrough(status: Status, policy: Policy | None) -> str | None:
    if policy and (cause := get_passthrough_drift(policy, status)) is not ToolReason.NOT_APPLIED:
        is_known = status.qemu or status.state is not State.UNKNOWN
        return cause or (policy.passthrough.value if is_known else None)
    return status.qemu.passthrough if status.qemu else None


def _compute_drift(status: Status, assessment: Assessment) -> dict[str, str]:
    if not assessment.policy:
        return {}
    has_shared_siblings = (
        assessment.policy.smt.value == SmtMode.ISOLATE
        and _are_siblings_isolated(status, assessment) is False
    )
    device_drift = PASSTHROUGH.key in assessment.unmet and ToolReason.DEVICE_NOT_ADMITTED
    causes_by_key = {
        MELTDOWN.key: get_meltdown_drift(MeltdownMode(assessment.policy.meltdown.value), status),
        MDS.key: get_mds_drift(MdsMode(assessment.policy.mds.value), status),
        SMT.key: has_shared_siblings and ToolReason.SHARED_SIBLINGS,
        PASSTHROUGH.key: device_drift or get_passthrough_drift(assessment.policy, status),
        OFFLOAD.key: get_offload_drift(assessment.policy.offload.value == OffloadMode.ON, status),
        EXEMPTIONS.key: get_exemptions_drift(
            assessment.policy.exemptions.value == ExemptionMode.ALLOW, status
        ),
    }
    return {key: cause for key, cause in causes_by_key.items() if isinstance(cause, ToolReason)}


def get_passthrough_drift(policy: Policy, status: Status) -> ToolReason | None:
    """Return why QEMU would not enforce `policy` on a hotplugged device, or None."""
    if status.qemu:
        return None if passthrough.is_enforced(policy, status.qemu) else ToolReason.NOT_APPLIED
    if status.state is State.UNKNOWN or policy.passthrough.value == PassthroughMode.ALLOW:
        return None
    return ToolReason.AT_START_ONLY


def get_offload_drift(is_requested: bool, status: Status) -> ToolReason | None:
    """Return why the guest's offload differs from `is_requested`, or None if it does not."""
    if not is_requested:
        return ToolReason.NEEDS_COLD_BOOT if status.offload else None
    if status.reason is ToolReason.NO_MODULES:
        return ToolReason.NO_MODULES
    if status.offload or not _is_host_affected(status):
        return None
    if status.offload is None:
        return ToolReason.OUTDATED_MODULES
    return ToolReason.NEEDS_COLD_BOOT if status.managed else ToolReason.STOCK_QEMU


def get_exemptions_drift(is_allowed: bool, status: Status) -> ToolReason | None:
    """Return why KVM's exemption setting differs from `is_allowed`, or None if it does not."""
    # Without EPTI's modules no process is isolated, so the setting does not apply.
    if status.policy is None or is_allowed == _allows_exemptions(status):
        return None
    if status.exemptions is None:
        return ToolReason.OUTDATED_MODULES
    is_supported = status.qemu is not None and status.qemu.offload is not None
    return ToolReason.NOT_APPLIED if is_supported else ToolReason.HOST_WIDE_ONLY


def get_mds_drift(requested_mode: MdsMode, status: Status) -> ToolReason | None:
    if requested_mode is MdsMode.OFF and Caveat.MDS_OFFLOAD in status.caveats:
        return ToolReason.NEEDS_COLD_BOOT
    if status.mds_policy:
        cause = ToolReason.NOT_APPLIED if status.qemu else ToolReason.HOST_WIDE_ONLY
        return None if status.mds_policy is requested_mode else cause
    is_stock_kvm = status.state is not State.UNKNOWN
    return ToolReason.NO_MODULES if is_stock_kvm and requested_mode is MdsMode.CLEAR else None


def get_meltdown_drift(requested_mode: MeltdownMode, status: Status) -> ToolReason | None:
    """Return why `requested_mode` is not in effect in KVM, or None if it is in effect."""
    if status.reason is ToolReason.NO_MODULES:
        return (
            ToolReason.NO_MODULES
            if requested_mode in (MeltdownMode.REQUIRE, MeltdownMode.FORCE)
            else None
        )
    if status.policy in (None, requested_mode):
        return None
    # Under offload KVM refuses `off`, and raises `auto` to `require`.
    if requested_mode is MeltdownMode.OFF and status.offload:
        return ToolReason.NEEDS_COLD_BOOT
    is_raised = requested_mode is MeltdownMode.AUTO and status.policy is MeltdownMode.REQUIRE
    if is_raised and Caveat.MELTDOWN_OFFLOAD in status.caveats:
        return None
    return ToolReason.NOT_APPLIED if status.managed else ToolReason.STOCK_QEMU
