"""The results of a survey, and the reason codes of a result that cannot be determined."""

from dataclasses import dataclass
from enum import StrEnum

from ..core.errors import EptiError
from ..core.model import Reason, State
from ..core.serialization import json_keys

HAZARDS = ("meltdown", "mds")


class SurveyReason(StrEnum):
    """Why a prediction is `unknown`."""

    NO_USER_MODE = "no-user-mode"
    NO_SYSCALL_HANDLER = "no-syscall-handler"
    INCONSISTENT = "inconsistent"
    NESTED_GUEST = "nested-guest"
    READ_LIMIT = "read-limit"
    BUSY = "busy"
    UNREADABLE = "unreadable"
    NOT_SURVEYED = "not-surveyed"
    NOT_RUNNING = "not-running"
    NOT_KVM = "not-kvm"


SURVEY_EXPLANATIONS = {
    SurveyReason.NO_USER_MODE: (
        "The verdict depends on a process's page tables, and no sample showed a suitable process."
        " Repeat the survey while the guest is busy, or raise --sample-time."
    ),
    SurveyReason.NO_SYSCALL_HANDLER: (
        "QEMU does not show LSTAR, and the guest's SYSCALL handler was not identified in memory."
        " Migrate the guest to a host with EPTI, under meltdown=auto."
    ),
    SurveyReason.INCONSISTENT: (
        "No two samples gave the same result. The guest may be booting, or its memory may be"
        " encrypted. Repeat the survey."
    ),
    SurveyReason.NESTED_GUEST: (
        "Each sample may have shown a nested guest. Raise --sample-time. The check requires"
        " QEMU 7.1 and Linux 5.14 or later."
    ),
    SurveyReason.READ_LIMIT: "The guest's tables and entry code exceed the limit on reads.",
    SurveyReason.BUSY: "The domain has a job, such as a migration. Repeat the survey later.",
    SurveyReason.UNREADABLE: "A monitor command failed, or its output was not recognized.",
    SurveyReason.NOT_SURVEYED: "The host failed or exceeded --timeout.",
    SurveyReason.NOT_RUNNING: "The domain is not running.",
    SurveyReason.NOT_KVM: "The domain uses software emulation, and EPTI requires KVM.",
}


class GuestSurveyError(EptiError):
    """The survey of one guest has failed for `reason`. Other guests are not affected."""

    def __init__(self, reason: SurveyReason, message: str = "") -> None:
        super().__init__(message)
        self.reason = reason


@json_keys("needs_protection", "state", "reason")
@dataclass(frozen=True)
class Prediction:
    """The result for one guest and one hazard."""

    # Whether the CPU is affected and KVM would find no mitigation in the guest. None if unknown.
    needs_protection: bool | None
    state: State
    reason: Reason | SurveyReason


@json_keys("name", "uuid", "instance_name", "meltdown", "mds", "error")
@dataclass(frozen=True)
class GuestSurvey:
    name: str
    uuid: str
    instance_name: str | None
    meltdown: Prediction
    mds: Prediction
    # The message of the libvirt or QEMU error that ended the survey of this guest.
    error: str | None = None

    def get_predictions(self) -> dict[str, Prediction]:
        return dict(zip(HAZARDS, (self.meltdown, self.mds), strict=True))
