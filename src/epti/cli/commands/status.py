"""The `epti status` command."""

from collections.abc import Sequence

import click

from ...bench import estimate
from ...core.domain_xml import format_domain_name
from ...core.model import ExitStatus, Finding, State, ToolReason, get_exit_status
from ...core.output import print_json, print_line
from ...core.reasons import EXPLANATIONS, fill_commands
from ...policy.settings import MELTDOWN, SETTINGS
from ...status import remedies
from ...status.host_reports import (
    HostReport,
)
from ...status.report import HAZARDS, NOT_COVERED, DomainReport
from .common import (
    COLOURS,
    Cell,
    domains_argument,
    format_module_versions,
    print_caveat_table,
    print_caveats,
    print_host_table,
    print_table,
    read_host_reports,
)
from .options import (
    connect_option,
    is_json_output,
    json_option,
    timeout_option,
)


@click.command()
@domains_argument
@click.option(
    "--all", "include_inactive", is_flag=True, help="Also list domains that are not running."
)
@click.option(
    "--only",
    "selected_hazards",
    type=click.Choice(list(HAZARDS)),
    multiple=True,
    help="Compute the exit status from this verdict only. Repeatable.",
)
@click.option(
    "--overhead",
    "show_overhead",
    is_flag=True,
    help="Sample VM exits for one second, and estimate EPTI's overhead.",
)
@timeout_option(20)
@connect_option
@json_option
def status(
    domains: tuple[str, ...],
    include_inactive: bool,
    selected_hazards: tuple[str, ...],
    show_overhead: bool,
    timeout_seconds: float,
) -> ExitStatus:
    """Show each guest's protection status for Meltdown, MDS and DMA.

    Without a name, list every running domain. With names, UUIDs or Nova's names, explain each
    verdict. A read-only connection is sufficient.
    """
    host_reports = read_host_reports(domains, timeout_seconds, include_inactive=include_inactive)
    unreachable_hosts = [host for host in host_reports if host.error]
    overhead_fields = (
        {"overhead": _estimate_overheads(host_reports, timeout_seconds)} if show_overhead else {}
    )

    if is_json_output():
        print_json({"hosts": host_reports, "not_covered": NOT_COVERED, **overhead_fields})
    else:
        (_print_details if domains else _print_summary)(host_reports)
        _print_module_versions(host_reports)
        if show_overhead:
            _print_overheads(overhead_fields["overhead"])
        for host in unreachable_hosts:
            print_line(f"{host.uri}: unknown: {host.error}", "yellow")
        print_line(f"Not covered: {'; '.join(NOT_COVERED)}.")
    states = [
        report.get_findings()[hazard].state
        for host in host_reports
        for report in host.domains
        if report.running or domains
        for hazard in selected_hazards or HAZARDS
    ]
    return get_exit_status(states + [State.UNKNOWN for _ in unreachable_hosts])


def _estimate_overheads(
    host_reports: Sequence[HostReport], timeout_seconds: float
) -> list[estimate.Overhead]:
    """Return the overhead estimates for the domains in `host_reports`."""
    reports_by_uri = {host.uri: host.domains for host in host_reports if host.domains}
    return estimate.estimate_overheads(reports_by_uri, timeout_seconds)


def _format_finding(finding: Finding) -> Cell:
    return str(finding), COLOURS.get(finding.state)


def _format_qemu(report: DomainReport) -> Cell:
    return str(report.qemu or "-"), "yellow" if report.qemu and report.qemu.is_outdated else None


def _print_module_versions(host_reports: Sequence[HostReport]) -> None:
    rows = [
        [host.uri, *format_module_versions(host.module_versions)]
        for host in host_reports
        if not host.error
    ]
    if rows:
        print_host_table(["MODULES LOADED", "INSTALLED"], rows)
        click.echo()


def _print_summary(host_reports: Sequence[HostReport]) -> None:
    rows: list[list[Cell]] = []
    notes = []
    for host in host_reports:
        for report in host.domains:
            requested_mode = report.policy.meltdown.value if report.policy else "unknown"
            effective_mode = report.in_effect.get(MELTDOWN.key, "-")
            row: list[Cell] = [
                host.uri,
                format_domain_name(report.name, report.instance_name),
                ("invalid", "red") if report.policy_error else requested_mode,
                (effective_mode, "red" if MELTDOWN.key in report.drift else None),
                *map(_format_finding, report.get_findings().values()),
                _format_qemu(report),
            ]
            rows.append(row)
            notes += [f"{report.name}: {problem}" for problem in _list_problems(report, host.uri)]
    print_caveat_table(
        ["DOMAIN", "ASKED", "IN EFFECT", "MELTDOWN", "MDS", "DMA", "QEMU"],
        rows,
        [report.caveats for host in host_reports for report in host.domains],
    )
    for note in notes:
        print_line(note, "red")
    if any(
        report.dma.reason is ToolReason.GUEST_IOMMU
        for host in host_reports
        for report in host.domains
    ):
        print_line(f"{ToolReason.GUEST_IOMMU}: {EXPLANATIONS[ToolReason.GUEST_IOMMU]}")


def _print_overheads(overheads: Sequence[estimate.Overhead]) -> None:
    if not overheads:
        print_line("No overhead estimate: no protected domain has readable VM exit rates.")
        return
    rows = [
        [
            overhead.uri,
            format_domain_name(overhead.name, overhead.instance_name),
            f"{overhead.exits_per_second:,.0f}",
            f"{overhead.epti_exits_per_second:,.0f}",
            f"{'about' if overhead.complete else 'at least'} {overhead.modelled_cpu:.2%} of a CPU",
        ]
        for overhead in overheads
    ]
    print_host_table(["DOMAIN", "EXITS/s", "EPTI EXITS/s", "MODELLED OVERHEAD"], rows)
    click.echo()
    if not all(overhead.complete for overhead in overheads):
        print_line(
            "Trampolines add 0.09 µs to each system call, fault and interrupt, which KVM cannot"
            " count."
        )


def _list_problems(report: DomainReport, uri: str) -> list[str]:
    problems = []
    if report.policy_error:
        remedy = fill_commands(remedies.explain_policy_error(report), report.name, report.uuid, uri)
        problems += [f"the policy is invalid: {report.policy_error}", remedy]
    if report.stats_error:
        problems.append(f"{report.stats_error}.")
    for key, cause in report.drift.items():
        remedy = fill_commands(EXPLANATIONS[ToolReason(cause)], report.name, report.uuid, uri)
        problems.append(f"{key} differs from the requested value ({cause}). {remedy}")
    return problems


def _print_details(host_reports: Sequence[HostReport]) -> None:
    for host in host_reports:
        for report in host.domains:
            print_line(f"{report.name} ({report.uuid}) on {host.uri}", "bold")
            if report.instance_name:
                print_line(f"Nova instance: {report.instance_name}")
            findings = report.get_findings().items()
            print_table(
                (),
                [
                    (
                        HAZARDS[hazard],
                        _format_finding(finding),
                        fill_commands(
                            remedies.explain_finding(report, finding, [hazard]),
                            report.name,
                            report.uuid,
                            host.uri,
                        ),
                    )
                    for hazard, finding in findings
                ],
            )
            print_caveats(report.caveats)
            click.echo()
            _print_settings(report)
            if qemu := report.qemu:
                print_line(f"QEMU: {qemu}{f', from {qemu.package}' if qemu.package else ''}")
            for device in report.devices:
                relation = "behind" if device.behind_guest_iommu else "not behind"
                print_line(f"Device {device.id} ({device.kind}) is {relation} a guest IOMMU.")
            for problem in _list_problems(report, host.uri):
                print_line(problem, "red")
            if report.recorded:
                print_line(
                    f"The policy, SMT and DMA are from the host record of {report.recorded}."
                )
            click.echo()


def _print_settings(report: DomainReport) -> None:
    settings = report.policy.get_settings() if report.policy else {}
    rows: list[list[Cell]] = [
        [
            setting.key,
            settings[setting.key].value if settings else "unknown",
            settings[setting.key].source if settings else "-",
            (
                report.in_effect.get(setting.key, "-"),
                "red" if setting.key in report.drift else None,
            ),
        ]
        for setting in SETTINGS
    ]
    print_table(["SETTING", "ASKED", "FROM", "IN EFFECT"], rows)
