"""Tracking of each guest across snapshots and hosts, and recording of its history."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from ...host.poller import DomainSnapshot, HostSnapshot
from ...virt.phase import Phase
from . import timeline
from .copies import DomainCopy, find_predecessor
from .hosts import Host
from .timeline import Change, Description, FleetChange, History

# The maximum number of retained copies whose domain no longer exists on its host.
MAX_REMOVED_COPIES = 20_000


class Tracker:
    """Records snapshots and outages as guest histories.

    The methods are not thread-safe. A History may be read from any thread.
    """

    def __init__(self, start_time: float) -> None:
        self.fleet_history = History(start_time)
        # The domain copies, keyed by UUID and then by host key.
        self._copies: dict[str, dict[str, DomainCopy]] = {}
        # Each host's latest successful snapshot, and the UUIDs in it, keyed by host key.
        self._snapshots_by_host: dict[str, HostSnapshot] = {}
        self._uuids_by_host: dict[str, set[str]] = {}
        self._unreachable_keys: set[str] = set()
        self._removed_copies: OrderedDict[tuple[str, str], None] = OrderedDict()

    def get_copies(self, uuid: str) -> list[DomainCopy]:
        return list(self._copies.get(uuid, {}).values())

    def record_outage(self, host: Host) -> set[str]:
        """Record an outage of `host` since its last snapshot. Return the affected UUIDs."""
        if host.key in self._snapshots_by_host and host.key not in self._unreachable_keys:
            self._unreachable_keys.add(host.key)
            timestamp = self._snapshots_by_host[host.key].time
            self._add_host_change(host, timestamp, timeline.describe_outage(None))
            for copy in self._get_outage_copies(host):
                self._add_changes(copy, host, timestamp, [timeline.describe_outage(copy.guest)])
        return self._uuids_by_host.get(host.key, set())

    def record_snapshot(self, host: Host) -> set[str]:
        """Record the successful snapshot `host.snapshot`. Return the affected UUIDs."""
        snapshot, previous_snapshot = host.snapshot, self._snapshots_by_host.get(host.key)
        recovery_descriptions = []
        if previous_snapshot and host.key in self._unreachable_keys:
            self._unreachable_keys.remove(host.key)
            recovery_descriptions = [
                timeline.describe_recovery(snapshot.time - previous_snapshot.time)
            ]
            self._add_host_change(host, snapshot.time, *recovery_descriptions)
            for copy in self._get_outage_copies(host):
                self._add_changes(copy, host, snapshot.time, recovery_descriptions)
        guests = {guest.report.uuid: guest for guest in snapshot.all_guests}
        removed_uuids = self._uuids_by_host.get(host.key, set()) - guests.keys()
        for uuid in removed_uuids:
            self._record_stop(self._copies[uuid][host.key], host, None)
        for guest in guests.values():
            self._record_guest(host, guest, previous_snapshot, recovery_descriptions)
        self._snapshots_by_host[host.key], self._uuids_by_host[host.key] = snapshot, set(guests)
        affected_uuids = removed_uuids | guests.keys()
        for uuid in affected_uuids:
            if len(self._copies[uuid]) > 1:
                _link_histories(self.get_copies(uuid))
        while len(self._removed_copies) > MAX_REMOVED_COPIES:
            self._delete_copy(*next(iter(self._removed_copies)))
        return affected_uuids

    def remove_host(self, host_key: str) -> set[str]:
        """Remove the host `host_key`, an alias of another host. Return the affected UUIDs."""
        affected_uuids = {uuid for uuid, copies in self._copies.items() if host_key in copies}
        for uuid in affected_uuids:
            self._delete_copy(uuid, host_key)
        self._snapshots_by_host.pop(host_key, None)
        self._uuids_by_host.pop(host_key, None)
        self._unreachable_keys.discard(host_key)
        return affected_uuids

    def _delete_copy(self, uuid: str, host_key: str) -> None:
        self._removed_copies.pop((uuid, host_key), None)
        del self._copies[uuid][host_key]
        if not self._copies[uuid]:
            del self._copies[uuid]

    def _get_outage_copies(self, host: Host) -> list[DomainCopy]:
        """Return the copies on `host`, except inactive copies with a successor on another host."""
        copies = [self._copies[uuid][host.key] for uuid in self._uuids_by_host[host.key]]
        return [copy for copy in copies if copy.is_active or not self._has_successor(copy)]

    def _has_successor(self, copy: DomainCopy) -> bool:
        """Return whether the history of the inactive `copy` continues on another host."""
        uuid_copies = self.get_copies(copy.guest.report.uuid)
        return any(
            other_copy.history is copy.history and other_copy.rank > copy.rank
            for other_copy in uuid_copies
        )

    def _record_guest(
        self,
        host: Host,
        guest: DomainSnapshot,
        previous_snapshot: HostSnapshot | None,
        recovery_descriptions: Sequence[Description],
    ) -> None:
        snapshot, uuid = host.snapshot, guest.report.uuid
        copy = self._copies.get(uuid, {}).get(host.key)
        is_same_process = copy and guest.report.running and copy.guest.domain_id == guest.domain_id
        if copy and copy.is_active and is_same_process:
            descriptions = list(timeline.describe_changes(copy.guest, guest))
            self._update_copy(copy, guest, snapshot)
            self._add_fleet_changes(
                host, self._add_changes(copy, host, snapshot.time, descriptions)
            )
            return
        if copy and copy.is_active:
            self._record_stop(copy, host, None if guest.report.running else guest)
        self._removed_copies.pop((uuid, host.key), None)
        if copy and not copy.is_listed and copy.guest.report.name != guest.report.name:
            copy = None
        if copy and not guest.report.running:
            self._update_copy(copy, guest, snapshot)
            return

        new_copy = DomainCopy(host.key, guest, History(snapshot.time))
        if copy and copy.has_executed and not self._has_successor(copy):
            new_copy.history = copy.history
        elif recovery_descriptions:
            self._add_changes(new_copy, host, snapshot.time, recovery_descriptions)
        self._copies.setdefault(uuid, {})[host.key] = new_copy
        self._update_copy(new_copy, guest, snapshot)
        # A host's first snapshot is the initial state, and records no change.
        if previous_snapshot and guest.report.running:
            new_copy.absent_time = previous_snapshot.start_time
            descriptions = list(timeline.describe_changes(None, guest))
            # The fleet's history gets only the start, without the three initial verdicts.
            self._add_fleet_changes(
                host, self._add_changes(new_copy, host, snapshot.time, descriptions)[:1]
            )

    @staticmethod
    def _update_copy(copy: DomainCopy, guest: DomainSnapshot, snapshot: HostSnapshot) -> None:
        copy.guest, copy.is_listed = guest, True
        if copy.is_executing:
            copy.first_execution_time = min(copy.first_execution_time, snapshot.time)
            copy.last_execution_time = snapshot.start_time

    def _record_stop(self, copy: DomainCopy, host: Host, definition: DomainSnapshot | None) -> None:
        """Record that `copy` stopped.

        `definition` is the shut-off domain, or None if the host no longer has the domain.
        """
        if copy.is_active:
            descriptions = list(timeline.describe_stop(copy.guest, definition))
            self._add_fleet_changes(
                host, self._add_changes(copy, host, host.snapshot.time, descriptions)
            )
            copy.stop_time = host.snapshot.time
        if definition:
            copy.guest = definition
        else:
            copy.is_listed = False
            self._removed_copies[copy.guest.report.uuid, copy.host_key] = None

    @staticmethod
    def _add_changes(
        copy: DomainCopy, host: Host, timestamp: float, descriptions: Sequence[Description]
    ) -> list[Change]:
        report = copy.guest.report
        changes = [
            Change(timestamp, host.name, report.name, report.uuid, *description)
            for description in descriptions
        ]
        if changes:
            copy.history.add_changes(changes)
        return changes

    def _add_fleet_changes(self, host: Host, changes: Sequence[Change]) -> None:
        if changes:
            copy = self._copies.get(changes[0].uuid, {}).get(host.key)
            instance_name = copy.guest.report.instance_name if copy else None
            self.fleet_history.add_changes(
                FleetChange(**vars(change), host_key=host.key, instance_name=instance_name)
                for change in changes
            )

    def _add_host_change(self, host: Host, timestamp: float, description: Description) -> None:
        self._add_fleet_changes(host, [Change(timestamp, host.name, "", "", *description)])


def _link_histories(copies: Sequence[DomainCopy]) -> None:
    """Merge the histories of those `copies` that are one guest, and separate all others."""
    for copy in copies:
        if copy.is_linked or not copy.is_active or copy.guest.phase is Phase.STARTING:
            continue
        if predecessor := find_predecessor(copy, copies):
            history = copy.history
            predecessor.history.add_changes(reversed(history.changes))
            for other_copy in copies:
                if other_copy.history is history:
                    other_copy.history = predecessor.history
            copy.is_linked = True
    # If source and destination both run after a migration, they are two guests.
    for first_copy, second_copy in combinations(copies, 2):
        if first_copy.history is second_copy.history and first_copy.is_concurrent(second_copy):
            second_copy.history = replace(first_copy.history)
