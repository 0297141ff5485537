"""A client for the QEMU Machine Protocol (QMP), independent of the transport.

The lab imports this module without a virtual environment, so it uses only the standard library.
"""

import json
from collections.abc import Callable
from typing import Any, Protocol

from .errors import EptiError

type Event = dict[str, Any]


class LineTransport(Protocol):
    """A connection that carries lines of text."""

    def write_line(self, text: str) -> None:
        """Send `text` and a newline."""

    def read_line(self) -> str:
        """Return the next line. Raise an exception on a timeout or at the end of the stream."""


class QmpClient:
    """One QMP session. `events` holds the events received so far, oldest first."""

    def __init__(self, transport: LineTransport, error_type: type[Exception] = EptiError) -> None:
        """Create a client on `transport` that raises `error_type` if QEMU rejects a command."""
        self.events: list[Event] = []
        self._transport = transport
        self._error_type = error_type

    def negotiate_capabilities(self) -> None:
        """Read QEMU's greeting and enter command mode. Call this before any other method."""
        self._transport.read_line()
        self.execute("qmp_capabilities")

    def execute(self, command: str, arguments: object = None) -> Any:
        """Execute a QMP command and return its result."""
        self._transport.write_line(json.dumps({"execute": command, "arguments": arguments or {}}))
        while "event" in (reply := self._read_message()):
            self.events.append(reply)
        if "error" in reply:
            raise self._error_type(f"QMP command {command} failed: {reply['error']['desc']}")
        return reply["return"]

    def execute_hmp(self, command: str) -> str:
        """Execute a command of the human monitor and return its output."""
        return str(self.execute("human-monitor-command", {"command-line": command}))

    def wait_for_event(
        self, name: str, predicate: Callable[[Event], bool] = lambda _event: True
    ) -> Event:
        """Return the first event that matches `name` and `predicate`.

        Search `events` first, and then wait for new events.
        """
        event_index = 0
        while True:
            if event_index == len(self.events):
                self.events.append(self._read_message())
            event = self.events[event_index]
            if event["event"] == name and predicate(event):
                return event
            event_index += 1

    def query_stats(self, target: str) -> list[dict[str, int]]:
        """Return KVM's statistics, without histograms, for `target` ("vm" or "vcpu").

        The list has one element for the VM, or one element for each vCPU.
        """
        replies = self.execute(
            "query-stats", {"target": target, "providers": [{"provider": "kvm"}]}
        )
        return [
            {
                stat["name"]: int(stat["value"])
                for stat in reply["stats"]
                if not isinstance(stat["value"], list)
            }
            for reply in replies
        ]

    def _read_message(self) -> Any:
        return json.loads(self._transport.read_line())
