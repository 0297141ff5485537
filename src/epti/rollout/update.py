"""Update the policy in a domain's metadata, and wait for it to take effect."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import libvirt

from ..core.domain_xml import DomainConfig, find_nova_metadata
from ..core.errors import EptiError
from ..core.model import (
    ExemptionMode,
    Finding,
    MdsMode,
    MeltdownMode,
    OffloadMode,
    PassthroughMode,
    State,
    Status,
    ToolReason,
)
from ..core.reasons import EXPLANATIONS, fill_commands
from ..enforcement import admission, mds, passthrough
from ..policy import metadata
from ..policy.resolve import MODULE_PARAMETER
from ..policy.settings import EXEMPTIONS, MDS, MELTDOWN, OFFLOAD, PASSTHROUGH, Layer, check_devices
from ..status import report
from ..status.collector import StatusCollector
from ..system.local_host import LocalHost
from ..virt import client
from . import blocking

# A pseudo-value that removes the setting from the metadata, so that the host's value applies.
INHERIT = "inherit"

MANAGED_SAVE_WARNING = (
    "the domain has a managed save image, so its next start restores the metadata in that image."
    " Repeat the change with --live after that start."
)

NO_STATS_REASONS = (ToolReason.UNREADABLE, ToolReason.NOT_RUNNING, ToolReason.STATS_UNSUPPORTED)

# The causes of drift that may be resolved before the timeout, for example when the daemon enables
# core scheduling.
TRANSIENT_CAUSES = (
    ToolReason.UNREADABLE,
    ToolReason.NO_HOST_RECORD,
    ToolReason.NOT_APPLIED,
    ToolReason.SHARED_SIBLINGS,
)


@dataclass(frozen=True)
class PolicyUpdate:
    values: Mapping[str, str]
    devices: Sequence[str]
    # Whether to discard the existing policy first.
    reset: bool

    @property
    def keys(self) -> set[str]:
        """The keys of the settings that the update changes."""
        return {*self.values, *([PASSTHROUGH.key] if self.devices else [])}

    @property
    def inherits_meltdown(self) -> bool:
        """Whether the update removes the Meltdown mode from the metadata."""
        return self.values.get(MELTDOWN.key, INHERIT if self.reset else None) == INHERIT

    def build_layer(self, domain: DomainConfig) -> Layer:
        try:
            old_layer = (
                Layer(metadata.SOURCE) if self.reset else metadata.parse_domain_policy(domain)
            )
        except EptiError as error:
            raise EptiError(f"{error}\nUse --reset to replace this policy.") from error
        setting_values = {
            key: value
            for key, value in {**old_layer.values, **self.values}.items()
            if value != INHERIT
        }
        passthrough_mode = setting_values.get(PASSTHROUGH.key)
        retained_devices = (
            old_layer.devices if passthrough_mode == old_layer.values.get(PASSTHROUGH.key) else ()
        )
        return Layer(
            metadata.SOURCE,
            setting_values,
            check_devices(passthrough_mode, self.devices or retained_devices, "--device"),
        )


def store_policy(
    virt_domain: client.Domain, domain: DomainConfig, layer: Layer, flags: int
) -> None:
    """Replace the policy with `layer`, and remove any policy element in another namespace."""
    metadata_type = libvirt.VIR_DOMAIN_METADATA_ELEMENT
    policy_xml = metadata.serialize_policy(layer) if layer.values else None
    virt_domain.setMetadata(
        metadata_type,
        policy_xml,
        metadata.PREFIX if policy_xml else None,
        metadata.NAMESPACE,
        flags,
    )
    for namespace in metadata.get_policy_namespaces(domain) - {metadata.NAMESPACE}:
        virt_domain.setMetadata(metadata_type, None, None, namespace, flags)


def check_config_owner(domain: DomainConfig) -> None:
    """Raise EptiError if Nova manages `domain`, because Nova would discard a persistent change."""
    if find_nova_metadata(domain.metadata):
        raise EptiError(
            f"{domain.name} is a Nova instance, and Nova rewrites its XML at every start, so a"
            " policy for the next start would be lost.\nNothing was changed. Add a [[rule]] with"
            f' uuid = "{domain.uuid}", or with its project or flavor, to /etc/epti/epti.toml on'
            " each compute host, and run `systemctl reload epti` there."
        )


def find_start_blockers(domain: DomainConfig, layer: Layer, local_host: LocalHost) -> list[str]:
    return admission.get_refusal_reasons(
        domain, admission.resolve_domain_policy(domain, local_host, layer), local_host
    )


def find_live_blockers(
    virt_domain: client.Domain,
    domain: DomainConfig,
    update: PolicyUpdate,
    collector: StatusCollector,
) -> list[str]:
    """Return why `update` cannot be applied to the running `domain`.

    On a remote host, only the Meltdown mode and offload are checked.
    """
    status = collector.get_status(client.read_stats(virt_domain, wait=True))
    layer = update.build_layer(domain)
    blockers = []
    meltdown_mode = layer.values.get(MELTDOWN.key)
    # The mode that applies if `meltdown_mode` is None. A remote host's default cannot be read.
    inherited_mode = None
    values = layer.values
    if local_host := collector.local_host:
        policy = admission.resolve_domain_policy(domain, local_host, layer)
        inherited_mode, values = policy.meltdown.value, policy.get_values()
        meltdown_mode = (
            None if policy.meltdown.source == MODULE_PARAMETER else policy.meltdown.value
        )
        blockers = mds.get_refusal_reasons(
            domain, policy, local_host, qemu_can_isolate=status.qemu is not None
        )
        blockers += passthrough.get_refusal_reasons(domain, policy, local_host)

    # The daemon applies the other settings despite a conflict that this update does not cause.
    conflicts = blocking.find_offload_conflicts(values, status)
    blockers += [text for key, text in conflicts.items() if update.reset or key in update.keys]
    if MELTDOWN.key in conflicts:
        return blockers

    cause = (
        report.get_meltdown_drift(MeltdownMode(meltdown_mode), status) if meltdown_mode else None
    )
    if cause and cause is not ToolReason.NOT_APPLIED:
        blockers.append(
            f"meltdown={meltdown_mode} cannot be applied to the guest ({cause})."
            f" {EXPLANATIONS[cause]}"
        )
    elif meltdown_mode:
        blockers += _find_require_blockers(virt_domain, collector, meltdown_mode)
    elif update.inherits_meltdown and status.managed:
        blockers += _find_require_blockers(virt_domain, collector, inherited_mode)
    return blockers


def _find_require_blockers(
    virt_domain: client.Domain, collector: StatusCollector, mode: str | None
) -> list[str]:
    """Return why `mode` would or might pause the guest.

    `mode` is None if a remote host's default mode is unknown.
    """
    if mode not in (MeltdownMode.REQUIRE, None):
        return []
    domain_stats = blocking.wait_for_prediction(virt_domain)
    status, prediction = collector.get_status(domain_stats), blocking.get_prediction(domain_stats)
    causes = blocking.find_block_causes(status, prediction)
    if mode:
        return causes or blocking.find_uncertainty_causes(status, prediction)
    return [f"the remote host's default Meltdown mode is unknown, and {cause}" for cause in causes]


def find_unsupported_causes(update: PolicyUpdate, status: Status) -> list[ToolReason]:
    """Return why the guest's QEMU cannot apply some settings of `update`."""
    if status.state is State.UNKNOWN:
        return []
    causes = []
    if (offload_mode := update.values.get(OFFLOAD.key, INHERIT)) != INHERIT:
        causes.append(report.get_offload_drift(offload_mode == OffloadMode.ON, status))
    if (exemption_mode := update.values.get(EXEMPTIONS.key, INHERIT)) != INHERIT:
        causes.append(report.get_exemptions_drift(exemption_mode == ExemptionMode.ALLOW, status))
    if not status.qemu:
        if (mds_mode := update.values.get(MDS.key, INHERIT)) != INHERIT:
            causes.append(report.get_mds_drift(MdsMode(mds_mode), status))
        if update.values.get(PASSTHROUGH.key, INHERIT) not in (INHERIT, PassthroughMode.ALLOW):
            causes.append(ToolReason.AT_START_ONLY)
    return [
        cause for cause in dict.fromkeys(causes) if cause and cause is not ToolReason.NOT_APPLIED
    ]


def wait_until_applied(
    virt_domain: client.Domain, setting_keys: Collection[str], timeout_seconds: float
) -> report.DomainReport:
    """Wait up to `timeout_seconds` until the Meltdown mode and `setting_keys` are in effect.

    Raise EptiError on timeout, on permanent drift, or if `require` blocks the guest.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        collector = StatusCollector.from_connection(virt_domain.connect())
        (domain_stats,) = collector.read_stats([virt_domain.UUIDString()])
        (domain_report,) = collector.build_reports([domain_stats])
        if domain_report.policy_error:
            raise EptiError(domain_report.policy_error)
        if domain_report.meltdown.reason in NO_STATS_REASONS:
            cause = ToolReason(domain_report.meltdown.reason)
        elif domain_report.policy is None:
            cause = ToolReason.NO_HOST_RECORD
        elif drifted_keys := [
            key for key in domain_report.drift if key == MELTDOWN.key or key in setting_keys
        ]:
            cause = ToolReason(domain_report.drift[drifted_keys[0]])
        elif _is_detection_pending(domain_stats) and time.monotonic() < deadline:
            time.sleep(blocking.POLL_SECONDS)
            continue
        else:
            _check_not_blocked(domain_stats)
            return domain_report
        if cause not in TRANSIENT_CAUSES or time.monotonic() > deadline:
            remedy = fill_domain_commands(EXPLANATIONS[cause], virt_domain)
            raise EptiError(f"the policy is stored, but is not in effect ({cause}). {remedy}")
        time.sleep(blocking.POLL_SECONDS)


def fill_domain_commands(text: str, virt_domain: client.Domain) -> str:
    """Replace the placeholders in the commands of `text` with the values of `virt_domain`."""
    uri = virt_domain.connect().getURI()
    return fill_commands(text, virt_domain.name(), virt_domain.UUIDString(), uri)


def _is_detection_pending(domain_stats: client.DomainStats) -> bool:
    """Return whether a running guest is pending under `require` and has no prediction yet."""
    return (
        (domain_stats.status.policy, domain_stats.status.state)
        == (MeltdownMode.REQUIRE, State.PENDING)
        and domain_stats.record.get("state.state") == libvirt.VIR_DOMAIN_RUNNING
        and blocking.get_prediction(domain_stats).state in (State.PENDING, State.UNKNOWN)
    )


def _check_not_blocked(domain_stats: client.DomainStats) -> None:
    status, domain_name = domain_stats.status, domain_stats.domain.name()
    if status.policy is not MeltdownMode.REQUIRE:
        return
    is_pending = status.state is State.PENDING
    finding = (
        blocking.get_prediction(domain_stats)
        if is_pending
        else Finding(status.state, status.reason)
    )
    if finding.state is State.BLOCKED:
        effect = "will pause" if is_pending else "has paused"
        remedy = (
            "To run it with its own mitigations, set `--offload off --config`, then destroy and"
            " start it."
            if status.offload
            else "To run it without protection, set `--meltdown auto --live --wait`, then resume it"
            " with `virsh resume`."
        )
        raise EptiError(
            f"the policy is stored, and meltdown=require {effect} {domain_name} as"
            f" {blocking.describe_finding(finding)}\n{remedy}"
        )
