"""Detection of URIs that refer to the same host.

Cloned machines can share a host name and a host UUID, as do the system and session daemons of one
machine. Merging such hosts would hide guests, so two URIs must also list the same domains.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...host.poller import HostSnapshot

# URIs are polled at different times, so a difference must persist for this number of polls of each
# URI.
CONFIRMATION_COUNT = 3

# Each domain's UUID and ID.
type DomainSet = frozenset[tuple[str, int]]


@dataclass(frozen=True)
class Fingerprint:
    poll_time: float
    host_identity: tuple[str | None, str | None]
    domains: DomainSet
    is_local: bool


@dataclass
class DomainComparison:
    """The recent differences between the domains of two URIs."""

    poll_times: frozenset[float] = frozenset()
    # The sets are shared with other comparisons, whose number is quadratic in the cloned hosts.
    domain_pairs: tuple[tuple[DomainSet, DomainSet], ...] = ()

    def add_fingerprints(
        self, first_fingerprint: Fingerprint, second_fingerprint: Fingerprint
    ) -> None:
        poll_times = frozenset((first_fingerprint.poll_time, second_fingerprint.poll_time))
        if poll_times.isdisjoint(self.poll_times):
            self.poll_times = poll_times
            domain_pair = first_fingerprint.domains, second_fingerprint.domains
            self.domain_pairs = (*self.domain_pairs, domain_pair)[-CONFIRMATION_COUNT:]

    def has_persistent_difference(self) -> bool:
        differences = [first_set ^ second_set for first_set, second_set in self.domain_pairs]
        return len(differences) == CONFIRMATION_COUNT and bool(frozenset.intersection(*differences))


class AliasGroups:
    """Groups URI keys by host. One key of each group, the primary key, identifies the host."""

    def __init__(self, uri_keys: Sequence[str]) -> None:
        self._primary_keys = {uri_key: uri_key for uri_key in uri_keys}
        self._fingerprints: dict[str, Fingerprint] = {}
        self._failing_keys = set(uri_keys)
        self._comparisons: dict[frozenset[str], DomainComparison] = {}

    def get_primary_key(self, uri_key: str) -> str:
        """Return the primary key of the host of `uri_key`, or `uri_key` if it is unknown."""
        return self._primary_keys.get(uri_key, uri_key)

    def get_preferred_key(self, uri_key: str) -> str | None:
        """Return the key of the URI whose snapshots represent the host of `uri_key`.

        Return None if all URIs of that host are unreachable. A local URI is preferred, because its
        snapshots include data from the host's files.
        """
        reachable_keys = [
            other_key
            for other_key in self._get_group(uri_key)
            if other_key not in self._failing_keys
        ]
        return min(
            reachable_keys,
            key=lambda other_key: not self._fingerprints[other_key].is_local,
            default=None,
        )

    def record_snapshot(self, uri_key: str, snapshot: HostSnapshot) -> None:
        """Update the group of `uri_key` from `snapshot`. A failing URI stays in its group."""
        if snapshot.error:
            self._failing_keys.add(uri_key)
            return
        self._failing_keys.discard(uri_key)
        self._fingerprints[uri_key] = Fingerprint(
            snapshot.time,
            (snapshot.hostname, snapshot.host_uuid),
            frozenset((guest.report.uuid, guest.domain_id) for guest in snapshot.all_guests),
            is_local=snapshot.next_boot is not None,
        )
        if self._primary_keys[uri_key] == uri_key and len(self._get_group(uri_key)) > 1:
            return
        host_keys = [
            other_key
            for other_key in self._fingerprints
            if self._primary_keys[other_key] == other_key != uri_key
        ]
        matching_keys = (
            other_key for other_key in host_keys if self._is_same_host(uri_key, other_key)
        )
        self._primary_keys[uri_key] = next(matching_keys, uri_key)

    def _get_group(self, uri_key: str) -> list[str]:
        primary_key = self._primary_keys[uri_key]
        return [
            other_key
            for other_key, other_primary_key in self._primary_keys.items()
            if other_primary_key == primary_key
        ]

    def _is_same_host(self, uri_key: str, primary_key: str) -> bool:
        first_fingerprint, second_fingerprint = (
            self._fingerprints[uri_key],
            self._fingerprints[primary_key],
        )
        if first_fingerprint.host_identity != second_fingerprint.host_identity:
            return False
        comparison = self._comparisons.setdefault(
            frozenset((uri_key, primary_key)), DomainComparison()
        )
        comparison.add_fingerprints(first_fingerprint, second_fingerprint)
        is_candidate = (
            self._primary_keys[uri_key] == primary_key
            or first_fingerprint.domains == second_fingerprint.domains
            # Cloned machines have the same inactive definitions, whose ID is -1.
            or any(
                domain_id >= 0
                for _, domain_id in first_fingerprint.domains & second_fingerprint.domains
            )
        )
        return is_candidate and not comparison.has_persistent_difference()
