"""Detect the domains that are listed twice because two URIs refer to one host.

Cloned machines can share a host name and a host UUID. So only a domain that also has the same UUID
and ID under both URIs is a duplicate, and never an exposed domain of one that is not exposed.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..core.model import State
from ..virt import client
from .collector import StatusCollector


@dataclass(frozen=True)
class HostFingerprint:
    # The host name, the host UUID, and the URI's path, such as /system.
    identity: tuple[str, str | None, str]
    is_local: bool
    # The ID of each domain and whether it is exposed, by UUID.
    domain_keys: Mapping[str, Hashable]


def read_fingerprint(
    collector: StatusCollector, all_stats: Sequence[client.DomainStats]
) -> HostFingerprint:
    uri_path = urlsplit(collector.connection.getURI()).path
    return HostFingerprint(
        (collector.hostname, collector.host_uuid, uri_path),
        collector.local_host is not None,
        {
            stats.domain.UUIDString(): (stats.domain.ID(), stats.status.state is State.EXPOSED)
            for stats in all_stats
        },
    )


def find_duplicate_uuids(fingerprints: Sequence[HostFingerprint | None]) -> list[set[str]]:
    """Return, for each of `fingerprints`, the UUIDs of the domains that another one represents.

    A local URI takes precedence, because it can read the host's files, and then the first URI.
    """
    duplicate_uuids: list[set[str]] = [set() for _ in fingerprints]
    seen_keys = set()
    indexed_fingerprints = [(index, item) for index, item in enumerate(fingerprints) if item]
    for index, fingerprint in sorted(indexed_fingerprints, key=lambda pair: not pair[1].is_local):
        for uuid, domain_key in fingerprint.domain_keys.items():
            if (key := (fingerprint.identity, uuid, domain_key)) in seen_keys:
                duplicate_uuids[index].add(uuid)
            seen_keys.add(key)
    return duplicate_uuids
