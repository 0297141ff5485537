"""Visit many hosts from several processes, because threads share one interpreter lock."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from .hosts import MAX_PARALLEL_HOSTS, HostResult, reduce_garbage_collection, visit_hosts

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MIN_HOSTS_PER_PROCESS = 16
MAX_PROCESSES = 16
# Each thread that waits for the interpreter lock wakes at this interval, which is 5 ms by default.
SWITCH_INTERVAL_SECONDS = 0.1


def _get_process_count(host_count: int) -> int:
    process_count = min(
        host_count // MIN_HOSTS_PER_PROCESS, os.process_cpu_count() or 1, MAX_PROCESSES
    )
    # A fork would inherit the locks of other threads, including libvirt's.
    return process_count if process_count > 1 and len(os.listdir("/proc/self/task")) == 1 else 1


def visit_hosts_in_processes[Value](
    visit_host: Callable[[str], Value], uris: Sequence[str], timeout_seconds: float
) -> list[HostResult[Value]]:
    """Like `visit_hosts`, but `visit_host` may run in a child process.

    Its result must be picklable. If a process dies, each of its hosts gets an `error`.
    """
    reduce_garbage_collection()
    if (process_count := _get_process_count(len(uris))) == 1:
        return visit_hosts(visit_host, uris, timeout_seconds)
    # Imported lazily, to reduce the startup time for few hosts.
    import multiprocessing

    def run_worker(worker_uris: Sequence[str], reader: "Connection", writer: "Connection") -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        # Otherwise the write would block forever after the parent was killed.
        reader.close()
        max_parallel_hosts = MAX_PARALLEL_HOSTS // process_count
        writer.send(visit_hosts(visit_host, worker_uris, timeout_seconds, max_parallel_hosts))

    context, workers = multiprocessing.get_context("fork"), []
    for index in range(process_count):
        reader, writer = context.Pipe(duplex=False)
        arguments = uris[index::process_count], reader, writer
        process = context.Process(target=run_worker, args=arguments, daemon=True)
        process.start()
        writer.close()
        workers.append((process, reader))
    results = [
        HostResult[Value](uri, error="the worker process for this host died") for uri in uris
    ]
    for index, (process, reader) in enumerate(workers):
        with reader, suppress(EOFError, OSError):
            results[index::process_count] = reader.recv()
        process.join()
    return results
