"""The `epti dashboard` command."""

import socket
from pathlib import Path

import click

from ...core.output import print_line
from ...virt.client import throttle_event_loop
from ...virt.hosts import raise_file_limit, reduce_garbage_collection
from ...web import server
from .bench import RUNS_DIRECTORY
from .options import connect_option, get_uris, seconds_option
from .serving import server_options


@click.command()
@server_options(default_port=8784, default_timeout_seconds=20)
@seconds_option(
    "--interval",
    "interval_seconds",
    default=5,
    help_text="The polling interval for each host.",
    value_range=click.FloatRange(0.2, 3600),
)
@click.option(
    "--reports",
    "report_directories",
    metavar="DIRECTORY",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    help="Show the benchmark reports in this directory, or in its immediate subdirectories."
    f" Repeatable. [default: {RUNS_DIRECTORY}]",
)
@connect_option
def dashboard(
    address: server.Address,
    allowed_host_names: tuple[str, ...],
    timeout_seconds: float,
    interval_seconds: float,
    report_directories: tuple[Path, ...],
) -> None:
    """Serve a web dashboard of the guests' protection status, for one or more hosts.

    The dashboard uses read-only connections. It has no authentication: any client that can connect
    to the port can read it.
    """
    from ...web.dashboard.fleet import Fleet
    from ...web.dashboard.pages import create_application

    raise_file_limit()
    reduce_garbage_collection()
    throttle_event_loop()
    with (
        server.open_listener(address) as listener,
        Fleet(get_uris(), interval_seconds, timeout_seconds) as fleet,
    ):
        if not server.is_loopback(listener):
            allowed_host_names += (socket.gethostname(),)
            print_line(
                f"Any client that can connect to {address} can read the dashboard.",
                "yellow",
                stderr=True,
            )
        application = server.restrict_host_names(
            (address.host, *allowed_host_names),
            create_application(fleet, report_directories or [RUNS_DIRECTORY]),
        )
        print_line(f"Serving {server.get_url(listener)}")
        server.serve_application(application, listener)
