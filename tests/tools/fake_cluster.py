"""Several hosts, each a private instance of libvirt's test driver, with scripted migrations.

The domain states match those of libvirt's QEMU driver, which epti.virt.phase lists.
"""

from contextlib import contextmanager
from urllib.parse import urlsplit

import libvirt
from fake_host import UUID, build_domain_xml
from fake_libvirt import build_kvm_stats, build_libvirt_error

from epti.virt import client

OUTGOING_JOB_STATS = {
    "operation": libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT,
    "data_total": 8 << 30,
    "data_remaining": 2 << 30,
}
EXPOSED_STATS = build_kvm_stats("exposed", "guest-la57")


class ClusterHost:
    def __init__(self, node_file, hostname):
        self.connection = libvirt.open(f"test://{node_file}")
        self.connection.getHostname = lambda: hostname
        self.connection.cluster_host = self
        self.is_unreachable = False
        self.domain = None
        # `record` is merged into the domain's statistics. `job` is the result of jobStats, or an
        # exception to raise.
        self.record, self.job = {}, {}

    def define_domain(self, name="web", uuid=UUID):
        self.domain = self.connection.defineXML(
            build_domain_xml(name=name, uuid=uuid, domain_type="test")
        )

    def start_domain(self, name="web", kvm_stats=None, uuid=UUID):
        self.define_domain(name, uuid)
        self.domain.create()
        self.set_state("RUNNING", "BOOTED", kvm_stats or build_kvm_stats())

    def set_state(self, state, reason, kvm_stats=None, job=None):
        self.record = (kvm_stats or {}) | {
            "state.state": getattr(libvirt, f"VIR_DOMAIN_{state}"),
            "state.reason": getattr(libvirt, f"VIR_DOMAIN_{state}_{reason}"),
        }
        self.job = job or {}

    def stop_domain(self, reason="DESTROYED", undefine=False):
        self.domain.destroy()
        self.set_state("SHUTOFF", reason)
        if undefine:
            self.domain.undefine()

    def get_job(self):
        if isinstance(self.job, Exception):
            raise self.job
        return self.job


class Cluster:
    """A set of hosts. The URI fake://KEY/ANY connects to `hosts[KEY]`."""

    def __init__(self, monkeypatch, directory):
        self.node_file = directory / "node.xml"
        self.node_file.write_text("<node/>")
        self.hosts = {}
        self.failing_uris = set()
        stats_class = client.DomainStats
        monkeypatch.setattr(client, "connect", self.connect)
        monkeypatch.setattr("epti.status.collector.is_local_uri", lambda _: True)
        monkeypatch.setattr(
            client,
            "DomainStats",
            lambda domain, record: stats_class(
                domain, record | domain.connect().cluster_host.record
            ),
        )
        monkeypatch.setattr(
            libvirt.virDomain, "jobStats", lambda domain: domain.connect().cluster_host.get_job()
        )

    def add_host(self, host_key, hostname=None):
        self.hosts[host_key] = ClusterHost(self.node_file, hostname or host_key)
        return self.hosts[host_key]

    @contextmanager
    def connect(self, uri):
        yield ConnectionProxy(self, uri)


class ConnectionProxy:
    """A connection proxy that raises libvirtError while its host or URI is unreachable."""

    def __init__(self, cluster, uri):
        self._cluster, self._uri = cluster, uri

    def __getattr__(self, attribute_name):
        host = self._cluster.hosts[urlsplit(self._uri).hostname]
        if host.is_unreachable or self._uri in self._cluster.failing_uris:
            raise build_libvirt_error(f"no route to {self._uri}")
        return getattr(host.connection, attribute_name)


def generate_migration_steps(source, destination, name="web", postcopy=False, undefine=False):
    """Simulate the migration of the domain `name`, and yield the name of each stage.

    The domain is protected on `source` and exposed on `destination`.
    """
    source.job = OUTGOING_JOB_STATS
    destination.start_domain(name)
    destination.set_state("PAUSED", "STARTING_UP")
    yield "setup"
    destination.set_state("PAUSED", "MIGRATION")
    yield "precopy"
    source.set_state("PAUSED", "MIGRATION", build_kvm_stats(), OUTGOING_JOB_STATS)
    yield "switchover"
    if postcopy:
        source.set_state("PAUSED", "POSTCOPY", build_kvm_stats(), OUTGOING_JOB_STATS)
        destination.set_state("RUNNING", "POSTCOPY")
        yield "postcopy"
    destination.set_state("RUNNING", "MIGRATED", EXPOSED_STATS)
    yield "finished"
    source.stop_domain("MIGRATED", undefine)
    yield "confirmed"
