"""The `epti migrate` command."""

from typing import Any

import click

from ...core.model import ExitStatus
from ...core.output import print_json
from ...migration.host import open_host
from ...migration.migrate import migrate_domain
from .common import get_domain_uri
from .migration_output import build_migration_options, handle_cancel_signals, migration_options
from .options import is_json_output


@click.command()
@click.argument("domain")
@click.argument("destination_uri", metavar="DEST-URI")
@click.option(
    "--migrate-uri", metavar="URI", help="The URI of the migration stream, such as tcp://10.0.0.2."
)
@migration_options
def migrate(domain: str, destination_uri: str, **options: Any) -> ExitStatus:
    """Migrate a running guest, and verify that it is protected on the destination.

    The destination is checked first. DOMAIN is a name, a UUID or Nova's name. The exit status is
    that of the verdict on the destination, or 1 if the guest was not migrated or arrived blocked.
    A Nova instance requires --nova.
    """
    migration_settings = build_migration_options(**options)
    with (
        open_host(get_domain_uri(domain)) as source_host,
        open_host(destination_uri) as destination_host,
        handle_cancel_signals() as observer,
    ):
        result = migrate_domain(source_host, domain, destination_host, migration_settings, observer)
    observer.on_finished(result)
    if is_json_output():
        print_json(result)
    return result.exit_status
