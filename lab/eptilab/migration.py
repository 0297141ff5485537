"""Migrate a guest between two QEMU processes in one host."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .errors import LabError
from .guest import Guest, GuestConfig, start_guest
from .host import Host
from .polling import wait_until_on_host_clock


def add_qemu_arguments(config: GuestConfig, *arguments: str) -> GuestConfig:
    """Return a copy of `config` with `arguments` appended to its QEMU arguments."""
    return replace(config, qemu_arguments=[*config.qemu_arguments, *arguments])


def enable_capabilities(guest: Guest, *capabilities: str) -> None:
    capability_states = [{"capability": name, "state": True} for name in capabilities]
    guest.qmp.execute("migrate-set-capabilities", {"capabilities": capability_states})


@contextmanager
def start_incoming_guest(host: Host, config: GuestConfig) -> Iterator[Guest]:
    """Start a QEMU that has created its VM, and waits for `listen_for_migration`."""
    with start_guest(host, add_qemu_arguments(config, "-incoming", "defer")) as guest:
        guest.qmp.execute("query-status")
        yield guest


def listen_for_migration(target: Guest, uri: str | None = None) -> str:
    """Make `target` listen at `uri`, or at a Unix socket if `uri` is None, and return the URI."""
    uri = uri or f"unix:{target.name}.migration"
    target.qmp.execute("migrate-incoming", {"uri": uri})
    return uri


def query_migration(guest: Guest) -> dict[str, Any]:
    """Return the result of query-migrate. Raise LabError if the migration has failed."""
    migration_info: dict[str, Any] = guest.qmp.execute("query-migrate")
    if migration_info.get("status") == "failed":
        raise LabError(f"the migration of {guest.name} failed: {migration_info.get('error-desc')}")
    return migration_info


def wait_for_status(guest: Guest, expected_status: str, timeout: int = 60) -> None:
    """Wait up to `timeout` seconds of host time for the migration to reach `expected_status`."""
    wait_until_on_host_clock(
        guest.host,
        lambda: query_migration(guest).get("status") == expected_status,
        f"the migration of {guest.name} to have status {expected_status}",
        timeout,
    )
