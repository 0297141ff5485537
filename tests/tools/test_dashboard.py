"""Test the dashboard's pages, with libvirt's test driver."""

import json
import math
import threading

import libvirt
import pytest
from dashboard_client import DashboardClient, get_vm_path
from eptilab.polling import wait_until
from fake_host import CPU_SYSFS
from fake_libvirt import STOCK_KVM_STATS, URI, build_kvm_stats, build_libvirt_error, set_policy
from lxml import html
from support.policy_xml import build_meltdown_xml
from web_helpers import build_vcpu_counters, open_unresponsive_host

from epti.bench import legend
from epti.bench.configs import CONFIGS
from epti.bench.costs import CALIBRATIONS
from epti.core.model import Reason
from epti.core.reasons import EXPLANATIONS
from epti.host import poller
from epti.virt import client
from epti.web.dashboard import charts, filters

pytestmark = pytest.mark.usefixtures("fake_libvirt")

BASE_RESULT = {"suite": "lmbench", "benchmark": "fork", "calibration": "paper", "unit": "us"}


@pytest.fixture
def dashboard(fake_libvirt):
    fake_libvirt.start_domain("a-protected")
    fake_libvirt.start_domain(
        "b-slow", kvm_stats=build_kvm_stats("protected-slow", "unfamiliar-kernel")
    )
    fake_libvirt.start_domain(
        "c-drifts", build_meltdown_xml("force"), kvm_stats=build_kvm_stats(managed=0)
    )
    fake_libvirt.start_domain("d-unknown", kvm_stats={})
    fake_libvirt.start_domain(
        "e-blocked",
        build_meltdown_xml("require"),
        kvm_stats=build_kvm_stats("blocked", "guest-32bit", "require"),
    )
    fake_libvirt.start_domain("f-exposed", kvm_stats=build_kvm_stats("exposed", "guest-la57"))
    fake_libvirt.start_domain("g-invalid", build_meltdown_xml("requrie"))
    fake_libvirt.define_domain("h-off")
    return DashboardClient().poll_hosts()


def test_overview_lists_alerts_by_severity(dashboard):
    assert dashboard.get_tile_counts() == [1, 1, 1, 2, 1, 1]
    listed_names = dashboard.get_texts("/", "//*[@id='attention']//p[@class='names']")
    assert listed_names == [
        "e-blocked",
        "f-exposed",
        "d-unknown",
        "g-invalid",
        "c-drifts",
        "b-slow",
    ]
    assert EXPLANATIONS[Reason.GUEST_LA57] in dashboard.get_text("/", "attention")


@pytest.mark.parametrize(
    ("query", "expected_initials"),
    [
        ("", "efdgcbah"),
        ("sort=name", "abcdefgh"),
        ("show=drift", "gc"),
        ("show=fine", "a"),
        ("show=off", "h"),
        ("q=LA57", "f"),
        ("q=slow+unfamiliar", "b"),
        ("q=slow&show=exposed", ""),
        ("cause=drift.meltdown.stock-qemu", "c"),
        ("page=99&show=slow", "b"),
    ],
)
def test_query_parameters_filter_and_sort_the_vm_table(dashboard, query, expected_initials):
    assert "".join(name[0] for name in dashboard.get_vm_names(query)) == expected_initials


def test_every_link_resolves_and_rejects_post(dashboard):
    visited_paths, pending_paths = set(), ["/"]
    while pending_paths:
        if (path := pending_paths.pop()) not in visited_paths:
            visited_paths.add(path)
            with dashboard.client.get(path) as response:
                assert response.status_code == 200, path
                assert "default-src 'none'" in response.headers["Content-Security-Policy"]
                if response.mimetype == "text/html":
                    links = [link for _, _, link, _ in html.fromstring(response.text).iterlinks()]
                    assert all(link[0] in "/#" and link[1:2] != "/" for link in links)
                    pending_paths += [link for link in links if link[0] == "/"]
    assert len(visited_paths) > 50
    assert {dashboard.client.post(path).status_code for path in visited_paths} == {405}


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [("/vms/none", 404), ("/hosts/none", 404), ("/benchmarks/..", 404), ("/vms?show=bad", 400)],
)
def test_invalid_request_returns_an_error_page(dashboard, path, expected_status):
    assert dashboard.client.get(path).status_code == expected_status
    assert dashboard.get_texts(path, "//div[@class='empty']/p")[0]


def test_250_guests_share_one_alert_and_are_paginated(fake_host, fake_libvirt):
    fake_host.write_file(f"{CPU_SYSFS}/smt/active", "1")
    for index in range(250):
        fake_libvirt.start_domain(f"guest-{index:03}")
    dashboard = DashboardClient().poll_hosts()
    assert dashboard.get_texts("/", "//a[@class='count']") == ["250 VMs"]
    listed_names = [name for page in range(1, 6) for name in dashboard.get_vm_names(f"page={page}")]
    assert listed_names == [f"guest-{index:03}" for index in range(250)]
    assert dashboard.get_vm_names("q=guest-249") == ["guest-249"]


def test_changes_are_listed_once_newest_first(fake_libvirt):
    web_domain = fake_libvirt.start_domain("web")
    dashboard = DashboardClient().poll_hosts().poll_hosts()
    assert "None since" in dashboard.get_text(get_vm_path(web_domain), "changes")
    fake_libvirt.stats["web"] = build_kvm_stats(sequence=3)
    dashboard.poll_hosts()
    set_policy(web_domain, "<meltdown mode='off'/>")
    fake_libvirt.stats["web"] = build_kvm_stats("exposed", "policy-off", "off", sequence=4)
    dashboard.poll_hosts().poll_hosts()
    web_domain.destroy()
    assert dashboard.poll_hosts().get_texts(
        get_vm_path(web_domain), "//*[@id='changes']//li/div"
    ) == [
        "Stopped",
        "Meltdown policy in effect: off, was auto",
        "Meltdown policy requested: off (metadata), was auto (kvm_intel.epti)",
        "Meltdown protected exposed policy-off",
        "KVM's state changed between two polls, and the verdicts are unchanged",
    ]


def test_remote_report_is_updated_when_state_or_xml_changes(fake_libvirt):
    fake_libvirt.simulate_remote_host()
    web_domain = fake_libvirt.start_domain("web")
    dashboard = DashboardClient().poll_hosts()
    fake_libvirt.stats["web"] = STOCK_KVM_STATS
    assert "no-modules" in dashboard.poll_hosts().get_text(get_vm_path(web_domain), "meltdown")
    set_policy(web_domain, "<meltdown mode='requrie'/>")
    assert "unknown value 'requrie'" in dashboard.poll_hosts().get_text(get_vm_path(web_domain))


def test_unresponsive_host_is_unknown_and_does_not_block_others(fake_libvirt, tmp_path):
    fake_libvirt.start_domain("web")
    with open_unresponsive_host(tmp_path) as unresponsive_uri:
        dashboard = DashboardClient([unresponsive_uri, URI], timeout_seconds=3600)
        with dashboard.fleet:
            wait_until(lambda: dashboard.get_vm_names() == ["web"], "the first guest")
            fake_libvirt.start_domain("db")
            wait_until(lambda: dashboard.get_vm_names() == ["db", "web"], "the second guest")
        assert (
            dashboard.get_texts("/hosts", "//td[@data-label='Readiness']")[0]
            == "unknown unreachable"
        )
        assert "1 host unreachable" in dashboard.get_text("/")


def test_guests_of_an_unreachable_host_have_unknown_verdicts(fake_libvirt, monkeypatch):
    web_domain = fake_libvirt.start_domain("web")
    dashboard = DashboardClient().poll_hosts()

    def raise_error(*_):
        raise build_libvirt_error("connection reset")

    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(client, "read_all_stats", raise_error)
        assert dashboard.poll_hosts().poll_hosts().get_tile_counts() == [0, 0, 1, 0, 0, 0]
        assert "Connection reset" in dashboard.get_text(get_vm_path(web_domain))
        saved_report = dashboard.client.get(f"{get_vm_path(web_domain)}/report.json").json["domain"]
        assert {saved_report[hazard]["state"] for hazard in ("meltdown", "mds", "dma")} == {
            "unknown"
        }
    assert dashboard.poll_hosts().get_tile_counts() == [0, 0, 0, 0, 0, 1]


def test_hung_host_has_one_pending_poll_and_recovers(fake_libvirt, monkeypatch):
    release_event, read_calls, read_all_stats = threading.Event(), [], client.read_all_stats

    def block_until_released(*arguments):
        read_calls.append(None)
        release_event.wait(600)
        return read_all_stats(*arguments)

    host_poller = poller.HostPoller(URI, 0.01)
    monkeypatch.setattr(client, "read_all_stats", block_until_released)
    try:
        (error,) = {host_poller.poll_host().error for _ in range(9)}
        assert error == "no response within 0.01 seconds"
        wait_until(lambda: read_calls, "the first poll")
        assert len(read_calls) == 1
        monkeypatch.setattr(client, "read_all_stats", read_all_stats)
        monkeypatch.setattr(poller, "ABANDON_SECONDS", 0)
        wait_until(lambda: host_poller.poll_host().error is None, "a successful poll")
    finally:
        release_event.set()


def test_migrations_page_shows_the_transferred_bytes(fake_libvirt, monkeypatch):
    fake_libvirt.start_domain("web")
    fake_libvirt.start_domain("saving")
    incoming_stats = {"state.state": 3, "state.reason": libvirt.VIR_DOMAIN_PAUSED_MIGRATION}
    fake_libvirt.start_domain("incoming", kvm_stats=incoming_stats)
    outgoing_operation = libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT
    jobs_by_name = {
        "web": {"operation": outgoing_operation, "data_total": 8 << 30, "data_remaining": 2 << 30},
        "saving": {"operation": libvirt.VIR_DOMAIN_JOB_OPERATION_SAVE},
    }
    monkeypatch.setattr(libvirt.virDomain, "jobStats", lambda domain: jobs_by_name[domain.name()])
    dashboard = DashboardClient().poll_hosts()
    # A busy QEMU monitor on the source returns no statistics.
    fake_libvirt.stats["web"] = {}
    first_row, second_row = dashboard.poll_hosts().get_texts("/migrations", "//tbody/tr")
    assert first_row.startswith("incoming not on a monitored host")
    assert "not on a monitored host 6.0 GiB of 8.0 GiB" in second_row


def test_counter_reset_leaves_a_gap_in_the_chart():
    series = charts.RateSeries()
    for time_seconds, exit_count in enumerate((0, 20, 60, 5, 11)):
        series.add_counters(2.0 * time_seconds, {"exits": exit_count})
    ((chart_line,),) = (chart.lines for chart in charts.build_charts(series))
    assert (chart_line.latest_rate, chart_line.peak_rate, chart_line.stroke.count("M")) == (
        3,
        20,
        2,
    )
    for time_seconds in range(10, 1000):
        series.add_counters(time_seconds, {})
    assert len(series.get_points("exits")) == charts.MAX_SAMPLES
    assert all(math.isnan(rate) for _, rate in series.get_points("exits"))


def test_stock_kvm_has_only_a_chart_of_exits(fake_libvirt):
    web_domain = fake_libvirt.start_domain(
        "web", kvm_stats=STOCK_KVM_STATS | build_vcpu_counters(exits=1)
    )
    assert DashboardClient().poll_hosts().poll_hosts().get_texts(
        get_vm_path(web_domain), "//figcaption//span[1]"
    ) == ["All exits"]


@pytest.mark.parametrize(
    ("rate", "expected_text"), [(2e-05, "0"), (0.5, "0.5"), (999.7, "1k"), (12345, "12.3k")]
)
def test_format_rate_uses_three_significant_digits(rate, expected_text):
    assert filters.format_rate(rate) == expected_text


@pytest.mark.parametrize("file_format", ["html", "json"])
def test_saved_report_contains_only_its_guest(dashboard, fake_libvirt, file_format):
    response = dashboard.client.get(
        f"{get_vm_path(fake_libvirt.connection.lookupByName('f-exposed'))}/report.{file_format}"
    )
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert "guest-la57" in response.text
    assert "Spectre" in response.text
    assert not any(excluded_text in response.text for excluded_text in ("a-protected", URI))


def test_control_character_in_a_name_is_escaped(fake_libvirt):
    fake_libvirt.start_domain("web\u202egnp")
    assert DashboardClient().poll_hosts().get_vm_names() == [r"web\u202egnp"]


def test_benchmarks_are_listed_and_labelled_modelled(tmp_path):
    results = [
        BASE_RESULT | {"config": "none", "value": 80, "ci95": 1.5},
        BASE_RESULT | {"config": "epti", "value": 84.0, "ci95": None},
        BASE_RESULT | {"config": "none@haswell", "value": 100},
        BASE_RESULT | {"config": "epti@haswell", "value": 110},
    ]
    (tmp_path / "run-1").mkdir()
    results_json = json.dumps(results, indent=1)
    (tmp_path / "run-1/results.json").write_text(results_json, encoding="utf-8-sig", newline="\r\n")
    dashboard = DashboardClient(report_directories=[tmp_path, tmp_path / "absent"])
    assert dashboard.get_texts("/benchmarks", "//h2") == ["Legend", "lmbench modelled: paper"]
    assert dashboard.get_texts("/benchmarks", "//td") == [
        "80.00 ±1.50",
        "84.00 +5.0%",
        "100.0",
        "110.0 +10.0%",
    ]
    assert dashboard.get_texts("/benchmarks", "//*[@id='legend']//dt") == ["none", "epti"]
    legend_text = dashboard.get_text("/benchmarks", "legend")
    assert all(text in legend_text for text in ("overhead", "95%", "@haswell", "modelled"))


def test_legend_explains_every_configuration_and_calibration():
    assert list(legend.CONFIG_NOTES) == list(CONFIGS)
    assert tuple(legend.CALIBRATION_NOTES) == CALIBRATIONS


@pytest.mark.parametrize(
    ("value", "ci95", "expected_text"),
    [
        (0.04267, 1.7e-05, "0.04267 ±0.00002"),
        (2e-06, 1e-06, "0.000002000 ±0.000001000"),
        (1234567.0, 0.1, "1234567 ±1"),
        (1e-300, 1e20, f"0.{'0' * 299}1000 ±1{'0' * 20}.{'0' * 303}"),
    ],
    ids=range(4),
)
def test_benchmark_value_has_no_exponent(tmp_path, value, ci95, expected_text):
    result = BASE_RESULT | {"config": "none", "value": value, "ci95": ci95}
    (tmp_path / "results.json").write_text(json.dumps([result]))
    dashboard = DashboardClient(report_directories=[tmp_path])
    assert dashboard.get_texts("/benchmarks", "//td") == [expected_text]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("{}", "top-level value is not a list"),
        ("[", "Expecting value"),
        ("[" * 1_000_000, "nested too deeply"),
        (json.dumps([BASE_RESULT]), "missing key 'config'"),
        (
            json.dumps([BASE_RESULT | {"config": "none", "value": math.nan}]),
            "finite number, got nan",
        ),
    ],
    ids=range(5),
)
def test_invalid_results_file_shows_the_error(tmp_path, content, expected_message):
    (tmp_path / "results.json").write_text(content)
    assert expected_message in DashboardClient(report_directories=[tmp_path]).get_text(
        "/benchmarks"
    )
