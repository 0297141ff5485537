"""A fake clock and a recorder with its database, for the tests of the history."""

from dataclasses import replace
from uuid import NAMESPACE_OID, uuid5

from epti.evidence import recorder, store
from epti.evidence.history import Context, Query, Versions
from epti.evidence.timeline import build_timeline

# 2026-01-01T00:00:00Z
START_MS = 1_767_225_600_000
DAY_SECONDS = 86400


class FakeClock:
    def __init__(self, monkeypatch):
        self.boot_clock_ms, self.offset_ms = 0, START_MS
        monkeypatch.setattr(recorder, "read_boot_clock_ms", lambda: self.boot_clock_ms)
        monkeypatch.setattr(
            recorder, "read_wall_clock_ms", lambda: self.boot_clock_ms + self.offset_ms
        )

    def advance_time(self, seconds):
        self.boot_clock_ms += seconds * 1000

    def step_wall_clock(self, seconds):
        self.offset_ms += seconds * 1000


def build_context(name="web", host="host-a", project="acme", **changes):
    versions = Versions("0.1.0", "0.1.0", "EPTI 0.1.0", "6.12.1")
    uuid = str(uuid5(NAMESPACE_OID, name))
    return replace(Context(uuid, name, host, None, f"id-{project}", project, versions), **changes)


class RecordedHost:
    def __init__(self, clock, database_path):
        self.clock, self.database_path = clock, database_path
        self.recorder = recorder.Recorder()

    def poll_domain(self, delay_seconds, state="protected", sequence=1, domain_id=1, **changes):
        """Advance the clock by `delay_seconds`, and record `state` for every hazard."""
        self.clock.advance_time(delay_seconds)
        verdicts = dict.fromkeys(("meltdown", "mds", "dma"), (state, "none"))
        self.recorder.record_poll(
            build_context(**changes), domain_id, verdicts, sequence, (self.clock.boot_clock_ms,) * 2
        )

    def send_event(self, delay_seconds, state, sequence, exemptions=None):
        self.clock.advance_time(delay_seconds)
        verdicts = dict.fromkeys(recorder.KVM_HAZARDS, (state, "none"))
        self.recorder.record_event(build_context().uuid, 1, verdicts, sequence, exemptions)

    def save_spans(self):
        runs, spans = self.recorder.get_unsaved()
        store.write_spans(self.database_path, runs, spans)
        self.recorder.mark_saved(spans)

    def read_observed(self, hazard="meltdown"):
        """Return (start, end, state) of each stored interval, in seconds since START_MS."""
        spans = store.read_spans(self.database_path, Query())
        timeline = build_timeline((span for span in spans if span.hazard == hazard), 0, 1 << 45)
        return [
            ((interval.start_ms - START_MS) / 1000, (interval.end_ms - START_MS) / 1000, state)
            for interval in timeline
            if (state := interval.state)
        ]
