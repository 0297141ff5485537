"""Wait for a condition by polling it."""

import time
from collections.abc import Callable

from .agent import DEFAULT_TIMEOUT_SECONDS, Agent
from .errors import LabTimeoutError

HOST_POLL_INTERVAL_SECONDS = 0.2


def wait_until[T](
    condition: Callable[[], T | None],
    description: str,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    interval: float = 0.05,
) -> T:
    """Call `condition` every `interval` seconds, and return its first truthy result.

    Raise LabTimeoutError, with `description`, after `timeout` seconds of wall-clock time.
    """
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() >= deadline:
            raise LabTimeoutError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(interval)
    return result


def wait_until_on_host_clock(
    host: Agent, condition: Callable[[], object], description: str, timeout: int = 60
) -> None:
    """Poll `condition` until it is true, for up to `timeout` seconds of `host`'s clock.

    The emulated clock is independent of this machine's load. On timeout, raise LabTimeoutError with
    `description`.
    """
    for _ in range(round(timeout / HOST_POLL_INTERVAL_SECONDS)):
        if condition():
            return
        host.run(f"sleep {HOST_POLL_INTERVAL_SECONDS}")
    raise LabTimeoutError(f"timed out after {timeout} s of host time waiting for {description}")
