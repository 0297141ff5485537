"""Pass the daemon's observations to the recorder, and store its spans periodically."""

import json
import os
import sqlite3
import syslog
import threading
from dataclasses import replace

from .. import __version__
from ..core.domain_xml import DomainConfig
from ..core.model import ToolReason
from ..evidence import recorder, store
from ..evidence.history import Context, Versions
from ..status.report import DomainReport
from ..system.local_host import LocalHost
from ..virt import client, phase
from . import journal

MAX_WRITE_INTERVAL_SECONDS = 15.0
EXPIRY_INTERVAL_MS = 3_600_000


def build_context(domain: DomainConfig, report: DomainReport, hostname: str) -> Context:
    modules, qemu = report.module_versions, report.qemu
    # An upgrade on disk does not change the software under which the guest runs.
    versions = Versions(
        __version__,
        replace(modules, is_outdated=None).format_loaded() if modules else None,
        f"{replace(qemu, is_outdated=None)} {qemu.package or ''}".strip() if qemu else None,
        os.uname().release,
    )
    nova = domain.nova
    return Context(
        domain.uuid,
        domain.name,
        hostname,
        domain.instance_name,
        (nova.project_id or nova.project_name) if nova else None,
        nova.project_name if nova else None,
        versions,
        report.caveats,
    )


class HistoryLog:
    def __init__(self, interval_seconds: float) -> None:
        self.recorder = recorder.Recorder()
        self._path = LocalHost().get_path(store.DATABASE_PATH)
        self._interval_seconds = min(interval_seconds, MAX_WRITE_INTERVAL_SECONDS)
        self._stop_event = threading.Event()
        # A separate thread, so that a slow disk delays no policy change.
        self._thread = threading.Thread(target=self._write_periodically, daemon=True)
        self._next_expiry_ms = 0
        self._last_error: str | None = None

    def start_writer(self) -> None:
        self._thread.start()

    def stop_writer(self, timeout_seconds: float) -> None:
        """Store the remaining spans, and wait at most `timeout_seconds` for that."""
        self._stop_event.set()
        self._thread.join(timeout_seconds)

    def record_report(
        self,
        context: Context,
        report: DomainReport,
        domain_stats: client.DomainStats,
        read_times_ms: tuple[int, int],
    ) -> None:
        """Record `report`. `domain_stats` was read between the boot clock's `read_times_ms`."""
        domain_id = domain_stats.domain.ID()
        # A busy monitor is no observation. It is recorded only to list a new guest.
        is_unreadable = report.meltdown.reason is ToolReason.UNREADABLE
        if (is_unreadable and self.recorder.has_domain(context.uuid, domain_id)) or phase.get_phase(
            domain_stats.state, None, None, False
        ) in phase.PHASES_WITHOUT_VERDICTS:
            return
        verdicts = {
            hazard: (finding.state.value, finding.reason.value)
            for hazard, finding in report.get_findings().items()
        }
        self.recorder.record_poll(
            context, domain_id, verdicts, domain_stats.status.sequence, read_times_ms
        )

    def record_qemu_event(self, domain: client.Domain, event_json: str) -> None:
        event = json.loads(event_json)
        verdicts = {
            hazard: (event[hazard]["state"], event[hazard]["reason"])
            for hazard in recorder.KVM_HAZARDS
            if hazard in event
        }
        self.recorder.record_event(
            domain.UUIDString(), domain.ID(), verdicts, event["sequence"], event.get("exemptions")
        )

    def _write_periodically(self) -> None:
        while not self._stop_event.wait(self._interval_seconds):
            self.write_history()
        self.write_history()

    def write_history(self) -> None:
        """Store the unsaved spans. After a failure, which is logged once, they stay in memory."""
        runs, spans = self.recorder.get_unsaved()
        now_ms = recorder.read_boot_clock_ms()
        is_expiry_due = now_ms >= self._next_expiry_ms
        if not (spans or is_expiry_due):
            return
        error_message = None
        try:
            try:
                if is_expiry_due:
                    self._next_expiry_ms = now_ms + EXPIRY_INTERVAL_MS
                    store.delete_expired_spans(self._path)
                store.write_spans(self._path, runs, spans)
            except sqlite3.DatabaseError as error:
                if not store.is_corruption(error):
                    raise
                fields = {"error": error, "renamed": store.rename_corrupt_database(self._path)}
                journal.write_event("history", fields, syslog.LOG_ERR)
                store.write_spans(self._path, runs, spans)
            self.recorder.mark_saved(spans)
        except (sqlite3.Error, OSError) as error:
            error_message = str(error)
        if error_message != self._last_error:
            self._last_error = error_message
            fields = {"path": self._path, "error": error_message or "none"}
            journal.write_event(
                "history", fields, syslog.LOG_ERR if error_message else syslog.LOG_NOTICE
            )
