"""The daemon: applies policy changes to running domains, and logs and records their state.

It writes only a domain's policy file and record, and the history. It has no socket: it is
controlled through domain metadata, epti.toml and signals.
"""

import os
import signal
import syslog
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, IntEnum, auto
from queue import Empty, SimpleQueue

import libvirt
import libvirt_qemu

from ..core.domain_xml import DomainConfig
from ..core.errors import EptiError
from ..core.model import OffloadBits, ToolReason
from ..enforcement import policy_file
from ..evidence.recorder import read_boot_clock_ms
from ..policy.metadata import NAMESPACE, RECORD_NAMESPACE
from ..status import assessment, report
from ..status.collector import PARALLEL_CALLS, StatusCollector, is_busy
from ..system.local_host import RUN_DIRECTORY, LocalHost
from ..system.pid_file import PID_FILE
from ..virt import client, probe
from ..virt.client import is_local_uri
from . import journal
from .change_log import ChangeLog
from .history_log import HistoryLog, build_context
from .record_cleanup import remove_records

RECONNECT_SECONDS = 1.0
# The time to wait at shutdown for the tasks in progress, each of which may write a record.
WORKER_TIMEOUT_SECONDS = 5.0

DEVICE_EVENTS = (
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
)


class Task(IntEnum):
    """A task for a domain, in order of increasing priority. Each includes the preceding tasks."""

    # Reads the status, but does not apply epti.toml, which may be incomplete until the operator
    # reloads the daemon.
    REFRESH = auto()
    APPLY = auto()
    # Applies a change of the domain's metadata, which overrides a policy inherited in a migration.
    FORCE_APPLY = auto()


class Message(Enum):
    RELOAD = auto()
    DISCONNECTED = auto()
    STOP = auto()


class ReconcileQueue:
    """Reconciles domains on worker threads, so that a hung QEMU blocks no other domain.

    One worker at a time processes a domain, so policies apply in order. An unfinished task is
    merged into the domain's next one.
    """

    def __init__(self, reconcile: Callable[[str, Task], bool]) -> None:
        self._reconcile = reconcile
        lock = threading.RLock()
        self._task_enqueued = threading.Condition(lock)
        self._task_finished = threading.Condition(lock)
        self._pending_tasks: dict[str, Task] = {}
        self._unfinished_tasks: dict[str, Task] = {}
        self._in_progress: set[str] = set()
        for _ in range(PARALLEL_CALLS):
            threading.Thread(target=self._run_worker, daemon=True).start()

    def enqueue_task(self, uuid: str, task: Task) -> None:
        with self._task_enqueued:
            self._pending_tasks[uuid] = max(task, self._pending_tasks.get(uuid, task))
            self._task_enqueued.notify()

    def wait_until_idle(self, timeout_seconds: float) -> None:
        """Wait at most `timeout_seconds` until no task is in progress."""
        with self._task_finished:
            self._task_finished.wait_for(lambda: not self._in_progress, timeout_seconds)

    def _get_next_uuid(self) -> str | None:
        """Return the UUID with the highest-priority task that no worker is processing, or None."""
        ready_uuids = (uuid for uuid in self._pending_tasks if uuid not in self._in_progress)
        return max(ready_uuids, key=self._pending_tasks.__getitem__, default=None)

    def _run_worker(self) -> None:
        while True:
            with self._task_enqueued:
                uuid = str(self._task_enqueued.wait_for(self._get_next_uuid))
                task = max(
                    self._pending_tasks.pop(uuid), self._unfinished_tasks.pop(uuid, Task.REFRESH)
                )
                self._in_progress.add(uuid)
            is_finished = self._reconcile(uuid, task)
            with self._task_enqueued:
                self._in_progress.remove(uuid)
                self._task_finished.notify_all()
                if not is_finished and task > Task.REFRESH:
                    self._unfinished_tasks[uuid] = task


class Daemon:
    def __init__(self, uri: str, interval: float) -> None:
        self.uri = uri
        self.interval_seconds = interval
        self.message_queue: SimpleQueue[Message] = SimpleQueue()
        self._connection: client.Connection | None = None
        self._change_log = ChangeLog()
        self._history_log = HistoryLog(interval)
        self._queue = ReconcileQueue(self._try_reconcile_domain)

    def handle_signals(self) -> None:
        signal.signal(signal.SIGHUP, lambda *_: self.message_queue.put(Message.RELOAD))
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: self.message_queue.put(Message.STOP))

    def run_main_loop(self) -> None:
        local_host = LocalHost()
        if not is_local_uri(self.uri):
            raise EptiError(f"the daemon requires a local libvirt URI, but --connect is {self.uri}")
        if not policy_file.has_write_access(local_host):
            raise EptiError(f"the daemon requires root, to write {RUN_DIRECTORY}")
        policy_file.create_directory(local_host)
        local_host.get_path(PID_FILE).write_text(f"{os.getpid()}\n")
        client.run_event_loop()
        self._history_log.start_writer()
        self._serve_until_stopped()
        self._queue.wait_until_idle(WORKER_TIMEOUT_SECONDS)
        self._history_log.stop_writer(WORKER_TIMEOUT_SECONDS)
        remove_records(self.uri)

    def _serve_until_stopped(self) -> None:
        last_error = None
        while True:
            try:
                with client.connect(self.uri, write=True) as connection:
                    last_error = None
                    if self._serve_connection(connection) is Message.STOP:
                        return
                error = "libvirt closed the connection"
            except (EptiError, libvirt.libvirtError) as exception:
                error = str(exception)
            if error != last_error:
                journal.write_event("disconnected", {"error": error}, syslog.LOG_WARNING)
            last_error = error
            if self._wait_for_message(RECONNECT_SECONDS) is Message.STOP:
                return

    def _wait_for_message(self, timeout_seconds: float) -> Message | None:
        with suppress(Empty):
            return self.message_queue.get(timeout=timeout_seconds)
        return None

    def _serve_connection(self, connection: client.Connection) -> Message:
        self._history_log.recorder.forget_domains()
        self._connection = connection
        cleanup_callbacks: list[Callable[[], object]] = []
        try:
            # Subscribe first, so that no change is missed between the first scan and the events.
            self._subscribe_to_events(connection, cleanup_callbacks)
            journal.write_event("connected", {"uri": self.uri})
            message: Message | None = Message.RELOAD
            while message in (Message.RELOAD, None):
                for domain in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
                    self._enqueue_task(domain, Task.APPLY if message else Task.REFRESH)
                message = self._wait_for_message(self.interval_seconds)
            return message
        finally:
            self._connection = None
            for unsubscribe in cleanup_callbacks:
                with suppress(libvirt.libvirtError):
                    unsubscribe()

    def _subscribe_to_events(
        self, connection: client.Connection, cleanup_callbacks: list[Callable[[], object]]
    ) -> None:
        def register_event(event_id: int, callback: Callable[..., None]) -> None:
            callback_id = connection.domainEventRegisterAny(None, event_id, callback, None)
            cleanup_callbacks.append(lambda: connection.domainEventDeregisterAny(callback_id))

        connection.registerCloseCallback(
            lambda *_: self.message_queue.put(Message.DISCONNECTED), None
        )
        cleanup_callbacks.append(connection.unregisterCloseCallback)
        register_event(libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, self._handle_lifecycle_event)
        register_event(libvirt.VIR_DOMAIN_EVENT_ID_METADATA_CHANGE, self._handle_metadata_event)
        for event_id in DEVICE_EVENTS:
            register_event(event_id, self._handle_device_event)
        if connection.getType() == "QEMU":
            # Unlike a monitor command, an event subscription does not taint the domain.
            callback_id = libvirt_qemu.qemuMonitorEventRegister(
                connection, None, "EPTI_STATE_CHANGED", self._handle_state_event, None
            )
            cleanup_callbacks.append(
                lambda: libvirt_qemu.qemuMonitorEventDeregister(connection, callback_id)
            )

    def _handle_lifecycle_event(
        self, _: object, domain: client.Domain, event: int, *_rest: object
    ) -> None:
        if event == libvirt.VIR_DOMAIN_EVENT_STOPPED:
            self._change_log.log_domain_stop(domain)
            self._history_log.recorder.record_stop(domain.UUIDString())
        self._enqueue_task(domain, Task.REFRESH)

    def _handle_device_event(self, _: object, domain: client.Domain, *_rest: object) -> None:
        # The device may be removed again before the next poll sees it.
        self._history_log.recorder.interrupt_track(domain.UUIDString(), "dma")
        self._enqueue_task(domain, Task.REFRESH)

    def _handle_metadata_event(
        self, _: object, domain: client.Domain, _kind: int, namespace: str | None, _opaque: None
    ) -> None:
        # Rules also match Nova's metadata, so a change in any other namespace is applied.
        tasks_by_namespace = {
            NAMESPACE: Task.FORCE_APPLY,
            RECORD_NAMESPACE: Task.REFRESH,
            None: Task.REFRESH,
        }
        self._enqueue_task(domain, tasks_by_namespace.get(namespace, Task.APPLY))

    def _handle_state_event(
        self, _: object, domain: client.Domain, _name: str, *event_arguments: str
    ) -> None:
        _seconds, _microseconds, event_json, _opaque = event_arguments
        if not probe.is_probe(domain):
            self._change_log.get_domain_log(domain).log_qemu_event(event_json)
            self._history_log.record_qemu_event(domain, event_json)
            # The MDS finding also depends on the host.
            self._enqueue_task(domain, Task.REFRESH)

    def _enqueue_task(self, domain: client.Domain, task: Task) -> None:
        if not probe.is_probe(domain):
            self._queue.enqueue_task(domain.UUIDString(), task)

    def _try_reconcile_domain(self, uuid: str, task: Task) -> bool:
        if (connection := self._connection) is None:
            return False
        try:
            return self._reconcile_domain(connection, uuid, task)
        except Exception as error:
            # The connection was closed during the task, so the error is not specific to the domain.
            if connection is not self._connection:
                return False
            # An error in one domain must not stop the processing of the others.
            if not client.is_domain_gone(error):
                journal.write_event("failed", {"uuid": uuid, "error": error}, syslog.LOG_ERR)
            return client.is_domain_gone(error)

    def _reconcile_domain(self, connection: client.Connection, uuid: str, task: Task) -> bool:
        """Run `task` for the domain `uuid`. Return False if it must be retried."""
        local_host = LocalHost()
        collector = StatusCollector(connection, local_host)
        virt_domain = connection.lookupByUUIDString(uuid)
        read_start_ms = read_boot_clock_ms()
        domain_stats = client.read_stats(virt_domain)
        read_times_ms = read_start_ms, read_boot_clock_ms()
        if domain_stats.status.reason is ToolReason.NOT_RUNNING:
            return True
        if is_busy(domain_stats):
            return False

        domain = DomainConfig.from_xml(virt_domain.XMLDesc())
        if domain.domain_id != str(virt_domain.ID()):
            return False
        domain_assessment = assessment.assess_domain(domain, local_host)
        status = collector.get_status(domain_stats)
        domain_report = report.build_report(domain.name, uuid, status, domain, domain_assessment)
        domain_log = self._change_log.get_domain_log(virt_domain)
        domain_log.log_status(status, domain_report)
        context = build_context(domain, domain_report, collector.hostname)
        self._history_log.record_report(context, domain_report, domain_stats, read_times_ms)

        # An invalid or unreadable policy is None, which leaves the policy file unchanged.
        policy = domain_assessment.policy if task > Task.REFRESH else None
        # If a busy monitor returned no statistics, assume the most offload, and retry later.
        is_offload_unknown = not domain_stats.stats and policy_file.permits_offload(
            uuid, local_host
        )
        offloaded = ~OffloadBits(0) if is_offload_unknown else status.offload
        policy = policy and policy_file.limit_to_offload(policy, offloaded)
        key_set = policy_file.get_running_key_set(uuid, status, local_host)
        force = task is Task.FORCE_APPLY
        if policy and policy_file.write_policy_file(
            domain, policy, local_host, key_set=key_set, force=force
        ):
            domain_log.log_applied_settings(policy_file.get_written_settings(policy, key_set))
        elif status.reason is not ToolReason.UNREADABLE:
            domain_log.log_drift(domain_report.drift)
        is_outdated = assessment.read_record(domain, collector.hostname) != domain_assessment
        # setMetadata would block until a migration or save job ends.
        if is_outdated and not client.has_job(virt_domain):
            assessment.write_record(virt_domain, domain, collector.hostname, domain_assessment)
        # A busy monitor returns no statistics, so it is still unknown whether the QEMU is EPTI's.
        is_qemu_known = key_set > policy_file.KeySet.MELTDOWN and not is_offload_unknown
        return is_qemu_known or bool(domain_stats.stats) or not domain.uses_kvm
