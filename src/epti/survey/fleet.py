"""Survey the guests of many hosts in parallel, and summarize the results."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import libvirt

from ..core.model import HostBits, MeltdownMode, Reason, State, ToolReason
from ..core.serialization import json_keys
from ..status.collector import PARALLEL_CALLS, map_concurrently
from ..status.host_reports import HostReport
from ..status.report import DomainReport
from ..virt import client
from ..virt.cpu import Cpu
from ..virt.hosts import visit_hosts
from .library import SurveyLibrary
from .model import HAZARDS, GuestSurvey, GuestSurveyError, Prediction, SurveyReason
from .monitor import GuestMonitor
from .sampler import Predictions, Predictor, predict_guest
from .targets import CURRENT_TARGET, TARGET_FEATURES, get_host_features

REQUIRED_ACCESS = (
    "A read-write connection to libvirt, with the permission domain:write if access control is on.",
    "It reads each guest's registers and up to 4 MiB of its RAM, through QEMU's monitor. It stores"
    " neither, and writes nothing to the guest.",
    "Each read interrupts one vCPU briefly. No guest is paused.",
    "libvirt marks each domain that is read as tainted (custom-monitor), until the domain stops.",
)


@dataclass(frozen=True)
class SurveyOptions:
    # CURRENT_TARGET, or a key of TARGET_FEATURES.
    target: str
    mode: MeltdownMode
    sample_seconds: float
    timeout_seconds: float


@json_keys("uri", "domains", "error")
@dataclass(frozen=True)
class HostSurvey:
    uri: str
    domains: Sequence[GuestSurvey]
    # The error message, if the host failed or timed out. Some domains may still have a result.
    error: str | None


@dataclass
class _HostProgress:
    """The partial results of one host, which remain available after its timeout."""

    host: HostReport
    guests_by_uuid: dict[str, GuestSurvey] = field(default_factory=dict)


def _build_guest_survey(
    report: DomainReport, predictions: Predictions, error: str | None = None
) -> GuestSurvey:
    meltdown, mds = (predictions[hazard] for hazard in HAZARDS)
    return GuestSurvey(report.name, report.uuid, report.instance_name, meltdown, mds, error)


def _build_unknown_survey(report: DomainReport, reason: SurveyReason) -> GuestSurvey:
    unknown_prediction = Prediction(None, State.UNKNOWN, reason)
    return _build_guest_survey(report, dict.fromkeys(HAZARDS, unknown_prediction))


def _read_guest(
    domain: client.Domain, predictor: Predictor, sample_seconds: float, deadline: float
) -> Predictions:
    # In postcopy, a read could block QEMU until the page arrives.
    if client.has_job(domain):
        raise GuestSurveyError(SurveyReason.BUSY)
    is_executing = domain.state()[0] == libvirt.VIR_DOMAIN_RUNNING
    monitor = GuestMonitor(domain, deadline)
    return predict_guest(predictor, monitor, sample_seconds if is_executing else 0)


def _survey_guest(
    connection: client.Connection,
    report: DomainReport,
    predictor: Predictor,
    sample_seconds: float,
    deadline: float,
) -> GuestSurvey:
    if not report.running:
        return _build_unknown_survey(report, SurveyReason.NOT_RUNNING)
    if report.meltdown.reason is ToolReason.NOT_KVM:
        return _build_unknown_survey(report, SurveyReason.NOT_KVM)
    if not predictor.depends_on_guest:
        return _build_guest_survey(report, predictor.predict_without_guest(None))
    try:
        domain = connection.lookupByUUIDString(report.uuid)
        return _build_guest_survey(report, _read_guest(domain, predictor, sample_seconds, deadline))
    except GuestSurveyError as error:
        reason, message = error.reason, str(error)
    except libvirt.libvirtError as error:
        if client.is_domain_gone(error):
            return _build_unknown_survey(report, SurveyReason.NOT_RUNNING)
        reason, message = SurveyReason.UNREADABLE, str(error)
    return _build_guest_survey(report, predictor.predict_without_guest(reason), message or None)


def _get_target_features(connection: client.Connection, target: str) -> HostBits:
    if target == CURRENT_TARGET:
        return get_host_features(Cpu.from_connection(connection))
    return TARGET_FEATURES[target]


def _survey_host(progress: _HostProgress, library: SurveyLibrary, options: SurveyOptions) -> None:
    deadline = time.monotonic() + options.timeout_seconds
    with client.connect(progress.host.uri, write=True) as connection:
        host_features = _get_target_features(connection, options.target)
        predictor = Predictor(library, host_features, options.mode)

        def record_guest(report: DomainReport) -> None:
            if time.monotonic() < deadline:
                progress.guests_by_uuid[report.uuid] = _survey_guest(
                    connection, report, predictor, options.sample_seconds, deadline
                )

        map_concurrently(
            record_guest, progress.host.domains, PARALLEL_CALLS, options.timeout_seconds
        )


def survey_hosts(
    hosts: Sequence[HostReport], library: SurveyLibrary, options: SurveyOptions
) -> list[HostSurvey]:
    """Survey the domains of `hosts`, and return one result for each host, in the same order."""
    progress_by_uri = {host.uri: _HostProgress(host) for host in hosts}
    results = visit_hosts(
        lambda uri: _survey_host(progress_by_uri[uri], library, options),
        [host.uri for host in hosts if host.domains],
        options.timeout_seconds,
    )
    errors_by_uri = {result.uri: result.error for result in results}
    return [
        HostSurvey(
            host.uri,
            [
                progress_by_uri[host.uri].guests_by_uuid.get(report.uuid)
                or _build_unknown_survey(report, SurveyReason.NOT_SURVEYED)
                for report in host.domains
            ],
            host.error or errors_by_uri.get(host.uri),
        )
        for host in hosts
    ]


@json_keys("needs_protection", "state", "reason", "count")
@dataclass(frozen=True)
class PredictionCount:
    needs_protection: bool | None
    state: State
    reason: Reason | SurveyReason
    count: int


def summarize_hosts(hosts: Sequence[HostSurvey]) -> Mapping[str, list[PredictionCount]]:
    """Return the number of guests with each prediction, most frequent first, by hazard."""
    guests = [guest for host in hosts for guest in host.domains]
    return {
        hazard: [
            PredictionCount(prediction.needs_protection, prediction.state, prediction.reason, count)
            for prediction, count in Counter(
                guest.get_predictions()[hazard] for guest in guests
            ).most_common()
        ]
        for hazard in HAZARDS
    }
