"""The `epti survey` command."""

import sys
from collections.abc import Sequence

import click

from ...core.domain_xml import format_domain_name
from ...core.model import ExitStatus, MeltdownMode, Reason, State, get_exit_status
from ...core.output import print_json, print_line
from ...core.reasons import EXPLANATIONS
from ...status.report import HAZARDS
from ...survey.fleet import (
    REQUIRED_ACCESS,
    HostSurvey,
    PredictionCount,
    SurveyOptions,
    summarize_hosts,
    survey_hosts,
)
from ...survey.library import SurveyLibrary
from ...survey.model import SURVEY_EXPLANATIONS, Prediction, SurveyReason
from ...survey.targets import CURRENT_TARGET, TARGET_FEATURES
from .common import (
    COLOURS,
    Cell,
    domains_argument,
    print_host_table,
    print_table,
    read_host_reports,
)
from .options import connect_option, is_json_output, json_option, seconds_option, timeout_option

# A host that does not list its domains within this time does not delay the others further.
LISTING_TIMEOUT_SECONDS = 60
NEEDS_LABELS = {True: "yes", False: "no", None: "unknown"}
SIBLINGS_NOTE = "The MDS verdicts assume that the target isolates sibling threads, or has SMT off."


@click.command()
@domains_argument
@click.option(
    "--target",
    type=click.Choice([CURRENT_TARGET, *TARGET_FEATURES]),
    default=CURRENT_TARGET,
    show_default=True,
    help="The kind of host to predict for. `current` is the guest's own host, with EPTI.",
)
@click.option(
    "--meltdown",
    "mode_name",
    type=click.Choice([MeltdownMode.AUTO.value, MeltdownMode.REQUIRE.value]),
    default=MeltdownMode.AUTO.value,
    show_default=True,
    help="The Meltdown mode to predict for.",
)
@seconds_option(
    "--sample-time",
    "sample_seconds",
    default=2,
    help_text="Sample a guest for up to this time, if its verdict depends on a running process.",
)
@click.option("--dry-run", is_flag=True, help="Print the required access, and connect to no host.")
@click.option("-y", "--yes", "is_confirmed", is_flag=True, help="Do not ask for confirmation.")
@timeout_option(600)
@connect_option
@json_option
def survey(
    domains: tuple[str, ...],
    target: str,
    mode_name: str,
    sample_seconds: float,
    dry_run: bool,
    is_confirmed: bool,
    timeout_seconds: float,
) -> ExitStatus:
    """Predict each running guest's Meltdown and MDS verdict under EPTI.

    The hosts need only libvirt. The command reads the guests' registers and memory through QEMU's
    monitor, which requires a read-write connection and marks each domain as tainted. It first
    prints that access, and on a terminal asks for confirmation.
    """
    if dry_run:
        if is_json_output():
            print_json({"access": REQUIRED_ACCESS})
        else:
            _print_access(stderr=False)
        return ExitStatus.SAFE

    library = SurveyLibrary()
    _print_access(stderr=True)
    host_reports = read_host_reports(domains, min(timeout_seconds, LISTING_TIMEOUT_SECONDS))
    guest_count = sum(len(host.domains) for host in host_reports)
    if guest_count and not is_confirmed and sys.stdin.isatty():
        click.confirm(f"Guests to survey: {guest_count}. Continue?", abort=True, err=True)

    options = SurveyOptions(target, MeltdownMode(mode_name), sample_seconds, timeout_seconds)
    hosts = survey_hosts(host_reports, library, options)
    if is_json_output():
        print_json(
            {
                "access": REQUIRED_ACCESS,
                "target": target,
                "policy": mode_name,
                "hosts": hosts,
                "summary": summarize_hosts(hosts),
            }
        )
    else:
        _print_guests(hosts)
        _print_summary(hosts, options)
    states = [
        prediction.state
        for host in hosts
        for guest in host.domains
        for prediction in guest.get_predictions().values()
    ]
    return get_exit_status(states + [State.UNKNOWN for host in hosts if host.error])


def _print_access(*, stderr: bool) -> None:
    print_line("The survey needs this access:", stderr=stderr)
    for line in REQUIRED_ACCESS:
        print_line(f"  {line}", stderr=stderr)


def _format_prediction(prediction: Prediction | PredictionCount) -> tuple[Cell, Cell]:
    """Return the cells for the need of protection and for the verdict."""
    reason_text = "" if prediction.reason is Reason.NONE else f" ({prediction.reason})"
    verdict_cell = f"{prediction.state}{reason_text}", COLOURS.get(prediction.state)
    return NEEDS_LABELS[prediction.needs_protection], verdict_cell


def _print_guests(hosts: Sequence[HostSurvey]) -> None:
    print_host_table(
        ("DOMAIN", "NEEDS", "MELTDOWN", "NEEDS", "MDS"),
        [
            (
                host.uri,
                format_domain_name(guest.name, guest.instance_name),
                *_format_prediction(guest.meltdown),
                *_format_prediction(guest.mds),
            )
            for host in hosts
            for guest in host.domains
        ],
    )
    for host in hosts:
        if host.error:
            print_line(f"{host.uri}: unknown: {host.error}", "yellow")
        for guest in host.domains:
            if guest.error:
                print_line(f"{guest.name} on {host.uri}: {guest.error}", "yellow")


def _explain_reason(reason: Reason | SurveyReason) -> str:
    if isinstance(reason, SurveyReason):
        return SURVEY_EXPLANATIONS[reason]
    return EXPLANATIONS[reason]


def _print_summary(hosts: Sequence[HostSurvey], options: SurveyOptions) -> None:
    summary = summarize_hosts(hosts)
    click.echo()
    print_line(
        f"Hosts: {len(hosts)}. Guests: {sum(len(host.domains) for host in hosts)}."
        f" Target: {options.target}, with meltdown={options.mode}."
    )
    print_table(
        ("HAZARD", "GUESTS", "NEEDS", "VERDICT"),
        [
            (HAZARDS[hazard], str(row.count), *_format_prediction(row))
            for hazard, rows in summary.items()
            for row in rows
        ],
    )
    click.echo()
    for reason in dict.fromkeys(row.reason for rows in summary.values() for row in rows):
        if explanation := _explain_reason(reason):
            print_line(f"{reason}: {explanation}")
    print_line(SIBLINGS_NOTE)
