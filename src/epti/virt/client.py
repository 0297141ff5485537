"""Access to libvirt: connections, domains, and KVM's statistics."""

import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qs, urlsplit
from uuid import UUID

import libvirt
from lxml import etree

from ..core.domain_xml import DOMAIN_IDENTIFIER, NOVA_NAMESPACE, PROBE_PREFIX, find_instance_uuid
from ..core.errors import DomainNotFoundError, EptiError
from ..core.model import State, Status, ToolReason

type Connection = libvirt.virConnect
type Domain = libvirt.virDomain
type Element = etree._Element

# The key of a VM statistic. libvirt appends the kind of the statistic: cur, sum or max.
VM_STAT_PATTERN = re.compile(r"vm\.(\w+)\.\w+")

# The counters of each vCPU that the tools display, with KVM's names.
VCPU_COUNTERS = (
    "exits",
    "epti_exits",
    "epti_slow_entries",
    "epti_slow_returns",
    "epti_cr3_exits",
    "epti_table_writes",
    "epti_exempt_entries",
)
COUNTER_SUFFIXES = tuple(f".{name}.sum" for name in VCPU_COUNTERS)

# The versions of Nova's metadata, newest first.
NOVA_NAMESPACES = (f"{NOVA_NAMESPACE}1.1", f"{NOVA_NAMESPACE}1.0")

# The first versions with VIR_DOMAIN_STATS_VM and with query-stats, as libvirt encodes versions.
MIN_LIBVIRT_VERSION = 8_009_000
MIN_QEMU_VERSION = 7_001_000

# A connection fails after KEEPALIVE_COUNT unanswered messages, KEEPALIVE_SECONDS apart.
KEEPALIVE_COUNT = 5
KEEPALIVE_SECONDS = 5
THROTTLED_EVENT_LOOP_SECONDS = 0.01
_is_event_loop_throttled = threading.Event()

# By default libvirt prints each error as well as raising it.
libvirt.registerErrorHandler(lambda _context, _error: None, None)


class UnreachableError(EptiError):
    """The connection to a host cannot be opened."""

    code = "unreachable"


def is_local_uri(uri: str) -> bool:
    """Return whether `uri` refers to the local host.

    A URI with a `socket` parameter may be a tunnel, and a libvirt alias may refer to any host, so
    neither is treated as local.
    """
    try:
        uri_parts = urlsplit(uri)
    except ValueError:
        return False
    driver, _, transport = uri_parts.scheme.partition("+")
    is_direct = transport in ("", "unix") and "socket" not in parse_qs(uri_parts.query)
    return bool(driver) and is_direct and not uri_parts.netloc


@contextmanager
def connect(uri: str, *, write: bool = False) -> Iterator[Connection]:
    """Yield a connection to `uri`, which is read-only unless `write` is true."""
    try:
        connection = libvirt.open(uri) if write else libvirt.openReadOnly(uri)
    except libvirt.libvirtError as error:
        raise UnreachableError(f"cannot connect to {uri}: {error}") from error
    try:
        yield connection
    finally:
        with suppress(libvirt.libvirtError):
            connection.close()


@cache
def run_event_loop() -> None:
    """Start libvirt's event loop. Only connections opened later get events and keepalives."""

    def dispatch_events() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()
            if _is_event_loop_throttled.is_set():
                time.sleep(THROTTLED_EVENT_LOOP_SECONDS)

    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=dispatch_events, daemon=True).start()


def throttle_event_loop() -> None:
    """Pause between the event loop's iterations, in a process that needs it only for keepalives.

    Each libvirt call wakes the loop, which then polls every connection. With hundreds of
    connections, that takes more CPU time than the call.
    """
    _is_event_loop_throttled.set()


def enable_keepalive(connection: Connection) -> None:
    """Make calls on `connection` fail instead of blocking when the host is unresponsive."""
    # Drivers that run in this process have no keepalives, and need none.
    with suppress(libvirt.libvirtError):
        connection.setKeepAlive(KEEPALIVE_SECONDS, KEEPALIVE_COUNT)


def lookup_domain(connection: Connection, name_or_uuid: str) -> Domain | None:
    """Return the domain whose UUID, or else whose name, is `name_or_uuid`, or None."""
    lookups = [(connection.lookupByName, name_or_uuid)]
    with suppress(ValueError):
        lookups.insert(0, (connection.lookupByUUIDString, str(UUID(name_or_uuid))))
    for lookup, key in lookups:
        try:
            return lookup(key)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
    return None


def read_instance_name(domain: Domain) -> str | None:
    """Return Nova's display name of `domain`. Unlike XMLDesc, this does not wait for a job."""
    for namespace in NOVA_NAMESPACES:
        try:
            instance_xml = domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, namespace)
        except libvirt.libvirtError as error:
            has_no_element = error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN_METADATA
            if not (has_no_element or is_domain_gone(error)):
                raise
        else:
            return parse_xml(instance_xml).findtext("{*}name", "").strip() or None
    return None


def find_instances(connection: Connection, names: Collection[str]) -> dict[str, str]:
    """Return the Nova display name of each domain that has one of `names`, by UUID."""
    if all(DOMAIN_IDENTIFIER.fullmatch(name.lower()) for name in names):
        return {}
    return {
        domain.UUIDString(): name
        for domain in connection.listAllDomains()
        if not domain.name().startswith(PROBE_PREFIX)
        and (name := read_instance_name(domain))
        and name in names
    }


def get_domain(connection: Connection, name_or_uuid: str) -> Domain:
    """Return the domain whose UUID, name, or else Nova display name is `name_or_uuid`."""
    domain = lookup_domain(connection, name_or_uuid)
    if domain is None and (
        uuid := find_instance_uuid(name_or_uuid, find_instances(connection, [name_or_uuid]))
    ):
        domain = lookup_domain(connection, uuid)
    if domain is None:
        raise DomainNotFoundError(f"{connection.getURI()} has no domain '{name_or_uuid}'")
    return domain


def parse_xml(xml: str) -> Element:
    """Parse XML that libvirt returned."""
    return etree.fromstring(xml.encode(), etree.XMLParser(resolve_entities=False))


@lru_cache(maxsize=16384)
def _get_stat_name(key: str) -> str | None:
    """Return KVM's name of the VM statistic `key`, or None for another key of a record."""
    key_match = VM_STAT_PATTERN.fullmatch(key)
    return key_match[1] if key_match else None


@dataclass(frozen=True)
class DomainStats:
    """One domain's record from domstats."""

    domain: Domain
    record: Mapping[str, Any]
    # Set by the status collector if libvirt or QEMU is too old for VM statistics.
    stats_error: str | None = None

    @property
    def state(self) -> tuple[int | None, int | None]:
        """The virDomainState and its reason."""
        return self.record.get("state.state"), self.record.get("state.reason")

    @cached_property
    def stats(self) -> dict[str, int]:
        """KVM's statistics of the VM, under KVM's names."""
        return {
            name: int(value) for key, value in self.record.items() if (name := _get_stat_name(key))
        }

    @property
    def counters(self) -> dict[str, int]:
        """VCPU_COUNTERS, summed over the vCPUs. They are read only with VIR_DOMAIN_STATS_VCPU."""
        counter_totals: dict[str, int] = {}
        for key, value in self.record.items():
            if key.endswith(COUNTER_SUFFIXES) and key.startswith("vcpu."):
                counter_name = key.split(".")[-2]
                counter_totals[counter_name] = counter_totals.get(counter_name, 0) + value
        return counter_totals

    @cached_property
    def status(self) -> Status:
        if self.record.get("state.state") == libvirt.VIR_DOMAIN_SHUTOFF:
            return Status(State.UNKNOWN, ToolReason.NOT_RUNNING)
        if self.stats_error:
            return Status(State.UNKNOWN, ToolReason.STATS_UNSUPPORTED)
        return Status.from_stats(self.stats)


def compute_rates(
    old_counters: Mapping[str, int], new_counters: Mapping[str, int], elapsed_seconds: float
) -> dict[str, float]:
    """Return each counter's increase per second, or {} if a QEMU restart reset the counters."""
    deltas = {
        counter_name: count - old_counters[counter_name]
        for counter_name, count in new_counters.items()
        if counter_name in old_counters
    }
    if min(deltas.values(), default=0) < 0:
        return {}
    return {
        counter_name: round(count / elapsed_seconds, 1) for counter_name, count in deltas.items()
    }


# With this flag, a domain whose monitor is busy has no statistics, and the call does not block.
NOWAIT = libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT
STATS_GROUPS = libvirt.VIR_DOMAIN_STATS_STATE | libvirt.VIR_DOMAIN_STATS_VM


def read_all_stats(connection: Connection, extra_groups: int = 0) -> list[DomainStats]:
    """Return the statistics of all domains, in one call. `connection` may be read-only."""
    return [
        DomainStats(*domain_record)
        for domain_record in connection.getAllDomainStats(STATS_GROUPS | extra_groups, NOWAIT)
    ]


def read_stats_list(domains: list[Domain], extra_groups: int = 0) -> list[DomainStats]:
    """Return the statistics of `domains`, which are on one host, in one call."""
    domain_records = (
        domains[0].connect().domainListGetStats(domains, STATS_GROUPS | extra_groups, NOWAIT)
    )
    return [DomainStats(*domain_record) for domain_record in domain_records]


def read_stats(domain: Domain, extra_groups: int = 0, *, wait: bool = False) -> DomainStats:
    """Return the statistics of `domain`.

    If `wait` is true, block for up to 30 s while the domain's monitor is busy.
    """
    flags = 0 if wait else NOWAIT
    domain_records = domain.connect().domainListGetStats(
        [domain], STATS_GROUPS | extra_groups, flags
    )
    # libvirt omits a transient domain that has just stopped.
    return DomainStats(
        domain,
        domain_records[0][1] if domain_records else {"state.state": libvirt.VIR_DOMAIN_SHUTOFF},
    )


def read_job_stats(domain_stats: DomainStats) -> dict[str, int] | None:
    """Return a running domain's job statistics, {} if it has no job, or None if unknown."""
    # The monitor is busy, as it often is in a migration, so jobStats would block.
    if not domain_stats.stats:
        return None
    try:
        return dict(domain_stats.domain.jobStats())
    except libvirt.libvirtError:
        return None


def _format_version(version: int) -> str:
    return f"{version // 1_000_000}.{version // 1000 % 1000}.{version % 1000}"


def _lacks_vm_stats(domain: Domain) -> bool:
    """Return whether the QEMU process of `domain` has no VM statistics.

    The process may be older than the installed binary.
    """
    flags = NOWAIT | libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_ENFORCE_STATS
    try:
        domain.connect().domainListGetStats([domain], STATS_GROUPS, flags)
    except libvirt.libvirtError as error:
        return bool(error.get_error_code() == libvirt.VIR_ERR_ARGUMENT_UNSUPPORTED)
    return False


def get_stats_error(domain: Domain) -> str | None:
    """Return why the running `domain` cannot have VM statistics, or None if it can."""
    connection = domain.connect()
    if connection.getType() != "QEMU" or not _lacks_vm_stats(domain):
        return None
    libvirt_version, qemu_version = connection.getLibVersion(), connection.getVersion()
    message = (
        f"VM statistics need libvirt {_format_version(MIN_LIBVIRT_VERSION)} and QEMU"
        f" {_format_version(MIN_QEMU_VERSION)} or later; the host has libvirt"
        f" {_format_version(libvirt_version)} and QEMU {_format_version(qemu_version)}"
    )
    if libvirt_version < MIN_LIBVIRT_VERSION or qemu_version < MIN_QEMU_VERSION:
        return message
    return f"{message}, but the guest was started with an older QEMU; restart or migrate it"


def has_job(domain: Domain) -> bool:
    try:
        return bool(domain.jobInfo()[0] != libvirt.VIR_DOMAIN_JOB_NONE)
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_SUPPORT:
            return False
        # The destination of a migration has a job, but does not support jobInfo.
        if error.get_error_code() == libvirt.VIR_ERR_OPERATION_UNSUPPORTED:
            return True
        raise


def is_domain_gone(error: Exception) -> bool:
    codes = (libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_OPERATION_INVALID)
    return isinstance(error, libvirt.libvirtError) and error.get_error_code() in codes
