"""Convert the daemon's observations of domains into spans.

The time between two observations gets a state only if both are of one QEMU process, at most
MAX_GAP_MS apart, and KVM's sequence number proves that no other state lay between them.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core.caveats import is_exemption_caveat
from ..core.model import CAVEATS_BY_EXEMPTION_STATE, State
from .history import Context, Span, is_safe
from .store import Run, SpanKey

MAX_GAP_MS = 60_000
# A larger change of the difference between the two clocks is a step.
MAX_CLOCK_DEVIATION_MS = 1000
# A guest controls how often its state changes, so a token bucket limits its spans of each hazard.
SPAN_BURST = 100
SPAN_REFILL_MS = 600_000
THROTTLED_REASON = "too-many-changes"
# While the database cannot be written, older spans beyond this number are discarded.
MAX_UNSAVED_SPANS = 100_000
# The hazards whose changes KVM's sequence number counts.
KVM_HAZARDS = ("meltdown", "mds")

# A state and its reason code.
type Verdict = tuple[str, str]


def read_boot_clock_ms() -> int:
    """Return the time of a clock that never steps, and that includes a suspension of the host."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000


def read_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


def _read_clock_offset_ms() -> int:
    """Return the wall clock minus the boot clock. Retry if the thread was preempted in between."""
    while True:
        boot_clock_ms, wall_clock_ms = read_boot_clock_ms(), read_wall_clock_ms()
        if read_boot_clock_ms() - boot_clock_ms < MAX_CLOCK_DEVIATION_MS // 10:
            return wall_clock_ms - boot_clock_ms


def _has_exemption_state(context: Context, exemptions: str | None) -> bool:
    """Return whether the caveats of `context` are known to agree with `exemptions`.

    A QEMU that does not report exemptions cannot allow them, so None agrees only with `deny`.
    """
    recorded_caveat = next(filter(is_exemption_caveat, context.caveats), None)
    return recorded_caveat == CAVEATS_BY_EXEMPTION_STATE.get(exemptions)


@dataclass
class Track:
    """The latest span of one hazard of one domain."""

    key: SpanKey
    span: Span
    # KVM's sequence number at the end of the span. None on stock KVM, and for DMA.
    sequence: int | None
    tokens: float = SPAN_BURST
    # False if a change since the end of the span may have been missed.
    is_continuous: bool = True


@dataclass
class DomainTracks:
    domain_id: int
    tracks: dict[str, Track] = field(default_factory=dict)


class Recorder:
    """Holds the latest spans, and those that the database lacks. All methods are thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._serials = itertools.count()
        self._domains: dict[str, DomainTracks] = {}
        self._unsaved_spans: dict[SpanKey, Span] = {}
        self._runs: dict[int, Run] = {}
        self._start_run()

    def _start_run(self) -> None:
        self._clock_offset_ms = _read_clock_offset_ms()
        now_ms = read_boot_clock_ms() + self._clock_offset_ms
        self._run_key = secrets.randbits(63)
        self._runs[self._run_key] = Run(self._run_key, now_ms, now_ms)

    def _convert_time(self, boot_clock_ms: int) -> int:
        """Return the wall-clock time of `boot_clock_ms`. Start a new run if the clock stepped."""
        if abs(_read_clock_offset_ms() - self._clock_offset_ms) > MAX_CLOCK_DEVIATION_MS:
            self._start_run()
        run, time_ms = self._runs[self._run_key], boot_clock_ms + self._clock_offset_ms
        self._runs[run.key] = run._replace(end_ms=max(run.end_ms, time_ms))
        return time_ms

    def record_poll(
        self,
        context: Context,
        domain_id: int,
        verdicts: Mapping[str, Verdict],
        sequence: int | None,
        read_times_ms: tuple[int, int],
    ) -> None:
        """Record `verdicts`, by hazard, and `sequence`, read between two boot clock times."""
        with self._lock:
            end_ms = self._convert_time(read_times_ms[1])
            start_ms = end_ms - (read_times_ms[1] - read_times_ms[0])
            domain = self._domains.get(context.uuid)
            if domain is None or domain.domain_id != domain_id:
                domain = self._domains[context.uuid] = DomainTracks(domain_id)
            for hazard, verdict in verdicts.items():
                span = Span(context, hazard, start_ms, end_ms, *verdict)
                track = domain.tracks.get(hazard)
                if hazard not in KVM_HAZARDS or sequence is None:
                    self._record_span(domain, span, None)
                # An event with a later sequence number may have overtaken this poll.
                elif track is None or sequence >= (track.sequence or 0):
                    self._record_span(domain, span, sequence)

    def record_event(
        self,
        uuid: str,
        domain_id: int,
        verdicts: Mapping[str, Verdict],
        sequence: int,
        exemptions: str | None = None,
    ) -> None:
        """Record `verdicts` from QEMU's event, if the domain has been polled.

        `exemptions` is the event's ExemptionState, or None if this QEMU does not report it.
        """
        with self._lock:
            time_ms = self._convert_time(read_boot_clock_ms())
            domain = self._domains.get(uuid)
            if domain is None or domain.domain_id != domain_id:
                return
            for hazard, verdict in verdicts.items():
                track = domain.tracks[hazard]
                if is_safe(verdict[0]):
                    # Only a poll shows a safe state: an event may be late, and the MDS state also
                    # depends on the host. The event shows that this change was no exposure.
                    if track.sequence == sequence - 1 and _has_exemption_state(
                        track.span.context, exemptions
                    ):
                        track.sequence = sequence
                    continue
                span = Span(track.span.context, hazard, time_ms, time_ms, *verdict)
                self._record_span(domain, span, sequence)

    def record_stop(self, uuid: str) -> None:
        with self._lock:
            if domain := self._domains.pop(uuid, None):
                for track in domain.tracks.values():
                    self._store_span(track.key, track.span._replace(is_stopped=True))

    def has_domain(self, uuid: str, domain_id: int) -> bool:
        with self._lock:
            return uuid in self._domains and self._domains[uuid].domain_id == domain_id

    def interrupt_track(self, uuid: str, hazard: str) -> None:
        """Leave the time between the previous observation of `hazard` and the next unobserved."""
        with self._lock:
            if domain := self._domains.get(uuid):
                domain.tracks[hazard].is_continuous = False

    def forget_domains(self) -> None:
        """End all spans. After a disconnection, a domain ID may identify another process."""
        with self._lock:
            self._domains.clear()

    def _record_span(self, domain: DomainTracks, span: Span, sequence: int | None) -> None:
        """Record the observation `span`, whose interval contains the unknown time of the read."""
        track = domain.tracks.get(span.hazard)
        if track is None or track.key[0] != self._run_key:
            span = span._replace(start_ms=span.end_ms)
            domain.tracks[span.hazard] = Track(*self._add_span(span), sequence)
            return
        if sequence is not None and track.sequence is not None:
            change_count = sequence - track.sequence
        else:
            change_count = 0 if sequence == track.sequence else 2
        if change_count < 0 and span.state != State.EXPOSED:
            return
        gap_ms = max(span.end_ms - track.span.end_ms, 0)
        track.tokens = min(track.tokens + gap_ms / SPAN_REFILL_MS, SPAN_BURST)
        is_adjacent = (
            gap_ms <= MAX_GAP_MS and span.context.project_id == track.span.context.project_id
        )
        is_continuous = is_adjacent and track.is_continuous and change_count in (0, 1)
        # A safe span ends before a read, and starts after one.
        extends_safe_span = is_continuous and is_safe(track.span.state) and is_safe(span.state)
        time_ms = max(span.start_ms if extends_safe_span else span.end_ms, track.span.end_ms)
        # A new caveat began at an unknown time, so it applies from the previous observation.
        has_new_caveat = extends_safe_span and span.caveat_severity > track.span.caveat_severity
        start_ms = track.span.end_ms if has_new_caveat else time_ms
        span = span._replace(start_ms=start_ms, end_ms=time_ms)
        if track.span.reason == THROTTLED_REASON and track.tokens < 1 and is_adjacent:
            state = span.state if span.state == State.EXPOSED else track.span.state
            track.span = track.span._replace(end_ms=span.end_ms, state=state)
            self._store_span(track.key, track.span)
        else:
            self._append_span(track, span, is_continuous)
        # A late event does not describe the current state, so it cannot be extended.
        track.is_continuous = change_count >= 0
        if change_count >= 0:
            track.sequence = sequence

    def _append_span(self, track: Track, span: Span, is_continuous: bool) -> None:
        previous = track.span
        # The time of a change between two observations is unknown. So a safe state is extended
        # only up to another safe state.
        if is_continuous and (is_safe(span.state) or not is_safe(previous.state)):
            track.span = previous._replace(end_ms=span.start_ms)
            self._store_span(track.key, track.span)
            if track.span._replace(start_ms=span.start_ms) == span:
                return
        if track.tokens >= 1:
            track.tokens -= 1
        else:
            state = State.UNKNOWN if span.state != State.EXPOSED else span.state
            span = span._replace(state=state, reason=THROTTLED_REASON)
        track.key, track.span = self._add_span(span)

    def _add_span(self, span: Span) -> tuple[SpanKey, Span]:
        key = self._run_key, next(self._serials)
        self._store_span(key, span)
        return key, span

    def _store_span(self, key: SpanKey, span: Span) -> None:
        self._unsaved_spans[key] = span
        if len(self._unsaved_spans) > MAX_UNSAVED_SPANS:
            del self._unsaved_spans[next(iter(self._unsaved_spans))]

    def get_unsaved(self) -> tuple[dict[int, Run], dict[SpanKey, Span]]:
        """Return the runs and spans to write."""
        with self._lock:
            self._convert_time(read_boot_clock_ms())
            return dict(self._runs), dict(self._unsaved_spans)

    def mark_saved(self, spans: Mapping[SpanKey, Span]) -> None:
        """Remove those of `spans` that have not changed since get_unsaved returned them."""
        with self._lock:
            self._unsaved_spans = {
                key: span for key, span in self._unsaved_spans.items() if spans.get(key) is not span
            }
            used_run_keys = {run_key for run_key, _ in self._unsaved_spans} | {
                track.key[0]
                for domain in self._domains.values()
                for track in domain.tracks.values()
            }
            self._runs = {
                key: run
                for key, run in self._runs.items()
                if key in used_run_keys or key == self._run_key
            }
