"""Plan a migration: predict the guest's protection, and find what blocks the migration."""

from dataclasses import dataclass, field, replace
from typing import Self

import libvirt

from ..core.domain_xml import NovaInstance
from ..core.model import ExitStatus, MeltdownMode, State, Status
from ..core.serialization import json_keys
from ..host.readiness import STOCK_QEMU, HostIssue, Impact, Readiness
from ..virt import client
from .host import Host
from .offload import find_offload_refusal, get_needed_hazards
from .prediction import Prediction, predict_status
from .storage import StoragePlan


@json_keys("code", "message")
@dataclass(frozen=True)
class MigrationBlocker:
    """The reason that a guest is not migrated."""

    code: str
    message: str


@dataclass(frozen=True)
class SourceDomain:
    """A snapshot of a running domain on the source host."""

    domain: client.Domain
    xml: client.Element
    status: Status

    @classmethod
    def from_host(cls, host: Host, domain: client.Domain) -> Self:
        return cls(domain, client.parse_xml(domain.XMLDesc()), host.get_status(domain))

    @property
    def nova(self) -> NovaInstance | None:
        return NovaInstance.from_metadata(self.xml.iterfind("metadata/*"))

    @property
    def memory_kib(self) -> int:
        """The guest's memory size, or 0 if it uses huge pages, which have a separate pool."""
        if self.xml.find("memoryBacking/hugepages") is not None:
            return 0
        return int(self.xml.findtext("currentMemory") or 0)

    @property
    def host_devices(self) -> list[str]:
        """The kinds of the assigned devices, except NICs that fail over during a migration."""
        devices = (
            *self.xml.findall("devices/hostdev"),
            *self.xml.findall("devices/interface[@type='hostdev']"),
        )
        return [
            "network" if device.tag == "interface" else device.get("type", "unknown")
            for device in devices
            if device.find("teaming[@type='transient']") is None
        ]


def read_nova_instance(domain: client.Domain) -> NovaInstance | None:
    """Return Nova's metadata of `domain`, or None if Nova does not manage it."""
    return NovaInstance.from_metadata(client.parse_xml(domain.XMLDesc()).iterfind("metadata/*"))


def find_blocking_job(domain: client.Domain) -> MigrationBlocker | None:
    """Return a blocker if `domain` is inactive, has a job, or has a failed migration."""
    state, reason = domain.state()
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        return MigrationBlocker("not-running", "the domain is not running")
    if (state, reason) in (
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_POSTCOPY_FAILED),
        (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_POSTCOPY_FAILED),
    ):
        return POSTCOPY_FAILED
    try:
        has_job = domain.jobStats()["type"] != libvirt.VIR_DOMAIN_JOB_NONE
    except libvirt.libvirtError as error:
        # libvirt returns this error for an incoming migration.
        if error.get_error_code() != libvirt.VIR_ERR_OPERATION_UNSUPPORTED:
            raise
        has_job = True
    if has_job:
        return BUSY
    # Read the state again: a job that has just ended has resumed or migrated the guest.
    if tuple(domain.state()) == (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION):
        return INTERRUPTED
    return None


BUSY = MigrationBlocker("busy", "another job is in progress; see `virsh domjobinfo`")
POSTCOPY_FAILED = MigrationBlocker(
    "postcopy-failed",
    "a postcopy migration failed, and each host has part of the guest's memory; do not destroy"
    " either domain, and run `virsh migrate --live --postcopy --postcopy-resume` once the hosts can"
    " connect (first upgrade a destination with libvirt 11.2 or 11.3, whose daemon crashes on that"
    " command)",
)
INTERRUPTED = MigrationBlocker(
    "interrupted",
    "an interrupted migration left the domain paused; if it is running on another host, run `virsh"
    " destroy` on this host, and otherwise `virsh resume`",
)


@dataclass(frozen=True)
class MigrationPlan:
    issues: list[HostIssue]
    blocker: MigrationBlocker | None
    prediction: Prediction
    # Whether the guest's policy on the destination is or may be `require`, and may not be met.
    may_block: bool = False
    storage: StoragePlan = field(default_factory=StoragePlan)
    # Nova's name of the destination, if the guest migrates through Nova's API.
    nova_host: str | None = None

    @property
    def expected_status(self) -> ExitStatus:
        """The expected exit status of the migration."""
        if self.may_block and self.prediction.expected_status is ExitStatus.EXPOSED:
            return ExitStatus.ERROR
        return self.prediction.expected_status

    @property
    def expected_destination_status(self) -> ExitStatus:
        """The expected status, ignoring uncertainty that depends only on the guest."""
        return ExitStatus.SAFE if self.prediction.depends_on_guest else self.expected_status


def _is_require_in_stream(status: Status) -> bool:
    """Return whether the guest's migration stream has `require`, which stock QEMU cannot load."""
    # Under offload KVM reports `require`, although QEMU's mode may be `auto`.
    if status.qemu and status.qemu.stream_require is not None:
        return status.qemu.stream_require
    return status.policy is MeltdownMode.REQUIRE and bool(status.managed)


def plan_migration(
    source_status: Status,
    destination: Readiness,
    allow_exposed: bool,
    allow_blocked: bool = False,
    xml: client.Element | None = None,
) -> MigrationPlan:
    """Plan the migration of the guest with `source_status` and `xml` to `destination`."""
    issues = destination.issues
    is_required_on_source = _is_require_in_stream(source_status)
    if is_required_on_source:
        issues = [
            replace(issue, impact=Impact.REFUSES) if issue.code == STOCK_QEMU.code else issue
            for issue in issues
        ]
        if destination.probe and not destination.probe.managed and not destination.affected:
            issues.append(replace(STOCK_QEMU, impact=Impact.REFUSES))

    def join_codes(*impacts: Impact) -> str:
        return ", ".join(issue.code for issue in issues if issue.impact in impacts)

    prediction = predict_status(source_status, xml, destination)
    destination_mode = destination.probe.policy if destination.probe else None
    # The probe domain boots with offload, which raises `auto` to `require`. This guest might not.
    if (
        destination.probe
        and destination.probe.offload
        and not _is_require_in_stream(destination.probe)
    ):
        destination_mode = None
    is_required_on_destination = (
        is_required_on_source
        or destination_mode is MeltdownMode.REQUIRE
        or bool(get_needed_hazards(source_status, xml, destination))
    )
    if is_required_on_destination and (causes := join_codes(Impact.EXPOSES)):
        # KVM blocks even a guest with KPTI on a host where detection cannot run.
        prediction = Prediction(
            ExitStatus.EXPOSED, f"the destination cannot protect guests ({causes})"
        )
    expected_status = prediction.expected_status
    if expected_status is ExitStatus.UNKNOWN:
        may_block = is_required_on_destination or bool(join_codes(Impact.UNVERIFIED))
    else:
        may_block = is_required_on_destination and expected_status is ExitStatus.EXPOSED

    blocker = None
    if is_required_on_source and (causes := join_codes(Impact.REFUSES, Impact.EXPOSES)):
        message = f"the destination cannot meet the domain's policy meltdown=require ({causes})"
        blocker = MigrationBlocker("refused", message)
    elif cause := find_offload_refusal(source_status, xml, destination):
        message = f"the guest needs offload, which the destination cannot provide: {cause}"
        blocker = MigrationBlocker("offload-unavailable", message)
    elif causes := join_codes(Impact.REFUSES):
        blocker = MigrationBlocker("refused", f"the destination would refuse the domain ({causes})")
    elif is_required_on_destination and expected_status is ExitStatus.EXPOSED:
        if not allow_blocked:
            message = (
                "the destination's policy meltdown=require would pause the guest:"
                f" {prediction.evidence}; change that policy, or pass --allow-blocked"
            )
            blocker = MigrationBlocker("would-be-blocked", message)
    elif (
        expected_status is not ExitStatus.SAFE
        and not prediction.depends_on_guest
        and source_status.state is not State.EXPOSED
        and not allow_exposed
    ):
        verb = "would" if expected_status is ExitStatus.EXPOSED else "might"
        causes = join_codes(Impact.EXPOSES, Impact.UNVERIFIED) or prediction.evidence
        message = (
            f"the destination {verb} expose the guest ({causes}); pass --allow-exposed to migrate"
            " it anyway"
        )
        blocker = MigrationBlocker("would-be-exposed", message)
    return MigrationPlan(issues, blocker, prediction, may_block)
