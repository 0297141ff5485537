"""Estimation of EPTI's overhead for a running VM, from its VM exit rates and the cost model."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import libvirt

from ..core.model import State
from ..core.serialization import json_keys
from ..status.collector import StatusCollector
from ..status.report import DomainReport
from ..virt import client
from ..virt.hosts import visit_hosts
from . import costs

SAMPLE_SECONDS = 1.0
CALIBRATION = "paper"


@json_keys(
    "uri",
    "name",
    "uuid",
    "instance_name",
    "exits_per_second",
    "epti_exits_per_second",
    "modelled_cpu",
    "complete",
)
@dataclass(frozen=True)
class Overhead:
    uri: str
    name: str
    uuid: str
    instance_name: str | None
    exits_per_second: float
    epti_exits_per_second: float
    # The modelled overhead, as a fraction of one CPU.
    modelled_cpu: float
    # False if trampolines are in use: VMFUNC causes no VM exit, so `modelled_cpu` is a lower bound.
    complete: bool


def compute_cpu_fraction(exit_rates: Mapping[str, float]) -> float:
    cycles = costs.compute_epti_host_cycles(
        CALIBRATION, exit_rates["exits"], exit_rates["epti_exits"]
    )
    return cycles / costs.CYCLES_PER_MICROSECOND / 1e6


def _estimate_host_overheads(uri: str, reports: Sequence[DomainReport]) -> list[Overhead]:
    reports_by_uuid = {report.uuid: report for report in reports}
    with client.connect(uri) as connection:
        collector = StatusCollector.from_connection(connection)
        first_stats = collector.read_stats(extra_groups=libvirt.VIR_DOMAIN_STATS_VCPU)
        start_time = time.monotonic()
        time.sleep(SAMPLE_SECONDS)
        second_stats = collector.read_stats(extra_groups=libvirt.VIR_DOMAIN_STATS_VCPU)
        elapsed_seconds = time.monotonic() - start_time

    first_counters = {
        domain_stats.domain.UUIDString(): domain_stats.counters for domain_stats in first_stats
    }
    overheads = []
    for domain_stats in second_stats:
        if (report := reports_by_uuid.get(domain_stats.domain.UUIDString())) is None:
            continue
        state = domain_stats.status.state
        rates = client.compute_rates(
            first_counters.get(report.uuid, {}),
            domain_stats.counters,
            elapsed_seconds,
        )
        if state in (State.PROTECTED, State.PROTECTED_SLOW) and {"exits", "epti_exits"} <= {*rates}:
            overheads.append(
                Overhead(
                    uri,
                    report.name,
                    report.uuid,
                    report.instance_name,
                    rates["exits"],
                    rates["epti_exits"],
                    compute_cpu_fraction(rates),
                    complete=state is State.PROTECTED_SLOW,
                )
            )
    return overheads


def estimate_overheads(
    reports_by_uri: Mapping[str, Sequence[DomainReport]], timeout_seconds: float
) -> list[Overhead]:
    """Return the overhead of each protected domain whose exit counters are readable."""
    host_results = visit_hosts(
        lambda uri: _estimate_host_overheads(uri, reports_by_uri[uri]),
        list(reports_by_uri),
        timeout_seconds + SAMPLE_SECONDS,
    )
    return [overhead for host_result in host_results for overhead in host_result.value or ()]
