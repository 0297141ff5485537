"""Test the dashboard with several hosts: migrations, duplicate UUIDs, aliases and outages."""

import time
from itertools import combinations
from uuid import uuid4

import pytest
from dashboard_client import DashboardClient
from fake_cluster import EXPOSED_STATS, OUTGOING_JOB_STATS, Cluster, generate_migration_steps
from fake_host import CPU_SYSFS, UUID
from fake_libvirt import build_kvm_stats, build_libvirt_error
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client

from epti.host.poller import HostPoller
from epti.virt import client
from epti.web import metrics
from epti.web.dashboard import aliases, timeline, tracker
from epti.web.dashboard.hosts import Host

# The counts in the overview's tiles, with a single guest.
ONE_EXPOSED_COUNTS, ONE_UNKNOWN_COUNTS, ONE_WITHOUT_ALERTS_COUNTS = (
    [0, 1, 0, 0, 0, 0],
    [0, 0, 1, 0, 0, 0],
    [0, 0, 0, 0, 0, 1],
)
OUTAGE_MESSAGE = "The host became unreachable. All verdicts"
ABORTED_MESSAGE = "The migration was aborted or failed, and the guest stays on this host"


def get_host_key(host_name):
    return Host.from_uri(f"fake://{host_name}").key


def get_vm_path_on_host(host_name, suffix=""):
    return f"/vms/{UUID}{suffix}?on={get_host_key(host_name)}"


class ClusterDashboardClient(DashboardClient):
    def __init__(self, *host_names, timeout_seconds=60):
        super().__init__(
            [f"fake://{host_name}" for host_name in host_names], timeout_seconds=timeout_seconds
        )

    def poll_selected_hosts(self, *host_names):
        for host_name in host_names:
            self.fleet.refresh_host(get_host_key(host_name))
        return self

    def get_report(self, host_name):
        return self.client.get(get_vm_path_on_host(host_name, "/report.json")).json

    def get_history(self, host_name):
        """Return the host and text of each change other than a verdict change, oldest first."""
        changes = reversed(self.get_report(host_name)["changes"])
        return [
            (change["host"], change["text"])
            for change in changes
            if change["text"] not in timeline.HAZARDS.values()
        ]

    def get_migration_row(self):
        (row,) = self.get_texts("/migrations", "//tbody/tr")
        return row


@pytest.fixture
def cluster(fake_host, monkeypatch, tmp_path):
    client.run_event_loop()
    cluster = Cluster(monkeypatch, tmp_path)
    cluster.a, cluster.b, cluster.c = map(cluster.add_host, "abc")
    cluster.a.start_domain()
    return cluster


@pytest.fixture
def dashboard(cluster):
    return ClusterDashboardClient("a", "b", "c").poll_hosts()


def advance_to_stage(migration_steps, stage):
    """Consume the generator `migration_steps` up to and including `stage`."""
    assert stage in migration_steps


def migrate_and_poll(dashboard, source, destination, **options):
    for _ in generate_migration_steps(source, destination, **options):
        dashboard.poll_hosts()


@pytest.mark.parametrize("poll_order", ["ab", "ba"])
@pytest.mark.parametrize("postcopy", [False, True])
def test_a_migrating_guest_is_counted_once_at_every_stage(cluster, dashboard, poll_order, postcopy):
    expected_counts_by_stage = {
        "postcopy": ONE_UNKNOWN_COUNTS,
        "finished": ONE_EXPOSED_COUNTS,
        "confirmed": ONE_EXPOSED_COUNTS,
    }
    for stage in generate_migration_steps(cluster.a, cluster.b, postcopy=postcopy):
        for host_name in poll_order:
            assert dashboard.poll_selected_hosts(host_name).get_vm_names() == ["web"], stage
        assert dashboard.get_tile_counts() == expected_counts_by_stage.get(
            stage, ONE_WITHOUT_ALERTS_COUNTS
        ), stage
        running_counts = dashboard.get_texts("/hosts", "//td[@data-label='Running']")
        assert sorted(running_counts) == ["0", "0", "1"], stage
    assert dashboard.get_texts("/migrations", "//tbody/tr") == []


@pytest.mark.parametrize("undefine", [False, True])
@pytest.mark.parametrize(
    "poll_points",
    [
        *combinations(
            [
                (stage, host_name)
                for stage in ("setup", "precopy", "postcopy", "finished")
                for host_name in "ab"
            ],
            2,
        )
    ],
    ids=lambda poll_points: "-".join(map(":".join, poll_points)),
)
def test_polls_at_different_stages_show_one_guest(cluster, dashboard, poll_points, undefine):
    cluster.a.record = build_kvm_stats(sequence=2)
    dashboard.poll_hosts()
    for stage in generate_migration_steps(cluster.a, cluster.b, postcopy=True, undefine=undefine):
        for host_name in "ab":
            if (stage, host_name) in poll_points:
                assert len(dashboard.poll_selected_hosts(host_name).fleet.get_vms()) == 1
    for host_name in "ba":
        (vm,) = dashboard.poll_selected_hosts(host_name).fleet.get_vms()
        assert (vm.host_name, vm.report.meltdown.state) == ("b", "exposed")
    history = dashboard.get_history("b")
    assert history[0][1].startswith("KVM's state changed")
    assert ("a", ABORTED_MESSAGE) not in history


@pytest.mark.parametrize("undefine", [False, True])
@pytest.mark.parametrize("domain_name", ["web", "renamed"])
@pytest.mark.parametrize("is_observed", [False, True])
def test_page_and_report_show_the_destination_after_a_migration(
    cluster, dashboard, undefine, domain_name, is_observed
):
    for _ in generate_migration_steps(cluster.a, cluster.b, domain_name, undefine=undefine):
        if is_observed:
            dashboard.poll_hosts()
    assert dashboard.poll_hosts().get_vm_names() == [domain_name]
    saved_report = dashboard.get_report("a")
    assert (saved_report["host"], saved_report["domain"]["meltdown"]["state"]) == ("b", "exposed")
    for path in (get_vm_path_on_host("a"), get_vm_path_on_host("a", "/report.html")):
        assert dashboard.get_texts(path, "//h1") == [domain_name]
        assert dashboard.get_texts(path, "//*[@id='meltdown']/h2") == ["Meltdown exposed"]
    expected_source_message = (
        "Stopped, or migrated to another host" if undefine else "Outgoing migration completed"
    )
    assert {("b", "Incoming migration completed"), ("a", expected_source_message)} <= set(
        dashboard.get_history("a")
    )


def test_stale_source_definition_resolves_to_the_running_guest(cluster):
    list(generate_migration_steps(cluster.a, cluster.b))
    # A restart of libvirtd resets the shut-off reason.
    cluster.a.set_state("SHUTOFF", "UNKNOWN")
    dashboard = ClusterDashboardClient("a", "b").poll_hosts()
    assert dashboard.get_vm_names() == ["web"]
    assert dashboard.get_report("a")["host"] == "b"
    assert "On b. Also defined on a." in dashboard.get_text(get_vm_path_on_host("a"))


def test_migration_to_an_unmonitored_host_has_the_migrated_away_label(cluster):
    dashboard = ClusterDashboardClient("a").poll_hosts()
    migrate_and_poll(dashboard, cluster.a, cluster.b)
    for path in (get_vm_path_on_host("a"), get_vm_path_on_host("a", "/report.html")):
        assert dashboard.get_texts(path, "//h1") == ["web migrated away"]
        assert "It may be exposed" in dashboard.get_text(path, "meltdown")
    assert dashboard.get_report("a")["migration"] == "migrated-away"


def test_round_trip_migration_has_one_history(cluster, dashboard):
    migrate_and_poll(dashboard, cluster.a, cluster.b)
    migrate_and_poll(dashboard, cluster.b, cluster.a)
    assert dashboard.get_vm_names() == ["web"]
    assert dashboard.get_history("b") == [
        (host_name, text)
        for source, destination in ("ab", "ba")
        for host_name, text in (
            (source, "Outgoing migration"),
            (destination, "Incoming migration"),
            (destination, "Incoming migration completed"),
            (source, "Outgoing migration completed"),
        )
    ]


def test_paused_guest_that_migrates_between_two_polls_is_counted_once(cluster, dashboard):
    list(generate_migration_steps(cluster.a, cluster.b))
    cluster.b.set_state("PAUSED", "USER", EXPOSED_STATS)
    assert dashboard.poll_selected_hosts("b").get_tile_counts() == ONE_EXPOSED_COUNTS


def test_a_guest_restored_as_paused_is_not_migrating(cluster):
    cluster.a.set_state("PAUSED", "MIGRATION", EXPOSED_STATS)
    dashboard = ClusterDashboardClient("a").poll_hosts()
    assert dashboard.get_tile_counts() == ONE_EXPOSED_COUNTS
    # A busy QEMU monitor returns no statistics.
    cluster.a.set_state("PAUSED", "MIGRATION")
    assert dashboard.poll_hosts().get_texts("/migrations", "//tbody/tr") == []


def test_aborted_migration_is_logged_as_aborted(cluster, dashboard):
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b), "precopy")
    dashboard.poll_hosts()
    cluster.a.job = {}
    cluster.b.stop_domain("FAILED", undefine=True)
    assert dashboard.poll_hosts().get_tile_counts() == ONE_WITHOUT_ALERTS_COUNTS
    assert dashboard.get_history("a")[2:] == [
        ("a", ABORTED_MESSAGE),
        ("b", "The incoming migration ended, and the guest does not run on this host"),
    ]
    assert "Stopped" not in dashboard.get_text("/")


def test_an_abort_ends_the_migration_of_a_guest_without_statistics(cluster, dashboard):
    cluster.a.set_state("PAUSED", "MIGRATION")
    assert ("a", "Outgoing migration") in dashboard.poll_hosts().get_history("a")
    cluster.a.set_state("RUNNING", "MIGRATION_CANCELED")
    assert ("a", ABORTED_MESSAGE) in dashboard.poll_hosts().get_history("a")


def test_unreadable_job_is_not_logged_as_aborted(cluster, dashboard):
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b), "precopy")
    dashboard.poll_hosts()
    cluster.a.job = build_libvirt_error("cannot acquire state change lock")
    assert ("a", ABORTED_MESSAGE) not in dashboard.poll_hosts().get_history("a")
    assert "6.0 GiB of 8.0 GiB" in dashboard.get_migration_row()


@pytest.mark.parametrize("host_names", ["ab", "a", "b"])
def test_failed_postcopy_has_an_alert_until_it_resumes(cluster, host_names):
    dashboard = ClusterDashboardClient(*host_names).poll_hosts()
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b, postcopy=True), "postcopy")
    assert dashboard.poll_hosts().get_tile_counts() == ONE_UNKNOWN_COUNTS
    assert "failed" not in dashboard.get_text("/")
    cluster.a.set_state("PAUSED", "POSTCOPY_FAILED", build_kvm_stats(), OUTGOING_JOB_STATS)
    cluster.b.set_state("RUNNING", "POSTCOPY_FAILED")
    assert dashboard.poll_hosts().get_tile_counts() == ONE_UNKNOWN_COUNTS
    assert "--postcopy-resume" in dashboard.get_text("/", "attention")
    assert "failed Destroy neither" in dashboard.get_migration_row()
    assert (
        "postcopy migration failed"
        in dashboard.client.get(get_vm_path_on_host(host_names[0], "/report.html")).text
    )
    assert dashboard.get_report(host_names[0])["migration"] == "postcopy-failed"
    cluster.a.set_state("PAUSED", "POSTCOPY", build_kvm_stats(), OUTGOING_JOB_STATS)
    cluster.b.set_state("RUNNING", "POSTCOPY")
    assert "failed" not in dashboard.poll_hosts().get_text("/", "attention")
    change_texts = [
        text
        for host_name, text in dashboard.get_history(host_names[0])
        if host_name == host_names[0]
    ]
    assert change_texts[-2:] == ["Postcopy failed", "Postcopy resumed"]


def test_postcopy_shows_the_host_side_verdicts_of_the_destination(cluster, dashboard, fake_host):
    fake_host.write_file(f"{CPU_SYSFS}/smt/active", "1")
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b, postcopy=True), "postcopy")
    assert "shared-siblings" in dashboard.poll_hosts().get_text("/", "attention")
    assert "may be exposed" not in dashboard.get_text(get_vm_path_on_host("a"), "dma")


def test_a_failed_postcopy_that_only_the_source_reports_is_shown(cluster, dashboard):
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b), "switchover")
    cluster.a.set_state("PAUSED", "POSTCOPY_FAILED", build_kvm_stats(), OUTGOING_JOB_STATS)
    assert "postcopy-failed" in dashboard.poll_hosts().get_text("/", "attention")


def test_unreachable_destination_is_shown_by_name(cluster, dashboard):
    migration_steps = generate_migration_steps(cluster.a, cluster.b)
    advance_to_stage(migration_steps, "precopy")
    dashboard.poll_hosts()
    cluster.b.is_unreachable = True
    assert dashboard.poll_hosts().get_migration_row().startswith("web a b unreachable 6.0 GiB")
    assert dashboard.get_tile_counts() == ONE_WITHOUT_ALERTS_COUNTS
    advance_to_stage(migration_steps, "confirmed")
    assert dashboard.poll_hosts().get_tile_counts() == ONE_UNKNOWN_COUNTS
    assert dashboard.get_report("a")["host"] == "b"


def test_destination_is_unknown_if_it_was_always_unreachable(cluster, dashboard):
    cluster.b.is_unreachable = True
    advance_to_stage(generate_migration_steps(cluster.a, cluster.b), "precopy")
    assert (
        dashboard.poll_hosts().get_migration_row().startswith("web a unknown: 1 host unreachable")
    )


def test_guest_migrated_from_an_unreachable_source_is_counted_once(cluster, dashboard):
    cluster.a.is_unreachable = True
    migrate_and_poll(dashboard, cluster.a, cluster.b)
    assert dashboard.get_tile_counts() == ONE_EXPOSED_COUNTS


def test_new_guest_does_not_replace_its_duplicate_on_an_unreachable_host(cluster, dashboard):
    cluster.a.is_unreachable = True
    cluster.b.start_domain()
    assert dashboard.poll_hosts().get_tile_counts() == [0, 0, 1, 0, 0, 1]


def test_the_metrics_of_two_hosts_count_a_migrating_guest_once(cluster):
    http_clients = [
        Client(metrics.create_application(HostPoller(f"fake://{host_name}", 60)))
        for host_name in "ab"
    ]

    def get_domain_counts():
        metrics_texts = [http_client.get("/metrics").text for http_client in http_clients]
        families = [
            family for text in metrics_texts for family in text_string_to_metric_families(text)
        ]
        return [family.samples[0].value for family in families if family.name == "epti_domains"]

    migration_steps = generate_migration_steps(cluster.a, cluster.b, postcopy=True)
    counts_by_stage = {stage: get_domain_counts() for stage in migration_steps}
    assert counts_by_stage["precopy"] == counts_by_stage["switchover"] == [1, 0]
    assert (
        counts_by_stage["postcopy"]
        == counts_by_stage["finished"]
        == counts_by_stage["confirmed"]
        == [0, 1]
    )


@pytest.mark.parametrize("domain_name", ["web", "other-tenant"])
def test_two_guests_with_one_uuid_have_separate_histories(cluster, dashboard, domain_name):
    cluster.b.start_domain(domain_name, EXPOSED_STATS)
    dashboard.poll_hosts()
    cluster.a.record = build_kvm_stats(sequence=2)
    assert dashboard.poll_hosts().get_tile_counts() == [0, 1, 0, 0, 0, 1]
    assert "One UUID runs on several hosts" in dashboard.get_text("/", "attention")
    assert dashboard.get_report("a")["uuid_runs_elsewhere"]
    for host_name in "ab":
        assert dashboard.get_texts(
            "/", f"//ol[@class='changes']//a[@href='{get_vm_path_on_host(host_name)}']"
        )
    response = dashboard.client.get(f"/vms/{UUID}/report.json")
    assert response.status_code == 409
    assert f"?on={get_host_key('b')} for b" in response.text

    cluster.b.stop_domain()
    dashboard.poll_hosts()
    assert dashboard.get_history("b") == [("b", "Started"), ("b", "Stopped")]
    assert [host_name for host_name, _ in dashboard.get_history("a")] == ["a"]
    assert "One UUID" not in dashboard.get_text("/", "attention")
    cluster.b.domain.undefine()
    assert dashboard.poll_hosts().client.get(get_vm_path_on_host("b")).status_code == 404


@pytest.mark.parametrize("file_format", ["html", "json"])
def test_report_omits_another_guest_with_the_same_uuid(cluster, dashboard, file_format):
    def assert_reports_are_separate():
        for host_name, other_name in (("a", "other-tenant"), ("b", "first-tenant")):
            response = dashboard.client.get(
                get_vm_path_on_host(host_name, f"/report.{file_format}")
            )
            assert response.status_code == 200
            assert other_name not in response.text

    cluster.a.stop_domain(undefine=True)
    cluster.a.start_domain("first-tenant")
    cluster.b.start_domain("other-tenant")
    dashboard.poll_hosts()
    for _ in generate_migration_steps(cluster.b, cluster.c, "other-tenant"):
        for host_name in "cba":
            dashboard.poll_selected_hosts(host_name)
            assert_reports_are_separate()
    assert dashboard.get_report("b")["host"] == "c"
    cluster.a.stop_domain()
    dashboard.poll_hosts()
    assert_reports_are_separate()


def test_starting_a_stale_definition_creates_a_second_guest(cluster, dashboard):
    migrate_and_poll(dashboard, cluster.a, cluster.b)
    cluster.a.start_domain()
    assert dashboard.poll_hosts().poll_hosts().get_tile_counts() == [0, 1, 0, 0, 0, 1]
    assert dashboard.get_history("a") == [("a", "Started")]
    assert ("a", "Outgoing migration completed") in dashboard.get_history("b")
    assert ("a", "Started") not in dashboard.get_history("b")


def test_running_source_and_destination_are_two_guests(cluster, dashboard):
    migration_steps = generate_migration_steps(cluster.a, cluster.b)
    advance_to_stage(migration_steps, "precopy")
    dashboard.poll_hosts()
    advance_to_stage(migration_steps, "finished")
    cluster.a.set_state("RUNNING", "MIGRATION_CANCELED", build_kvm_stats())
    assert dashboard.poll_hosts().poll_hosts().get_tile_counts() == [0, 1, 0, 0, 0, 1]
    cluster.b.stop_domain()
    assert ("b", "Stopped") not in dashboard.poll_hosts().get_history("a")


def test_restart_between_two_polls_is_logged(cluster, dashboard):
    cluster.a.stop_domain()
    cluster.a.start_domain()
    assert dashboard.poll_hosts().get_history("a") == [
        ("a", "Stopped, or migrated to another host"),
        ("a", "Started"),
    ]


def test_history_is_retained_when_a_guest_starts_on_another_host(cluster, dashboard):
    cluster.a.stop_domain()
    dashboard.poll_hosts()
    cluster.b.start_domain()
    assert dashboard.poll_hosts().get_history("b") == [("a", "Stopped"), ("b", "Started")]
    assert dashboard.get_vm_names() == ["web"]


def test_two_uris_of_one_host_are_merged(cluster):
    dashboard = ClusterDashboardClient("a", "a/alias").poll_hosts()
    assert "1 running VM on 1 host." in dashboard.get_text("/")
    for _ in range(2 * aliases.CONFIRMATION_COUNT):
        cluster.a.start_domain(str(uuid4()), uuid=uuid4())
        dashboard.poll_selected_hosts("a/alias", "a")
    assert len(dashboard.get_vm_names()) == len(set(dashboard.get_vm_names())) == 7
    assert dashboard.client.get(f"/hosts/{get_host_key('a/alias')}").status_code == 200
    assert dashboard.get_report("a/alias")["host"] == "a"


def test_host_is_reachable_if_any_of_its_uris_is_reachable(cluster):
    dashboard = ClusterDashboardClient("a", "a/alias").poll_hosts()
    cluster.failing_uris.add("fake://a")
    cluster.a.record = EXPOSED_STATS
    assert dashboard.poll_hosts().get_tile_counts() == ONE_EXPOSED_COUNTS
    assert ("a", OUTAGE_MESSAGE) not in dashboard.get_history("a")
    cluster.a.is_unreachable = True
    assert dashboard.poll_hosts().get_tile_counts() == ONE_UNKNOWN_COUNTS
    assert "1 running VM on 1 host." in dashboard.get_text("/")


@pytest.mark.parametrize("has_common_guest", [False, True])
def test_cloned_hosts_with_one_name_and_uuid_are_not_merged(cluster, has_common_guest):
    cloned_host = cluster.add_host("clone", hostname="a")
    if has_common_guest:
        cloned_host.start_domain()
    cloned_host.start_domain("db", uuid=uuid4())
    dashboard = ClusterDashboardClient("a", "clone")
    for _ in range(aliases.CONFIRMATION_COUNT if has_common_guest else 1):
        dashboard.poll_hosts()
    for _ in range(3):
        assert sorted(dashboard.get_vm_names()) == ["db", "web"] + ["web"] * has_common_guest
        dashboard.poll_hosts()


def test_common_definition_does_not_merge_cloned_hosts(cluster):
    cloned_host, template_uuid = cluster.add_host("clone", hostname="a"), uuid4()
    for host in (cluster.a, cloned_host):
        host.define_domain("template", template_uuid)
    cloned_host.start_domain("db", uuid=uuid4())
    assert {"db", "web"} <= set(ClusterDashboardClient("a", "clone").poll_hosts().get_vm_names())


def test_outage_is_logged_at_the_last_response_time(cluster, dashboard):
    last_response_time = dashboard.fleet.hosts[get_host_key("a")].last_response_time
    cluster.a.is_unreachable = True
    dashboard.poll_hosts().poll_hosts()
    cluster.a.is_unreachable = False
    recovery, outage = dashboard.poll_hosts().get_report("a")["changes"]
    assert (outage["text"], outage["after"]["state"]) == (OUTAGE_MESSAGE, "unknown")
    assert outage["time"] == last_response_time
    assert recovery["text"].startswith("The host is reachable again")
    assert OUTAGE_MESSAGE in dashboard.get_text(get_vm_path_on_host("a", "/report.html"), "changes")
    # The overview has a line for the host, and none for each guest.
    assert len(dashboard.get_texts("/", "//ol[@class='changes']/li")) == 2


def test_long_gap_between_polls_is_an_outage(cluster, dashboard, monkeypatch):
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 3600)
    assert dashboard.poll_hosts().get_history("a") == [
        ("a", OUTAGE_MESSAGE),
        ("a", "The host is reachable again, after 1 h without a response"),
    ]


def test_guest_history_omits_an_outage_of_the_previous_host(cluster, dashboard):
    migrate_and_poll(dashboard, cluster.a, cluster.b)
    history = dashboard.get_history("b")
    cluster.a.is_unreachable = True
    assert dashboard.poll_hosts().get_report("a")["host"] == "b"
    cluster.a.is_unreachable = False
    assert dashboard.poll_hosts().get_history("b") == history


def test_report_of_an_unreachable_host_has_the_last_response_time(cluster, dashboard, monkeypatch):
    initial_report = dashboard.get_report("a")
    cluster.a.is_unreachable = True
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 3600)
    saved_report = dashboard.poll_hosts().get_report("a")
    assert (saved_report["host"], saved_report["time"], saved_report["host_answers"]) == (
        "a",
        initial_report["time"],
        False,
    )
    assert saved_report["saved"] > saved_report["time"]
    assert saved_report["domain"]["meltdown"]["state"] == "unknown"
    report_html = dashboard.client.get(get_vm_path_on_host("a", "/report.html")).text
    assert "The host was unreachable" in report_html
    assert "what the host reported" not in report_html
    assert "fake://" not in report_html + str(saved_report)
    (poll_time,) = dashboard.get_texts(
        get_vm_path_on_host("a", "/report.html"), "//*[@id='facts']//time"
    )
    assert poll_time == initial_report["time"].replace("T", " ").replace("Z", " UTC")


def test_truncation_advances_the_start_time_of_a_history():
    history = timeline.History(0)
    for time_seconds in range(1, timeline.MAX_CHANGES + 11):
        history.add_changes([timeline.Change(time_seconds, "a", "web", UUID, "Started")])
    assert (history.start_time, history.changes[-1].time) == (10, 11)


def test_removed_domains_are_evicted_above_the_limit(cluster, dashboard, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_REMOVED_COPIES", 0)
    migrate_and_poll(dashboard, cluster.a, cluster.b, undefine=True)
    assert dashboard.fleet.get_entries(UUID)[0].host_keys == [get_host_key("b")]
    assert dashboard.get_report("a")["host"] == "b"
