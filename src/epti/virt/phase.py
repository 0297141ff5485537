"""A domain's migration phase, from the state that libvirt's QEMU driver reports.

| Stage           | Source                        | Destination                        |
|-----------------|-------------------------------|------------------------------------|
| setup           | any state, with a job         | paused (starting up)               |
| precopy         | any state, with a job         | paused (migration)                 |
| switchover      | paused (migration), a job     | paused (migration)                 |
| postcopy        | paused (postcopy)             | running (postcopy)                 |
| failed postcopy | paused (postcopy failed)      | running (postcopy failed)          |
| completed       | shut off (migrated), or gone  | running (migrated), paused (user)  |
| aborted         | its earlier state, no job     | shut off (failed), or gone         |

The destination allows no monitor query until the migration ends, so it has no statistics.
"""

from collections.abc import Mapping
from enum import StrEnum

import libvirt


class Phase(StrEnum):
    NONE = "none"
    # QEMU is starting, for a boot or for an incoming migration.
    STARTING = "starting"
    INCOMING = "incoming"
    POSTCOPY_DESTINATION = "postcopy-destination"
    ARRIVED = "arrived"
    OUTGOING = "outgoing"
    POSTCOPY_SOURCE = "postcopy-source"
    DEPARTED = "departed"


SOURCE_PHASES = frozenset({Phase.OUTGOING, Phase.POSTCOPY_SOURCE})
DESTINATION_PHASES = frozenset({Phase.INCOMING, Phase.POSTCOPY_DESTINATION})
MIGRATION_PHASES = SOURCE_PHASES | DESTINATION_PHASES
# Phases in which the domain is active, but the guest executes on the migration's other host.
STANDBY_PHASES = frozenset({Phase.INCOMING, Phase.POSTCOPY_SOURCE})
# Phases in which a domain's verdicts do not apply to the guest.
PHASES_WITHOUT_VERDICTS = STANDBY_PHASES | {Phase.STARTING}
PHASE_PRIORITIES = {Phase.POSTCOPY_SOURCE: 1, Phase.STARTING: 2, Phase.INCOMING: 2}
MAX_PRIORITY = 3

# The result of virDomainGetJobStats.
type JobStats = Mapping[str, int]
# A virDomainState and its reason.
type DomainState = tuple[int | None, int | None]

PAUSED_FOR_MIGRATION = (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION)
RUNNING_AFTER_MIGRATION = (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_MIGRATED)
FAILED_POSTCOPY_STATES: dict[DomainState, Phase] = {
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_POSTCOPY_FAILED): Phase.POSTCOPY_SOURCE,
    (
        libvirt.VIR_DOMAIN_RUNNING,
        libvirt.VIR_DOMAIN_RUNNING_POSTCOPY_FAILED,
    ): Phase.POSTCOPY_DESTINATION,
}
UNAMBIGUOUS_STATES: dict[DomainState, Phase] = {
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP): Phase.STARTING,
    (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_POSTCOPY): Phase.POSTCOPY_SOURCE,
    (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_POSTCOPY): Phase.POSTCOPY_DESTINATION,
    (libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_MIGRATED): Phase.DEPARTED,
    **FAILED_POSTCOPY_STATES,
}


def get_phase(
    state: DomainState,
    has_outgoing_job: bool | None,
    previous_phase: Phase | None,
    was_paused: bool,
) -> Phase:
    """Return the migration phase for one sample of a domain's `state`.

    `has_outgoing_job` is None if the job is unreadable. `previous_phase` and `was_paused` describe
    the preceding sample of the same QEMU process. `previous_phase` is None if there was no such
    sample.
    """
    if state in UNAMBIGUOUS_STATES:
        return UNAMBIGUOUS_STATES[state]
    if has_outgoing_job:
        return Phase.OUTGOING
    # If the job is readable and is not a migration, `virsh restore --paused` caused this state.
    if state == PAUSED_FOR_MIGRATION and has_outgoing_job is None:
        if previous_phase in (None, Phase.STARTING):
            return Phase.INCOMING
        return previous_phase if was_paused else Phase.OUTGOING
    return Phase.ARRIVED if state == RUNNING_AFTER_MIGRATION else Phase.NONE


def is_outgoing_migration(job_stats: JobStats) -> bool:
    return bool(job_stats.get("operation") == libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT)


def is_guest_executing(phase: Phase, is_paused: bool) -> bool:
    """Return whether the guest executes in an active domain, or would after `virsh resume`."""
    is_switching_over = phase is Phase.OUTGOING and is_paused
    return phase not in PHASES_WITHOUT_VERDICTS and not is_switching_over


def get_phase_priority(phase: Phase) -> int:
    """Return the positive priority of `phase`.

    The active domain with the highest priority represents its guest.
    """
    return PHASE_PRIORITIES.get(phase, MAX_PRIORITY)
