"""Helpers shared by the commands that report on domains."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click
import libvirt
from rich.cells import cell_len

from ...core.caveats import explain_caveat, is_exemption_caveat, sort_caveats
from ...core.errors import AmbiguousDomainError, DomainNotFoundError, EptiError
from ...core.model import State
from ...core.output import apply_style, escape_unprintable, print_line
from ...status.collector import StatusCollector
from ...status.host_reports import (
    HostReport,
    collect_host_reports,
    deduplicate_guests,
    select_domains,
)
from ...system.local_host import LocalHost
from ...system.versions import ModuleVersions
from ...virt import client
from ...virt.client import is_local_uri
from .options import format_uris, get_single_uri, get_uris

LOOKUP_TIMEOUT_SECONDS = 20

COLOURS = {
    State.PROTECTED: "green",
    State.NOT_NEEDED: "green",
    State.PROTECTED_SLOW: "yellow",
    State.UNKNOWN: "yellow",
    State.BLOCKED: "red",
    State.EXPOSED: "red",
}

# A table cell: a string, or a tuple of a string and its colour.
type Cell = str | tuple[str, str | None]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print `header` and `rows` as one unwrapped line each, so that grep can filter them.

    rich.table is not used, because it takes 1 ms per row.
    """
    all_rows = [header, *rows] if header else rows
    columns = map(_format_column, zip(*all_rows, strict=True))
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _format_column(cells: Sequence[Cell]) -> list[str]:
    """Return `cells`, styled and padded to one width. Each distinct cell is formatted once."""
    texts = {
        cell: escape_unprintable(cell if isinstance(cell, str) else cell[0]) for cell in set(cells)
    }
    lengths = {
        cell: len(text) if text.isascii() else cell_len(text) for cell, text in texts.items()
    }
    width = max(lengths.values())
    formatted_cells = {
        cell: apply_style(text, None if isinstance(cell, str) else cell[1])
        + " " * (width - lengths[cell])
        for cell, text in texts.items()
    }
    return [formatted_cells[cell] for cell in cells]


def print_host_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print `rows`, whose first cell is a host URI. Omit that column if there is only one host."""
    first_column_index = 0 if len(get_uris()) > 1 else 1
    print_table(["HOST", *header][first_column_index:], [row[first_column_index:] for row in rows])


def format_caveats(caveats: Sequence[str]) -> Cell:
    return ",".join(caveats) or "-", "yellow" if any(map(is_exemption_caveat, caveats)) else None


def print_caveats(caveats: Iterable[str]) -> None:
    """Print the explanation of each distinct element of `caveats`."""
    for caveat in sort_caveats(caveats):
        colour = "yellow" if is_exemption_caveat(caveat) else None
        print_line(f"{caveat}: {explain_caveat(caveat)}", colour)


def print_caveat_table(
    header: Sequence[str], rows: Sequence[Sequence[Cell]], row_caveats: Sequence[Sequence[str]]
) -> None:
    """Like `print_host_table`. If any row has caveats, add a column for them and explain them."""
    if any(row_caveats):
        header = [*header, "CAVEATS"]
        cells = map(format_caveats, row_caveats)
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    print_host_table(header, rows)
    click.echo()
    print_caveats(caveat for caveats in row_caveats for caveat in caveats)


def format_module_versions(versions: ModuleVersions | None) -> tuple[Cell, Cell]:
    """Return the cells for the loaded and the installed modules."""
    if versions is None:
        return "unknown", "unknown"
    loaded_cell = versions.format_loaded(), "yellow" if versions.is_outdated else None
    return loaded_cell, versions.installed or "none"


def get_local_host() -> LocalHost:
    """Return the local host. Raise UsageError if --connect specifies a remote host."""
    if not is_local_uri(uri := get_single_uri()):
        raise click.UsageError(
            f"this command accesses local files and must run on the host, but --connect is {uri}"
        )
    return LocalHost()


def read_host_reports(
    domain_names: Sequence[str], timeout_seconds: float, *, include_inactive: bool = False
) -> list[HostReport]:
    """Return the reports of all given hosts, with each guest once.

    A nonempty `domain_names` selects domains. Raise DomainNotFoundError if all hosts respond and
    none has one of those domains.
    """
    hosts = collect_host_reports(
        get_uris(), domain_names, include_inactive=include_inactive, timeout_seconds=timeout_seconds
    )
    hosts, missing_names = select_domains(hosts, domain_names)
    if missing_names and not any(host.error for host in hosts):
        raise DomainNotFoundError(f"no domain '{missing_names[0]}' on {format_uris(get_uris())}")
    return deduplicate_guests(hosts, include_inactive=include_inactive)


def get_domain_uri(domain_name: str, timeout_seconds: float = LOOKUP_TIMEOUT_SECONDS) -> str:
    """Return the URI of the host that has the domain `domain_name`, among all given hosts.

    A single host is returned without a query. Raise EptiError unless exactly one guest matches. If
    a host is unreachable, only the UUID of a running guest is unambiguous.
    """
    if len(get_uris()) == 1:
        return get_single_uri()
    hosts = read_host_reports([domain_name], timeout_seconds)
    matches = [(host.uri, report) for host in hosts for report in host.domains]
    if len(matches) > 1:
        locations = format_uris([f"{report.uuid} on {uri}" for uri, report in matches])
        raise AmbiguousDomainError(
            f"'{domain_name}' matches several domains: {locations}; select one by its UUID, or"
            " its host with --connect"
        )
    is_unique = any(report.running and report.uuid == domain_name.lower() for _, report in matches)
    if not is_unique and (failed_host := next((host for host in hosts if host.error), None)):
        candidates = "".join(f"; {uri} has the match {report.uuid}" for uri, report in matches)
        raise client.UnreachableError(
            f"cannot determine whether {failed_host.uri} has a domain '{domain_name}':"
            f" {failed_host.error}{candidates}"
        )
    return matches[0][0]


def create_collector(connection: client.Connection, host_config: Path | None) -> StatusCollector:
    """Return a collector for `connection`. `host_config`, if given, replaces epti.toml."""
    collector = StatusCollector.from_connection(connection)
    if host_config:
        if not collector.local_host:
            raise EptiError(
                f"--host-config {host_config} requires a local host, but --connect is"
                f" {connection.getURI()}"
            )
        collector.local_host = LocalHost(config_override=host_config)
    return collector


def complete_domain(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    domain_names: set[str] = set()
    with (
        context,
        suppress(EptiError, libvirt.libvirtError),
        client.connect(get_uris()[0]) as connection,
    ):
        for domain in connection.listAllDomains():
            domain_names.add(domain.name())
            # A shell may evaluate a completion, and tenants choose display names.
            instance_name = client.read_instance_name(domain) or ""
            if re.fullmatch(r"\w[\w.-]*", instance_name):
                domain_names.add(instance_name)
    return sorted(name for name in domain_names if name.startswith(prefix) and name.isprintable())


domain_argument = click.argument("domain", shell_complete=complete_domain)
domains_argument = click.argument(
    "domains", metavar="[DOMAIN]...", nargs=-1, shell_complete=complete_domain
)
