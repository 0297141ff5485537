"""Sample the VM exit rates of a host's domains."""

import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import libvirt

from ..core.errors import EptiError
from ..core.model import Caveat, Finding, ToolReason
from ..core.serialization import json_keys
from ..virt import client
from .collector import StatusCollector
from .duplicates import HostFingerprint, read_fingerprint


@dataclass(frozen=True)
class Sample:
    name: str
    meltdown: Finding
    timestamp: float
    counter_totals: dict[str, int]
    instance_name: str | None = None
    caveats: tuple[Caveat, ...] = ()


@dataclass(frozen=True)
class HostSamples:
    samples_by_uuid: Mapping[str, Sample] = field(default_factory=dict)
    fingerprint: HostFingerprint | None = None


@json_keys("name", "meltdown", "per_second", "uuid", "instance_name", "uri", "caveats")
@dataclass(frozen=True)
class Activity:
    uri: str
    uuid: str
    name: str
    instance_name: str | None
    meltdown: Finding
    # The rates per second, keyed by KVM's counter names. An unreadable rate is omitted.
    per_second: dict[str, float]
    caveats: tuple[Caveat, ...] = ()


def compute_activity(
    uri: str, uuid: str, previous_sample: Sample | None, sample: Sample
) -> Activity:
    rates = (
        client.compute_rates(
            previous_sample.counter_totals,
            sample.counter_totals,
            sample.timestamp - previous_sample.timestamp,
        )
        if previous_sample
        else {}
    )
    return Activity(
        uri, uuid, sample.name, sample.instance_name, sample.meltdown, rates, sample.caveats
    )


class HostSampler:
    """Reads the counters of one host over one connection, which it reopens after an error."""

    def __init__(self, uri: str, uuids: Collection[str]) -> None:
        """Sample the domains `uuids`, or all running domains if `uuids` is empty."""
        self._uri = uri
        self._uuids = list(uuids)
        self._exit_stack = ExitStack()
        # None while no connection is open.
        self.collector: StatusCollector | None = None
        self._instance_names: dict[str, str | None] = {}
        # Held during a read, which continues after the caller's timeout.
        self._lock = threading.Lock()

    def read_samples(self) -> HostSamples:
        if not self._lock.acquire(blocking=False):
            raise EptiError("no response to the previous query")
        try:
            if not self.collector:
                connection = self._exit_stack.enter_context(client.connect(self._uri))
                self.collector = StatusCollector.from_connection(connection)
            return self._read_host(self.collector)
        except libvirt.libvirtError:
            self.collector = None
            self._exit_stack.close()
            raise
        finally:
            self._lock.release()

    def close(self) -> None:
        if self._lock.acquire(blocking=False):
            self._exit_stack.close()

    def _read_host(self, collector: StatusCollector) -> HostSamples:
        all_stats = collector.read_stats(self._uuids, libvirt.VIR_DOMAIN_STATS_VCPU)
        timestamp = time.monotonic()
        samples = {}
        for domain_stats in all_stats:
            status, domain = collector.get_status(domain_stats), domain_stats.domain
            if not self._uuids and status.reason is ToolReason.NOT_RUNNING:
                continue
            if (uuid := domain.UUIDString()) not in self._instance_names:
                self._instance_names[uuid] = client.read_instance_name(domain)
            samples[uuid] = Sample(
                domain.name(),
                Finding(status.state, status.reason),
                timestamp,
                domain_stats.counters,
                self._instance_names[uuid],
                status.caveats,
            )
        return HostSamples(samples, read_fingerprint(collector, all_stats))
