"""Run and monitor one libvirt migration job."""

import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import libvirt

from ..nova.compute import Compute
from ..virt import client
from .downtime import DowntimeMeter
from .host import Host
from .plan import MigrationBlocker

POLL_SECONDS = 0.2

# Matches the refusal message of EPTI's QEMU within libvirt's error message.
QEMU_REFUSAL = re.compile(
    r"(EPTI cannot protect the incoming guest|The incoming guest requires EPTI).*"
)

# libvirt's statistics of a job.
type JobStats = Mapping[str, Any]


@dataclass(frozen=True)
class MigrationOptions:
    allow_exposed: bool = False
    allow_blocked: bool = False
    dry_run: bool = False
    # The timeout for the migration, or 0 for no timeout.
    timeout_seconds: float = 3600
    # The timeout for the guest's final status on the destination.
    status_timeout_seconds: float = 10
    migrate_uri: str | None = None
    # The bandwidth limit, in MiB/s.
    bandwidth: int | None = None
    postcopy: bool = False
    auto_converge: bool = False
    tls: bool = False
    p2p: bool = False
    copy_storage: bool = False
    skip_cpu_check: bool = False
    # Nova's API, or None if Nova's instances are refused.
    compute: Compute | None = None

    def get_abort_reason(
        self, cancel_event: threading.Event, elapsed_seconds: float, timeout_remedy: str
    ) -> MigrationBlocker | None:
        if cancel_event.is_set():
            return MigrationBlocker("cancelled", "the migration was cancelled")
        if 0 < self.timeout_seconds < elapsed_seconds:
            return MigrationBlocker(
                "timeout",
                f"the migration did not finish in {self.timeout_seconds:g} s; {timeout_remedy}",
            )
        return None

    def get_flags(self, is_persistent: bool, disk_targets: Sequence[str] = ()) -> int:
        enabled_by_flag = {
            libvirt.VIR_MIGRATE_LIVE: True,
            libvirt.VIR_MIGRATE_POSTCOPY: self.postcopy,
            libvirt.VIR_MIGRATE_PERSIST_DEST | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE: is_persistent,
            libvirt.VIR_MIGRATE_AUTO_CONVERGE: self.auto_converge,
            # With this flag and an empty list, libvirt would copy every disk.
            libvirt.VIR_MIGRATE_NON_SHARED_DISK: bool(disk_targets),
            libvirt.VIR_MIGRATE_TLS: self.tls,
            libvirt.VIR_MIGRATE_PEER2PEER: self.p2p,
        }
        return sum(flag for flag, is_enabled in enabled_by_flag.items() if is_enabled)

    def get_parameters(self, disk_targets: Sequence[str] = ()) -> dict[str, object]:
        parameters = {
            libvirt.VIR_MIGRATE_PARAM_URI: self.migrate_uri,
            libvirt.VIR_MIGRATE_PARAM_BANDWIDTH: self.bandwidth,
            libvirt.VIR_MIGRATE_PARAM_MIGRATE_DISKS: list(disk_targets) or None,
        }
        return {name: value for name, value in parameters.items() if value is not None}


class BaseMigrationJob:
    """The parameters of a migration, and its times once `run_until_finished` has returned."""

    def __init__(self, domain: client.Domain, destination: Host, options: MigrationOptions) -> None:
        self.domain = domain
        self.destination = destination
        self.options = options
        self.duration_seconds = 0.0
        self.end_time = 0.0
        self.downtime_ms: int | None = None


class MigrationJob(BaseMigrationJob):
    """Runs libvirt's blocking migration call on a thread, to monitor and abort the job."""

    def __init__(
        self,
        domain: client.Domain,
        destination: Host,
        options: MigrationOptions,
        disk_targets: Sequence[str] = (),
    ) -> None:
        """`disk_targets` names the disks to copy, such as "vda"."""
        self.disk_targets = disk_targets
        super().__init__(domain, destination, options)
        self._error: Exception | None = None
        self._end_event = threading.Event()
        self._in_postcopy = False

    def run_until_finished(
        self, cancel_event: threading.Event, report_progress: Callable[[JobStats], None]
    ) -> MigrationBlocker | None:
        """Run the job. Return None if the guest has migrated, or else the migration blocker."""
        downtime_meter = DowntimeMeter(self.domain, self.destination.connection)
        with downtime_meter.subscribe_to_events():
            abort_reason = self._monitor_job(cancel_event, report_progress)
            # The job can succeed even though an abort was requested.
            if self._error is None:
                self.downtime_ms = downtime_meter.wait_for_downtime(self._in_postcopy)
                return None
            return abort_reason or classify_error(self._error)

    def _monitor_job(
        self, cancel_event: threading.Event, report_progress: Callable[[JobStats], None]
    ) -> MigrationBlocker | None:
        start_time = time.monotonic()
        threading.Thread(target=self._call_migrate_api, daemon=True).start()
        abort_reason = None
        while not self._end_event.wait(POLL_SECONDS):
            if not self._in_postcopy:
                abort_reason = abort_reason or self._get_abort_reason(
                    cancel_event, time.monotonic() - start_time
                )
            # The job may not have started, or may just have ended. The next iteration retries.
            with suppress(libvirt.libvirtError):
                if stats := report_job_progress(self.domain, report_progress):
                    self._control_job(stats, abort_reason is not None)
        self.duration_seconds = self.end_time - start_time
        return abort_reason

    def _get_abort_reason(
        self, cancel_event: threading.Event, elapsed_seconds: float
    ) -> MigrationBlocker | None:
        if not (cancel_event.is_set() or self.destination.connection.isAlive()):
            return MigrationBlocker("link-lost", "the connection to the destination was lost")
        return self.options.get_abort_reason(
            cancel_event, elapsed_seconds, "try --auto-converge, --postcopy or a longer --timeout"
        )

    def _control_job(self, stats: JobStats, should_abort: bool) -> None:
        if should_abort:
            self.domain.abortJob()
        elif self.options.postcopy and not self._in_postcopy and is_first_pass_done(stats):
            self.domain.migrateStartPostCopy()
            self._in_postcopy = True

    def _call_migrate_api(self) -> None:
        try:
            flags = self.options.get_flags(self.domain.isPersistent(), self.disk_targets)
            parameters = self.options.get_parameters(self.disk_targets)
            if self.options.p2p:
                self.domain.migrateToURI3(self.destination.uri, parameters, flags)
            else:
                self.domain.migrate3(self.destination.connection, parameters, flags)
        except Exception as error:
            self._error = error
        self.end_time = time.monotonic()
        self._end_event.set()


def report_job_progress(
    domain: client.Domain, report_progress: Callable[[JobStats], None]
) -> JobStats | None:
    """Report and return the statistics of the outgoing migration of `domain`, if it has one."""
    stats: JobStats = domain.jobStats()
    if stats.get("operation") != libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT:
        return None
    report_progress(stats)
    return stats


def classify_error(error: Exception) -> MigrationBlocker:
    """Return the blocker for an `error` of libvirt's migration call."""
    if refusal_match := QEMU_REFUSAL.search(str(error)):
        return MigrationBlocker(
            "refused", f"the destination refused it: {refusal_match[0].strip()}"
        )
    return MigrationBlocker("failed", f"the migration failed: {error}")


def is_first_pass_done(stats: JobStats) -> bool:
    return bool(stats.get("memory_iteration", 0) > 1)
