"""The `epti report` command."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import click

from ...core.domain_xml import format_domain_name
from ...core.model import ExitStatus
from ...core.output import print_json, print_line
from ...evidence import sources
from ...evidence.history import EPOCH, MILLISECOND, Category, Query, format_time
from ...evidence.html_report import render_html
from ...evidence.report import Histories, Report, build_report, format_duration, serialize_report
from ...status.report import HAZARDS, NOT_COVERED
from ...virt.hosts import visit_hosts
from .common import complete_domain, print_caveats, print_table
from .options import (
    FILE,
    connect_option,
    get_hosts_file_uris,
    get_uris,
    is_json_output,
    json_option,
    timeout_option,
)

DEFAULT_PERIOD_MS = 30 * 86_400_000
# The default period ends this long ago, because the daemon has not yet stored later observations.
STORAGE_DELAY_MS = 60_000


def _parse_time(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError as error:
        raise click.BadParameter(
            f"{text!r:.60} is not an ISO 8601 time, such as 2027-01-31 or 2027-01-31T14:00+01:00"
        ) from error
    time_ms = (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // MILLISECOND
    if time_ms < 0:
        raise click.BadParameter(f"{text} is before 1970")
    return time_ms


def _read_histories(paths: Sequence[Path], timeout_seconds: float, query: Query) -> Histories:
    spans = [span for path in paths for span in sources.read_file_spans(path, query)]
    has_given_uris = click.get_current_context().meta.get("epti.uris") or get_hosts_file_uris()
    hosts = visit_hosts(
        lambda uri: sources.read_host_spans(uri, query, timeout_seconds),
        get_uris() if has_given_uris or not paths else [],
        timeout_seconds,
    )
    spans += (span for host in hosts for span in host.value or ())
    errors = {host.uri: host.error for host in hosts if host.error}
    return Histories(spans, len(paths) + len(hosts), errors)


def _print_summary(result: Report) -> None:
    query = result.query
    print_line(f"From {format_time(query.since_ms)} to {format_time(query.until_ms)}")
    header = ["DOMAIN", "HAZARD", *(category.upper() for category in Category)]
    print_table(
        [*header, "CAVEATS"] if result.caveats else header,
        (
            [
                format_domain_name(guest.context.name, guest.context.instance_name),
                HAZARDS[hazard],
                *map(format_duration, guest.sum_durations(hazard).values()),
                *([guest.format_caveats(hazard) or "-"] if result.caveats else []),
            ]
            for guest in result.guests
            for hazard in guest.timelines
        ),
    )
    print_caveats(result.caveats)
    print_line(f"Hosts: {', '.join(dict.fromkeys(host for host, _ in result.host_indices))}")
    print_line(f"Not covered: {'; '.join(NOT_COVERED)}.")


@click.command()
@click.argument("domain", required=False, shell_complete=complete_domain)
@click.option("--project", metavar="PROJECT", help="Report on this Nova project, by ID or name.")
@click.option(
    "--since",
    "since_ms",
    metavar="TIME",
    callback=_parse_time,
    help="The start, in ISO 8601; UTC without an offset. [default: 30 days before the end]",
)
@click.option(
    "--until",
    "until_ms",
    metavar="TIME",
    callback=_parse_time,
    help="The end, which the period excludes. [default: one minute ago]",
)
@click.option("--only", type=click.Choice(list(HAZARDS)), help="Report on this hazard alone.")
@click.option(
    "--html",
    "html_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the report to this HTML file.",
)
@click.option(
    "--history",
    "history_paths",
    type=FILE,
    multiple=True,
    help="Read this output of `epti history`, instead of the default host.",
)
@timeout_option(60)
@connect_option
@json_option
def report(
    *,
    domain: str | None,
    project: str | None,
    since_ms: int | None,
    until_ms: int | None,
    only: str | None,
    html_path: Path | None,
    history_paths: tuple[Path, ...],
    timeout_seconds: float,
) -> ExitStatus:
    """Report when a guest, or each guest of a project, was protected, exposed or unobserved.

    The report combines the histories that the daemon stored on the given hosts. Remote hosts are
    read over SSH. The exit status is 2 for any exposure, and otherwise 3 if any time is unobserved
    or a host could not be read.
    """
    if domain is None and project is None:
        raise click.UsageError("Missing argument DOMAIN or option --project.")
    now_ms = (datetime.now(UTC) - EPOCH) // MILLISECOND
    until_ms = (
        now_ms // 1000 * 1000 - STORAGE_DELAY_MS if until_ms is None else min(until_ms, now_ms)
    )
    since_ms = max(until_ms - DEFAULT_PERIOD_MS, 0) if since_ms is None else since_ms
    if since_ms >= until_ms:
        raise click.UsageError(f"--since must be before the period's end, {format_time(until_ms)}")
    result = build_report(
        Query(since_ms, until_ms, domain, project),
        [only] if only else list(HAZARDS),
        partial(_read_histories, history_paths, timeout_seconds),
        now_ms,
    )
    if html_path:
        html_path.write_bytes(render_html(result))
    for uri, error in result.errors.items():
        print_line(f"epti: cannot read the history of {uri}: {error}", stderr=True)
    if is_json_output():
        print_json(serialize_report(result))
    else:
        _print_summary(result)
    return result.get_exit_status()
