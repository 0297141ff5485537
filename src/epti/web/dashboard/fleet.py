"""The cached state of all hosts. Pages read only this cache, and never block on libvirt."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Self

from ...host.poller import HostPoller, HostSnapshot
from .aliases import AliasGroups
from .entries import GuestEntry, Migration, build_entries
from .hosts import Host, VmSummary
from .poll_limiter import PollLimiter, get_max_wait_seconds
from .timeline import Change
from .tracker import Tracker


class Fleet:
    """A context manager that polls each URI on a separate thread."""

    def __init__(
        self, uris: Sequence[str], interval_seconds: float, timeout_seconds: float
    ) -> None:
        self.interval_seconds = interval_seconds
        self.start_time = time.time()
        # A longer gap between snapshots is an outage, even if this process was suspended.
        self._max_snapshot_gap_seconds = interval_seconds + 2 * (
            timeout_seconds + get_max_wait_seconds(len(uris))
        )
        self._poll_limiter = PollLimiter()
        # `hosts` and `_entries` are replaced atomically under the lock, so readers need no lock.
        self._lock = threading.Lock()
        self.hosts = {host.key: host for host in map(Host.from_uri, uris)}
        self._entries: dict[str, list[GuestEntry]] = {}
        self.pollers = {
            uri_key: HostPoller(host.uri, timeout_seconds, read_progress=True)
            for uri_key, host in self.hosts.items()
        }
        self._aliases = AliasGroups(list(self.hosts))
        self._tracker = Tracker(self.start_time)
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        for uri_key in self.pollers:
            threading.Thread(target=self._run_poll_loop, args=(uri_key,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()

    def _run_poll_loop(self, uri_key: str) -> None:
        delay_seconds = 0.0
        while not self._stop_event.wait(delay_seconds):
            start_time = time.monotonic()
            try:
                with self._poll_limiter.admit_poll():
                    snapshot = self.refresh_host(uri_key)
            except Exception as error:
                # If this thread exited, the pages would show stale verdicts indefinitely.
                logging.exception("cannot refresh host %s", self.pollers[uri_key].uri)
                snapshot = HostSnapshot(time.time(), error=repr(error))
                self._record_snapshot(uri_key, snapshot)
            # Limit polling to a duty cycle of 50%, if the host is slow or this process is busy.
            elapsed_seconds = time.monotonic() - start_time
            delay_seconds = (
                self.interval_seconds
                if snapshot.error
                else max(self.interval_seconds - elapsed_seconds, elapsed_seconds)
            )

    def refresh_host(self, uri_key: str) -> HostSnapshot:
        """Poll the URI identified by `uri_key`, update the fleet, and return the snapshot."""
        snapshot = self.pollers[uri_key].poll_host()
        self._record_snapshot(uri_key, snapshot)
        return snapshot

    def _record_snapshot(self, uri_key: str, snapshot: HostSnapshot) -> None:
        with self._lock:
            self._aliases.record_snapshot(uri_key, snapshot)
            host_key = self._aliases.get_primary_key(uri_key)
            hosts, changed_uuids = dict(self.hosts), set[str]()
            uri = self.pollers[uri_key].uri
            if host_key == uri_key:
                hosts.setdefault(uri_key, Host.from_uri(uri))
            elif hosts.pop(uri_key, None):
                logging.warning("%s is the same host as %s", uri, hosts[host_key].uri)
                changed_uuids |= self._tracker.remove_host(uri_key)
            if self._aliases.get_preferred_key(uri_key) in (uri_key, None):
                previous_host = hosts[host_key]
                gap_seconds = snapshot.time - (previous_host.last_response_time or snapshot.time)
                if snapshot.error or gap_seconds > self._max_snapshot_gap_seconds:
                    changed_uuids |= self._tracker.record_outage(previous_host)
                if snapshot.error:
                    hosts[host_key] = previous_host.apply_failure(snapshot)
                else:
                    hosts[host_key] = previous_host.apply_snapshot(snapshot)
                    changed_uuids |= self._tracker.record_snapshot(hosts[host_key])
            self._publish_hosts(hosts, changed_uuids)

    def _publish_hosts(self, hosts: dict[str, Host], changed_uuids: Iterable[str]) -> None:
        entries = dict(self._entries)
        for uuid in changed_uuids:
            entries[uuid] = build_entries(self._tracker.get_copies(uuid), hosts)
            if not entries[uuid]:
                del entries[uuid]
        self.hosts, self._entries = hosts, entries

    def get_host(self, uri_key: str) -> Host | None:
        """Return the host of the URI identified by `uri_key`, or None if there is none."""
        return self.hosts.get(self._aliases.get_primary_key(uri_key))

    def get_vms(self) -> list[VmSummary]:
        """Return one VM for each guest."""
        return [entry.vm for entries in self._entries.values() for entry in entries]

    def get_entries(self, uuid: str) -> list[GuestEntry]:
        """Return the guests with this `uuid`, running guests first, then by severity."""
        return self._entries.get(uuid, [])

    def find_entries(self, uuid: str, uri_key: str) -> list[GuestEntry]:
        """Return the guest with `uuid` that is or was on the host of `uri_key`.

        If no domain with `uuid` has been recorded on that host, return every guest with `uuid`.
        """
        entries, host_key = self.get_entries(uuid), self._aliases.get_primary_key(uri_key)
        if not uri_key:
            return entries
        if matching_entries := [entry for entry in entries if host_key in entry.host_keys]:
            return matching_entries
        with self._lock:
            was_on_host = any(copy.host_key == host_key for copy in self._tracker.get_copies(uuid))
        return [] if was_on_host else entries

    def get_migrations(self) -> list[Migration]:
        """Return the migrations in progress, with failed postcopy migrations first."""
        migrations = [
            entry.migration
            for entries in self._entries.values()
            for entry in entries
            if entry.migration
        ]
        return sorted(
            migrations,
            key=lambda migration: (
                not migration.vm.guest.postcopy_failed,
                migration.vm.report.name,
            ),
        )

    def get_recent_changes(self) -> Sequence[Change]:
        """Return the changes of all hosts and guests, the newest first."""
        return self._tracker.fleet_history.changes
