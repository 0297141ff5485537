"""Measure a migration's downtime: from the pause on the source to the resume on the destination."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import libvirt

from ..virt import client

EVENT_TIMEOUT_SECONDS = 2.0
# The maximum difference between libvirt's downtime and the event interval that is attributed to
# event latency.
TOLERANCE_MS = 50

MIGRATION_PAUSE_DETAILS = (
    libvirt.VIR_DOMAIN_EVENT_SUSPENDED_MIGRATED,
    libvirt.VIR_DOMAIN_EVENT_SUSPENDED_POSTCOPY,
)


def select_downtime(
    stats: Mapping[str, Any], event_interval_ms: int | None, postcopy: bool
) -> int | None:
    """Return the downtime in milliseconds, or None if no measurement is available.

    `stats` are the statistics of the completed job. `stats["downtime"]` is the destination's resume
    time minus the source's pause time, so it includes the offset between the two clocks. If
    `postcopy` is true, it is QEMU's measurement instead, which ends before the destination loads
    the device state. `stats["downtime_net"]` omits the transfer of control between the hosts, and
    is a lower bound.

    `event_interval_ms` is the time between the two lifecycle events, measured with this process's
    clock. It replaces `stats["downtime"]` after postcopy, or if the two differ by more than
    TOLERANCE_MS.
    """
    downtime_ms: int | None = stats.get("downtime")
    if event_interval_ms is None:
        return downtime_ms
    if downtime_ms is None or postcopy or abs(downtime_ms - event_interval_ms) > TOLERANCE_MS:
        return max(event_interval_ms, int(stats.get("downtime_net", 0)))
    return downtime_ms


class DowntimeMeter:
    """Collects the events of one migration. The callbacks run in the event loop's thread."""

    def __init__(self, domain: client.Domain, destination: client.Connection) -> None:
        self._domain = domain
        self._destination = destination
        self._uuid = domain.UUIDString()
        self._pause_time: float | None = None
        self.resume_time: float | None = None
        self.has_seen_postcopy = False
        self._job_stats: Mapping[str, Any] = {}
        self._completion_event = threading.Event()

    @contextmanager
    def subscribe_to_events(self) -> Iterator[None]:
        source_connection, lifecycle_event_id = (
            self._domain.connect(),
            libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
        )
        # Neither host retains the statistics of a postcopy migration, so read them from the
        # job-completed event.
        completion_event_id = libvirt.VIR_DOMAIN_EVENT_ID_JOB_COMPLETED
        with ExitStack() as stack:
            stack.enter_context(
                subscribe_to_event(self._destination, None, lifecycle_event_id, self._record_resume)
            )
            stack.enter_context(
                subscribe_to_event(
                    source_connection, self._domain, lifecycle_event_id, self._record_pause
                )
            )
            stack.enter_context(
                subscribe_to_event(
                    source_connection, self._domain, completion_event_id, self._record_stats
                )
            )
            yield

    def wait_for_downtime(self, postcopy: bool) -> int | None:
        """Return the downtime in milliseconds, or None if no measurement is available.

        Call this method after a successful job, within `subscribe_to_events`.
        """
        self._completion_event.wait(EVENT_TIMEOUT_SECONDS)
        interval_ms = None
        if self._pause_time and self.resume_time and self._pause_time < self.resume_time:
            interval_ms = round(1000 * (self.resume_time - self._pause_time))
        return select_downtime(self._job_stats, interval_ms, postcopy)

    def _record_pause(
        self, _connection: object, _domain: object, event: int, detail: int, _: None
    ) -> None:
        # With postcopy, libvirt can report the same pause twice.
        if event == libvirt.VIR_DOMAIN_EVENT_SUSPENDED and detail in MIGRATION_PAUSE_DETAILS:
            self._pause_time = self._pause_time or time.monotonic()
            self.has_seen_postcopy |= detail == libvirt.VIR_DOMAIN_EVENT_SUSPENDED_POSTCOPY

    def _record_resume(
        self, _connection: object, domain: client.Domain, event: int, _detail: int, _: None
    ) -> None:
        # With postcopy, libvirt reports a second resume after the last page is transferred.
        if event == libvirt.VIR_DOMAIN_EVENT_RESUMED and domain.UUIDString() == self._uuid:
            self.resume_time = self.resume_time or time.monotonic()

    def _record_stats(
        self, _connection: object, _domain: object, stats: Mapping[str, Any], _: None
    ) -> None:
        self._job_stats = stats
        self._completion_event.set()


@contextmanager
def subscribe_to_event(
    connection: client.Connection,
    domain: client.Domain | None,
    event_id: int,
    callback: Callable[..., None],
) -> Iterator[None]:
    """Call `callback` for the events of `domain`, or of every domain if `domain` is None."""
    callback_id = connection.domainEventRegisterAny(domain, event_id, callback, None)
    try:
        yield
    finally:
        with suppress(libvirt.libvirtError):
            connection.domainEventDeregisterAny(callback_id)
