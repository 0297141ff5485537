"""Collect the domain reports of several hosts, and select one domain for each guest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import libvirt

from ..core.domain_xml import find_instance_uuid
from ..core.model import ToolReason
from ..core.serialization import json_keys
from ..system.versions import ModuleVersions
from ..virt import client, phase
from ..virt.workers import visit_hosts_in_processes
from .collector import PARALLEL_CALLS, XML_TIMEOUT_SECONDS, StatusCollector, map_concurrently
from .duplicates import HostFingerprint, find_duplicate_uuids, read_fingerprint
from .report import DomainReport

# Each further host extends the timeout of XMLDesc by this time. The threads of all hosts share the
# interpreter lock, so a call may wait for them although its domain is not busy.
XML_SECONDS_PER_HOST = 0.1


@dataclass(frozen=True, order=True)
class DomainRank:
    """A sort key. Among the domains with one UUID, the highest rank represents the guest."""

    is_executing: bool = False
    # The priority of the domain's migration phase, or 0 for an inactive domain.
    priority: int = 0


@json_keys("uri", "domains", "error", "modules", modules="module_versions")
@dataclass(frozen=True)
class HostReport:
    uri: str
    domains: Sequence[DomainReport] = ()
    # The error message, if the host could not be read.
    error: str | None = None
    # The rank of each domain, by UUID.
    ranks: Mapping[str, DomainRank] = field(default_factory=dict)
    # None if the host is remote and has no host record.
    module_versions: ModuleVersions | None = None
    # The Nova display name of each domain that was requested by that name, by UUID.
    instance_names: Mapping[str, str] = field(default_factory=dict)
    # None if only one URI was queried.
    fingerprint: HostFingerprint | None = None


def collect_host_reports(
    uris: Sequence[str],
    domain_names: Sequence[str],
    *,
    include_inactive: bool,
    timeout_seconds: float,
) -> list[HostReport]:
    """Query `uris` concurrently, and return one report for each URI.

    Inactive domains are omitted, unless `include_inactive` is true or they are in `domain_names`.
    Pass the result to `select_domains` if `domain_names` is not empty.
    """
    extra_timeout_seconds = min((len(uris) - 1) * XML_SECONDS_PER_HOST, timeout_seconds / 2)

    def collect_host_report(uri: str) -> HostReport:
        with client.connect(uri) as connection:
            collector = StatusCollector.from_connection(connection)
            instance_names = client.find_instances(
                connection,
                {name for name in domain_names if not client.lookup_domain(connection, name)},
            )
            all_stats = [
                domain_stats
                for domain_stats in collector.read_stats([*domain_names, *instance_names])
                if include_inactive
                or domain_names
                or domain_stats.status.reason is not ToolReason.NOT_RUNNING
            ]
            reports = collector.build_reports(all_stats, extra_timeout_seconds)
            return HostReport(
                uri,
                reports,
                ranks=_read_ranks(all_stats),
                module_versions=collector.get_module_versions(reports),
                instance_names=instance_names,
                fingerprint=read_fingerprint(collector, all_stats) if len(uris) > 1 else None,
            )

    return [
        result.value or HostReport(result.uri, error=result.error)
        for result in visit_hosts_in_processes(collect_host_report, uris, timeout_seconds)
    ]


def is_named(report: DomainReport, name_or_uuid: str) -> bool:
    """Return whether `name_or_uuid` is the libvirt name or the UUID of `report`."""
    is_uuid = name_or_uuid.lower().replace("-", "") == report.uuid.replace("-", "")
    return is_uuid or name_or_uuid == report.name


def select_domains(
    hosts: Sequence[HostReport], domain_names: Sequence[str]
) -> tuple[list[HostReport], list[str]]:
    """Return `hosts` with only the domains in `domain_names`, and the names that match none.

    A libvirt name or a UUID on any host takes precedence over a Nova display name.
    """
    if not domain_names:
        return list(hosts), []
    reports = [report for host in hosts for report in host.domains]
    instance_names = {uuid: name for host in hosts for uuid, name in host.instance_names.items()}
    uuids_by_name = {
        name: {report.uuid for report in reports if is_named(report, name)}
        or {find_instance_uuid(name, instance_names)} - {None}
        for name in domain_names
    }
    selected_uuids = {uuid for uuids in uuids_by_name.values() for uuid in uuids}
    return [
        replace(host, domains=[report for report in host.domains if report.uuid in selected_uuids])
        for host in hosts
    ], [name for name, uuids in uuids_by_name.items() if not uuids]


def _read_ranks(all_stats: Sequence[client.DomainStats]) -> dict[str, DomainRank]:
    def read_ambiguous_job_stats(domain_stats: client.DomainStats) -> phase.JobStats | None:
        # The source and the destination of a migration both have this state. In any other state the
        # rank does not depend on the job.
        is_ambiguous = domain_stats.state == phase.PAUSED_FOR_MIGRATION
        return client.read_job_stats(domain_stats) if is_ambiguous else {}

    all_job_stats: Sequence[phase.JobStats | None] = [{}] * len(all_stats)
    if any(domain_stats.state == phase.PAUSED_FOR_MIGRATION for domain_stats in all_stats):
        all_job_stats = map_concurrently(
            read_ambiguous_job_stats, all_stats, PARALLEL_CALLS, XML_TIMEOUT_SECONDS
        )
    return {
        domain_stats.domain.UUIDString(): _compute_rank(domain_stats, job_stats)
        for domain_stats, job_stats in zip(all_stats, all_job_stats, strict=True)
    }


def _compute_rank(domain_stats: client.DomainStats, job_stats: phase.JobStats | None) -> DomainRank:
    if domain_stats.status.reason is ToolReason.NOT_RUNNING:
        return DomainRank()
    has_outgoing_job = None if job_stats is None else phase.is_outgoing_migration(job_stats)
    domain_phase = phase.get_phase(
        domain_stats.state, has_outgoing_job, previous_phase=None, was_paused=False
    )
    is_paused = domain_stats.state[0] == libvirt.VIR_DOMAIN_PAUSED
    return DomainRank(
        phase.is_guest_executing(domain_phase, is_paused), phase.get_phase_priority(domain_phase)
    )


def deduplicate_guests(hosts: Sequence[HostReport], *, include_inactive: bool) -> list[HostReport]:
    """Return `hosts` without the domains whose guest is represented under another URI.

    If `include_inactive` is true, every inactive domain is retained.
    """
    ranks_by_uuid: dict[str, dict[int, DomainRank]] = defaultdict(dict)
    duplicate_uuids = find_duplicate_uuids([host.fingerprint for host in hosts])
    for host_index, host in enumerate(hosts):
        for uuid, rank in host.ranks.items():
            if uuid not in duplicate_uuids[host_index]:
                ranks_by_uuid[uuid][host_index] = rank
    host_indices_by_uuid = {uuid: _select_hosts(ranks) for uuid, ranks in ranks_by_uuid.items()}
    return [
        replace(
            host,
            domains=[
                report
                for report in host.domains
                if host_index in host_indices_by_uuid[report.uuid]
                or (
                    include_inactive
                    and not report.running
                    and host_index in ranks_by_uuid[report.uuid]
                )
            ],
        )
        for host_index, host in enumerate(hosts)
    ]


def _select_hosts(ranks: Mapping[int, DomainRank]) -> list[int]:
    """Return the indices of the hosts to list, given one UUID's `ranks` by host index."""
    best_index = max(ranks, key=ranks.__getitem__)
    best_rank = ranks[best_index]
    # Executing domains are distinct guests, such as clones. If all domains are inactive, they may
    # also be distinct guests.
    if best_rank.is_executing or best_rank == DomainRank():
        return [host_index for host_index, rank in ranks.items() if rank == best_rank]
    return [best_index]
