"""The `epti top` command."""

import itertools
import signal
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress

import click

from ...core.domain_xml import format_domain_name
from ...core.model import ExitStatus
from ...core.output import print_json, print_line
from ...core.serialization import serialize_object
from ...status.activity import Activity, HostSampler, HostSamples, compute_activity
from ...status.duplicates import find_duplicate_uuids
from ...system import tracing
from ...virt import client
from ...virt.hosts import HostResult, visit_hosts
from .common import (
    COLOURS,
    Cell,
    domains_argument,
    print_caveat_table,
    print_table,
    read_host_reports,
)
from .options import (
    INTERVAL,
    connect_option,
    get_uris,
    is_json_output,
    json_option,
    seconds_option,
    timeout_option,
)

COLUMN_TITLES = {
    "exits": "ALL EXITS",
    "epti_exits": "EPTI EXITS",
    "epti_slow_entries": "ENTRIES",
    "epti_slow_returns": "RETURNS",
    "epti_cr3_exits": "CR3",
    "epti_table_writes": "WRITES",
}
MAX_LISTED_SITES = 10


def _select_uuids(domain_names: Sequence[str], timeout_seconds: float) -> dict[str, list[str]]:
    """Return the UUIDs of `domain_names` for each URI. An empty list selects all domains."""
    if not domain_names:
        return {uri: [] for uri in get_uris()}
    hosts = read_host_reports(domain_names, timeout_seconds)
    return {
        host.uri: [report.uuid for report in host.domains] or list(domain_names)
        for host in hosts
        if host.domains or host.error
    }


def _compute_activities(
    previous_results: Sequence[HostResult[HostSamples]], results: Sequence[HostResult[HostSamples]]
) -> list[Activity]:
    hosts = [result.value or HostSamples() for result in results]
    duplicate_uuids = find_duplicate_uuids([host.fingerprint for host in hosts])
    activities = []
    for previous_result, host, omitted_uuids in zip(
        previous_results, hosts, duplicate_uuids, strict=True
    ):
        previous_samples = (previous_result.value or HostSamples()).samples_by_uuid
        activities += [
            compute_activity(previous_result.uri, uuid, previous_samples.get(uuid), sample)
            for uuid, sample in host.samples_by_uuid.items()
            if uuid not in omitted_uuids
        ]
    return sorted(activities, key=lambda activity: -activity.per_second.get("epti_exits", 0))


@click.command()
@domains_argument
@seconds_option(
    "-d",
    "--interval",
    "interval_seconds",
    default=2,
    help_text="The sampling interval.",
    value_range=INTERVAL,
)
@click.option(
    "-n",
    "--count",
    "update_count",
    type=click.IntRange(min=1),
    help="Stop after this number of updates. [default: never on a terminal, otherwise 1]",
)
@timeout_option(20)
@connect_option
@json_option
def top(
    domains: tuple[str, ...],
    interval_seconds: float,
    update_count: int | None,
    timeout_seconds: float,
) -> ExitStatus:
    """Show exit rates, and the guest addresses that cause slow transitions.

    Rates need only a read-only connection. Addresses need root on the host.
    """
    is_interactive = sys.stdout.isatty() and not is_json_output()
    iterations = (
        itertools.count() if is_interactive and not update_count else range(update_count or 1)
    )
    exit_status = ExitStatus.SAFE
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # The tracefs instance must be removed on any terminating signal.
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(
                signal.signal,
                signal_number,
                signal.signal(signal_number, signal.default_int_handler),
            )
        samplers = {
            uri: stack.enter_context(closing(HostSampler(uri, uuids)))
            for uri, uuids in _select_uuids(domains, timeout_seconds).items()
        }

        def read_samples() -> list[HostResult[HostSamples]]:
            results = visit_hosts(
                lambda uri: samplers[uri].read_samples(), list(samplers), timeout_seconds
            )
            if len(get_uris()) == 1 and results[0].error:
                raise client.UnreachableError(results[0].error)
            return results

        results = read_samples()
        collector = samplers[results[0].uri].collector if len(samplers) == 1 else None
        tracer = None
        if collector and collector.local_host and tracing.can_trace(collector.local_host):
            tracer = stack.enter_context(tracing.create_tracer(collector.local_host))

        for _ in iterations:
            samples = (results[0].value or HostSamples()).samples_by_uuid
            uuids_by_name = {sample.name: uuid for uuid, sample in samples.items()}
            if tracer:
                tracer.start_tracing(list(uuids_by_name))
            time.sleep(interval_seconds)
            sites = tracer.collect_sites() if tracer else None
            previous_results, results = results, read_samples()
            if is_interactive:
                click.clear()
            errors = {result.uri: result.error for result in results if result.error}
            exit_status = ExitStatus.UNKNOWN if errors else ExitStatus.SAFE
            activities = _compute_activities(previous_results, results)
            if is_json_output():
                _print_document(activities, errors, sites, uuids_by_name)
            else:
                _print_activities(activities, errors)
                _print_sites(sites)
    return exit_status


def _print_document(
    activities: Sequence[Activity],
    errors_by_uri: Mapping[str, str],
    sites: Counter[tracing.TraceSite] | None,
    uuids_by_name: Mapping[str, str],
) -> None:
    site_objects = [
        {**serialize_object(site), "uuid": uuids_by_name[site.domain], "samples": sample_count}
        for site, sample_count in (sites.most_common(MAX_LISTED_SITES) if sites else ())
    ]
    print_json(
        {
            "domains": activities,
            "sites": None if sites is None else site_objects,
            "errors": errors_by_uri,
        }
    )


def _print_activities(activities: Sequence[Activity], errors_by_uri: Mapping[str, str]) -> None:
    rows: list[list[Cell]] = [
        [
            activity.uri,
            format_domain_name(activity.name, activity.instance_name),
            (str(activity.meltdown), COLOURS.get(activity.meltdown.state)),
            *(
                f"{activity.per_second[counter_name]:,.0f}"
                if counter_name in activity.per_second
                else "-"
                for counter_name in COLUMN_TITLES
            ),
        ]
        for activity in activities
    ]
    print_caveat_table(
        ["DOMAIN", "MELTDOWN", *(f"{title}/s" for title in COLUMN_TITLES.values())],
        rows,
        [activity.caveats for activity in activities],
    )
    for uri, error in errors_by_uri.items():
        print_line(f"{uri}: unknown: {error}", "yellow")


def _print_sites(sites: Counter[tracing.TraceSite] | None) -> None:
    if sites is None:
        print_line(
            "Guest addresses are shown only to root, on a single local host with EPTI's modules."
        )
    elif not sites:
        print_line("No slow transitions.")
    else:
        print_table(
            ["DOMAIN", "EVENT", "GUEST RIP", "ADDRESS", "SAMPLES"],
            [
                (site.domain, site.event, site.rip, site.address, str(sample_count))
                for site, sample_count in sites.most_common(MAX_LISTED_SITES)
            ],
        )
