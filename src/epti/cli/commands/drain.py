"""The `epti host drain` command."""

from contextlib import ExitStack
from typing import Any

import click

from ...core.errors import EptiError
from ...core.model import ExitStatus, get_worst_status
from ...core.output import print_json, print_line
from ...migration.drain import Drain
from ...migration.host import Host, open_host
from ...virt.hosts import visit_hosts
from .migration_output import build_migration_options, handle_cancel_signals, migration_options
from .options import format_uris, get_connect_uris, get_hosts_file_uris, is_json_output

MAX_PARALLEL_MIGRATIONS = 16
MIN_CONNECT_TIMEOUT_SECONDS = 60


@click.command()
@click.option(
    "--to",
    "destination_uris",
    metavar="URI...",
    multiple=True,
    help="The destination URIs. [default: the other hosts of --hosts]",
)
@click.option(
    "--parallel",
    "parallel_count",
    metavar="COUNT",
    type=click.IntRange(1, MAX_PARALLEL_MIGRATIONS),
    default=1,
    show_default=True,
    help="The number of guests that migrate at the same time.",
)
@click.argument("additional_uris", metavar="", nargs=-1)
@migration_options
def drain(
    destination_uris: tuple[str, ...],
    additional_uris: tuple[str, ...],
    parallel_count: int,
    **options: Any,
) -> ExitStatus:
    """Migrate all running guests off a host.

    Each guest is migrated to the destination with the most free memory among those that can protect
    it. Rerun the command to resume after an interruption. The exit status is that of the most
    severe verdict, or 1 if a guest remains. The drain stops if a guest arrives blocked. Nova
    instances require --nova.
    """
    source_uri, *other_uris = get_connect_uris()
    if other_uris:
        raise click.UsageError(
            f"this command accepts one --connect URI, but got {format_uris(get_connect_uris())}"
        )
    if not destination_uris and (additional_uris or not get_hosts_file_uris()):
        raise click.UsageError("Missing option '--to', or --hosts with the destinations.")
    migration_settings = build_migration_options(**options)
    with ExitStack() as stack:
        source = stack.enter_context(open_host(source_uri))
        uris = list(dict.fromkeys((*destination_uris, *additional_uris))) or get_hosts_file_uris()
        timeout_seconds = max(MIN_CONNECT_TIMEOUT_SECONDS, options["status_timeout_seconds"])
        destinations, unreachable_uris = _open_destinations(stack, uris, timeout_seconds)
        if not destination_uris:
            # The hosts file may list the source, under any URI.
            destinations = [host for host in destinations if host.uuid != source.uuid]
        if not destinations:
            causes = format_uris(unreachable_uris) or "--hosts lists only the source"
            raise EptiError(f"no destination is reachable: {causes}")
        observer = stack.enter_context(handle_cancel_signals())
        drain_job = Drain(source, destinations, migration_settings, observer, parallel_count)
        results = drain_job.migrate_guests()

    remaining_names = [result.name for result in results if result.blocker]
    if is_json_output():
        document = {
            "guests": results,
            "remaining": remaining_names,
            "unreachable": unreachable_uris,
        }
        print_json(document | {"error": drain_job.error})
    elif remaining_names:
        remaining_labels = [result.label for result in results if result.blocker]
        label = "Would remain" if options["dry_run"] else "Remaining"
        print_line(f"{label} on {source.uri}: {', '.join(remaining_labels)}", "red")
    elif not drain_job.error:
        print_line(f"No guest {'would run' if options['dry_run'] else 'runs'} on {source.uri}.")
    if drain_job.error:
        raise EptiError(drain_job.error)
    return get_worst_status(result.exit_status for result in results)


def _open_destinations(
    stack: ExitStack, uris: list[str], timeout_seconds: float
) -> tuple[list[Host], list[str]]:
    """Connect to `uris` in parallel. Return the open hosts, and the URIs that are unreachable."""

    def open_destination(uri: str) -> Host:
        host = stack.enter_context(open_host(uri))
        # Read the cached UUID within the timeout.
        _ = host.uuid
        return host

    visits = visit_hosts(open_destination, uris, timeout_seconds)
    for visit in visits:
        if visit.error:
            prefix = "" if visit.uri in visit.error else f"{visit.uri}: "
            print_line(f"epti: {prefix}{visit.error}", stderr=True)
    return (
        [visit.value for visit in visits if visit.value],
        [visit.uri for visit in visits if not visit.value],
    )
