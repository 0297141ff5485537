"""The shared command-line options, which are accepted before or after the command's name."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ...virt.hosts import read_hosts_file

DEFAULT_URI = "qemu:///system"
MAX_LISTED_URIS = 5

SECONDS_PER_DAY = 86400
NON_NEGATIVE_SECONDS = click.FloatRange(0)
INTERVAL = click.FloatRange(0.1, SECONDS_PER_DAY)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

host_config_option = click.option(
    "--host-config", type=FILE, help="Use this file instead of /etc/epti/epti.toml."
)


def _add_uris(context: click.Context, _option: click.Parameter, uris: tuple[str, ...]) -> None:
    context.meta.setdefault("epti.uris", []).extend(uris)


def _add_hosts_files(
    context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]
) -> None:
    for path in paths:
        context.meta.setdefault("epti.hosts_file_uris", []).extend(read_hosts_file(path))


def _record_json_flag(context: click.Context, _option: click.Parameter, is_given: bool) -> None:
    context.meta["epti.json"] = is_given or context.meta.get("epti.json", False)


def connect_option[Function: Callable[..., Any]](function: Function) -> Function:
    """Add --connect and --hosts to the command `function`."""
    hosts_option = click.option(
        "--hosts",
        type=FILE,
        multiple=True,
        expose_value=False,
        is_eager=True,
        callback=_add_hosts_files,
        help="Read the hosts' libvirt URIs from this file, one on each line.",
    )
    return click.option(
        "-c",
        "--connect",
        metavar="URI",
        multiple=True,
        expose_value=False,
        # Eager options are processed before --version, which depends on them.
        is_eager=True,
        callback=_add_uris,
        help=f"The host's libvirt URI. [default: $LIBVIRT_DEFAULT_URI or {DEFAULT_URI}]",
    )(hosts_option(function))


def json_option[Function: Callable[..., Any]](function: Function) -> Function:
    return click.option(
        "--json",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_record_json_flag,
        help="Print JSON.",
    )(function)


def _check_finite(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    """Reject a non-finite `seconds`: click.FloatRange accepts nan."""
    if not math.isfinite(seconds):
        raise click.BadParameter(f"{seconds} is not a number of seconds")
    return seconds


def seconds_option[Function: Callable[..., Any]](
    *option_names: str,
    default: float,
    help_text: str,
    value_range: click.FloatRange = NON_NEGATIVE_SECONDS,
) -> Callable[[Function], Function]:
    return click.option(
        *option_names,
        metavar="SECONDS",
        type=value_range,
        callback=_check_finite,
        default=default,
        show_default=True,
        help=help_text,
    )


def timeout_option[Function: Callable[..., Any]](
    default_seconds: float,
) -> Callable[[Function], Function]:
    return seconds_option(
        "--timeout",
        "timeout_seconds",
        default=default_seconds,
        help_text="Report a host as unknown if it does not respond within this time.",
        value_range=click.FloatRange(0, SECONDS_PER_DAY, min_open=True),
    )


def get_connect_uris() -> list[str]:
    """Return the distinct --connect URIs, or else the default URI. Ignore --hosts."""
    given_uris = click.get_current_context().meta.get("epti.uris")
    return list(dict.fromkeys(given_uris or [os.environ.get("LIBVIRT_DEFAULT_URI") or DEFAULT_URI]))


def get_hosts_file_uris() -> list[str]:
    """Return the distinct URIs of the --hosts files."""
    return list(dict.fromkeys(click.get_current_context().meta.get("epti.hosts_file_uris", ())))


def get_uris() -> list[str]:
    """Return the distinct URIs of --connect and --hosts, or else the default URI."""
    given_uris = click.get_current_context().meta.get("epti.uris", ())
    return list(dict.fromkeys([*given_uris, *get_hosts_file_uris()])) or get_connect_uris()


def format_uris(uris: Sequence[str]) -> str:
    """Return `uris` for an error message, with at most MAX_LISTED_URIS of them."""
    omitted_count = len(uris) - MAX_LISTED_URIS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(uris[:MAX_LISTED_URIS]) + suffix


def get_single_uri() -> str:
    first_uri, *other_uris = get_uris()
    if other_uris:
        raise click.UsageError(
            f"this command accepts one --connect URI, but got {format_uris(get_uris())}"
        )
    return first_uri


def is_json_output() -> bool:
    return bool(click.get_current_context().meta.get("epti.json"))
