"""Migrate a guest between two QEMU processes on one host."""

from contextlib import ExitStack, contextmanager

from eptilab.migration import (
    listen_for_migration,
    query_migration,
    start_incoming_guest,
    wait_for_status,
)
from eptilab.polling import wait_until_on_host_clock

from support.busy_guest import BUSY_GUEST_CONFIG
from support.host_settings import override_kvm_parameters
from support.linux_guest import OOPS_PATTERN

# The first pass copies all memory. Later passes depend on dirty logging.
MIGRATION_PASS_COUNT = 5
# At this bandwidth, memory_checker dirties its pages faster than QEMU sends them.
NON_CONVERGING_PARAMETERS = {"max-bandwidth": 12 << 20, "downtime-limit": 1}
CONVERGING_PARAMETERS = {"max-bandwidth": 1 << 40, "downtime-limit": 2000}


@contextmanager
def start_deferred_destination(host, config=BUSY_GUEST_CONFIG, **parameters):
    """Start QEMU with `-incoming defer`, while kvm_intel's parameters are set to `parameters`."""
    with ExitStack() as stack:
        with override_kvm_parameters(host, **parameters):
            guest = stack.enter_context(start_incoming_guest(host, config))
        yield guest
        assert not OOPS_PATTERN.search(guest.read_console())


@contextmanager
def start_destination(host, config=BUSY_GUEST_CONFIG, **parameters):
    with start_deferred_destination(host, config, **parameters) as guest:
        guest.uri = listen_for_migration(guest)
        yield guest


def start_migration(source, uri):
    """Start a migration to `uri`, and return after MIGRATION_PASS_COUNT passes over memory."""

    def has_reached_pass_count():
        migration_info = query_migration(source)
        assert migration_info["status"] != "completed"
        return migration_info.get("ram", {}).get("dirty-sync-count", 0) >= MIGRATION_PASS_COUNT

    source.qmp.execute("migrate-set-parameters", NON_CONVERGING_PARAMETERS)
    source.qmp.execute("migrate", {"uri": uri})
    wait_until_on_host_clock(source.host, has_reached_pass_count, "the migration's passes")


def finish_migration(source, target):
    source.qmp.execute("migrate-set-parameters", CONVERGING_PARAMETERS)
    wait_for_status(source, "completed")
    wait_for_status(target, "completed")
    target.secret_address = source.secret_address


def migrate_guest(source, target, live=True):
    if live:
        start_migration(source, target.uri)
    else:
        source.qmp.execute("migrate-set-parameters", CONVERGING_PARAMETERS)
        source.qmp.execute("migrate", {"uri": target.uri})
    finish_migration(source, target)
