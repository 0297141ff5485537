"""Test the measurement of a migration's downtime."""

from types import SimpleNamespace

import libvirt
import pytest

from epti.migration import downtime
from epti.migration.downtime import DowntimeMeter, select_downtime


@pytest.mark.parametrize(
    ("job_stats", "event_interval_ms", "postcopy", "expected_downtime_ms"),
    [
        pytest.param(
            {"downtime": 900, "downtime_net": 40}, 905, False, 900, id="synchronised clocks"
        ),
        pytest.param({"downtime": 900, "downtime_net": 40}, None, False, 900, id="no events"),
        pytest.param({"downtime": 7900, "downtime_net": 40}, 905, False, 905, id="clock ahead"),
        pytest.param({"downtime": 30}, 905, False, 905, id="clock behind"),
        pytest.param({"downtime": 900, "downtime_net": 400}, 1, False, 400, id="late pause event"),
        pytest.param({"downtime": 5}, 45, True, 45, id="postcopy"),
        pytest.param({}, 905, False, 905, id="no statistics"),
        pytest.param({}, None, False, None, id="no measurement"),
    ],
)
def test_select_downtime_chooses_the_valid_measurement(
    job_stats, event_interval_ms, postcopy, expected_downtime_ms
):
    assert select_downtime(job_stats, event_interval_ms, postcopy) == expected_downtime_ms


class EventSource:
    """A fake connection that stores event callbacks."""

    def __init__(self):
        self.callbacks = {}
        self.domainEventDeregisterAny = self.callbacks.pop
        self.domainEventRegisterAny = self.register_callback

    def register_callback(self, _domain, event_id, callback, _opaque):
        self.callbacks[event_id] = callback
        return event_id


def test_event_interval_spans_first_pause_to_first_resume(monkeypatch):
    source, destination = EventSource(), EventSource()
    web_domain = SimpleNamespace(UUIDString=lambda: "web", connect=lambda: source)
    other_domain = SimpleNamespace(UUIDString=lambda: "other")
    suspended_event, resumed_event = (
        libvirt.VIR_DOMAIN_EVENT_SUSPENDED,
        libvirt.VIR_DOMAIN_EVENT_RESUMED,
    )
    events = [
        (1.0, source, web_domain, suspended_event, libvirt.VIR_DOMAIN_EVENT_SUSPENDED_PAUSED),
        (2.0, source, web_domain, suspended_event, libvirt.VIR_DOMAIN_EVENT_SUSPENDED_MIGRATED),
        (2.1, source, web_domain, suspended_event, libvirt.VIR_DOMAIN_EVENT_SUSPENDED_POSTCOPY),
        (2.2, destination, other_domain, resumed_event, libvirt.VIR_DOMAIN_EVENT_RESUMED_MIGRATED),
        (2.5, destination, web_domain, resumed_event, libvirt.VIR_DOMAIN_EVENT_RESUMED_POSTCOPY),
        (9.0, destination, web_domain, resumed_event, libvirt.VIR_DOMAIN_EVENT_RESUMED_MIGRATED),
    ]
    meter = DowntimeMeter(web_domain, destination)
    with meter.subscribe_to_events():
        for time_seconds, connection, *event_arguments in events:
            monkeypatch.setattr(downtime, "time", SimpleNamespace(monotonic=time_seconds.__float__))
            connection.callbacks[libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE](
                connection, *event_arguments, None
            )
        source.callbacks[libvirt.VIR_DOMAIN_EVENT_ID_JOB_COMPLETED](source, web_domain, {}, None)
        assert meter.wait_for_downtime(postcopy=True) == 500
    assert source.callbacks == destination.callbacks == {}
