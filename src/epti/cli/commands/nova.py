"""The `epti nova` commands."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from ...core.model import ExitStatus, get_worst_status
from ...core.output import print_json, print_line
from ...nova.cloud import Cloud
from ...nova.placement import TRAIT, Placement, format_provider_config
from ...nova.publisher import Publisher, TraitResult, check_hosts
from .options import (
    INTERVAL,
    connect_option,
    get_single_uri,
    get_uris,
    is_json_output,
    json_option,
    seconds_option,
    timeout_option,
)

CHECK_TIMEOUT_SECONDS = 60

cloud_option = click.option(
    "--os-cloud",
    "cloud_name",
    metavar="NAME",
    help="The entry of clouds.yaml with OpenStack's credentials. [default: the OS_* variables]",
)
provider_option = click.option(
    "--provider",
    "provider_name",
    metavar="NAME",
    help="The host's resource provider. [default: libvirt's hostname]",
)


def trait_options[Function: Callable[..., Any]](function: Function) -> Function:
    function = timeout_option(CHECK_TIMEOUT_SECONDS)(connect_option(json_option(function)))
    return cloud_option(provider_option(function))


@click.group()
@connect_option
@json_option
def nova() -> None:
    """Publish the readiness of hosts to OpenStack's scheduler."""


@nova.command()
@click.option("--watch", is_flag=True, help="Repeat until terminated, and then withdraw the trait.")
@seconds_option(
    "--interval",
    "interval_seconds",
    default=30,
    help_text="With --watch, the time between checks.",
    value_range=INTERVAL,
)
@trait_options
def publish(watch: bool, interval_seconds: float, **options: Any) -> ExitStatus:
    """Set the Placement trait CUSTOM_EPTI_READY on hosts that are ready.

    The trait is withdrawn from a host that is not ready, or whose readiness is unknown. The exit
    status is then 2 or 3. It is 1 if Placement could not be updated.
    """
    if watch and is_json_output():
        raise click.UsageError("--watch does not support --json; use `epti nova status --json`")
    publisher = _create_publisher(**options)
    if not watch:
        return _print_results(publisher.publish_traits())
    try:
        with suppress(KeyboardInterrupt):
            _watch_hosts(publisher, interval_seconds)
    finally:
        # A trait that no process maintains could become stale.
        exit_status = _print_results(publisher.withdraw_traits())
    return exit_status


@nova.command()
@trait_options
def withdraw(**options: Any) -> ExitStatus:
    """Remove the Placement trait from hosts, whether or not they are ready."""
    return _print_results(_create_publisher(**options).withdraw_traits())


@nova.command()
@trait_options
def status(**options: Any) -> ExitStatus:
    """Show the readiness and the Placement trait of hosts, and change nothing.

    The exit status is that of `epti nova publish`.
    """
    return _print_results(_create_publisher(**options).publish_traits(dry_run=True))


@nova.command("provider-config")
@timeout_option(CHECK_TIMEOUT_SECONDS)
@connect_option
@json_option
def provider_config(timeout_seconds: float) -> ExitStatus:
    """Print a provider configuration for nova-compute, with the trait if the host is ready.

    This needs no OpenStack credentials, but Nova never withdraws a trait that it has set from such
    a file. Prefer `epti nova publish --watch`.
    """
    (result,) = check_hosts([get_single_uri()], timeout_seconds)
    config_text = format_provider_config(bool(result.is_ready))
    if is_json_output():
        print_json({"ready": result.is_ready, "lacks": result.issues, "config": config_text})
    else:
        click.echo(config_text, nl=False)
        for issue in result.issues:
            print_line(f"epti: {issue.problem} ({issue.code})", stderr=True)
    return result.exit_status


def _create_publisher(
    cloud_name: str | None, provider_name: str | None, timeout_seconds: float
) -> Publisher:
    uris = [get_single_uri()] if provider_name else get_uris()
    return Publisher(Placement(Cloud(cloud_name)), uris, timeout_seconds, provider_name)


def _watch_hosts(publisher: Publisher, interval_seconds: float) -> None:
    """Publish the traits until SIGINT, SIGTERM or SIGHUP raises KeyboardInterrupt."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    previous_lines: dict[str, list[str]] = {}
    try:
        while True:
            for result in publisher.publish_traits():
                lines = _format_result(result, show_change=False)
                if result.has_changed or lines != previous_lines.get(result.uri):
                    for line in _format_result(result):
                        print_line(line)
                previous_lines[result.uri] = lines
            time.sleep(interval_seconds)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _format_result(result: TraitResult, *, show_change: bool = True) -> list[str]:
    clauses = []
    if result.is_ready is not None or result.issues:
        clauses.append(
            {True: "ready", False: "not ready", None: "readiness unknown"}[result.is_ready]
        )
    if result.has_changed and show_change:
        clauses.append(f"{TRAIT} {'published' if result.is_published else 'withdrawn'}")
    elif result.is_published is not None:
        clauses.append(f"{TRAIT} is {'present' if result.is_published else 'absent'}")
    if result.error:
        clauses.append(f"error: {result.error}")
    return [
        f"{result.provider}: {'; '.join(clauses)}",
        *(f"  {issue.problem} ({issue.code}); remedy: {issue.remedy}" for issue in result.issues),
    ]


def _print_results(results: Sequence[TraitResult]) -> ExitStatus:
    if is_json_output():
        print_json({"trait": TRAIT, "hosts": results})
    else:
        for result in results:
            for line in _format_result(result):
                print_line(line)
    return get_worst_status(result.exit_status for result in results)
