"""The dashboard's alerts, derived from the verdicts and drift in a domain's report."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from ...core.model import Finding, State, ToolReason
from ...core.reasons import EXPLANATIONS
from ...host.poller import DomainSnapshot
from ...status import remedies
from ...status.report import HAZARDS, DomainReport
from ...virt.phase import STANDBY_PHASES, Phase
from .run_state import is_crashed


class AlertKind(StrEnum):
    """The kinds of alert, in order of decreasing severity."""

    BLOCKED = "blocked"
    CRASHED = "crashed"
    EXPOSED = "exposed"
    UNKNOWN = "unknown"
    DRIFT = "drift"
    SLOW = "slow"


KIND_TITLES: dict[str, str] = {
    AlertKind.BLOCKED: "Blocked",
    AlertKind.CRASHED: "Crashed",
    AlertKind.EXPOSED: "Exposed",
    AlertKind.UNKNOWN: "Unknown",
    AlertKind.DRIFT: "Policy drift",
    AlertKind.SLOW: "Slow",
}
KINDS_BY_STATE = {
    State.EXPOSED: AlertKind.EXPOSED,
    State.BLOCKED: AlertKind.BLOCKED,
    State.UNKNOWN: AlertKind.UNKNOWN,
    State.PROTECTED_SLOW: AlertKind.SLOW,
}
STATE_DESCRIPTIONS = {
    State.PROTECTED: "Enforced.",
    State.PROTECTED_SLOW: "Enforced, but each transition takes a VM exit.",
    State.NOT_NEEDED: "No protection is needed.",
    State.PENDING: "No user code has run yet.",
    State.BLOCKED: "Paused, because `require` or offload cannot be met.",
    State.EXPOSED: "Affected, and not protected.",
    State.UNKNOWN: "It may be exposed.",
}
SUBJECT_TITLES = {
    **HAZARDS,
    "smt": "SMT",
    "passthrough": "Passthrough",
    "offload": "Offload",
    "exemptions": "Exemptions",
}
HAZARDS_BY_SUBJECT = {
    **{hazard: hazard for hazard in HAZARDS},
    "smt": "mds",
    "passthrough": "dma",
    "offload": "meltdown",
    "exemptions": "meltdown",
}


@dataclass(frozen=True)
class Alert:
    """A problem that guests have in common. The overview groups guests by alert."""

    kind: AlertKind
    # The affected hazards, or the key of one setting.
    subjects: tuple[str, ...]
    code: str
    title: str
    # The remedy for one guest, with the placeholders of `fill_commands`.
    remedy: str = field(compare=False)
    # Blocked guests with and without offload need different remedies, so they are not grouped.
    is_blocked_offload: bool = False

    @property
    def key(self) -> str:
        suffixes = ["offload"] * self.is_blocked_offload
        return ".".join((self.kind, *self.subjects, self.code, *suffixes))

    @property
    def sort_key(self) -> tuple[int, int]:
        subject_index = list(SUBJECT_TITLES).index(self.subjects[0]) if self.subjects else -1
        return list(AlertKind).index(self.kind), subject_index


INVALID_POLICY = Alert(AlertKind.DRIFT, (), "invalid-policy", "The policy is invalid", "")
GUEST_CRASHED = Alert(
    AlertKind.CRASHED,
    (),
    "crashed",
    "The guest has crashed",
    "Its vCPUs are stopped, and its verdicts are those from before the crash. To save its memory,"
    " run `virsh -c URI dump --memory-only DOMAIN FILE`. Then stop and start it.",
)
HOST_UNREACHABLE = Alert(
    AlertKind.UNKNOWN,
    (),
    "unreachable",
    "The host is unreachable",
    "These guests were running at their host's last response.",
)
MIGRATING = Alert(
    AlertKind.UNKNOWN,
    (),
    "migrating",
    "The guest is migrating",
    "Its destination reports no verdict until the migration ends, so it may be exposed.",
)
POSTCOPY_FAILED = Alert(
    AlertKind.UNKNOWN,
    (),
    "postcopy-failed",
    "A postcopy migration failed",
    "Each host has part of the guest's memory, so destroy neither domain. Once the hosts can"
    " connect, run `virsh migrate --live --postcopy --postcopy-resume DOMAIN DESTINATION_URI` on"
    " the source. First upgrade a destination that has libvirt 11.2 or 11.3, whose daemon crashes"
    " on that command.",
)


def explain_verdict(report: DomainReport, hazard: str) -> str:
    finding = report.get_findings()[hazard]
    remedy = remedies.explain_finding(report, finding, [hazard])
    return f"{STATE_DESCRIPTIONS[finding.state]} {remedy}".strip()


def find_alerts(guest: DomainSnapshot) -> tuple[Alert, ...]:
    """Return the alerts of `guest`, whose host must be reachable."""
    alerts = _find_report_alerts(guest.report)
    if is_crashed(guest):
        return (GUEST_CRASHED, *alerts)
    if guest.phase not in STANDBY_PHASES and guest.phase is not Phase.POSTCOPY_DESTINATION:
        return alerts
    other_alerts = (alert for alert in alerts if alert.kind is not AlertKind.UNKNOWN)
    return (POSTCOPY_FAILED if guest.postcopy_failed else MIGRATING, *other_alerts)


def _find_report_alerts(report: DomainReport) -> tuple[Alert, ...]:
    if not report.running:
        return ()
    hazards_by_finding: dict[Finding, tuple[str, ...]] = {}
    for hazard, finding in report.get_findings().items():
        if finding.state in KINDS_BY_STATE:
            hazards_by_finding[finding] = (*hazards_by_finding.get(finding, ()), hazard)
    alerts = [
        Alert(
            KINDS_BY_STATE[finding.state],
            hazards,
            finding.reason,
            ", ".join(HAZARDS[hazard] for hazard in hazards),
            remedies.explain_finding(report, finding, hazards),
            is_blocked_offload=finding.state is State.BLOCKED and bool(report.offload),
        )
        for finding, hazards in hazards_by_finding.items()
    ]
    alerts += [
        Alert(
            AlertKind.DRIFT,
            (setting_key,),
            reason_code,
            f"{SUBJECT_TITLES[setting_key]} policy is not in effect",
            EXPLANATIONS[ToolReason(reason_code)],
        )
        for setting_key, reason_code in report.drift.items()
    ]
    if report.policy_error:
        alerts.append(replace(INVALID_POLICY, remedy=remedies.explain_policy_error(report)))
    return tuple(alerts)
