"""Poll one host over a read-only connection, for the dashboard and the metrics."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import libvirt

from ..core.errors import EptiError
from ..core.model import Status, ToolReason
from ..status.collector import (
    PARALLEL_CALLS,
    StatusCollector,
    compute_lock,
    fetch_domain_xmls,
    map_concurrently,
)
from ..status.report import DomainReport
from ..system.local_host import LocalHost
from ..virt import client
from ..virt.phase import (
    FAILED_POSTCOPY_STATES,
    MIGRATION_PHASES,
    STANDBY_PHASES,
    DomainState,
    JobStats,
    Phase,
    get_phase,
    is_outgoing_migration,
)
from . import next_boot
from .check import HostCheck, build_host_check
from .next_boot import NextBootCheck
from .probe_inference import DomainXmls, get_cache_key

CHECK_INTERVAL_SECONDS = 60
# A change of a remote host's sampled guests invalidates its check. Other inputs rarely change.
REMOTE_CHECK_INTERVAL_SECONDS = 900
# A blocked libvirt call cannot be cancelled. After this time the poll is abandoned, and a new
# connection is opened.
ABANDON_SECONDS = 120
MAX_ABANDONED_POLLS = 4


@dataclass(frozen=True)
class MigrationProgress:
    """The progress of an outgoing migration."""

    total_bytes: int
    remaining_bytes: int
    bytes_per_second: int
    iteration: int
    elapsed_seconds: float


@dataclass(frozen=True)
class DomainSnapshot:
    report: DomainReport
    paused: bool = False
    # libvirt's ID, which is new for each QEMU process, and -1 for a domain that is shut off.
    domain_id: int = -1
    phase: Phase = Phase.NONE
    postcopy_failed: bool = False
    # The progress of the migration, or None unless the domain is the source of a migration.
    transfer: MigrationProgress | None = None
    # KVM's vCPU counters, summed over all vCPUs, and its VM statistics.
    counters: Mapping[str, int] = field(default_factory=dict)
    stats: Mapping[str, int] = field(default_factory=dict)
    libvirt_state: DomainState = (None, None)

    @property
    def is_migrating(self) -> bool:
        return self.phase in MIGRATION_PHASES


@dataclass(frozen=True)
class HostSnapshot:
    # The timestamp at which the counter read ended.
    time: float
    hostname: str | None = None
    guests: Sequence[DomainSnapshot] = ()
    host_check: HostCheck | None = None
    # The check of the next boot, or None for a remote host.
    next_boot: NextBootCheck | None = None
    # The error message, if the host could not be read.
    error: str | None = None
    # The timestamp at which the counter read started.
    start_time: float = 0.0
    host_uuid: str | None = None
    # Domains whose guest executes at the other end of a migration. `guests` omits them, so that a
    # sum over hosts counts each guest once.
    standby_guests: Sequence[DomainSnapshot] = ()

    @property
    def all_guests(self) -> list[DomainSnapshot]:
        return [*self.guests, *self.standby_guests]


class _PollSession:
    """A connection, and the state that is cached between polls."""

    def __init__(self, uri: str, timeout_seconds: float, read_progress: bool) -> None:
        self._uri = uri
        # A busy domain must not consume the host's whole timeout.
        self._call_timeout_seconds = timeout_seconds / 4
        # Further threads cost CPU time, so they start only if the calls are slow.
        self._start_interval_seconds = min(timeout_seconds / 100, 0.2)
        self._read_progress = read_progress
        self._exit_stack = ExitStack()
        self._connection: client.Connection | None = None
        self._collector: StatusCollector | None = None
        self._collector_expiry_time = 0.0
        self._cached_reports: dict[tuple[int, Status], DomainReport] = {}
        self._previous_guests: dict[tuple[str, int], DomainSnapshot] = {}
        self._cached_check: tuple[HostSnapshot, object] | None = None

    def poll_host(self) -> HostSnapshot:
        if self._connection:
            try:
                return self._read_snapshot(self._connection)
            except libvirt.libvirtError:
                # libvirt may have restarted since the last poll, so reconnect once.
                self.close()
        self._connection = self._exit_stack.enter_context(client.connect(self._uri))
        client.enable_keepalive(self._connection)
        return self._read_snapshot(self._connection)

    def close(self) -> None:
        self._connection = self._collector = None
        self._exit_stack.close()

    def _read_snapshot(self, connection: client.Connection) -> HostSnapshot:
        # A collector caches the host's CPU and its name, for which libvirt makes a DNS query.
        if not self._collector or time.monotonic() >= self._collector_expiry_time:
            self._collector, self._cached_check = StatusCollector.from_connection(connection), None
            check_interval_seconds = (
                CHECK_INTERVAL_SECONDS
                if self._collector.local_host
                else REMOTE_CHECK_INTERVAL_SECONDS
            )
            self._collector_expiry_time = time.monotonic() + check_interval_seconds
        collector = self._collector
        collector.local_host = collector.local_host and LocalHost()
        start_time = time.time()
        all_stats = collector.read_stats(extra_groups=libvirt.VIR_DOMAIN_STATS_VCPU)
        read_time = time.time()
        xmls = fetch_domain_xmls(
            all_stats, self._call_timeout_seconds, self._start_interval_seconds
        )
        reports = self._build_reports(collector, all_stats, xmls)
        xmls_by_uuid = {report.uuid: xml for report, xml in zip(reports, xmls, strict=True)}
        check_snapshot = self._check_host(collector, all_stats, xmls_by_uuid)
        all_job_stats = map_concurrently(
            self._read_job_stats,
            all_stats,
            PARALLEL_CALLS,
            self._call_timeout_seconds,
            self._start_interval_seconds,
        )
        with compute_lock:
            guests = list(map(self._build_domain_snapshot, all_stats, reports, all_job_stats))
        self._previous_guests = {(guest.report.uuid, guest.domain_id): guest for guest in guests}
        module_versions = collector.get_module_versions(reports)
        return replace(
            check_snapshot,
            host_check=check_snapshot.host_check
            and replace(check_snapshot.host_check, module_versions=module_versions),
            time=read_time,
            start_time=start_time,
            host_uuid=collector.host_uuid,
            guests=[guest for guest in guests if guest.phase not in STANDBY_PHASES],
            standby_guests=[guest for guest in guests if guest.phase in STANDBY_PHASES],
        )

    def _build_reports(
        self,
        collector: StatusCollector,
        all_stats: Sequence[client.DomainStats],
        xmls: Sequence[str | None],
    ) -> list[DomainReport]:
        collector.prefetch_host_data(all_stats)
        cached_reports, self._cached_reports = self._cached_reports, {}
        reports = []
        with compute_lock:
            for domain_stats, xml in zip(all_stats, xmls, strict=True):
                cache_key = hash(xml), collector.get_status(domain_stats)
                reports.append(
                    cached_reports.get(cache_key) or collector.build_report(domain_stats, xml)
                )
                # A remote domain's report depends only on `cache_key`.
                if xml and not collector.local_host:
                    self._cached_reports[cache_key] = reports[-1]
        return reports

    def _read_job_stats(self, domain_stats: client.DomainStats) -> JobStats | None:
        """Return the domain's job statistics, {} if it has no job, or None if they are unknown."""
        if domain_stats.status.reason is ToolReason.NOT_RUNNING:
            return {}
        if domain_stats.stats and not self._read_progress:
            return {}
        return client.read_job_stats(domain_stats)

    def _build_domain_snapshot(
        self, domain_stats: client.DomainStats, report: DomainReport, job_stats: JobStats | None
    ) -> DomainSnapshot:
        domain_id = domain_stats.domain.ID()
        previous_snapshot = self._previous_guests.get((report.uuid, domain_id))
        state = domain_stats.state
        previous_transfer = previous_snapshot.transfer if previous_snapshot else None
        transfer = previous_transfer if job_stats is None else _parse_progress(job_stats)
        phase = get_phase(
            state,
            has_outgoing_job=None if job_stats is None and not transfer else bool(transfer),
            previous_phase=previous_snapshot.phase if previous_snapshot else None,
            was_paused=bool(previous_snapshot and previous_snapshot.paused),
        )
        return DomainSnapshot(
            report,
            paused=state[0] == libvirt.VIR_DOMAIN_PAUSED,
            domain_id=domain_id,
            phase=phase,
            postcopy_failed=state in FAILED_POSTCOPY_STATES,
            transfer=transfer,
            counters=domain_stats.counters,
            stats=domain_stats.stats,
            libvirt_state=state,
        )

    def _check_host(
        self, collector: StatusCollector, all_stats: Sequence[client.DomainStats], xmls: DomainXmls
    ) -> HostSnapshot:
        # The check and `cache_key` use the same `xmls`, so a check that was computed without a
        # domain's XML is recomputed once that XML is readable.
        cache_key = get_cache_key(all_stats, xmls)
        if self._cached_check and self._cached_check[1] == cache_key:
            return self._cached_check[0]
        snapshot = HostSnapshot(
            time.time(),
            collector.hostname,
            host_check=build_host_check(self._uri, collector, all_stats, xmls=xmls),
            next_boot=next_boot.check_next_boot(collector.local_host)
            if collector.local_host
            else None,
        )
        self._cached_check = snapshot, cache_key
        return snapshot


def _parse_progress(job_stats: JobStats) -> MigrationProgress | None:
    if not is_outgoing_migration(job_stats):
        return None
    stat_names = ("data_total", "data_remaining", "memory_bps", "memory_iteration")
    total_bytes, remaining_bytes, bytes_per_second, iteration = (
        job_stats.get(stat_name, 0) for stat_name in stat_names
    )
    return MigrationProgress(
        total_bytes,
        remaining_bytes,
        bytes_per_second,
        iteration,
        job_stats.get("time_elapsed", 0) / 1000,
    )


class HostPoller:
    """Polls a host on demand. Concurrent callers share one poll, up to `timeout_seconds`."""

    def __init__(self, uri: str, timeout_seconds: float, *, read_progress: bool = False) -> None:
        """If `read_progress` is true, each poll also queries each running guest's job."""
        client.run_event_loop()
        self.uri = uri
        self._timeout_seconds = timeout_seconds
        self._create_session = partial(_PollSession, uri, timeout_seconds, read_progress)
        self._session = self._create_session()
        self._lock = threading.Lock()
        self._pending_polls: list[Future[HostSnapshot]] = []
        self._start_time = 0.0

    def poll_host(self) -> HostSnapshot:
        try:
            return self._start_poll().result(self._timeout_seconds)
        except TimeoutError:
            return HostSnapshot(
                time.time(), error=f"no response within {self._timeout_seconds:g} seconds"
            )

    def _start_poll(self) -> Future[HostSnapshot]:
        with self._lock:
            if self._pending_polls and not (latest_poll := self._pending_polls[-1]).done():
                self._pending_polls = [
                    future for future in self._pending_polls if not future.done()
                ]
                is_recent = time.monotonic() - self._start_time < max(
                    ABANDON_SECONDS, self._timeout_seconds
                )
                if is_recent or len(self._pending_polls) > MAX_ABANDONED_POLLS:
                    return latest_poll
                self._session = self._create_session()
            else:
                del self._pending_polls[-1:]
            poll_future: Future[HostSnapshot] = Future()
            self._pending_polls.append(poll_future)
            self._start_time = time.monotonic()
            threading.Thread(
                target=self._run_poll, args=(self._session, poll_future), daemon=True
            ).start()
            return poll_future

    def _run_poll(self, session: _PollSession, poll_future: Future[HostSnapshot]) -> None:
        try:
            snapshot = session.poll_host()
        except Exception as error:
            # Any error makes this host unknown, and must not affect other hosts.
            if not isinstance(error, EptiError | libvirt.libvirtError):
                logging.exception("cannot read %s", self.uri)
            snapshot = HostSnapshot(time.time(), error=str(error) or repr(error))
        if snapshot.error or session is not self._session:
            session.close()
        poll_future.set_result(snapshot)
