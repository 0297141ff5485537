"""Test `epti metrics` with libvirt's test driver, scraped directly and by a real Prometheus."""

import json
import re
import subprocess

import pytest
from eptilab.prometheus import MONITORING_DIR, run_prometheus, wrap_program
from fake_libvirt import STOCK_KVM_STATS, URI, build_caveat_stats, build_kvm_stats
from prometheus_client.parser import text_string_to_metric_families
from support.policy_xml import build_meltdown_xml
from version_files import install_modules, write_qemu_files
from web_helpers import (
    NAME_WITH_HTML,
    build_nova_metadata,
    build_vcpu_counters,
    open_unresponsive_host,
    serve_application,
)
from werkzeug.exceptions import NotFound
from werkzeug.test import Client

from epti.host import next_boot
from epti.host.poller import HostPoller
from epti.web import metrics

pytestmark = pytest.mark.usefixtures("fake_libvirt")


def get_metrics_text(uri=URI, timeout_seconds=60):
    return Client(metrics.create_application(HostPoller(uri, timeout_seconds))).get("/metrics").text


def scrape_metrics(*arguments):
    families = text_string_to_metric_families(get_metrics_text(*arguments))
    samples = [sample for family in families for sample in family.samples]

    def get_values(metric_name, /, **labels):
        return [
            sample.value
            for sample in samples
            if sample.name == metric_name and labels.items() <= sample.labels.items()
        ]

    return get_values


@pytest.fixture
def exposed_domain(fake_host, fake_libvirt, monkeypatch):
    """Return a running domain, and set up the host so that every metric has a sample."""
    install_modules(fake_host, "0.2.0")
    write_qemu_files(fake_host, NAME_WITH_HTML)
    next_boot_check = next_boot.NextBootCheck("6.12", None, False, [next_boot.NOT_ACTIVATED])
    monkeypatch.setattr(next_boot, "check_next_boot", lambda _: next_boot_check)
    vcpu_counters = build_vcpu_counters(
        2, **dict.fromkeys(metrics.COUNTERS.keys() - {"epti_sequence"}, 21)
    )
    kvm_stats = (
        build_kvm_stats("exposed", "call-gates", managed=0)
        | build_caveat_stats(exemptions="in-use")
        | vcpu_counters
        | {"vm.epti_repairs.sum": 0}
    )
    return fake_libvirt.start_domain(
        NAME_WITH_HTML,
        build_meltdown_xml("require") + build_nova_metadata("a\\b\nc"),
        kvm_stats=kvm_stats,
    )


def test_domain_metrics_are_keyed_by_uuid(fake_libvirt, exposed_domain):
    fake_libvirt.define_domain("off")
    uuid, get_values = exposed_domain.UUIDString(), scrape_metrics()
    assert get_values("epti_up") == get_values("epti_domains") == [1]
    assert get_values("epti_domain_info", uuid=uuid, name=NAME_WITH_HTML, project="a\\b\nc") == [1]
    assert get_values("epti_domain_state", uuid=uuid, hazard="meltdown", state="exposed") == [1]
    assert sorted(get_values("epti_domain_state", hazard="meltdown")) == [0] * 6 + [1]
    assert get_values("epti_domain_reason", hazard="meltdown", reason="call-gates") == [1]
    assert get_values(
        "epti_domain_policy", asked="require", source="metadata", in_effect="auto"
    ) == [1]
    assert get_values("epti_domain_drift", setting="meltdown", cause="stock-qemu") == [1]
    assert get_values("epti_domain_slow_entries_total", uuid=uuid) == [42]
    assert get_values("epti_host_next_boot", state="unsafe") == [1]


@pytest.mark.parametrize("host_kind", ["local", "remote", "invalid-config"])
def test_stock_host_reports_a_required_guest_as_unprotected(fake_host, fake_libvirt, host_kind):
    fake_host.use_stock_modules()
    if host_kind == "remote":
        fake_libvirt.simulate_remote_host()
    if host_kind == "invalid-config":
        fake_host.write_config("[")
    required_domain = fake_libvirt.start_domain(
        "web",
        build_meltdown_xml("require"),
        kvm_stats=STOCK_KVM_STATS | build_vcpu_counters(exits=7),
    )
    fake_libvirt.start_domain("other", kvm_stats=STOCK_KVM_STATS)
    uuid, get_values = required_domain.UUIDString(), scrape_metrics()
    assert get_values("epti_domain_required", uuid=uuid) == [1]
    assert sorted(get_values("epti_domain_required")) == [0, 1]
    assert get_values("epti_domain_reason", uuid=uuid, hazard="meltdown", reason="no-modules") == [
        1
    ]
    assert get_values("epti_domain_vm_exits_total") == [7]
    assert get_values("epti_domain_handled_exits_total") == []


def test_inaccessible_policy_is_unknown_and_not_invalid(fake_libvirt):
    fake_libvirt.start_domain("web")
    assert scrape_metrics()("epti_domain_policy_unknown") == [0]
    fake_libvirt.simulate_remote_host()
    get_values = scrape_metrics()
    assert get_values("epti_domain_policy_unknown") == [1]
    assert get_values("epti_domain_policy_invalid") == [0]


def test_unresponsive_libvirt_produces_no_state_samples(fake_libvirt, tmp_path):
    fake_libvirt.start_domain("web")
    with open_unresponsive_host(tmp_path) as uri:
        get_values = scrape_metrics(uri, 0.1)
    assert (get_values("epti_up"), get_values("epti_domain_state")) == ([0], [])


@pytest.mark.usefixtures("exposed_domain")
def test_metrics_pass_promtool_and_are_documented():
    text = get_metrics_text()
    subprocess.run(wrap_program("promtool", "check", "metrics"), input=text.encode(), check=True)
    metric_names = set(re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))
    documentation = (MONITORING_DIR.parent / "docs/metrics.md").read_text()
    assert metric_names == set(re.findall(r"^\| `(epti_\w+)`", documentation, re.MULTILINE))
    for monitoring_file in MONITORING_DIR.iterdir():
        assert set(re.findall(r"\bepti_\w+", monitoring_file.read_text())) <= metric_names


def get_panel_queries(instance=".*"):
    variables = {"$instance": instance, "$hazard": ".*", "$__rate_interval": "5m"}
    return {
        panel["title"]: re.sub(
            r"\$\w+", lambda variable_match: variables[variable_match[0]], target["expr"]
        )
        for panel in json.loads((MONITORING_DIR / "grafana.json").read_text())["panels"]
        for target in panel["targets"]
    }


def test_prometheus_raises_the_alert_and_evaluates_every_panel(fake_libvirt, exposed_domain):
    fake_libvirt.start_domain("typo", build_meltdown_xml("requrie"))
    with (
        serve_application(metrics.create_application(HostPoller(URI, 60))) as server,
        serve_application(NotFound()) as failing_server,
        run_prometheus(
            *(f"127.0.0.1:{http_server.port}" for http_server in (server, failing_server)),
            interval_seconds=2,
        ) as prometheus,
    ):
        (alert,) = prometheus.wait_for('ALERTS{alertname="EptiRequiredButUnprotected"}')
        assert (alert["uuid"], alert["name"]) == (exposed_domain.UUIDString(), NAME_WITH_HTML)
        prometheus.wait_for("up == 0")
        rows_by_panel = {
            title: prometheus.wait_for(query) for title, query in get_panel_queries().items()
        }
        failing_host_rows = {
            title: prometheus.query(query)
            for title, query in get_panel_queries(f".*:{failing_server.port}").items()
        }
    tile_titles = ("Exposed", "Blocked", "Policy drift", "Unreachable hosts")
    assert [rows_by_panel[title][0]["value"] for title in tile_titles] == [1, 0, 2, 1]
    assert rows_by_panel["Guests that need attention"][0]["reason"] == "call-gates"
    assert rows_by_panel["Offload and exemptions"][0]["state"] == "in-use"
    assert {(row["name"], row["cause"]) for row in rows_by_panel["Policy drift by guest"]} == {
        (NAME_WITH_HTML, "stock-qemu"),
        (NAME_WITH_HTML, "host-wide-only"),
        ("typo", "invalid-policy"),
    }
    # An unreachable host is listed, and the guest panels return no rows instead of a count of 0.
    assert [title for title, rows in failing_host_rows.items() if rows] == [
        "Unreachable hosts",
        "Host issues",
    ]
    assert failing_host_rows["Host issues"][0]["code"] == "unreachable"
