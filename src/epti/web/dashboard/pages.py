"""The dashboard's Flask views, which are read-only and use only the fleet's cached state."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from flask import (
    Blueprint,
    Flask,
    Response,
    abort,
    current_app,
    g,
    render_template,
    request,
    send_file,
    url_for,
)
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from ...bench import legend
from ...bench.analysis import SUITE_TITLES
from ...bench.tables import UNITS
from ...core import caveats
from ...core.domain_xml import find_instance_uuid
from ...core.errors import EptiError
from ...core.model import Caveat, ExitStatus
from ...core.output import add_schema_version, to_json
from ...core.reasons import EXPLANATIONS, fill_commands
from ...host.check import FACT_TITLES
from ...policy.settings import SETTINGS
from ...status import remedies
from ...status.report import HAZARDS, NOT_COVERED
from . import alerts, benchmarks, charts, filters
from .alerts import Alert
from .entries import GuestEntry
from .filter_keys import STATE_FILTERS
from .fleet import Fleet
from .hosts import Host, VmSummary
from .query import HAZARD_FILTERS, QUERY_PARAMETERS, SORT_KEYS, count_vms_by_filter, select_vm_page

# Forbid cross-origin resources, inline scripts and framing.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
# A benchmark's report.html is untrusted, so the sandbox gives it an opaque origin.
SANDBOX_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline';"
    " style-src 'unsafe-inline'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

blueprint = Blueprint("pages", __name__)


def _get_fleet() -> Fleet:
    fleet: Fleet = current_app.config["FLEET"]
    return fleet


def _has_problem(host: Host) -> bool:
    host_checks = (host.snapshot.host_check, host.snapshot.next_boot)
    return bool(host.snapshot.error) or any(
        check and check.exit_status is ExitStatus.EXPOSED for check in host_checks
    )


def _get_sorted_hosts() -> list[Host]:
    """Return all hosts sorted by name, with the hosts that have a problem first."""
    return sorted(_get_fleet().hosts.values(), key=lambda host: (not _has_problem(host), host.name))


@blueprint.get("/")
def show_overview() -> str:
    vms = _get_fleet().get_vms()
    vms_by_alert: dict[Alert, list[VmSummary]] = {}
    for vm in sorted((vm for vm in vms if vm.alerts), key=SORT_KEYS[""]):
        for alert in vm.alerts:
            vms_by_alert.setdefault(alert, []).append(vm)
    vm_counts = count_vms_by_filter(vms)
    return render_template(
        "overview.html",
        vm_counts=vm_counts,
        caveat_counts=[
            (caveat, vm_count) for caveat in reversed(Caveat) if (vm_count := vm_counts["", caveat])
        ],
        vms_by_alert=sorted(
            vms_by_alert.items(), key=lambda pair: (pair[0].sort_key, -len(pair[1]))
        ),
        problem_hosts=[host for host in _get_sorted_hosts() if _has_problem(host)],
        migrations=_get_fleet().get_migrations(),
        changes=_get_fleet().get_recent_changes()[:8],
        duplicates=sorted((vm for vm in vms if vm.has_duplicate), key=lambda vm: vm.report.uuid),
    )


@blueprint.get("/vms")
def list_vms() -> str:
    return render_template("vms.html", vm_page=select_vm_page(_get_fleet().get_vms()))


def _resolve_uuid(identifier: str) -> str:
    """Return the UUID for `identifier`: a UUID, else a libvirt name, else Nova's name."""
    if _get_fleet().get_entries(identifier.lower()):
        return identifier.lower()
    reports = [vm.report for vm in _get_fleet().get_vms()]
    uuids = {report.uuid for report in reports if report.name == identifier}
    if len(uuids) > 1:
        abort(409, f"{len(uuids)} domains have the name {identifier!r:.40}. Specify a UUID.")
    if uuids:
        return uuids.pop()
    instance_names = {report.uuid: report.instance_name for report in reports}
    try:
        return find_instance_uuid(identifier, instance_names) or ""
    except EptiError as error:
        abort(409, f"{error}.")


def _find_entries(identifier: str) -> list[GuestEntry]:
    """Return the guests with `identifier` that are or were on the host in the parameter `on`."""
    entries = _get_fleet().find_entries(_resolve_uuid(identifier), request.args.get("on", ""))
    if not entries:
        abort(
            404,
            f"No reachable host has the VM {identifier!r:.40}. It may have been removed or"
            " migrated.",
        )
    return entries


def _build_context(entry: GuestEntry) -> dict[str, Any]:
    """Return the template variables of a VM's page and its saved report."""
    uuid_entries = _get_fleet().get_entries(entry.vm.report.uuid)
    return {
        "vm": entry.vm,
        "host": entry.host,
        "changes": entry.history.changes,
        "history_start": entry.history.start_time,
        "other_vms": [
            other_entry.vm for other_entry in uuid_entries if other_entry.host.key != entry.host.key
        ],
    }


def _format_time(timestamp: float | None, time_format: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return time.strftime(time_format, time.gmtime(timestamp))


@blueprint.get("/vms/<identifier>")
def show_vm(identifier: str) -> str:
    entry = _find_entries(identifier)[0]
    uuid = entry.vm.report.uuid
    hosts = (_get_fleet().get_host(key) for key in entry.host_keys if key != entry.host.key)
    return render_template(
        "vm.html",
        charts=charts.build_charts(entry.host.series.get(uuid) or charts.RateSeries()),
        migration=entry.migration,
        uri=entry.host.uri,
        other_copies=[host.vms[uuid] for host in hosts if host and uuid in host.vms],
        **_build_context(entry),
    )


@blueprint.get("/vms/<identifier>/report.<any(html, json):file_format>")
def download_report(identifier: str, file_format: str) -> Response:
    """Return a guest's report for its tenant. It omits the libvirt URI and other guests."""
    entries = _find_entries(identifier)
    running_entries = [entry for entry in entries if entry.vm.report.running]
    if len(running_entries) > 1:
        query_choices = " or ".join(
            f"?on={entry.host.key} for {entry.host.name}" for entry in running_entries
        )
        abort(409, f"{len(running_entries)} running guests have this UUID. Add {query_choices}.")
    context, saved_time = _build_context(entries[0]), time.time()
    vm, host = entries[0].vm, entries[0].host
    if file_format == "html":
        stylesheet = Markup((files(__package__) / "static/style.css").read_text("utf-8"))
        response = Response(
            render_template(
                "report.html", style=stylesheet, saved_time=saved_time, uri=None, **context
            )
        )
    else:
        document = {
            "time": _format_time(host.last_response_time),
            "saved": _format_time(saved_time),
            "host": host.name,
            "host_answers": not host.snapshot.error,
            "domain": vm.report,
            "migration": vm.migration_state,
            "run_state": vm.run_state,
            "uuid_runs_elsewhere": any(
                other_vm.report.running for other_vm in context["other_vms"]
            ),
            "changes_since": _format_time(context["history_start"]),
            "changes": context["changes"],
            "not_covered": NOT_COVERED,
        }
        response = Response(to_json(add_schema_version(document)), mimetype="application/json")
    timestamp = _format_time(
        saved_time if host.snapshot.error else host.last_response_time, "%Y%m%dT%H%M%SZ"
    )
    file_name = f"epti-{vm.report.uuid}-{timestamp}.{file_format}"
    response.headers.set("Content-Disposition", "attachment", filename=file_name)
    return response


def _group_vms_by_host() -> defaultdict[str, list[VmSummary]]:
    vms_by_host: defaultdict[str, list[VmSummary]] = defaultdict(list)
    for vm in _get_fleet().get_vms():
        vms_by_host[vm.host_key].append(vm)
    return vms_by_host


@blueprint.get("/hosts")
def list_hosts() -> str:
    vms_by_host = _group_vms_by_host()
    hosts = [(host, count_vms_by_filter(vms_by_host[host.key])) for host in _get_sorted_hosts()]
    hosts.sort(key=lambda pair: not pair[1]["", alerts.AlertKind.BLOCKED])
    return render_template("hosts.html", hosts=hosts)


@blueprint.get("/hosts/<key>")
def show_host(key: str) -> str:
    host = _get_fleet().get_host(key) or abort(404, f"No monitored host has the key {key!r:.40}.")
    return render_template(
        "host.html", host=host, vm_page=select_vm_page(_group_vms_by_host()[host.key])
    )


@blueprint.get("/migrations")
def list_migrations() -> str:
    return render_template("migrations.html", migrations=_get_fleet().get_migrations())


def _find_runs() -> dict[str, benchmarks.Run]:
    return benchmarks.find_runs(current_app.config["REPORT_DIRECTORIES"])


@blueprint.get("/benchmarks")
@blueprint.get("/benchmarks/<key>")
def show_benchmarks(key: str | None = None) -> str:
    runs = _find_runs()
    if key and key not in runs:
        abort(404, f"No benchmark report has the key {key!r:.40}.")
    run = runs[key] if key else next(iter(runs.values()), None)
    tables, error = [], None
    try:
        tables = benchmarks.load_tables(run) if run else []
    except EptiError as exception:
        error = str(exception)
    return render_template(
        "benchmarks.html",
        runs=runs.values(),
        run=run,
        tables=tables,
        error=error,
        config_names={config for table in tables for config in table.base_configs},
    )


@blueprint.get("/benchmarks/<key>/report.html")
def show_benchmark_report(key: str) -> Response:
    if not ((run := _find_runs().get(key)) and (report_path := run.report_path)):
        abort(404, f"No benchmark report has the key {key!r:.40}.")
    response = send_file(report_path)
    response.headers["Content-Security-Policy"] = SANDBOX_POLICY
    return response


@blueprint.app_errorhandler(HTTPException)
def show_error(error: HTTPException) -> tuple[str, int, list[tuple[str, str]]]:
    return render_template("error.html", error=error), error.code or 500, error.get_headers()


@blueprint.before_app_request
def record_start_time() -> None:
    g.start_cpu_seconds = time.thread_time()


@blueprint.after_app_request
def add_timing_header(response: Response) -> Response:
    """Report the request's CPU time, which excludes the time that it waited for the pollers."""
    cpu_milliseconds = 1000 * (time.thread_time() - g.start_cpu_seconds)
    response.headers["Server-Timing"] = f"cpu;dur={cpu_milliseconds:.1f}"
    return response


@blueprint.after_app_request
def add_security_headers(response: Response) -> Response:
    for header_name, header_value in SECURITY_HEADERS.items():
        response.headers.setdefault(header_name, header_value)
    return response


@blueprint.app_template_global()
def build_page_url(**query_overrides: object) -> str:
    """Return the request's URL, with the query parameters in `query_overrides` replaced."""
    current_query = {
        parameter_name: request.args.get(parameter_name) for parameter_name in QUERY_PARAMETERS
    }
    query: dict[str, Any] = {
        parameter_name: value
        for parameter_name, value in (current_query | query_overrides).items()
        if value
    }
    return url_for(request.endpoint or "", **(request.view_args or {}), **query)


@blueprint.app_template_filter()
def format_remedy(text: str, vm: VmSummary, uri: str | None) -> Markup:
    """Format `text`, with the commands in it completed for `vm` on the host at `uri`."""
    return filters.format_inline_code(fill_commands(text, vm.report.name, vm.report.uuid, uri))


@blueprint.app_template_global()
def get_read_times(hosts: Iterable[Host]) -> list[float]:
    """Return the times at which the reachable `hosts` were last read, oldest first."""
    return sorted(host.snapshot.time for host in hosts if not host.snapshot.error)


def create_application(fleet: Fleet, report_directories: Sequence[Path] = ()) -> Flask:
    app = Flask(__name__)
    app.config.update(FLEET=fleet, REPORT_DIRECTORIES=report_directories)
    app.jinja_options = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "finalize": filters.escape_output,
    }
    app.jinja_env.filters.update(filters.FILTERS)
    app.jinja_env.globals.update(
        fleet=fleet,
        alerts=alerts,
        caveats=caveats,
        legend=legend,
        remedies=remedies,
        ExitStatus=ExitStatus,
        EXPLANATIONS=EXPLANATIONS,
        FACT_TITLES=FACT_TITLES,
        STATE_FILTERS=STATE_FILTERS,
        HAZARD_FILTERS=HAZARD_FILTERS,
        HAZARDS=HAZARDS,
        SUITE_TITLES=SUITE_TITLES,
        UNITS=UNITS,
        NOT_COVERED=NOT_COVERED,
        SETTINGS=SETTINGS,
        CHART_SIZE=(charts.CHART_WIDTH, charts.CHART_HEIGHT),
    )
    app.register_blueprint(blueprint)
    return app
