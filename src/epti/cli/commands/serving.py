"""The options of the commands that serve HTTP."""

from collections.abc import Callable
from typing import Any

import click

from ...web.server import Address
from .options import timeout_option


def _parse_address(_context: click.Context, _option: click.Parameter, address_text: str) -> Address:
    try:
        return Address.parse(address_text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def server_options[Function: Callable[..., Any]](
    default_port: int, default_timeout_seconds: float
) -> Callable[[Function], Function]:
    listen_option = click.option(
        "--listen",
        "address",
        metavar="[HOST:]PORT",
        default=f"127.0.0.1:{default_port}",
        show_default=True,
        callback=_parse_address,
        help="The listen address. :PORT listens on all addresses, and port 0 selects a free port.",
    )
    allow_host_option = click.option(
        "--allow-host",
        "allowed_host_names",
        metavar="NAME",
        multiple=True,
        help="Also accept this name in the Host header, such as that of a proxy. Repeatable.",
    )
    return lambda function: listen_option(
        allow_host_option(timeout_option(default_timeout_seconds)(function))
    )
