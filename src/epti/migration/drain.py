"""Migrate all running guests from a host.

All state is stored in libvirt, so a repeated drain resumes an interrupted drain.
"""

import threading
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from queue import SimpleQueue

import libvirt

from ..core.errors import EptiError
from ..core.model import ExitStatus, State
from ..virt import client, probe
from .compatibility import CPU_DIFFERS
from .host import Host
from .job import POLL_SECONDS, MigrationOptions
from .migrate import (
    MigrationResult,
    Observer,
    check_distinct_hosts,
    check_nova_ownership,
    check_nova_server,
    plan_for_destination,
    record_blocked_arrival,
    run_migration,
    wait_for_final_status,
)
from .plan import (
    BUSY,
    MigrationBlocker,
    MigrationPlan,
    SourceDomain,
    find_blocking_job,
    read_nova_instance,
)
from .prediction import Prediction

# The memory that QEMU uses in addition to each guest's RAM.
OVERHEAD_KIB = 128 << 10

STATUS_PREFERENCE = (ExitStatus.SAFE, ExitStatus.UNKNOWN, ExitStatus.EXPOSED, ExitStatus.ERROR)
UNKNOWN_PREDICTION = Prediction(ExitStatus.UNKNOWN, "the destination could not be checked")


class Drain:
    def __init__(
        self,
        source: Host,
        destinations: Sequence[Host],
        options: MigrationOptions,
        observer: Observer,
        parallel_count: int = 1,
    ) -> None:
        """At most `parallel_count` guests migrate at the same time."""
        for destination in destinations:
            check_distinct_hosts(source, destination)
        self.source = source
        self.options = options
        self.observer = observer
        # A dry run has nothing to overlap, and gives a reproducible placement this way.
        self.parallel_count = 1 if options.dry_run else parallel_count
        # Held from the start of a guest's planning until its memory and storage are reserved.
        self._placement_lock = threading.Lock()
        # The available memory of each destination. It is decremented locally, because a migrated
        # guest may not have faulted in all of its memory yet.
        self.free_memory_kib = {
            destination: destination.get_available_memory_kib() for destination in destinations
        }
        # The error message, if the source's domains could not be listed.
        self.error: str | None = None
        # Set if a guest is blocked on its destination. No further guest is then migrated.
        self._stop_blocker: MigrationBlocker | None = None
        # The results of migrated guests that are running and have no final status yet.
        self._pending_results: list[MigrationResult] = []

    def migrate_guests(self) -> list[MigrationResult]:
        results: dict[str, MigrationResult] = {}
        try:
            # Repeat until no unprocessed domain remains, because guests may start during the drain.
            while domains := self._list_unprocessed_domains(results):
                self._migrate_domains(domains, results)
        except libvirt.libvirtError as error:
            # The results that are already collected must still be reported.
            self.error = f"cannot list the guests of {self.source.uri}: {error}"
        self._poll_pending_results()
        return list(results.values())

    def _migrate_domains(
        self, domains: Sequence[client.Domain], results: dict[str, MigrationResult]
    ) -> None:
        """Migrate each of `domains` on a thread, and store the results in the same order."""
        outcomes: SimpleQueue[MigrationResult | Exception] = SimpleQueue()

        def run_worker(domain: client.Domain, result: MigrationResult) -> None:
            try:
                outcomes.put(self._try_migrate_domain(domain, result))
            except Exception as error:
                outcomes.put(error)

        def wait_for_result() -> None:
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            results[outcome.uuid] = outcome
            self.observer.on_finished(outcome)
            self._track_arrival(outcome)

        worker_count = 0
        for domain in domains:
            while worker_count == self.parallel_count or not outcomes.empty():
                wait_for_result()
                worker_count -= 1
            self._poll_pending_results()
            result = MigrationResult(domain.name(), domain.UUIDString())
            results[result.uuid] = result
            # Unlike an executor, a daemon thread lets a second Ctrl-C exit during a libvirt call.
            threading.Thread(target=run_worker, args=(domain, result), daemon=True).start()
            worker_count += 1
        for _ in range(worker_count):
            wait_for_result()

    def _track_arrival(self, result: MigrationResult) -> None:
        """Record `result` if it is pending, and stop the drain if its guest became blocked."""
        if result.blocker or result.after is None:
            return
        if result.exit_status is ExitStatus.UNKNOWN:
            self._pending_results.append(result)
        was_blocked = result.before is not None and result.before.state is State.BLOCKED
        if result.after.state is State.BLOCKED and not was_blocked and self._stop_blocker is None:
            message = (
                f"the drain stopped, because {result.label} is blocked on {result.destination}"
            )
            self._stop_blocker = MigrationBlocker("drain-stopped", message)

    def _poll_pending_results(self) -> None:
        """Update the pending results of guests that became blocked after --wait had expired."""
        hosts_by_uri = {host.uri: host for host in self._list_reachable_hosts()}
        for result in list(self._pending_results):
            # If the query fails, the result is unchanged, with the exit status UNKNOWN.
            with suppress(libvirt.libvirtError):
                host = hosts_by_uri.get(result.destination or "")
                if host is None or (domain := host.find_active_domain(result.uuid)) is None:
                    continue
                status = host.get_status(domain)
                if status.state not in (State.PENDING, State.UNKNOWN):
                    self._pending_results.remove(result)
                if status.state is State.BLOCKED:
                    record_blocked_arrival(host, status, result)
                    self.observer.on_finished(result)
                    self._track_arrival(result)

    def _try_migrate_domain(
        self, domain: client.Domain, result: MigrationResult
    ) -> MigrationResult:
        try:
            return self._migrate_domain(domain, result)
        except (EptiError, libvirt.libvirtError) as error:
            return replace(result, blocker=MigrationBlocker("failed", str(error)))

    def _list_unprocessed_domains(self, results: dict[str, MigrationResult]) -> list[client.Domain]:
        connection = self.source.connection
        active_domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
        inactive_domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_INACTIVE)
        shut_off_uuids = {uuid for uuid, result in results.items() if result.outcome == "shut-off"}
        domains = [
            *(
                domain
                for domain in active_domains
                if domain.UUIDString() not in results or domain.UUIDString() in shut_off_uuids
            ),
            *(domain for domain in inactive_domains if domain.UUIDString() not in results),
        ]
        return sorted(
            (domain for domain in domains if not probe.is_probe(domain)),
            key=lambda domain: domain.name(),
        )

    def _migrate_domain(self, domain: client.Domain, result: MigrationResult) -> MigrationResult:
        blocker = (
            self._check_owner(result) or self._stop_blocker or self._wait_for_other_job(result)
        )
        if self.source.find_active_domain(result.uuid) is None:
            return self._finish_earlier_migration(result)
        if self.observer.cancel.is_set():
            blocker = MigrationBlocker("cancelled", "the drain was cancelled")
        if blocker := blocker or check_nova_server(self.source, domain, self.options):
            return replace(result, blocker=blocker)

        guest = SourceDomain.from_host(self.source, domain)
        result.before = guest.status
        if device_kinds := ", ".join(guest.host_devices):
            message = (
                f"the domain has assigned host devices ({device_kinds}); detach them, or shut the"
                " domain"
                " down"
            )
            return replace(result, blocker=MigrationBlocker("host-devices", message))

        required_kib = guest.memory_kib + OVERHEAD_KIB
        refusing_hosts: set[Host] = set()
        while True:
            with self._placement_lock:
                if not (plans := self._plan_destinations(guest, required_kib, refusing_hosts)):
                    blocker = result.blocker or self._build_no_destination_blocker(required_kib)
                    return replace(result, blocker=blocker)
                destination = select_destination(plans, self.free_memory_kib)
                plan = plans[destination]
                # Another guest may have arrived blocked while this one was planned.
                if blocker := self._stop_blocker or (plan.blocker and result.blocker):
                    return replace(result, blocker=blocker)
                if not plan.blocker:
                    self._reserve_resources(destination, plan, required_kib, sign=1)
            if refusing_hosts:
                self.observer.on_finished(result)
            has_moved = False
            try:
                result = self._run_migration(guest, destination, plan)
                has_moved = result.blocker is None
            finally:
                if not (has_moved or plan.blocker):
                    with self._placement_lock:
                        self._reserve_resources(destination, plan, required_kib, sign=-1)
            if plan.blocker or result.blocker is None or result.blocker.code != "refused":
                return result
            # The destination refused the incoming guest. Another destination may have a different
            # policy.
            refusing_hosts.add(destination)

    def _reserve_resources(
        self, destination: Host, plan: MigrationPlan, memory_kib: int, sign: int
    ) -> None:
        """Reserve a guest's memory and storage if `sign` is 1, or release them if it is -1."""
        self.free_memory_kib[destination] -= sign * memory_kib
        for copy in plan.storage.copies:
            destination.free_pool_bytes[copy.pool_name] -= sign * copy.allocated_bytes

    def _run_migration(
        self, guest: SourceDomain, destination: Host, plan: MigrationPlan
    ) -> MigrationResult:
        source = self.source
        with ExitStack() as stack:
            # libvirt serves only max_client_requests (5) calls of one connection at a time, and a
            # migration is a blocking call. On a shared connection, jobs could not be aborted.
            if self.parallel_count > 1 and not plan.blocker:
                source = stack.enter_context(source.open_copy())
                destination = stack.enter_context(destination.open_copy())
                domain = source.connection.lookupByUUIDString(guest.domain.UUIDString())
                guest = replace(guest, domain=domain)
            return run_migration(source, guest, destination, plan, self.options, self.observer)

    def _check_owner(self, result: MigrationResult) -> MigrationBlocker | None:
        """Return a blocker if the source has the domain of `result`, and only Nova may move it."""
        domain = client.lookup_domain(self.source.connection, result.uuid)
        try:
            return None if domain is None else check_nova_ownership(domain, self.options, result)
        except libvirt.libvirtError as error:
            # A job may have migrated the guest between the two calls.
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
            return None

    def _list_reachable_hosts(self) -> list[Host]:
        return [host for host in self.free_memory_kib if host.connection.isAlive()]

    def _plan_destinations(
        self, guest: SourceDomain, required_kib: int, excluded_hosts: Collection[Host] = ()
    ) -> dict[Host, MigrationPlan]:
        """Return a plan for each destination not in `excluded_hosts` that has `required_kib` free.

        Destinations are checked in descending order of free memory, up to the first safe
        destination.
        """
        plans = {}
        for host in sorted(
            self._list_reachable_hosts(), key=lambda host: -self.free_memory_kib[host]
        ):
            if self.free_memory_kib[host] < required_kib:
                break
            if host in excluded_hosts:
                continue
            try:
                plan = plan_for_destination(guest, host, self.options)
            except libvirt.libvirtError as error:
                plan = MigrationPlan(
                    [], MigrationBlocker("failed", f"{host.uri}: {error}"), UNKNOWN_PREDICTION
                )
            plans[host] = plan
            if _get_plan_rank(plan) == (False, 0, False):
                break
        return plans

    def _build_no_destination_blocker(self, required_kib: int) -> MigrationBlocker:
        if not (hosts := self._list_reachable_hosts()):
            return MigrationBlocker("link-lost", "no destination is reachable")
        max_free_kib = max(self.free_memory_kib[host] for host in hosts)
        message = (
            f"insufficient memory: the domain requires {required_kib >> 10} MiB; the most available"
            f" on a destination is {max_free_kib >> 10} MiB"
        )
        return MigrationBlocker("no-room", message)

    def _wait_for_other_job(self, result: MigrationResult) -> MigrationBlocker | None:
        """Wait for a job that an earlier drain or another client has started."""
        start_time = time.monotonic()
        blocker = self._find_blocking_job(result.uuid)
        if blocker is BUSY and not self.options.dry_run:
            self.observer.on_waiting(result.label)
            while blocker is BUSY and not self.observer.cancel.wait(POLL_SECONDS):
                if 0 < self.options.timeout_seconds < time.monotonic() - start_time:
                    break
                blocker = self._find_blocking_job(result.uuid)
        return blocker

    def _find_blocking_job(self, uuid: str) -> MigrationBlocker | None:
        try:
            domain = self.source.find_active_domain(uuid)
            return None if domain is None else find_blocking_job(domain)
        except libvirt.libvirtError:
            # The job may have migrated the guest between the two calls.
            if self.source.find_active_domain(uuid) is not None:
                raise
            return None

    def _finish_earlier_migration(self, result: MigrationResult) -> MigrationResult:
        """Complete the migration of a guest that is inactive on the source and runs elsewhere."""
        source_domain = client.lookup_domain(self.source.connection, result.uuid)
        for host in self._list_reachable_hosts():
            if (destination_domain := host.find_active_domain(result.uuid)) is None:
                continue
            result.destination = host.uri
            if source_domain is not None and not self.options.dry_run:
                try:
                    # Nova removes its own definitions.
                    if not read_nova_instance(source_domain):
                        move_definition(source_domain, destination_domain)
                except libvirt.libvirtError as error:
                    # A job that has just ended may have undefined the domain.
                    if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                        result.warnings.append(
                            f"the domain is still defined on the source: {error}"
                        )
            start_time, cancel_event = time.monotonic(), self.observer.cancel
            wait_for_final_status(
                host,
                destination_domain,
                start_time,
                self.options.status_timeout_seconds,
                cancel_event,
                result,
            )
            return replace(result, outcome="arrived", time_to_protected_ms=None)
        outcome = "gone" if source_domain is None else "shut-off"
        return replace(result, outcome=outcome, exit_status=ExitStatus.SAFE)


def _get_plan_rank(plan: MigrationPlan) -> tuple[bool, int, bool]:
    """Return a sort key: no blocker, best expected status, and no loss of CPU features first."""
    return (
        plan.blocker is not None,
        STATUS_PREFERENCE.index(plan.expected_destination_status),
        any(issue.code == CPU_DIFFERS.code for issue in plan.issues),
    )


def select_destination(plans: dict[Host, MigrationPlan], free_memory_kib: dict[Host, int]) -> Host:
    """Return the host in `plans` with the best plan, and among those the most free memory."""
    return min(plans, key=lambda host: (_get_plan_rank(plans[host]), -free_memory_kib[host]))


def move_definition(source_domain: client.Domain, destination_domain: client.Domain) -> None:
    """Define the domain on the destination, and only then undefine it on the source."""
    if not destination_domain.isPersistent():
        flags = libvirt.VIR_DOMAIN_XML_SECURE | libvirt.VIR_DOMAIN_XML_MIGRATABLE
        destination_domain.connect().defineXML(source_domain.XMLDesc(flags))
    if source_domain.autostart():
        destination_domain.setAutostart(1)
    # On shared storage the migrated guest still uses the NVRAM and TPM files.
    source_domain.undefineFlags(
        libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | libvirt.VIR_DOMAIN_UNDEFINE_KEEP_TPM
    )
