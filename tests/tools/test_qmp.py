"""Test the QMP client on a transport that replays QEMU's messages."""

import json
import subprocess
import sys

import pytest
from eptilab.paths import LAB_DIR

from epti.core.errors import EptiError
from epti.core.qmp import QmpClient


class ReplayTransport:
    def __init__(self, *messages):
        self.messages = iter(messages)
        self.requests = []

    def write_line(self, text):
        self.requests.append(json.loads(text))

    def read_line(self):
        return json.dumps(next(self.messages))


def build_migration_event(status):
    return {"event": "MIGRATION", "data": {"status": status}}


def test_execute_returns_the_result_and_stores_preceding_events():
    transport = ReplayTransport({"QMP": {}}, {"return": {}}, {"event": "STOP"}, {"return": 7})
    client = QmpClient(transport)
    client.negotiate_capabilities()
    assert client.execute("command", {"key": 1}) == 7
    assert client.events == [{"event": "STOP"}]
    assert transport.requests == [
        {"execute": "qmp_capabilities", "arguments": {}},
        {"execute": "command", "arguments": {"key": 1}},
    ]


def test_error_reply_raises_an_error_with_the_command_and_the_cause():
    client = QmpClient(ReplayTransport({"error": {"desc": "no such device"}}))
    with pytest.raises(EptiError, match="QMP command device_del failed: no such device"):
        client.execute("device_del")


def test_wait_for_event_searches_stored_events_before_reading_the_transport():
    active_event, completed_event = map(build_migration_event, ("active", "completed"))
    client = QmpClient(
        ReplayTransport(active_event, {"return": {}}, {"event": "STOP"}, completed_event)
    )
    client.execute("migrate")
    assert client.wait_for_event("MIGRATION") == active_event
    assert (
        client.wait_for_event("MIGRATION", lambda event: event != active_event) == completed_event
    )


def test_query_stats_omits_histograms():
    stats = [{"name": "exits", "value": 3}, {"name": "histogram", "value": [1, 2]}]
    client = QmpClient(ReplayTransport({"return": [{"stats": stats}]}))
    assert client.query_stats("vcpu") == [{"exits": 3}]


def test_the_lab_imports_the_client_without_site_packages():
    command = [sys.executable, "-E", "-S", LAB_DIR / "run", "--help"]
    subprocess.run(command, stdout=subprocess.DEVNULL, timeout=60, check=True)
