"""Check and run one live migration through Nova's API."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import libvirt

from ..nova.cloud import CloudError
from ..nova.compute import FINAL_MIGRATION_STATUSES, Compute, Migration
from ..virt import client
from .downtime import DowntimeMeter
from .host import Host
from .job import BaseMigrationJob, JobStats, MigrationOptions, report_job_progress
from .plan import MigrationBlocker

POLL_SECONDS = 1.0
# The time after which polling stops: once requests began to fail, or an abort became necessary.
GRACE_SECONDS = 120.0
MAX_CAUSE_LOOKUPS = 5
MIGRATABLE_STATUSES = ("ACTIVE", "PAUSED")


def check_server(compute: Compute, uuid: str, source: Host) -> MigrationBlocker | None:
    """Return a blocker unless Nova can migrate the server `uuid` from `source` now."""
    try:
        server = compute.find_server(uuid)
    except CloudError as error:
        return MigrationBlocker("nova-failed", str(error))
    if server is None:
        problem = f"Nova has no server {uuid}; check --os-cloud, and that its user is an admin"
    elif server.task_state:
        return MigrationBlocker("busy", f"Nova's task '{server.task_state}' is in progress")
    elif server.hypervisor_hostname is None:
        problem = "Nova does not show the server's host; check that the user is an admin"
    elif server.hypervisor_hostname != source.hostname:
        problem = f"Nova records the server on {server.hypervisor_hostname}, not {source.hostname}"
    elif server.status not in MIGRATABLE_STATUSES:
        problem = f"Nova cannot live-migrate a server with the status {server.status}"
    else:
        return None
    return MigrationBlocker("nova-state", problem)


def find_nova_host(compute: Compute, destination: Host) -> str | MigrationBlocker:
    """Return Nova's name of `destination`, or a blocker if Nova cannot schedule to it."""
    try:
        service = compute.find_service(destination.hostname)
    except CloudError as error:
        return MigrationBlocker("nova-failed", str(error))
    if service is None:
        return MigrationBlocker("nova-host", f"Nova has no hypervisor {destination.hostname}")
    if (service.state, service.status) != ("up", "enabled"):
        problem = f"nova-compute on {service.host} is {service.state} and {service.status}"
        return MigrationBlocker("nova-host", problem)
    return service.host


class NovaMigrationJob(BaseMigrationJob):
    """Has the interface of MigrationJob. libvirt only provides the progress and the downtime."""

    def __init__(
        self,
        compute: Compute,
        nova_host: str,
        domain: client.Domain,
        destination: Host,
        options: MigrationOptions,
    ) -> None:
        self.compute = compute
        self.nova_host = nova_host
        super().__init__(domain, destination, options)
        self._uuid = domain.UUIDString()
        self._abort_reason: MigrationBlocker | None = None

    def run_until_finished(
        self, cancel_event: threading.Event, report_progress: Callable[[JobStats], None]
    ) -> MigrationBlocker | None:
        """Run the job. Return None if the guest has migrated, or else the migration blocker."""
        downtime_meter = DowntimeMeter(self.domain, self.destination.connection)
        try:
            earlier_uuids = {item.uuid for item in self.compute.list_live_migrations(self._uuid)}
        except CloudError as error:
            return MigrationBlocker("nova-failed", str(error))
        with downtime_meter.subscribe_to_events():
            start_time = time.monotonic()
            try:
                request_id = self.compute.start_live_migration(self._uuid, self.nova_host)
            except CloudError as error:
                # Only a client error shows that Nova has not started the migration.
                if error.http_status and error.http_status < 500:
                    return MigrationBlocker("nova-failed", str(error))
                return self._build_unfinished_blocker(str(error))
            outcome = self._monitor_migration(earlier_uuids, cancel_event, report_progress)
            if isinstance(outcome, MigrationBlocker):
                return outcome
            if outcome.status != "completed":
                return self._abort_reason or self._classify_failure(outcome, request_id)
            self.duration_seconds = time.monotonic() - start_time
            # Nova completes its own steps while the guest already runs on the destination.
            self.end_time = downtime_meter.resume_time or time.monotonic()
            self.downtime_ms = downtime_meter.wait_for_downtime(downtime_meter.has_seen_postcopy)
            return None

    def _monitor_migration(
        self,
        earlier_uuids: set[str],
        cancel_event: threading.Event,
        report_progress: Callable[[JobStats], None],
    ) -> Migration | MigrationBlocker:
        """Return the new migration once it has ended, or a blocker if its outcome is unknown."""
        start_time = healthy_time = time.monotonic()
        is_abort_accepted = False
        while True:
            elapsed_seconds = time.monotonic() - start_time
            self._abort_reason = self._abort_reason or self.options.get_abort_reason(
                cancel_event, elapsed_seconds, "try a longer --timeout"
            )
            try:
                migrations = self.compute.list_live_migrations(self._uuid)
                migration = next(
                    (item for item in migrations if item.uuid not in earlier_uuids), None
                )
                if migration and migration.status in FINAL_MIGRATION_STATUSES:
                    # Nova accepts another request only after it has cleared the task.
                    server = self.compute.find_server(self._uuid)
                    if not (server and server.task_state == "migrating"):
                        return migration
                elif migration and self._abort_reason and not is_abort_accepted:
                    # Nova refuses an abort in some statuses. The next iteration retries.
                    self.compute.abort_live_migration(self._uuid, migration.id)
                    is_abort_accepted = True
                problem = f"its status is {migration.status if migration else 'not recorded'}"
                is_running = migration and migration.status not in FINAL_MIGRATION_STATUSES
                if is_running and not self._abort_reason:
                    healthy_time = time.monotonic()
            except CloudError as error:
                problem = str(error)
            if time.monotonic() - healthy_time > GRACE_SECONDS:
                return self._build_unfinished_blocker(problem)
            # The libvirt job may not have started, or may have ended.
            with suppress(libvirt.libvirtError):
                report_job_progress(self.domain, report_progress)
            time.sleep(POLL_SECONDS)

    def _build_unfinished_blocker(self, problem: str) -> MigrationBlocker:
        return MigrationBlocker(
            "nova-unfinished",
            f"Nova may still migrate the guest ({problem}); see `openstack server migration list"
            f" --server {self._uuid}`",
        )

    def _wait_for_failure_cause(self, request_id: str) -> str | None:
        """Return the cause, which Nova records only after the migration's final status, or None."""
        with suppress(CloudError):
            for _ in range(MAX_CAUSE_LOOKUPS):
                if cause := self.compute.find_failure_cause(self._uuid, request_id):
                    return cause
                time.sleep(POLL_SECONDS)
        return None

    def _classify_failure(self, migration: Migration, request_id: str | None) -> MigrationBlocker:
        cause = self._wait_for_failure_cause(request_id) if request_id else None
        message = (
            f"Nova's migration to {self.nova_host} ended with the status {migration.status}"
            f" ({cause or 'Nova reports no cause'}); see `openstack server event list {self._uuid}`"
            " and the logs of nova-compute"
        )
        if migration.status == "cancelled":
            return MigrationBlocker("cancelled", message)
        # Nova sets "error" if the scheduler or the destination rejects the request, and "failed"
        # if libvirt's job fails. Only the former is cheap enough to retry on other destinations.
        if migration.status == "error":
            with suppress(CloudError):
                server = self.compute.find_server(self._uuid)
                if server and server.status in MIGRATABLE_STATUSES:
                    return MigrationBlocker("refused", message)
        return MigrationBlocker("failed", message)
