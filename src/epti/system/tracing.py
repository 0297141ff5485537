"""Sample EPTI's tracepoints through tracefs. Requires root on the host."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..core.serialization import json_keys
from .debugfs import get_qemu_pid
from .local_host import LocalHost

TRACEFS = "/sys/kernel/tracing"

SLOW_EVENTS = ("slow_entry", "slow_return", "user_access", "table_write", "text_read")
# The size of each CPU's ring buffer. On overflow the oldest events are discarded.
BUFFER_KIB = 64
TRACE_LINE = re.compile(
    r"-(\d+) +\[\d+\].*: kvm_epti_(\w+): vcpu \d+ rip (0x\w+) address (0x\w+)$", re.MULTILINE
)


@json_keys("domain", "event", "rip", "address")
@dataclass(frozen=True)
class TraceSite:
    """The guest address at which a vCPU left the fast path."""

    domain: str
    event: str
    rip: str
    address: str


class Tracer:
    def __init__(self, instance_directory: Path, local_host: LocalHost) -> None:
        self._instance_directory = instance_directory
        self._local_host = local_host
        self._domains_by_thread: Mapping[str, str] = {}

    def start_tracing(self, domain_names: list[str]) -> None:
        pids_by_domain = {
            domain_name: get_qemu_pid(domain_name, self._local_host) for domain_name in domain_names
        }
        self._domains_by_thread = {
            thread_directory.name: domain_name
            for domain_name, pid in pids_by_domain.items()
            for thread_directory in self._local_host.get_path(f"/proc/{pid}/task").glob("*")
        }
        # Filter by thread ID, so that other guests' events do not overwrite the traced events.
        (self._instance_directory / "set_event_pid").write_text(" ".join(self._domains_by_thread))
        (self._instance_directory / "trace").write_text("")
        (self._instance_directory / "tracing_on").write_text("1")

    def collect_sites(self) -> Counter[TraceSite]:
        (self._instance_directory / "tracing_on").write_text("0")
        return count_sites(
            (self._instance_directory / "trace").read_text(errors="replace"),
            self._domains_by_thread,
        )


def count_sites(trace_text: str, domains_by_thread: Mapping[str, str]) -> Counter[TraceSite]:
    events = TRACE_LINE.findall(trace_text)
    return Counter(
        TraceSite(domains_by_thread[thread_id], *fields)
        for thread_id, *fields in events
        if thread_id in domains_by_thread
    )


def can_trace(local_host: LocalHost) -> bool:
    return os.access(local_host.get_path(f"{TRACEFS}/events/kvm_epti/enable"), os.W_OK)


@contextmanager
def create_tracer(local_host: LocalHost) -> Iterator[Tracer]:
    """Yield a tracer with a private tracefs instance, which does not affect other tracing."""
    instance_directory = local_host.get_path(f"{TRACEFS}/instances/epti-top-{os.getpid()}")
    instance_directory.mkdir()
    try:
        (instance_directory / "tracing_on").write_text("0")
        (instance_directory / "buffer_size_kb").write_text(str(BUFFER_KIB))
        for event in SLOW_EVENTS:
            (instance_directory / f"events/kvm_epti/kvm_epti_{event}/enable").write_text("1")
        yield Tracer(instance_directory, local_host)
    finally:
        instance_directory.rmdir()
