"""Rules that decide which domains with one UUID, on different hosts, are the same guest.

A UUID does not identify a guest. A migration has a source and a destination domain and may leave a
definition on the source, while a clone or a split brain runs two guests under one UUID. Hosts are
also polled at different times, so two snapshots with a running domain do not prove concurrent
execution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...host.poller import DomainSnapshot
from ...virt.phase import (
    DESTINATION_PHASES,
    SOURCE_PHASES,
    Phase,
    get_phase_priority,
    is_guest_executing,
)
from .timeline import History

ARRIVAL_PHASES = DESTINATION_PHASES | {Phase.ARRIVED}


@dataclass(eq=False)
class DomainCopy:
    """A domain on one host, with the execution times of its latest QEMU process."""

    host_key: str
    # The latest snapshot. An outage of the host does not change it.
    guest: DomainSnapshot
    # The guest's history, shared by all copies that are identified as the same guest.
    history: History
    # Whether the host's latest snapshot includes the domain.
    is_listed: bool = True
    # The start time of the last snapshot without this QEMU process, or None if the host's first
    # snapshot included the process.
    absent_time: float | None = None
    # Whether the process has been matched with its predecessor.
    is_linked: bool = False
    # The end time of the first snapshot, and the start time of the last, in which the guest
    # executed.
    first_execution_time: float = math.inf
    last_execution_time: float = -math.inf
    # The end time of the first snapshot after the process exited.
    stop_time: float = -math.inf

    @property
    def is_active(self) -> bool:
        return self.is_listed and self.guest.report.running

    @property
    def is_executing(self) -> bool:
        return self.is_active and is_guest_executing(self.guest.phase, self.guest.paused)

    @property
    def has_executed(self) -> bool:
        return self.first_execution_time < math.inf

    @property
    def is_source(self) -> bool:
        return self.is_active and self.guest.phase in SOURCE_PHASES

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key. Among the copies of one guest, the highest rank represents the guest."""
        priority = get_phase_priority(self.guest.phase) if self.is_active else 0
        return priority, self.first_execution_time if self.has_executed else -math.inf

    def has_same_name(self, other_copy: "DomainCopy") -> bool:
        return self.guest.report.name == other_copy.guest.report.name

    def has_executed_after_start_of(self, other_copy: "DomainCopy") -> bool:
        """Return whether this copy was still executing after `other_copy` started executing."""
        return self.last_execution_time > other_copy.first_execution_time

    def is_concurrent(self, other_copy: "DomainCopy") -> bool:
        """Return whether the executions provably overlap, which implies two distinct guests."""
        return self.has_executed_after_start_of(
            other_copy
        ) and other_copy.has_executed_after_start_of(self)


def _is_represented_by(copy: DomainCopy, other_copy: DomainCopy) -> bool:
    """Return whether `other_copy`, which has the higher rank, is the same guest as `copy`."""
    if copy.is_concurrent(other_copy):
        return False
    if copy.history is other_copy.history:
        return True
    if not copy.is_active:
        return other_copy.is_active and copy.has_same_name(other_copy)
    # `virsh migrate --dname` renames the guest.
    if not (copy.has_same_name(other_copy) or copy.is_source or other_copy.is_source):
        return False
    if not copy.is_executing:
        return True
    # A migration may have completed since the snapshot of `copy`.
    has_arrived = other_copy.guest.phase in ARRIVAL_PHASES or other_copy.guest.paused
    return (
        has_arrived
        and other_copy.absent_time is not None
        and not copy.has_executed_after_start_of(other_copy)
    )


def find_representative(copy: DomainCopy, copies: Sequence[DomainCopy]) -> DomainCopy:
    """Return the element of `copies` that has the current state of the guest of `copy`."""
    matching_copies = [
        candidate_copy
        for candidate_copy in copies
        if candidate_copy.rank > copy.rank and _is_represented_by(copy, candidate_copy)
    ]
    if not matching_copies:
        return copy
    best_match = max(
        matching_copies,
        key=lambda other_copy: (other_copy.history is copy.history, other_copy.rank),
    )
    return find_representative(best_match, copies)


def _is_predecessor(other_copy: DomainCopy, copy: DomainCopy, copies: Sequence[DomainCopy]) -> bool:
    if other_copy.history is copy.history or other_copy.has_executed_after_start_of(copy):
        return False
    if other_copy.is_active:
        return other_copy.is_source and copy.guest.phase in DESTINATION_PHASES
    if copy.absent_time is None or not other_copy.has_executed:
        return False
    # If the guest has a later process, that process is the predecessor instead.
    if any(
        candidate_copy.history is other_copy.history
        and candidate_copy.has_executed
        and candidate_copy.rank > other_copy.rank
        for candidate_copy in copies
    ):
        return False
    if copy.guest.phase in ARRIVAL_PHASES and other_copy.stop_time >= copy.absent_time:
        has_departed = other_copy.guest.phase is Phase.DEPARTED or not other_copy.is_listed
        return has_departed or copy.has_same_name(other_copy)
    return copy.has_same_name(other_copy)


def find_predecessor(copy: DomainCopy, copies: Sequence[DomainCopy]) -> DomainCopy | None:
    """Return the element of `copies` in which the guest of `copy` last executed.

    Return None unless exactly one element matches.
    """
    matching_copies = [
        other_copy for other_copy in copies if _is_predecessor(other_copy, copy, copies)
    ]
    matching_copies = [
        other_copy for other_copy in matching_copies if other_copy.has_same_name(copy)
    ] or matching_copies
    return matching_copies[0] if len(matching_copies) == 1 else None
