"""A limit on concurrent polls, which compete with HTTP requests for the interpreter lock."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_CONCURRENT_POLLS = 8
# A poll that lasts longer no longer counts, so that a host that hangs does not block the others.
MAX_COUNTED_SECONDS = 0.25


def get_max_wait_seconds(host_count: int) -> float:
    """Return the longest time for which one of `host_count` pollers waits in `admit_poll`."""
    return (host_count - 1) // MAX_CONCURRENT_POLLS * MAX_COUNTED_SECONDS


class PollLimiter:
    def __init__(self) -> None:
        # Only its holder waits for `_poll_ended`, so the other waiting threads do not wake.
        self._queue_lock = threading.Lock()
        self._poll_ended = threading.Condition()
        # The time until which each poll counts, by thread. The first entry expires first.
        self._deadlines: dict[int, float] = {}

    @contextmanager
    def admit_poll(self) -> Iterator[None]:
        """Wait until fewer than MAX_CONCURRENT_POLLS count, and count this poll until it ends."""
        thread_id = threading.get_ident()
        with self._queue_lock, self._poll_ended:
            while len(self._deadlines) >= MAX_CONCURRENT_POLLS:
                oldest_id, deadline = next(iter(self._deadlines.items()))
                if not self._poll_ended.wait(max(deadline - time.monotonic(), 0)):
                    self._deadlines.pop(oldest_id, None)
            self._deadlines[thread_id] = time.monotonic() + MAX_COUNTED_SECONDS
        try:
            yield
        finally:
            with self._poll_ended:
                self._deadlines.pop(thread_id, None)
                self._poll_ended.notify()
