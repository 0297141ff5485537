"""Track the last logged values of each running domain, so that each change is logged once."""

import json
import syslog
import threading
import time
from collections.abc import Mapping

from ..core.caveats import is_exemption_caveat
from ..core.model import Status, ToolReason
from ..policy.resolve import ResolvedSetting
from ..status.report import DomainReport
from ..virt import client
from . import journal

# QEMU polls its policy file four times a second. A difference within this time is not drift.
DRIFT_GRACE_SECONDS = 1.0


def get_identity_fields(domain: client.Domain) -> dict[str, object]:
    return {"domain": domain.name(), "uuid": domain.UUIDString()}


class DomainLog:
    """The logged values of one domain, from its start until it stops."""

    def __init__(self, domain: client.Domain) -> None:
        self.domain_id = domain.ID()
        self._identity_fields = get_identity_fields(domain)
        self._lock = threading.Lock()
        self._logged_fields: dict[str, Mapping[str, object]] = {}
        self._last_sequence = -1
        self._drift_grace_end_time = 0.0

    def log_qemu_event(self, event_json: str) -> None:
        """Log an EPTI_STATE_CHANGED event, which QEMU emits for every state change."""
        event = json.loads(event_json)
        field_names = ("state", "reason", "policy", "tracking")
        fields = {key: event["meltdown"].get(key) for key in field_names}
        with self._lock:
            self._log_meltdown(fields, event["sequence"])
            if mds_fields := event.get("mds"):
                fields = {key: mds_fields.get(key) for key in ("state", "reason", "policy")}
                self._log_change("clearing", fields, journal.get_priority(fields["state"]))

    def log_status(self, status: Status, report: DomainReport) -> None:
        """Log the changes in the polled `status` and `report`.

        Polling is necessary because stock QEMU emits no events, and events are lost during a
        disconnection.
        """
        with self._lock:
            is_newer = status.sequence is None or status.sequence > self._last_sequence
            if is_newer and report.meltdown.reason is not ToolReason.UNREADABLE:
                fields: dict[str, object] = {
                    "state": report.meltdown.state,
                    "reason": report.meltdown.reason,
                    "policy": status.policy,
                    "tracking": status.tracking,
                }
                self._log_meltdown(fields, status.sequence)
            for hazard, finding in (("mds", report.mds), ("dma", report.dma)):
                fields = {"state": finding.state, "reason": finding.reason}
                self._log_change(hazard, fields, journal.get_priority(finding.state))
            # A busy monitor returns no statistics, so the caveats are unknown.
            if status.policy and (report.caveats or "caveats" in self._logged_fields):
                has_exemptions = any(map(is_exemption_caveat, report.caveats))
                priority = syslog.LOG_WARNING if has_exemptions else syslog.LOG_NOTICE
                self._log_change("caveats", {"codes": ",".join(report.caveats) or "none"}, priority)
            if report.policy:
                self._log_change("policy", report.policy.get_settings(), syslog.LOG_NOTICE)
            else:
                self._log_change("policy", {"error": report.policy_error}, syslog.LOG_ERR)

    def log_applied_settings(self, settings: Mapping[str, ResolvedSetting]) -> None:
        self._drift_grace_end_time = time.monotonic() + DRIFT_GRACE_SECONDS
        journal.write_event("applied", {**self._identity_fields, **settings})

    def log_drift(self, drift: Mapping[str, str]) -> None:
        with self._lock:
            if time.monotonic() >= self._drift_grace_end_time and (
                drift or "drift" in self._logged_fields
            ):
                priority = syslog.LOG_WARNING if drift else syslog.LOG_NOTICE
                self._log_change("drift", drift or {"settings": "none"}, priority)

    def _log_meltdown(self, fields: Mapping[str, object], sequence: int | None) -> None:
        self._last_sequence = max(self._last_sequence, sequence or 0)
        priority = journal.get_priority(fields["state"])
        self._log_change("meltdown", {**fields, "sequence": sequence}, priority)

    def _log_change(self, event_name: str, fields: Mapping[str, object], priority: int) -> None:
        if self._logged_fields.get(event_name) != fields:
            self._logged_fields[event_name] = fields
            journal.write_event(event_name, {**self._identity_fields, **fields}, priority)


class ChangeLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._domain_logs: dict[str, DomainLog] = {}

    def get_domain_log(self, domain: client.Domain) -> DomainLog:
        with self._lock:
            domain_log = self._domain_logs.get(domain.UUIDString())
            if domain_log is None or domain_log.domain_id != domain.ID():
                domain_log = self._domain_logs[domain.UUIDString()] = DomainLog(domain)
            return domain_log

    def log_domain_stop(self, domain: client.Domain) -> None:
        with self._lock:
            if self._domain_logs.pop(domain.UUIDString(), None):
                journal.write_event("stopped", get_identity_fields(domain))
