"""The `epti policy validate` command."""

from collections.abc import Sequence
from pathlib import Path

import click
from lxml.builder import E

from ...core.domain_xml import MAX_XML_BYTES, DomainConfig, format_domain_name, parse_xml
from ...core.errors import EptiError
from ...core.model import ExitStatus, PassthroughMode, get_worst_status
from ...core.output import add_schema_version, print_json, print_line, to_json
from ...policy import config, metadata
from ...policy.resolve import Policy
from ...policy.settings import PASSTHROUGH, SETTINGS, Layer, PolicyError
from ...rollout.host_preview import HostAdmissionResults, preview_hosts
from ...rollout.preview import (
    AdmissionOutcome,
    AdmissionResult,
    PolicyComparison,
)
from .common import Cell, get_local_host, print_host_table
from .options import (
    FILE,
    connect_option,
    get_uris,
    host_config_option,
    is_json_output,
    json_option,
    timeout_option,
)

OUTCOME_COLOURS = {
    AdmissionOutcome.ADMITTED: "green",
    AdmissionOutcome.REFUSED: "red",
    AdmissionOutcome.UNKNOWN: "yellow",
}
OUTCOME_STATUSES = {
    AdmissionOutcome.ADMITTED: ExitStatus.SAFE,
    AdmissionOutcome.REFUSED: ExitStatus.ERROR,
    AdmissionOutcome.UNKNOWN: ExitStatus.UNKNOWN,
}


@click.command()
@click.argument("paths", metavar="[FILE]...", nargs=-1, type=FILE)
@click.option("--all", "all_domains", is_flag=True, help="Check every domain as the hook would.")
@host_config_option
@timeout_option(60)
@connect_option
@json_option
def validate(
    paths: tuple[Path, ...], all_domains: bool, host_config: Path | None, timeout_seconds: float
) -> ExitStatus:
    """Validate policy files, or preview the changes and refusals under a host's policy.

    A FILE named *.toml or *.toml.* is a host's configuration. Any other is XML: a domain, its
    metadata element, or a policy element. With neither files nor --all, validate the local
    epti.toml. The exit status is 1 if anything is invalid or refused.

    --all also shows each domain's policy before and after, and warns of rules that match no domain
    or whose selectors are ineffective. A warning does not change the exit status. With
    --host-config, it runs epti on each remote host through SSH.
    """
    if all_domains and paths:
        raise click.UsageError(
            f"--all accepts no FILE, but got {paths[0]}; pass a new epti.toml with --host-config"
        )
    if all_domains:
        return _validate_domains(host_config, timeout_seconds)
    contents_by_path = {str(path): _read_file(path) for path in paths}
    if host_config:
        contents_by_path[str(host_config)] = config.load_config(host_config)
    if not contents_by_path:
        local_host = get_local_host()
        contents_by_path[str(local_host.config_path)] = local_host.config
    if is_json_output():
        # Each top-level key is a file name, so the schema version is in the values.
        print(
            to_json({name: add_schema_version(value) for name, value in contents_by_path.items()})
        )
    else:
        for file_name, content in contents_by_path.items():
            is_empty = content in (config.Config(), Layer(metadata.SOURCE))
            print_line(f"{file_name}: valid{', and sets no policy' if is_empty else ''}")
    return ExitStatus.SAFE


def _read_file(path: Path) -> config.Config | Layer:
    if ".toml" in map(str.lower, path.suffixes):
        return config.load_config(path)
    with path.open("rb") as file:
        root_element = parse_xml(file.read(MAX_XML_BYTES + 1), str(path))
    try:
        if root_element.tag == "metadata":
            root_element = E.domain(root_element)
        if root_element.tag == "domain":
            return metadata.parse_domain_policy(DomainConfig.from_element(root_element))
        return metadata.parse_policy(
            root_element, None if root_element.tag == "policy" else metadata.NAMESPACE
        )
    except EptiError as error:
        raise PolicyError(str(path), str(error)) from error


def _format_name(result: AdmissionResult) -> str:
    return format_domain_name(result.name, result.instance_name)


def _format_value(policy: Policy | None, key: str) -> str:
    if policy is None:
        return "unknown"
    value = policy.get_settings()[key].value
    if key == PASSTHROUGH.key and value == PassthroughMode.LISTED:
        iommu_suffix = "+viommu" if policy.needs_guest_iommu else ""
        return f"{value}[{','.join(policy.devices or ())}]{iommu_suffix}"
    return value


def _format_change(comparison: PolicyComparison, key: str) -> Cell:
    """Return the value of the setting `key`, with its old value and new source if it changes."""
    old_value = comparison.in_effect.get(key) or _format_value(comparison.before, key)
    new_value = _format_value(comparison.after, key)
    if old_value == new_value:
        return new_value
    source_suffix = f" ({comparison.after.get_settings()[key].source})" if comparison.after else ""
    return f"{old_value} -> {new_value}{source_suffix}", "yellow"


def _print_comparisons(hosts: Sequence[HostAdmissionResults]) -> None:
    rows: list[list[Cell]] = []
    for host in hosts:
        for result in host.domains:
            scopes_by_cells: dict[tuple[Cell, ...], list[str]] = {}
            for comparison in result.policies:
                cells = tuple(_format_change(comparison, setting.key) for setting in SETTINGS)
                scopes_by_cells.setdefault(cells, []).append(comparison.scope)
            for cells, scopes in scopes_by_cells.items():
                rows.append([host.uri, _format_name(result), ",".join(scopes), *cells])
    if rows:
        click.echo()
        print_host_table(
            ["DOMAIN", "DEFINITION", *(setting.key.upper() for setting in SETTINGS)], rows
        )


def _print_warnings(hosts: Sequence[HostAdmissionResults]) -> None:
    lines = []
    for host in hosts:
        notes = [f"{warning.rule}: {warning.message}" for warning in host.warnings or ()]
        if notes and host.unread_domains:
            notes.append(
                f"the rules were not matched against {', '.join(host.unread_domains)}"
                " (XML not read)"
            )
        if host.error:
            notes.append(f"unknown: {host.error}")
        elif host.warnings is None:
            notes.append(
                "the rules were not checked; run this command on the host, or pass --host-config"
            )
        prefix = f"{host.uri}: " if len(hosts) > 1 or host.error else ""
        lines += [prefix + note for note in notes]
    if lines:
        click.echo()
    for line in lines:
        print_line(line, "yellow")


def _validate_domains(host_config: Path | None, timeout_seconds: float) -> ExitStatus:
    hosts = preview_hosts(get_uris(), host_config, timeout_seconds)
    unreachable_hosts = [host for host in hosts if host.error]
    if is_json_output():
        print_json({"hosts": hosts})
    else:
        rows: list[list[Cell]] = [
            [
                host.uri,
                _format_name(result),
                (result.outcome, OUTCOME_COLOURS[result.outcome]),
                problem,
            ]
            for host in hosts
            for result in host.domains
            for problem in result.problems or [""]
        ]
        print_host_table(["DOMAIN", "OUTCOME", "CAUSE"], rows)
        _print_comparisons(hosts)
        _print_warnings(hosts)
    statuses = [OUTCOME_STATUSES[result.outcome] for host in hosts for result in host.domains]
    return get_worst_status(statuses + [ExitStatus.UNKNOWN for _ in unreachable_hosts])
