"""The latest snapshot of one host, and the summaries of its domains."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import urlsplit

from ...core.model import State, Status, ToolReason
from ...host.poller import DomainSnapshot, HostSnapshot
from ...status.report import DomainReport, build_report
from ...virt.phase import Phase
from .alerts import HOST_UNREACHABLE, Alert, AlertKind, find_alerts
from .charts import RateSeries
from .filter_keys import FilterKey, SearchText, get_filter_keys
from .run_state import get_run_state


@dataclass(frozen=True)
class VmSummary:
    """A domain on one host. A migrating guest has one VmSummary on each of the two hosts."""

    guest: DomainSnapshot
    host_key: str
    host_name: str
    alerts: tuple[Alert, ...]
    filter_keys: frozenset[FilterKey]
    search_text: SearchText
    # The key that sorts by decreasing severity.
    sort_key: tuple[object, ...]
    # Whether another guest with the same UUID runs on another host.
    has_duplicate: bool = False

    @classmethod
    def from_alerts(
        cls, guest: DomainSnapshot, host_key: str, host_name: str, alerts: tuple[Alert, ...]
    ) -> Self:
        report = guest.report
        verdicts = map(str, report.get_findings().values()) if report.running else ["shut off"]
        search_terms = [report.name, report.uuid, host_name, *report.project, *report.flavor]
        search_terms += [*verdicts, *filter(None, (report.instance_name, get_run_state(guest)))]
        search_terms += [str(report.qemu)] if report.qemu else []
        search_terms += [*(alert.code for alert in alerts), *report.caveats]
        search_terms += ["require"] * report.required
        severity = min((alert.sort_key for alert in alerts), default=(len(AlertKind), 0))
        sort_key = not report.running, severity, not report.required, report.name, host_name
        filter_keys = get_filter_keys(guest, alerts)
        search_text = SearchText.from_words(search_terms)
        return cls(guest, host_key, host_name, alerts, filter_keys, search_text, sort_key)

    @classmethod
    def from_snapshot(cls, guest: DomainSnapshot, host_key: str, host_name: str) -> Self:
        """Build the summary of `guest`, whose host must be reachable."""
        if guest.phase is Phase.POSTCOPY_SOURCE:
            # The source's KVM statistics are stale: its vCPUs never execute again.
            guest = replace(guest, report=_clear_verdicts(guest.report), stats={})
        return cls.from_alerts(guest, host_key, host_name, find_alerts(guest))

    @property
    def report(self) -> DomainReport:
        return self.guest.report

    @property
    def display_name(self) -> str:
        """Nova's name of the instance, or else libvirt's name of the domain."""
        return self.report.instance_name or self.report.name

    @property
    def run_state(self) -> str | None:
        return get_run_state(self.guest)

    @property
    def migration_state(self) -> str | None:
        """The migration state, as displayed in a tag and written to a saved report."""
        if self.guest.postcopy_failed:
            return "postcopy-failed"
        if self.guest.is_migrating:
            return "migrating"
        return "migrated-away" if self.guest.phase is Phase.DEPARTED else None


@dataclass(frozen=True)
class Host:
    uri: str
    # The host's identifier in URLs: a hash of `uri`.
    key: str
    name: str
    snapshot: HostSnapshot
    # The time of the last successful snapshot.
    last_response_time: float | None = None
    vms: Mapping[str, VmSummary] = field(default_factory=dict)
    series: Mapping[str, RateSeries] = field(default_factory=dict)

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        host_key = hashlib.sha256(uri.encode(errors="surrogateescape")).hexdigest()[:12]
        try:
            host_name = urlsplit(uri).hostname or uri
        except ValueError:
            host_name = uri
        return cls(
            uri,
            host_key,
            host_name,
            HostSnapshot(time.time(), error="waiting for the first response"),
        )

    def apply_snapshot(self, snapshot: HostSnapshot) -> Self:
        """Return this host updated with the successful `snapshot`."""
        host_name = snapshot.hostname or self.name
        vms_by_uuid, series_by_uuid = {}, {}
        cached_vms = self.vms if host_name == self.name and not self.snapshot.error else {}
        for guest in snapshot.all_guests:
            uuid = guest.report.uuid
            previous_vm = cached_vms.get(uuid)
            is_migrating = guest.is_migrating or (previous_vm and previous_vm.guest.is_migrating)
            if (
                previous_vm
                and not is_migrating
                and previous_vm.report == guest.report
                and previous_vm.guest.libvirt_state == guest.libvirt_state
            ):
                vms_by_uuid[uuid] = replace(previous_vm, guest=guest)
            else:
                vms_by_uuid[uuid] = VmSummary.from_snapshot(guest, self.key, host_name)
            if guest.report.running:
                series_by_uuid[uuid] = self.series.get(uuid) or RateSeries()
                series_by_uuid[uuid].add_counters(snapshot.time, guest.counters)
        return replace(
            self,
            name=host_name,
            snapshot=snapshot,
            last_response_time=snapshot.time,
            vms=vms_by_uuid,
            series=series_by_uuid,
        )

    def apply_failure(self, snapshot: HostSnapshot) -> Self:
        """Return this host after the failed `snapshot`, with its running VMs' verdicts unknown."""
        for series in self.series.values():
            series.add_counters(snapshot.time, {})
        if self.snapshot.error:
            return replace(self, snapshot=snapshot)
        vms = {
            uuid: VmSummary.from_alerts(
                DomainSnapshot(_clear_verdicts(vm.report)),
                self.key,
                self.name,
                (HOST_UNREACHABLE,),
            )
            for uuid, vm in self.vms.items()
            if vm.report.running
        }
        return replace(self, snapshot=snapshot, vms=vms)


def _clear_verdicts(old_report: DomainReport) -> DomainReport:
    """Return a report for the domain of `old_report` in which every verdict is unknown."""
    new_report = build_report(
        old_report.name, old_report.uuid, Status(State.UNKNOWN, ToolReason.UNREADABLE), None, None
    )
    return replace(
        new_report,
        required=old_report.required,
        instance_name=old_report.instance_name,
        project=old_report.project,
        flavor=old_report.flavor,
        devices=old_report.devices,
    )
