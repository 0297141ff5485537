"""The pages' view model: one entry per guest, merged from its domains on all hosts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...host.poller import MigrationProgress
from ...virt.phase import DESTINATION_PHASES, Phase
from .copies import DomainCopy, find_representative
from .hosts import Host, VmSummary
from .timeline import History


@dataclass(frozen=True)
class Migration:
    # The two hosts, which may be unreachable. Each is None if no snapshot included its domain.
    source: Host | None
    destination: Host | None
    vm: VmSummary
    is_postcopy: bool
    # The progress of the migration. None unless the source is reachable and reports it.
    transfer: MigrationProgress | None


@dataclass(frozen=True)
class GuestEntry:
    # The domain that represents the guest, and its host.
    vm: VmSummary
    host: Host
    history: History
    # Every host that has or had a domain for this guest.
    host_keys: Sequence[str]
    migration: Migration | None


def build_entries(copies: Sequence[DomainCopy], hosts: Mapping[str, Host]) -> list[GuestEntry]:
    """Group the `copies` of one UUID by guest. Sort running guests first, then by severity."""
    copies_by_representative: dict[DomainCopy, list[DomainCopy]] = {}
    for copy in copies:
        copies_by_representative.setdefault(find_representative(copy, copies), []).append(copy)
    entries = []
    for representative, guest_copies in copies_by_representative.items():
        # After a guest stops, its only remaining domain may be a definition on a previous host.
        listed_copies = [copy for copy in guest_copies if _get_vm(copy, hosts)]
        if not listed_copies:
            continue
        displayed_copy = max(listed_copies, key=lambda copy: copy.rank)
        host = hosts[displayed_copy.host_key]
        vm = host.vms[displayed_copy.guest.report.uuid]
        # A paused destination domain does not report a postcopy failure, so check every copy.
        if vm.guest.is_migrating and any(
            _has_failed_postcopy(copy, hosts) for copy in guest_copies
        ):
            vm = VmSummary.from_snapshot(
                replace(displayed_copy.guest, postcopy_failed=True), host.key, host.name
            )
        other_active_copies = (
            other_copy
            for other_copy in copies_by_representative
            if other_copy is not displayed_copy and other_copy.is_active
        )
        if displayed_copy.is_active and any(map(displayed_copy.is_concurrent, other_active_copies)):
            vm = replace(vm, has_duplicate=True)
        host_keys = [copy.host_key for copy in guest_copies]
        migration = _build_migration(vm, guest_copies, hosts)
        entries.append(GuestEntry(vm, host, representative.history, host_keys, migration))
    return sorted(entries, key=lambda entry: entry.vm.sort_key)


def _get_vm(copy: DomainCopy, hosts: Mapping[str, Host]) -> VmSummary | None:
    return hosts[copy.host_key].vms.get(copy.guest.report.uuid)


def _has_failed_postcopy(copy: DomainCopy, hosts: Mapping[str, Host]) -> bool:
    vm = _get_vm(copy, hosts)
    return vm is not None and vm.guest.postcopy_failed


def _build_migration(
    vm: VmSummary, guest_copies: Sequence[DomainCopy], hosts: Mapping[str, Host]
) -> Migration | None:
    active_copies = [copy for copy in guest_copies if copy.is_active]
    reachable_copies = [copy for copy in active_copies if not hosts[copy.host_key].snapshot.error]
    if not any(copy.guest.is_migrating for copy in reachable_copies):
        return None
    candidate_copies = [*reachable_copies, *active_copies]
    # The snapshots may be from different migration phases, so one domain may not appear to migrate.
    source_copy = next((copy for copy in candidate_copies if copy.is_source), None)
    destination_copy = next(
        (copy for copy in candidate_copies if copy.guest.phase in DESTINATION_PHASES), None
    )
    source_copy = source_copy or next(
        (copy for copy in candidate_copies if copy is not destination_copy), None
    )
    destination_copy = destination_copy or next(
        (copy for copy in candidate_copies if copy is not source_copy), None
    )
    phases = {copy.guest.phase for copy in active_copies}
    return Migration(
        hosts[source_copy.host_key] if source_copy else None,
        hosts[destination_copy.host_key] if destination_copy else None,
        vm,
        is_postcopy=not phases.isdisjoint((Phase.POSTCOPY_SOURCE, Phase.POSTCOPY_DESTINATION)),
        transfer=source_copy.guest.transfer
        if source_copy and source_copy in reachable_copies
        else None,
    )
