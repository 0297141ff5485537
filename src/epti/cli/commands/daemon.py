"""The `epti daemon` command."""

import click

from ...core.errors import EptiError
from ...daemon import record_cleanup
from ...daemon.service import Daemon
from .options import INTERVAL, connect_option, get_single_uri, seconds_option


@click.command()
@seconds_option(
    "--interval",
    "interval_seconds",
    default=15,
    help_text="The polling interval, for changes that emit no event. The history needs at most 60.",
    value_range=INTERVAL,
)
@click.option(
    "--remove-records",
    is_flag=True,
    help="Only remove the host records of running domains, as after a crash of the daemon.",
)
@connect_option
def daemon(interval_seconds: float, remove_records: bool) -> None:
    """Apply policy changes to running guests, log their state, and store its history.

    The epti service runs this command. SIGHUP applies a changed epti.toml. If the daemon stops,
    guests keep running with their current policy, and their host records are removed.
    """
    if remove_records:
        if not record_cleanup.remove_records(get_single_uri()):
            raise EptiError(f"not every host record on {get_single_uri()} was removed")
        return
    service = Daemon(get_single_uri(), interval_seconds)
    service.handle_signals()
    service.run_main_loop()
