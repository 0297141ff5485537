"""The source or destination host of a migration."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import libvirt

from ..core.model import Status
from ..host.readiness import Readiness, check_readiness
from ..virt import client
from ..virt.cpu import Cpu


class Host:
    def __init__(self, uri: str, connection: client.Connection) -> None:
        self.uri = uri
        self.connection = connection
        # The free space of storage pools, by name. Each is read once, and a drain subtracts the
        # disks that it copies.
        self.free_pool_bytes: dict[str, int] = {}

    @cached_property
    def hostname(self) -> str:
        return str(self.connection.getHostname())

    def open_copy(self) -> AbstractContextManager["Host"]:
        """Open another connection to this host."""
        return open_host(self.uri)

    @cached_property
    def cpu(self) -> Cpu:
        return Cpu.from_connection(self.connection)

    @cached_property
    def uuid(self) -> str | None:
        return client.parse_xml(self.connection.getCapabilities()).findtext("host/uuid")

    def check_readiness(self, guest_xml: client.Element) -> Readiness:
        return check_readiness(self.connection, guest_xml)

    def get_status(self, domain: client.Domain) -> Status:
        return self.cpu.refine_status(client.read_stats(domain, wait=True).status)

    def get_available_memory_kib(self) -> int:
        """Return the host's free memory plus its buffers and page cache."""
        memory_stats = self.connection.getMemoryStats(libvirt.VIR_NODE_MEMORY_STATS_ALL_CELLS)
        return sum(memory_stats.get(stat_name, 0) for stat_name in ("free", "buffers", "cached"))

    def find_active_domain(self, uuid: str) -> client.Domain | None:
        """Return the domain with `uuid` if it is active on this host, or else None."""
        domain = client.lookup_domain(self.connection, uuid)
        return domain if domain is not None and domain.isActive() else None


@contextmanager
def open_host(uri: str) -> Iterator[Host]:
    client.run_event_loop()
    with client.connect(uri, write=True) as connection:
        client.enable_keepalive(connection)
        yield Host(uri, connection)
