"""Migrate one guest: check the destination, run the job, and wait for the guest's status."""

import shlex
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

import libvirt

from ..core.domain_xml import format_domain_name
from ..core.errors import EptiError
from ..core.model import ExitStatus, Reason, State, Status, ToolReason, get_exit_status
from ..core.serialization import json_keys
from ..host.readiness import HostIssue, Impact
from ..virt import client
from .compatibility import check_compatibility
from .host import Host
from .job import JobStats, MigrationJob, MigrationOptions
from .nova_job import NovaMigrationJob, check_server, find_nova_host
from .offload import get_provided_hazards
from .plan import (
    INTERRUPTED,
    POSTCOPY_FAILED,
    MigrationBlocker,
    MigrationPlan,
    SourceDomain,
    find_blocking_job,
    plan_migration,
    read_nova_instance,
)
from .prediction import HOST_REASONS
from .storage import plan_storage

POLL_SECONDS = 0.05

PRECOPY_ONLY = HostIssue(
    "precopy-only",
    Impact.NOTE,
    "--postcopy is disabled for a guest that meltdown=require might pause, because the destination"
    " cannot refuse a guest after the switch to postcopy",
    "use --auto-converge, or pass --allow-blocked to use postcopy anyway",
)
NOVA_POSTCOPY_WARNING = (
    "if nova.conf permits postcopy, the destination cannot refuse the guest, and may pause it"
)
PENDING_WARNING = "the guest has not run in user mode yet, so detection is pending"


@json_keys(
    "name",
    "uuid",
    "instance_name",
    "destination",
    "result",
    "obstacle",
    "lacks",
    "prediction",
    "before",
    "after",
    "total_ms",
    "downtime_ms",
    "time_to_protected_ms",
    "warnings",
    "exit_status",
    result="outcome",
    obstacle="blocker",
    lacks="issues",
)
@dataclass
class MigrationResult:
    """The result of one guest's migration, or in a dry run the expected result."""

    name: str
    uuid: str
    destination: str | None = None
    # One of "moved", "would-move" and "stayed", or in a drain also "arrived", "shut-off" and
    # "gone".
    outcome: str = "stayed"
    blocker: MigrationBlocker | None = None
    issues: list[HostIssue] = field(default_factory=list)
    # The evidence for the guest's predicted status on the destination.
    prediction: str | None = None
    before: Status | None = None
    after: Status | None = None
    total_ms: int | None = None
    downtime_ms: int | None = None
    time_to_protected_ms: int | None = None
    warnings: list[str] = field(default_factory=list)
    exit_status: ExitStatus = ExitStatus.ERROR
    # Nova's display name.
    instance_name: str | None = None

    @property
    def label(self) -> str:
        return format_domain_name(self.name, self.instance_name)


class Observer(Protocol):
    """Receives the progress of migrations, for display."""

    # Setting this event aborts the migration in progress, and prevents further migrations.
    cancel: threading.Event

    def on_planned(self, result: MigrationResult) -> None: ...

    def on_waiting(self, domain_name: str) -> None: ...

    def track_progress(
        self, domain_name: str
    ) -> AbstractContextManager[Callable[[JobStats], None]]: ...

    def on_finished(self, result: MigrationResult) -> None: ...


def check_distinct_hosts(source: Host, destination: Host) -> None:
    if source.uuid == destination.uuid:
        raise EptiError(
            f"{source.uri} and {destination.uri} are the same host, or share a host_uuid"
        )


def migrate_domain(
    source: Host, domain_name: str, destination: Host, options: MigrationOptions, observer: Observer
) -> MigrationResult:
    check_distinct_hosts(source, destination)
    domain = client.get_domain(source.connection, domain_name)
    result = MigrationResult(domain.name(), domain.UUIDString(), destination.uri)
    result.blocker = (
        check_nova_ownership(domain, options, result)
        or find_blocking_job(domain)
        or check_nova_server(source, domain, options)
    )
    if result.blocker:
        return result
    guest = SourceDomain.from_host(source, domain)
    plan = plan_for_destination(guest, destination, options)
    return run_migration(source, guest, destination, plan, options, observer)


def check_nova_ownership(
    domain: client.Domain, options: MigrationOptions, result: MigrationResult
) -> MigrationBlocker | None:
    """Set `result.instance_name`. Return a blocker if `domain` is Nova's, and --nova is not set."""
    if (instance := read_nova_instance(domain)) is None:
        return None
    result.instance_name = instance.name
    if options.compute:
        return None
    # A Nova domain's UUID equals the UUID of its instance.
    return MigrationBlocker(
        "nova-instance",
        "the domain is a Nova instance, and Nova's database, ports and volumes would not be"
        f" updated; pass --nova, or run `openstack server migrate --live-migration {result.uuid}`",
    )


def check_nova_server(
    source: Host, domain: client.Domain, options: MigrationOptions
) -> MigrationBlocker | None:
    """Return a blocker if `domain` is a Nova instance that Nova cannot migrate now."""
    if options.compute and read_nova_instance(domain):
        return check_server(options.compute, domain.UUIDString(), source)
    return None


def plan_for_destination(
    guest: SourceDomain, destination: Host, options: MigrationOptions
) -> MigrationPlan:
    readiness = destination.check_readiness(guest.xml)
    plan = plan_migration(
        guest.status, readiness, options.allow_exposed, options.allow_blocked, guest.xml
    )
    if plan.blocker:
        return plan
    match check_compatibility(
        guest.xml,
        guest.domain.connect(),
        destination.connection,
        not options.skip_cpu_check,
        get_provided_hazards(readiness),
    ):
        case MigrationBlocker() as blocker:
            return replace(plan, blocker=blocker)
        case HostIssue() as issue:
            plan = replace(plan, issues=[*plan.issues, issue])
    if options.compute and guest.nova:
        nova_host = find_nova_host(options.compute, destination)
        if isinstance(nova_host, MigrationBlocker):
            return replace(plan, blocker=nova_host)
        return replace(plan, nova_host=nova_host)
    if options.copy_storage:
        plan = replace(plan, storage=plan_storage(guest.domain, guest.xml, destination))
        if shortage := plan.storage.find_shortage(destination):
            return replace(plan, blocker=MigrationBlocker("no-room", shortage))
    return plan


def _create_job(
    domain: client.Domain, destination: Host, plan: MigrationPlan, options: MigrationOptions
) -> MigrationJob | NovaMigrationJob:
    if options.compute and plan.nova_host:
        return NovaMigrationJob(options.compute, plan.nova_host, domain, destination, options)
    return MigrationJob(domain, destination, options, [copy.target for copy in plan.storage.copies])


def _describe_copies(plan: MigrationPlan, result: MigrationResult) -> list[str]:
    """Return a warning for each disk that `plan` copies, for the outcome in `result`."""
    template = {
        "would-move": "the disk {0.target} would be copied to the pool '{0.pool_name}'",
        "moved": "the disk {0.target} was copied; the source keeps its stale '{0.volume_name}'",
        "stayed": "if the guest runs only on the source, delete any partial copy '{0.volume_name}'"
        " from the destination's pool '{0.pool_name}' before a retry",
    }[result.outcome]
    return list(map(template.format, plan.storage.copies))


def run_migration(
    source: Host,
    guest: SourceDomain,
    destination: Host,
    plan: MigrationPlan,
    options: MigrationOptions,
    observer: Observer,
) -> MigrationResult:
    domain = guest.domain
    result = MigrationResult(domain.name(), domain.UUIDString(), destination.uri)
    result.before, result.issues, result.blocker = guest.status, plan.issues, plan.blocker
    result.prediction = plan.prediction.evidence
    result.instance_name = guest.nova.name if guest.nova else None
    if options.postcopy and plan.may_block and not options.allow_blocked and not plan.blocker:
        options = replace(options, postcopy=False)
        result.issues = [*plan.issues, PRECOPY_ONLY]
    observer.on_planned(result)
    if observer.cancel.is_set():
        result.blocker = MigrationBlocker(
            "cancelled", "the migration was cancelled before it started"
        )
    if result.blocker:
        return result
    result.warnings += plan.storage.warnings
    if plan.nova_host and plan.may_block and not options.allow_blocked:
        result.warnings.append(NOVA_POSTCOPY_WARNING)
    if options.dry_run:
        result.outcome, result.exit_status = "would-move", plan.expected_status
        result.warnings += _describe_copies(plan, result)
        if plan.may_block:
            result.warnings.append(
                "under require, the destination refuses or pauses a guest that it cannot protect"
            )
        return result

    has_autostart = domain.isPersistent() and domain.autostart()
    job = _create_job(domain, destination, plan, options)
    with observer.track_progress(result.label) as report_progress:
        result.blocker = job.run_until_finished(observer.cancel, report_progress)
    if result.blocker:
        check_source_after_failure(source, result)
        result.warnings += _describe_copies(plan, result)
        # If only the destination's last reply was lost, the guest also runs on the destination.
        if not destination.connection.isAlive():
            result.warnings.append(
                f"verify that the domain is not also running on {destination.uri}"
            )
        return result

    result.outcome = "moved"
    result.warnings += _describe_copies(plan, result)
    result.total_ms, result.downtime_ms = round(1000 * job.duration_seconds), job.downtime_ms
    try:
        migrated_domain = destination.connection.lookupByUUIDString(result.uuid)
        try:
            wait_for_final_status(
                destination,
                migrated_domain,
                job.end_time,
                options.status_timeout_seconds,
                observer.cancel,
                result,
            )
        finally:
            # libvirt migrates the definition, but not the autostart flag.
            if has_autostart:
                migrated_domain.setAutostart(1)
    except libvirt.libvirtError as error:
        result.warnings.append(f"the domain was migrated, but a later call failed: {error}")
        if result.after is None:
            result.after = Status(State.UNKNOWN, ToolReason.UNREADABLE)
            result.exit_status = ExitStatus.UNKNOWN
    return result


def check_source_after_failure(source: Host, result: MigrationResult) -> None:
    """Record in `result` the guest's state on `source`, where it may no longer be running."""
    try:
        if (domain := source.find_active_domain(result.uuid)) is None:
            result.warnings.append("the domain is not running on the source; check the destination")
        elif (blocker := find_blocking_job(domain)) and blocker in (POSTCOPY_FAILED, INTERRUPTED):
            result.warnings.append(blocker.message)
        else:
            result.after = source.get_status(domain)
    except libvirt.libvirtError as error:
        result.warnings.append(
            f"the source is unreachable; check the domain on both hosts: {error}"
        )


def is_final_status(status: Status) -> bool:
    """Return whether `status` is final. Detection starts at the first return to user mode."""
    transient_reasons = (Reason.WARMING_UP, Reason.LAYOUT_CHANGED, ToolReason.UNREADABLE)
    return status.state is not State.PENDING and status.reason not in transient_reasons


def wait_for_final_status(
    host: Host,
    domain: client.Domain,
    arrival_time: float,
    timeout_seconds: float,
    cancel_event: threading.Event,
    result: MigrationResult,
) -> None:
    is_paused = domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED
    while True:
        status = host.get_status(domain)
        elapsed_seconds = time.monotonic() - arrival_time
        if (
            is_final_status(status)
            or is_paused
            or elapsed_seconds >= timeout_seconds
            or cancel_event.wait(POLL_SECONDS)
        ):
            break

    # A host on which EPTI is absent or off cannot detect the guest's KPTI.
    has_kpti = result.before is not None and result.before.reason is Reason.GUEST_KPTI
    if has_kpti and status.state is State.EXPOSED and status.reason in HOST_REASONS:
        status = replace(status, state=State.NOT_NEEDED, reason=Reason.GUEST_KPTI)
    result.after, result.exit_status = status, get_exit_status([status.state])
    if status.state is State.PROTECTED:
        result.time_to_protected_ms = round(1000 * elapsed_seconds)
    elif status.state is State.BLOCKED:
        record_blocked_arrival(host, status, result)
    elif status.state is State.PENDING and not is_paused:
        result.warnings.append(PENDING_WARNING)
        result.exit_status = ExitStatus.UNKNOWN


def record_blocked_arrival(host: Host, status: Status, result: MigrationResult) -> None:
    """Record in `result` that its guest is blocked on `host` with `status`, and the remedy."""
    warning = "the guest is paused, because its policy cannot be met"
    # Stock QEMU has no per-domain policy, and does not resume from an internal error.
    if status.offload:
        warning += "; it has no mitigation of its own, so it needs a cold boot with offload=off"
    elif status.managed:
        connect_argument = f"-c {shlex.quote(host.uri)}"
        warning += (
            f"; to run it without protection, use `epti {connect_argument} policy set {result.uuid}"
            f" --meltdown auto --live --wait`, then `virsh {connect_argument} resume {result.uuid}`"
        )
    result.warnings = [
        *(old_warning for old_warning in result.warnings if old_warning != PENDING_WARNING),
        warning,
    ]
    result.after, result.exit_status = status, ExitStatus.ERROR
