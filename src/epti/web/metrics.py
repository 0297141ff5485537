"""The Prometheus exporter for each host's verdicts and counters. See docs/metrics.md."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import parse_qs
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..core.model import OFFLOAD_HAZARDS, ExemptionState, ExitStatus, State
from ..core.output import print_line
from ..host.poller import DomainSnapshot, HostPoller, HostSnapshot
from ..host.readiness import HostIssue
from ..system.versions import ModuleVersions

# Maps the name of a KVM statistic to the metric's name and help text.
COUNTERS = {
    "exits": ("vm_exits", "VM exits of every kind."),
    "epti_exits": ("handled_exits", "VM exits that EPTI handled."),
    "epti_slow_entries": ("slow_entries", "Entries to the guest's kernel on the trap path."),
    "epti_slow_returns": ("slow_returns", "Returns to user mode on the trap path."),
    "epti_cr3_exits": ("cr3_exits", "Trapped CR3 loads."),
    "epti_table_writes": ("table_writes", "Trapped writes to page tables, the IDT and text."),
    "epti_exempt_entries": ("exempt_entries", "Switches to the view of exempt processes."),
    "epti_repairs": ("repairs", "Mismatches between the guest's tables and EPTI's state."),
    "epti_sequence": ("state_changes", "Changes of KVM's verdicts, including transient ones."),
}
READINESS_STATES = {
    ExitStatus.SAFE: "ready",
    ExitStatus.EXPOSED: "not-ready",
    ExitStatus.UNKNOWN: "unknown",
}
NEXT_BOOT_STATES = {
    ExitStatus.SAFE: "safe",
    ExitStatus.EXPOSED: "unsafe",
    ExitStatus.UNKNOWN: "unknown",
}

# A sample's label values and its numeric value.
type SampleRow = tuple[Sequence[str], float]


def _build_gauge(
    metric_name: str, help_text: str, label_names: str, rows: Iterable[SampleRow]
) -> Metric:
    metric_family = GaugeMetricFamily(f"epti_{metric_name}", help_text, labels=label_names.split())
    for label_values, sample_value in rows:
        metric_family.add_metric([str(label_value) for label_value in label_values], sample_value)
    return metric_family


def _build_state_rows(
    state_names: Mapping[ExitStatus, str], current_status: ExitStatus
) -> list[SampleRow]:
    return [
        ((state_name,), candidate_status is current_status)
        for candidate_status, state_name in state_names.items()
    ]


def _build_issue_rows(issues: Iterable[HostIssue]) -> list[SampleRow]:
    return [
        (label_values, 1)
        for label_values in sorted({(issue.code, issue.impact) for issue in issues})
    ]


def _collect_host_metrics(snapshot: HostSnapshot) -> Iterator[Metric]:
    if host_check := snapshot.host_check:
        yield _build_gauge(
            "host_readiness",
            "Whether the host can protect guests from Meltdown.",
            "state",
            _build_state_rows(READINESS_STATES, host_check.exit_status),
        )
        yield _build_gauge(
            "host_lack",
            "An issue that `epti check` finds.",
            "code impact",
            _build_issue_rows(host_check.issues),
        )
        yield _build_gauge(
            "host_fact",
            "The facts of `epti check`. Unknown facts are omitted.",
            "fact",
            (((fact,), value) for fact, value in host_check.facts.items() if value is not None),
        )
    if next_boot := snapshot.next_boot:
        yield _build_gauge(
            "host_next_boot",
            "Whether EPTI's modules will load after a reboot.",
            "state",
            _build_state_rows(NEXT_BOOT_STATES, next_boot.exit_status),
        )
        yield _build_gauge(
            "host_next_boot_lack",
            "An issue that `epti check --next-boot` finds.",
            "code impact",
            _build_issue_rows(next_boot.issues),
        )


def _collect_finding_metrics(guests: Sequence[DomainSnapshot]) -> Iterator[Metric]:
    reports = [guest.report for guest in guests]
    findings = [
        (report.uuid, hazard, finding)
        for report in reports
        for hazard, finding in report.get_findings().items()
    ]
    yield _build_gauge("domains", "Running domains.", "", [((), len(guests))])
    yield _build_gauge(
        "domain_info",
        "A running domain's name, and its project and display name in Nova.",
        "uuid name project instance_name",
        (
            (
                (
                    report.uuid,
                    report.name,
                    report.project[0] if report.project else "",
                    report.instance_name or "",
                ),
                1,
            )
            for report in reports
        ),
    )
    yield _build_gauge(
        "domain_paused",
        "Whether the domain is paused.",
        "uuid",
        (((guest.report.uuid,), guest.paused) for guest in guests),
    )
    yield _build_gauge(
        "domain_state",
        "1 for the state of each verdict, and 0 for the others.",
        "uuid hazard state",
        (
            ((uuid, hazard, state), state is finding.state)
            for uuid, hazard, finding in findings
            for state in State
        ),
    )
    yield _build_gauge(
        "domain_reason",
        "The reason for each verdict.",
        "uuid hazard reason",
        (((uuid, hazard, finding.reason), 1) for uuid, hazard, finding in findings),
    )


def _collect_caveat_metrics(guests: Sequence[DomainSnapshot]) -> Iterator[Metric]:
    reports = [guest.report for guest in guests]
    yield _build_gauge(
        "domain_offload",
        "Whether the guest's CPU reports immunity, so that EPTI replaces the guest's mitigation.",
        "uuid hazard",
        (
            ((report.uuid, hazard), hazard in report.offload)
            for report in reports
            if report.offload is not None
            for hazard in OFFLOAD_HAZARDS
        ),
    )
    yield _build_gauge(
        "domain_dropped_mitigation",
        "A mitigation that Linux disables under offload, and that EPTI does not replace.",
        "uuid mitigation",
        (((report.uuid, code), 1) for report in reports for code in report.dropped_mitigations),
    )
    yield _build_gauge(
        "domain_exemptions",
        "1 for the state of exemptions. An exempt process can read the guest's kernel memory.",
        "uuid state",
        (
            ((report.uuid, state), state is report.exemptions)
            for report in reports
            if report.exemptions
            for state in ExemptionState
        ),
    )


def _collect_policy_metrics(guests: Sequence[DomainSnapshot]) -> Iterator[Metric]:
    reports = [guest.report for guest in guests]
    yield _build_gauge(
        "domain_required",
        "Whether the Meltdown mode `require` is requested or in effect.",
        "uuid",
        (((report.uuid,), report.required) for report in reports),
    )
    yield _build_gauge(
        "domain_policy",
        "Each setting's requested mode, its source, and the mode in effect.",
        "uuid setting asked source in_effect",
        (
            ((report.uuid, key, setting.value, setting.source, report.in_effect.get(key, "")), 1)
            for report in reports
            if report.policy
            for key, setting in report.policy.get_settings().items()
        ),
    )
    yield _build_gauge(
        "domain_policy_invalid",
        "Whether the domain's policy cannot be read.",
        "uuid",
        (((report.uuid,), bool(report.policy_error)) for report in reports),
    )
    yield _build_gauge(
        "domain_policy_unknown",
        "Whether the policy is unknown because the domain is busy or has no host record.",
        "uuid",
        (((report.uuid,), not report.policy and not report.policy_error) for report in reports),
    )
    yield _build_gauge(
        "domain_drift",
        "A setting whose requested mode is not in effect.",
        "uuid setting cause",
        (
            ((report.uuid, key, cause), 1)
            for report in reports
            for key, cause in report.drift.items()
        ),
    )


def _collect_version_metrics(
    modules: ModuleVersions | None, guests: Sequence[DomainSnapshot]
) -> Iterator[Metric]:
    if modules:
        labels = (modules.variant or "", modules.loaded or "", modules.installed or "")
        yield _build_gauge(
            "host_modules_info",
            "The loaded KVM modules, and EPTI's loaded and installed versions.",
            "flavour loaded installed",
            [(labels, 1)],
        )
        yield _build_gauge(
            "host_modules_outdated",
            "Whether EPTI's loaded modules are another build than the installed ones.",
            "",
            [] if modules.is_outdated is None else [((), modules.is_outdated)],
        )
    qemu_by_uuid = {guest.report.uuid: qemu for guest in guests if (qemu := guest.report.qemu)}
    yield _build_gauge(
        "domain_qemu_info",
        "The QEMU that runs the domain. An unknown label is empty.",
        "uuid flavour version package",
        (
            ((uuid, qemu.variant or "", qemu.version or "", qemu.package or ""), 1)
            for uuid, qemu in qemu_by_uuid.items()
        ),
    )
    yield _build_gauge(
        "domain_qemu_outdated",
        "Whether QEMU's binary was replaced after the domain started.",
        "uuid",
        (
            ((uuid,), qemu.is_outdated)
            for uuid, qemu in qemu_by_uuid.items()
            if qemu.is_outdated is not None
        ),
    )


def _collect_counter_metrics(guests: Sequence[DomainSnapshot]) -> Iterator[Metric]:
    for stat_name, (metric_name, help_text) in COUNTERS.items():
        metric_family = CounterMetricFamily(
            f"epti_domain_{metric_name}", help_text, labels=["uuid"]
        )
        for guest in guests:
            if (
                counter_value := guest.counters.get(stat_name, guest.stats.get(stat_name))
            ) is not None:
                metric_family.add_metric([guest.report.uuid], counter_value)
        yield metric_family


class HostCollector(Collector):
    """Polls the host at each scrape, so that no sample reports a cached verdict."""

    def __init__(self, poller: HostPoller) -> None:
        self._poller = poller
        self._last_error: str | None = None

    def collect(self) -> Iterator[Metric]:
        start_time = time.monotonic()
        snapshot = self._poller.poll_host()
        elapsed_seconds = time.monotonic() - start_time
        if snapshot.error != self._last_error:
            self._last_error = snapshot.error
            print_line(snapshot.error or f"{self._poller.uri} is reachable again", stderr=True)
        yield _build_gauge("up", "Whether libvirt responded.", "", [((), not snapshot.error)])
        yield _build_gauge(
            "scrape_duration_seconds", "Duration of the libvirt calls.", "", [((), elapsed_seconds)]
        )
        if not snapshot.error:
            running_guests = [guest for guest in snapshot.guests if guest.report.running]
            yield from _collect_host_metrics(snapshot)
            yield from _collect_finding_metrics(running_guests)
            yield from _collect_caveat_metrics(running_guests)
            yield from _collect_policy_metrics(running_guests)
            modules = snapshot.host_check.module_versions if snapshot.host_check else None
            yield from _collect_version_metrics(modules, running_guests)
            yield from _collect_counter_metrics(running_guests)


def _create_host_application(poller: HostPoller) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(HostCollector(poller))
    application: WSGIApplication = make_wsgi_app(registry)
    return application


def create_application(*pollers: HostPoller) -> WSGIApplication:
    """Serve /metrics?target=URI for each of `pollers`. For one host, `target` is optional."""
    applications = {poller.uri: _create_host_application(poller) for poller in pollers}
    default_target = pollers[0].uri if len(pollers) == 1 else ""

    def route_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        message = b"EPTI's metrics are at /metrics.\n"
        if environ.get("PATH_INFO") == "/metrics":
            targets = parse_qs(environ.get("QUERY_STRING", "")).get("target", [default_target])
            if application := applications.get(targets[0]):
                return application(environ, start_response)
            message = b"The parameter `target` must be a percent-encoded URI of this exporter.\n"
        start_response("404 Not Found", [("Content-Type", "text/plain; charset=utf-8")])
        return [message]

    return route_request
