"""The `epti metrics` command."""

import click

from ...core.output import print_line
from ...virt.client import throttle_event_loop
from ...virt.hosts import raise_file_limit
from ...web import server
from .options import connect_option, get_uris
from .serving import server_options


@click.command()
# The timeout is below Prometheus's default scrape timeout of 10 seconds.
@server_options(default_port=9784, default_timeout_seconds=8)
@connect_option
def metrics(
    address: server.Address, allowed_host_names: tuple[str, ...], timeout_seconds: float
) -> None:
    """Serve a host's verdicts and counters to Prometheus, at /metrics.

    The epti-metrics service runs this command. It uses a read-only connection, and also supports
    hosts with stock KVM. With several hosts, /metrics?target=URI selects one.
    """
    from ...host.poller import HostPoller
    from ...web.metrics import create_application

    raise_file_limit()
    throttle_event_loop()
    exporter = create_application(*(HostPoller(uri, timeout_seconds) for uri in get_uris()))
    with server.open_listener(address) as listener:
        # On a non-loopback address without --allow-host, accept any Host header, because service
        # discovery determines the host name.
        if allowed_host_names or server.is_loopback(listener):
            exporter = server.restrict_host_names((address.host, *allowed_host_names), exporter)
        print_line(f"Serving {server.get_url(listener)}metrics")
        server.serve_application(exporter, listener)
