"""Read a hosts file, and visit many hosts in parallel with a timeout for each."""

import gc
import re
import resource
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

import libvirt

from ..core.errors import EptiError

MAX_HOSTS_FILE_BYTES = 1 << 20
# The maximum number of concurrent visits. A visit that has timed out does not count.
MAX_PARALLEL_HOSTS = 512

COMMENT_PATTERN = re.compile(r"(^|\s)#.*")
# A URI, or the name of an alias in libvirt.conf.
URI_PATTERN = re.compile(r"[A-Za-z][\w+]*:/\S*|[\w-]+", re.ASCII)


def read_hosts_file(path: Path) -> list[str]:
    """Return the URIs in `path`, which has one on each line. `#` starts a comment."""
    with path.open("rb") as file:
        content = file.read(MAX_HOSTS_FILE_BYTES + 1)
    if len(content) > MAX_HOSTS_FILE_BYTES:
        raise EptiError(f"{path}: the hosts file is larger than {MAX_HOSTS_FILE_BYTES >> 20} MiB")
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise EptiError(f"{path}: the hosts file is not UTF-8: {error}") from error
    uris = []
    for line_number, line in enumerate(lines, 1):
        if not (uri := COMMENT_PATTERN.sub("", line).strip()):
            continue
        if not (URI_PATTERN.fullmatch(uri) and uri.isprintable()):
            raise EptiError(
                f"{path}:{line_number}: expected one libvirt URI, such as"
                f" qemu+ssh://HOST/system, but got {uri!r:.80}"
            )
        uris.append(uri)
    if not uris:
        raise EptiError(f"{path}: the hosts file has no URI")
    return uris


@dataclass(frozen=True)
class HostResult[Value]:
    """The result of one visit. `value` is None if `error` is set."""

    uri: str
    value: Value | None = None
    # The error message, if the visit failed or timed out.
    error: str | None = None


def reduce_garbage_collection() -> None:
    """Collect less often. Each full collection visits every object of every host's domains."""
    gc.set_threshold(100_000)


def raise_file_limit() -> None:
    """Raise the soft limit on open files. The usual 1024 suffices for only 200 SSH connections."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def visit_hosts[Value](
    visit_host: Callable[[str], Value],
    uris: Sequence[str],
    timeout_seconds: float,
    max_parallel_hosts: int | None = None,
) -> list[HostResult[Value]]:
    """Call `visit_host(uri)` for `uris` in parallel, and return the results in the same order.

    An EptiError, a libvirtError, or a call that exceeds `timeout_seconds` sets the `error` of that
    host only. Any other exception is raised. A libvirt call cannot be cancelled, so the thread of a
    call that timed out is abandoned.
    """
    raise_file_limit()
    outcomes: SimpleQueue[tuple[int, HostResult[Value] | Exception]] = SimpleQueue()
    results = [
        HostResult[Value](uri, error=f"no response within {timeout_seconds:g} seconds")
        for uri in uris
    ]
    # The deadline of each visit in progress, by index. The first entry expires first.
    deadlines: dict[int, float] = {}

    def run_visit(index: int) -> None:
        try:
            outcomes.put((index, HostResult(uris[index], visit_host(uris[index]))))
        except (EptiError, libvirt.libvirtError) as error:
            outcomes.put((index, HostResult(uris[index], error=str(error))))
        except Exception as error:
            outcomes.put((index, error))

    def wait_for_outcome() -> None:
        oldest_index, deadline = next(iter(deadlines.items()))
        try:
            index, outcome = outcomes.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            del deadlines[oldest_index]
            return
        if isinstance(outcome, Exception):
            raise outcome
        if deadlines.pop(index, None) is not None:
            results[index] = outcome

    for index in range(len(uris)):
        while len(deadlines) >= (max_parallel_hosts or MAX_PARALLEL_HOSTS):
            wait_for_outcome()
        deadlines[index] = time.monotonic() + timeout_seconds
        threading.Thread(target=run_visit, args=(index,), daemon=True).start()
    while deadlines:
        wait_for_outcome()
    return results
