"""The changes observed since the dashboard started. The daemon's journal is the complete log."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...core import caveats
from ...core.model import Finding, State, ToolReason
from ...core.serialization import json_keys
from ...host.poller import DomainSnapshot
from ...status.report import HAZARDS, DomainReport
from ...virt.phase import (
    DESTINATION_PHASES,
    PHASES_WITHOUT_VERDICTS,
    SOURCE_PHASES,
    STANDBY_PHASES,
    Phase,
)
from .alerts import SUBJECT_TITLES
from .filters import format_duration
from .run_state import SHUT_OFF_BY_CRASH, get_run_state, is_crashed

MAX_CHANGES = 50

PHASE_TEXTS = {
    Phase.INCOMING: "Incoming migration",
    Phase.POSTCOPY_DESTINATION: "Incoming postcopy migration",
    Phase.OUTGOING: "Outgoing migration",
    Phase.POSTCOPY_SOURCE: "Outgoing postcopy migration",
}

# The last fields of a Change: its text, and for a verdict the old and the new finding.
type Description = tuple[str] | tuple[str, Finding | None, Finding]


@json_keys("time", "host", "name", "uuid", "text", "before", "after")
@dataclass(frozen=True)
class Change:
    time: float
    host: str
    # The domain's name and UUID, which are empty for a change of the host itself.
    name: str
    uuid: str
    text: str
    # The old and the new finding, which are set only if a verdict changed.
    before: Finding | None = None
    after: Finding | None = None


@dataclass(frozen=True)
class FleetChange(Change):
    """A change with its host's key, so that a link can distinguish guests that share a UUID."""

    host_key: str = ""
    # Nova's name of the guest, if it has one.
    instance_name: str | None = None


@dataclass(eq=False)
class History:
    """The latest changes of one guest, or of the fleet."""

    # The time from which `changes` omits nothing that was observed.
    start_time: float
    # The changes, newest first. The tuple is replaced atomically, so readers need no lock.
    changes: tuple[Change, ...] = ()

    def add_changes(self, changes: Iterable[Change]) -> None:
        """Insert `changes`, which are given oldest first."""
        merged_changes = [*reversed(list(changes)), *self.changes]
        merged_changes.sort(key=lambda change: change.time, reverse=True)
        if len(merged_changes) > MAX_CHANGES:
            self.start_time = max(self.start_time, merged_changes[MAX_CHANGES].time)
        self.changes = tuple(merged_changes[:MAX_CHANGES])


def describe_outage(guest: DomainSnapshot | None) -> Description:
    """Describe the start of an outage for `guest`, or for the host if `guest` is None."""
    if guest is None or not guest.report.running:
        return ("The host became unreachable",)
    if guest.phase in STANDBY_PHASES:
        return ("The migration's other host became unreachable",)
    unknown_finding = Finding(State.UNKNOWN, ToolReason.UNREADABLE)
    return "The host became unreachable. All verdicts", None, unknown_finding


def describe_recovery(outage_seconds: float) -> Description:
    return (
        f"The host is reachable again, after {format_duration(outage_seconds)} without a response",
    )


def describe_stop(
    old_snapshot: DomainSnapshot, new_snapshot: DomainSnapshot | None
) -> Iterator[Description]:
    """Describe the end of a QEMU process.

    `new_snapshot` is the shut-off domain, or None if the host no longer has the domain.
    """
    if new_snapshot and new_snapshot.phase is Phase.DEPARTED:
        yield ("Outgoing migration completed",)
    elif old_snapshot.phase is Phase.INCOMING:
        yield ("The incoming migration ended, and the guest does not run on this host",)
    elif new_snapshot and get_run_state(new_snapshot) == SHUT_OFF_BY_CRASH:
        yield ("Crashed, and stopped",)
    elif old_snapshot.phase is not Phase.STARTING:
        yield ("Stopped" if new_snapshot else "Stopped, or migrated to another host",)


def _describe_phase(
    old_snapshot: DomainSnapshot | None, new_snapshot: DomainSnapshot
) -> Iterator[Description]:
    previous_phase = old_snapshot.phase if old_snapshot else Phase.STARTING
    if new_snapshot.phase in PHASE_TEXTS:
        if new_snapshot.phase is not previous_phase:
            yield (PHASE_TEXTS[new_snapshot.phase],)
    elif previous_phase in SOURCE_PHASES:
        yield ("The migration was aborted or failed, and the guest stays on this host",)
    elif previous_phase in DESTINATION_PHASES or (
        previous_phase is Phase.STARTING and new_snapshot.phase is Phase.ARRIVED
    ):
        yield ("Incoming migration completed",)
    elif previous_phase is Phase.STARTING and new_snapshot.phase is not Phase.STARTING:
        # The state reason of a paused domain does not distinguish a start from a migration.
        yield ("Started, or incoming migration completed" if new_snapshot.paused else "Started",)
    if new_snapshot.is_migrating and new_snapshot.postcopy_failed != bool(
        old_snapshot and old_snapshot.postcopy_failed
    ):
        yield ("Postcopy failed" if new_snapshot.postcopy_failed else "Postcopy resumed",)


def describe_changes(
    old_snapshot: DomainSnapshot | None, new_snapshot: DomainSnapshot
) -> Iterator[Description]:
    """Describe the differences between two snapshots of one QEMU process.

    `old_snapshot` is None if the process is new.
    """
    yield from _describe_phase(old_snapshot, new_snapshot)
    if is_crashed(new_snapshot) and not (old_snapshot and is_crashed(old_snapshot)):
        yield ("Crashed",)
    if new_snapshot.phase in PHASES_WITHOUT_VERDICTS:
        return
    if old_snapshot and old_snapshot.phase in PHASES_WITHOUT_VERDICTS:
        old_snapshot = None
    old_findings = old_snapshot.report.get_findings() if old_snapshot else {}
    changed_findings = {
        hazard: finding
        for hazard, finding in new_snapshot.report.get_findings().items()
        if finding != old_findings.get(hazard)
    }
    for hazard, finding in changed_findings.items():
        yield HAZARDS[hazard], old_findings.get(hazard), finding
    caveat_changes = list(_describe_caveat_changes(old_snapshot, new_snapshot))
    yield from ((text,) for text in caveat_changes)
    if old_snapshot:
        policy_changes = list(_describe_policy_changes(old_snapshot.report, new_snapshot.report))
        yield from ((text,) for text in policy_changes)
        sequence_numbers = [
            guest.stats.get("epti_sequence") for guest in (old_snapshot, new_snapshot)
        ]
        if (
            not (changed_findings or caveat_changes or policy_changes or None in sequence_numbers)
            and sequence_numbers[0] != sequence_numbers[1]
        ):
            yield ("KVM's state changed between two polls, and the verdicts are unchanged",)


def _describe_caveat_changes(
    old_snapshot: DomainSnapshot | None, new_snapshot: DomainSnapshot
) -> Iterator[str]:
    old_caveats = old_snapshot.report.caveats if old_snapshot else ()
    new_caveats = new_snapshot.report.caveats
    # The caveats of a domain without statistics are unknown.
    if new_caveats != old_caveats and new_snapshot.stats:
        titles = (caveats.TITLES[caveat] for caveat in new_caveats)
        yield f"Caveats: {', '.join(titles) or 'none'}"


def _describe_policy_changes(old_report: DomainReport, new_report: DomainReport) -> Iterator[str]:
    if new_report.policy_error and new_report.policy_error != old_report.policy_error:
        yield f"The policy became invalid: {new_report.policy_error}"
    if new_report.policy:
        old_settings = old_report.policy.get_settings() if old_report.policy else {}
        for key, setting in new_report.policy.get_settings().items():
            if key in old_settings and old_settings[key] != setting:
                yield f"{SUBJECT_TITLES[key]} policy requested: {setting}, was {old_settings[key]}"
    if old_report.policy_error and new_report.policy:
        yield "The policy is valid again"
    for key, value in new_report.in_effect.items():
        if (old_value := old_report.in_effect.get(key, value)) != value:
            yield f"{SUBJECT_TITLES[key]} policy in effect: {value}, was {old_value}"
