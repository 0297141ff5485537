"""Predict a guest's status on a destination, from its source status and its XML."""

from dataclasses import dataclass

from ..core.domain_xml import find_32bit_setting
from ..core.model import ExitStatus, HostBits, Reason, State, Status, ToolReason
from ..host.readiness import Impact, Readiness
from ..virt import client

# The reasons for an exposure that depend on the host. Any other reason is a property of the guest,
# and persists after a migration.
HOST_REASONS = (Reason.POLICY_OFF, Reason.HOST_UNSUPPORTED, ToolReason.NO_MODULES)


@dataclass(frozen=True)
class Prediction:
    # The predicted status (SAFE, EXPOSED or UNKNOWN), under a policy other than `require`.
    expected_status: ExitStatus
    # The basis of the prediction, as a clause for messages.
    evidence: str
    # Whether the destination is known to be ready, and only the guest is unverified.
    depends_on_guest: bool = False


def predict_status(
    source_status: Status, xml: client.Element | None, destination: Readiness
) -> Prediction:
    """Predict the status on `destination` of the guest with `source_status` and `xml`."""

    def join_codes(impact: Impact) -> str:
        return ", ".join(issue.code for issue in destination.issues if issue.impact is impact)

    if not destination.affected:
        return Prediction(ExitStatus.SAFE, "the destination's CPU is not affected by Meltdown")
    if source_status.reason is Reason.GUEST_KPTI:
        return Prediction(ExitStatus.SAFE, f"it is {source_status} on the source")
    if issue_codes := join_codes(Impact.EXPOSES):
        return Prediction(
            ExitStatus.EXPOSED, f"the destination cannot protect guests ({issue_codes})"
        )
    prediction = _predict_on_ready_host(source_status, xml, destination.host)
    if prediction.expected_status is not ExitStatus.EXPOSED and (
        issue_codes := join_codes(Impact.UNVERIFIED)
    ):
        return Prediction(
            ExitStatus.UNKNOWN, f"the destination could not be checked ({issue_codes})"
        )
    return prediction


def _predict_on_ready_host(
    source_status: Status, xml: client.Element | None, destination_bits: HostBits | None
) -> Prediction:
    evidence = f"it is {source_status} on the source"
    source_has_mbec = HostBits.MBEC in (source_status.host or HostBits(0))
    destination_has_mbec = HostBits.MBEC in (destination_bits or HostBits(0))

    if source_status.state in (State.PROTECTED, State.PROTECTED_SLOW):
        if destination_has_mbec or not source_has_mbec:
            return Prediction(ExitStatus.SAFE, evidence)
        evidence += ", but the destination's CPU lacks MBEC, which some guests require"
    elif source_status.reason is Reason.GUEST_WITHOUT_NX and destination_has_mbec:
        evidence += ", but the destination's CPU has MBEC"
    elif (
        source_status.state in (State.EXPOSED, State.BLOCKED)
        and source_status.reason not in HOST_REASONS
    ):
        return Prediction(ExitStatus.EXPOSED, evidence)
    elif xml is not None and (setting := find_32bit_setting(xml)):
        return Prediction(
            ExitStatus.EXPOSED,
            f"its XML has {setting}, and a 32-bit guest is exposed unless it has its own KPTI",
        )
    else:
        evidence = f"detection has not completed on the source, where it is {source_status}"
    return Prediction(
        ExitStatus.UNKNOWN,
        f"{evidence}, so the destination checks the guest at the end of the migration",
        depends_on_guest=True,
    )
