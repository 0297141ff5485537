"""Collect domain reports over read-only connections, without blocking on a busy domain."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import libvirt

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.model import Status, ToolReason
from ..system.local_host import LocalHost
from ..system.versions import ModuleVersions, get_module_versions
from ..virt import client, probe
from ..virt.client import is_local_uri
from ..virt.cpu import Cpu
from . import assessment, report

# libvirtd processes at most five concurrent calls for each connection.
PARALLEL_CALLS = 4
# If no XMLDesc call returns within this time, the remaining domains are treated as busy. libvirt's
# own timeout is 30 seconds.
XML_TIMEOUT_SECONDS = 2.0
# The delays before a read is retried. Another client holds a monitor for about 1 ms.
RETRY_DELAYS_SECONDS = (0.02, 0.1)

# Serializes the CPU-bound work of all hosts' threads. A thread that waits for this lock sleeps,
# while one that waits for the interpreter lock wakes periodically, and delays HTTP requests. No
# libvirt call that can block may be made under it.
compute_lock = threading.Lock()

BUSY_PAUSE_REASONS = (
    libvirt.VIR_DOMAIN_PAUSED_MIGRATION,
    libvirt.VIR_DOMAIN_PAUSED_STARTING_UP,
    libvirt.VIR_DOMAIN_PAUSED_SAVE,
    libvirt.VIR_DOMAIN_PAUSED_SNAPSHOT,
)


def is_busy(domain_stats: client.DomainStats) -> bool:
    """Return whether XMLDesc would block on a job of the domain in `domain_stats`."""
    is_paused = domain_stats.record.get("state.state") == libvirt.VIR_DOMAIN_PAUSED
    return (
        is_paused
        and domain_stats.record.get("state.reason") in BUSY_PAUSE_REASONS
        and not domain_stats.stats
    )


def _is_idle_probe(domain_stats: client.DomainStats) -> bool:
    """Return whether the domain in `domain_stats` is a probe domain that is not running.

    A running domain is reported even if it has the name of a probe domain.
    """
    is_running = domain_stats.record.get("state.state") == libvirt.VIR_DOMAIN_RUNNING
    return probe.is_probe(domain_stats.domain) and not is_running


def _add_stats_error(domain_stats: client.DomainStats) -> client.DomainStats:
    """Distinguish a libvirt or QEMU without VM statistics from a busy monitor."""
    if (
        domain_stats.stats
        or domain_stats.status.reason is not ToolReason.UNREADABLE
        or is_busy(domain_stats)
    ):
        return domain_stats
    stats_error = client.get_stats_error(domain_stats.domain)
    return replace(domain_stats, stats_error=stats_error) if stats_error else domain_stats


def map_concurrently[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    thread_count: int,
    timeout_seconds: float,
    start_interval_seconds: float = 0.0,
) -> list[Result | None]:
    """Return `function(item)` for each of `items`, computed on up to `thread_count` threads.

    The threads start `start_interval_seconds` apart, so fast calls use only one.

    If no call returns within `timeout_seconds`, the missing results are None. A libvirt call cannot
    be cancelled, so its thread is abandoned; an executor would join it at exit.
    """
    indexed_items = iter(list(enumerate(items)))
    results: list[Result | None] = [None] * len(items)
    failures: list[Exception] = []
    is_abandoned = False
    last_completion_time = time.monotonic()

    def run_worker() -> None:
        nonlocal last_completion_time
        try:
            for index, item in indexed_items:
                if is_abandoned or failures:
                    return
                results[index] = function(item)
                last_completion_time = time.monotonic()
        except Exception as error:
            failures.append(error)

    workers: list[threading.Thread] = []
    for _ in items[:thread_count]:
        if workers:
            workers[-1].join(start_interval_seconds)
            if not workers[-1].is_alive():
                break
        workers.append(threading.Thread(target=run_worker, daemon=True))
        workers[-1].start()
    # Join the workers instead of waiting for each result, because those waits would take longer
    # than the calls.
    for worker in workers:
        while (
            worker.is_alive()
            and (remaining_seconds := last_completion_time + timeout_seconds - time.monotonic()) > 0
        ):
            worker.join(remaining_seconds)
    is_abandoned = True
    if failures:
        raise failures[0]
    return list(results)


class StatusCollector:
    """Reads the status of one host's domains."""

    def __init__(self, connection: client.Connection, local_host: LocalHost | None) -> None:
        """Create a collector for `connection`. `local_host` is None for a remote host."""
        self.connection = connection
        self.local_host = local_host

    @classmethod
    def from_connection(cls, connection: client.Connection) -> Self:
        # getURI resolves an alias.
        return cls(connection, LocalHost() if is_local_uri(connection.getURI()) else None)

    @cached_property
    def hostname(self) -> str:
        return str(self.connection.getHostname())

    @cached_property
    def host_uuid(self) -> str | None:
        return client.parse_xml(self.connection.getCapabilities()).findtext("host/uuid")

    @cached_property
    def _cpu(self) -> Cpu:
        return Cpu.from_connection(self.connection)

    def assess_domain(self, domain: DomainConfig) -> assessment.Assessment | None:
        if not self.local_host:
            return assessment.read_record(domain, self.hostname)
        local_assessment = assessment.assess_domain(domain, self.local_host)
        # The daemon runs as root, so it can read files that this process cannot.
        lacks_isolation = local_assessment.siblings_isolated is None
        lacks_version = local_assessment.qemu is not None and not local_assessment.qemu.version
        if not (lacks_isolation or lacks_version) or not (
            host_record := assessment.read_record(domain, self.hostname)
        ):
            return local_assessment
        return replace(
            local_assessment,
            siblings_isolated=(
                host_record if lacks_isolation else local_assessment
            ).siblings_isolated,
            qemu=(lacks_version and host_record.qemu) or local_assessment.qemu,
        )

    def get_module_versions(self, reports: Sequence[report.DomainReport]) -> ModuleVersions | None:
        """Return the host's module versions. A remote host's are from the newest host record."""
        if self.local_host:
            return get_module_versions(self.local_host)
        newest_report = max(reports, key=lambda item: item.recorded or "", default=None)
        return newest_report.module_versions if newest_report else None

    def get_status(self, domain_stats: client.DomainStats) -> Status:
        if domain_stats.status.reason is not ToolReason.NO_MODULES:
            return domain_stats.status
        return self._cpu.refine_status(domain_stats.status)

    def read_stats(
        self, domain_names: Sequence[str] = (), extra_groups: int = 0
    ) -> list[client.DomainStats]:
        """Return the statistics of the domains in `domain_names`, sorted by name.

        If `domain_names` is empty, return the statistics of all domains.
        """
        if domain_names:
            domains = filter(
                None,
                (
                    client.lookup_domain(self.connection, domain_name)
                    for domain_name in domain_names
                ),
            )
            domains_by_uuid = {domain.UUIDString(): domain for domain in domains}
            all_stats = [
                client.read_stats(domain, extra_groups) for domain in domains_by_uuid.values()
            ]
        else:
            all_stats = client.read_all_stats(self.connection, extra_groups)
            all_stats = [
                domain_stats for domain_stats in all_stats if not _is_idle_probe(domain_stats)
            ]
        for delay_seconds in RETRY_DELAYS_SECONDS:
            unreadable_domains = [
                domain_stats.domain
                for domain_stats in all_stats
                if domain_stats.status.reason is ToolReason.UNREADABLE and not is_busy(domain_stats)
            ]
            if not unreadable_domains:
                break
            time.sleep(delay_seconds)
            all_stats += client.read_stats_list(unreadable_domains, extra_groups)
            all_stats = list(
                {
                    domain_stats.domain.UUIDString(): domain_stats for domain_stats in all_stats
                }.values()
            )
        all_stats = list(map(_add_stats_error, all_stats))
        return sorted(all_stats, key=lambda domain_stats: domain_stats.domain.name())

    def build_reports(
        self, all_stats: Sequence[client.DomainStats], extra_timeout_seconds: float = 0.0
    ) -> list[report.DomainReport]:
        """Return the reports. `extra_timeout_seconds` allows for the threads of other hosts."""
        xmls = fetch_domain_xmls(
            all_stats,
            XML_TIMEOUT_SECONDS + extra_timeout_seconds,
            start_interval_seconds=extra_timeout_seconds / PARALLEL_CALLS,
        )
        self.prefetch_host_data(all_stats)
        with compute_lock:
            return list(map(self.build_report, all_stats, xmls))

    def prefetch_host_data(self, all_stats: Sequence[client.DomainStats]) -> None:
        """Cache the results of the libvirt calls that `build_report` makes for `all_stats`."""
        _ = self.hostname
        if any(domain_stats.status.reason is ToolReason.NO_MODULES for domain_stats in all_stats):
            _ = self._cpu

    def build_report(
        self, domain_stats: client.DomainStats, xml: str | None
    ) -> report.DomainReport:
        domain, xml_error = None, None
        try:
            domain = DomainConfig.from_xml(xml) if xml else None
        except EptiError as error:
            # Invalid XML of one domain must not fail the report of the whole host.
            xml_error = str(error)
        domain_report = report.build_report(
            domain_stats.domain.name(),
            domain_stats.domain.UUIDString(),
            self.get_status(domain_stats),
            domain,
            self.assess_domain(domain) if domain else None,
            domain_stats.stats_error,
        )
        return replace(domain_report, policy_error=xml_error) if xml_error else domain_report


def fetch_domain_xmls(
    all_stats: Sequence[client.DomainStats],
    timeout_seconds: float,
    start_interval_seconds: float = 0.0,
) -> list[str | None]:
    """Return each domain's XML, or None for a domain that is busy or no longer exists."""

    def fetch_xml(domain_stats: client.DomainStats) -> str | None:
        try:
            return None if is_busy(domain_stats) else str(domain_stats.domain.XMLDesc())
        except libvirt.libvirtError:
            return None

    return map_concurrently(
        fetch_xml, all_stats, PARALLEL_CALLS, timeout_seconds, start_interval_seconds
    )
