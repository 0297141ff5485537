"""Remove the host records after the daemon stops, so that no client reads a stale record."""

import syslog
from contextlib import ExitStack

import libvirt

from ..core.errors import EptiError
from ..policy.metadata import RECORD_NAMESPACE
from ..status import assessment
from ..status.collector import PARALLEL_CALLS, map_concurrently
from ..virt import client
from . import journal

# If no libvirt call returns in this time, the remaining records are not removed.
CALL_TIMEOUT_SECONDS = 5.0


def remove_records(uri: str) -> bool:
    """Remove the host record of each running domain at `uri`.

    Log each failure, and return whether all records were removed.
    """
    with ExitStack() as exit_stack:

        def list_domains(_: str) -> list[client.Domain]:
            connection = exit_stack.enter_context(client.connect(uri, write=True))
            return list(connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE))

        try:
            (domains,) = map_concurrently(list_domains, [uri], 1, CALL_TIMEOUT_SECONDS)
        except (EptiError, libvirt.libvirtError) as error:
            _log_failure({"uri": uri}, str(error))
            return False
        timeout_error = f"no response within {CALL_TIMEOUT_SECONDS:g} seconds"
        if domains is None:
            _log_failure({"uri": uri}, timeout_error)
            return False
        error_messages = map_concurrently(
            _try_remove_record, domains, PARALLEL_CALLS, CALL_TIMEOUT_SECONDS
        )
        for domain, message in zip(domains, error_messages, strict=True):
            if message != "":
                _log_failure({"uuid": domain.UUIDString()}, message or timeout_error)
        return all(message == "" for message in error_messages)


def _try_remove_record(domain: client.Domain) -> str:
    """Return the error message, or "" if `domain` no longer has a record."""
    try:
        # Raises VIR_ERR_NO_DOMAIN_METADATA if there is no record.
        domain.metadata(
            libvirt.VIR_DOMAIN_METADATA_ELEMENT, RECORD_NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE
        )
        if client.has_job(domain):
            return "the domain has a job, such as a migration, which would block setMetadata"
        assessment.remove_record(domain)
    except libvirt.libvirtError as error:
        has_no_record = error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN_METADATA
        return "" if has_no_record or client.is_domain_gone(error) else str(error)
    return ""


def _log_failure(fields: dict[str, str], cause: str) -> None:
    error = f"cannot remove the host record: {cause}"
    journal.write_event("failed", {**fields, "error": error}, syslog.LOG_ERR)
