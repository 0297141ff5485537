"""Offload and exemptions appear wherever a guest's states do."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from dashboard_client import DashboardClient, get_vm_path
from fake_host import MODE_PARAMETER
from fake_libvirt import STOCK_KVM_STATS, build_caveat_stats, build_kvm_stats, build_qemu_stats
from history_helpers import FakeClock, RecordedHost, build_context
from manual_pages import PROJECT_DIR, read_table_rows
from support.policy_xml import build_meltdown_xml
from test_daemon import daemon_runner  # noqa: F401
from test_metrics import scrape_metrics

from epti.core.caveats import DROPPED_MITIGATIONS, explain_caveat
from epti.core.model import Caveat, HostBits, MdsMode, MeltdownMode, OffloadBits
from epti.evidence import store
from epti.evidence.history import Query, Span
from epti.evidence.timeline import build_timeline
from epti.status import report
from epti.virt.client import DomainStats

OFFLOAD_CAVEATS = ["meltdown-offload", "mds-offload"]
DROPPED_CODES = ["l1tf-swap-limit", "l1tf-mmio-check", "swapgs-fences", "nosmt-options"]
EXEMPTION_WARNING = "An exempt process can read the guest's kernel memory"
AFFECTED_HOST_STATS = {"vm.epti_host.cur": HostBits.IOCTLS | HostBits.AFFECTED}
NEW_QEMU_STATS = build_qemu_stats() | {"vm.qemu_epti_offload.cur": 0}


@pytest.fixture
def domains(fake_libvirt):
    """Start guests with offload, with exemptions in use, and under the released modules."""
    stats_by_name = {
        "offloaded": build_kvm_stats(policy="require") | build_caveat_stats(offload_mask=3),
        "exempting": build_kvm_stats() | build_caveat_stats(exemptions="in-use"),
        "released": build_kvm_stats(),
    }
    return {
        name: fake_libvirt.start_domain(name, kvm_stats=stats)
        for name, stats in stats_by_name.items()
    }


def parse_status(*stats_records):
    record = build_kvm_stats() | {
        key: value for item in stats_records for key, value in item.items()
    }
    return DomainStats(None, record).status


@pytest.mark.parametrize(
    ("heading", "expected_codes"),
    [
        ("Caveats", list(Caveat)),
        ("Dropped mitigations", [item.code for item in DROPPED_MITIGATIONS]),
    ],
)
def test_manual_lists_each_code(heading, expected_codes):
    rows = read_table_rows(PROJECT_DIR / "docs/codes.md")
    assert [cells[0].strip("`") for title, cells in rows if title == heading] == expected_codes


@pytest.mark.usefixtures("domains")
def test_status_json_has_offload_and_exemptions(epti):
    result = epti("status", "--json")
    keys = ("offload", "exemptions", "caveats", "dropped_mitigations")
    reports = {item["name"]: item for item in json.loads(result.out)["hosts"][0]["domains"]}
    assert {name: [item[key] for key in keys] for name, item in reports.items()} == {
        "offloaded": [["meltdown", "mds"], "deny", OFFLOAD_CAVEATS, DROPPED_CODES],
        "exempting": [[], "in-use", ["exemptions-in-use"], []],
        "released": [None, None, [], []],
    }
    assert "meltdown" not in reports["offloaded"]["drift"]
    assert result.status == 0


@pytest.mark.parametrize("command", ["status", "top --interval 0.1"])
def test_table_has_a_caveat_column_only_if_a_guest_has_a_caveat(epti, domains, command):
    output = epti(*command.split()).out
    last_cells = {line.split()[0]: line.split()[-1] for line in output.splitlines()[:4]}
    assert last_cells == {
        "DOMAIN": "CAVEATS",
        "offloaded": "meltdown-offload,mds-offload",
        "exempting": "exemptions-in-use",
        "released": "-",
    }
    assert output.count(EXEMPTION_WARNING) == 1
    assert all(mitigation.description in output for mitigation in DROPPED_MITIGATIONS)
    domains["offloaded"].destroy()
    domains["exempting"].destroy()
    assert "CAVEATS" not in epti(*command.split()).out


@pytest.mark.usefixtures("domains")
def test_status_of_one_domain_explains_only_its_caveats(epti):
    offloaded_text, exempting_text = (
        epti("status", "offloaded").out,
        epti("status", "exempting").out,
    )
    assert ("swapgs" in offloaded_text, EXEMPTION_WARNING in offloaded_text) == (True, False)
    assert ("swapgs" in exempting_text, EXEMPTION_WARNING in exempting_text) == (False, True)


@pytest.mark.parametrize("reason", ["offload-vmx", "offload-uncleared", "guest-la57"])
def test_remedy_of_a_blocked_guest_with_offload_is_a_cold_boot(epti, fake_libvirt, reason):
    blocked_stats = build_kvm_stats("blocked", reason, "require")
    fake_libvirt.start_domain("web", kvm_stats=blocked_stats | build_caveat_stats(offload_mask=1))
    output = epti("status", "web").out
    assert f"blocked ({reason})" in output
    assert "epti policy set web --offload off --config" in output
    assert "--meltdown auto" not in output


def test_overview_separates_blocked_guests_by_remedy(fake_libvirt):
    stats = build_kvm_stats("blocked", "guest-la57", "require")
    for name, mask in (("offloaded", 1), ("plain", 0)):
        kvm_stats = stats | build_caveat_stats(offload_mask=mask)
        fake_libvirt.start_domain(name, build_meltdown_xml("require"), kvm_stats=kvm_stats)
    text = DashboardClient().poll_hosts().get_text("/", "attention")
    assert "set offloaded --offload off" in text
    assert "set plain --meltdown auto" in text


@pytest.mark.parametrize(
    ("is_requested", "stats", "expected_cause"),
    [
        (True, build_caveat_stats(offload_mask=1), None),
        (False, build_caveat_stats(offload_mask=1), "needs-cold-boot"),
        (True, build_caveat_stats(), "needs-cold-boot"),
        (True, build_caveat_stats() | {"vm.epti_managed.cur": 0}, "stock-qemu"),
        (True, build_caveat_stats() | {"vm.epti_host.cur": HostBits.IOCTLS}, None),
        (True, {}, "outdated-modules"),
        (False, {}, None),
    ],
)
def test_offload_drift(is_requested, stats, expected_cause):
    status = parse_status(AFFECTED_HOST_STATS, stats)
    assert report.get_offload_drift(is_requested, status) == expected_cause


@pytest.mark.parametrize(
    ("is_allowed", "stats", "expected_cause"),
    [
        (True, build_caveat_stats(exemptions="in-use"), None),
        (False, build_caveat_stats(exemptions="in-use") | NEW_QEMU_STATS, "not-applied"),
        (False, build_caveat_stats(exemptions="allow") | build_qemu_stats(), "host-wide-only"),
        (True, {}, "outdated-modules"),
        (False, {}, None),
    ],
)
def test_exemptions_drift(is_allowed, stats, expected_cause):
    assert report.get_exemptions_drift(is_allowed, parse_status(stats)) == expected_cause


def test_modes_that_offload_requires_need_a_cold_boot_to_change():
    status = parse_status(build_kvm_stats(policy="require"), build_caveat_stats(offload_mask=3))
    assert report.get_meltdown_drift(MeltdownMode.OFF, status) == "needs-cold-boot"
    assert report.get_mds_drift(MdsMode.OFF, status) == "needs-cold-boot"
    assert report.get_meltdown_drift(MeltdownMode.AUTO, status) is None
    assert (
        report.get_meltdown_drift(MeltdownMode.AUTO, replace(status, offload=OffloadBits(0)))
        == "not-applied"
    )


@pytest.mark.usefixtures("domains")
def test_audit_shows_exempt_processes(epti, fake_host):
    fake_host.write_file("/run/libvirt/qemu/exempting.pid", "42")
    fake_host.write_file(
        "/sys/kernel/debug/kvm/42-9/epti_audit",
        "repairs 0\ntranslates 0x1000 gdt\ntranslates all exempt-processes\nexempt 0x7000\n",
    )
    output = epti("audit", "exempting").out
    assert all(text in output for text in (EXEMPTION_WARNING, "the whole kernel", "0x7000"))
    document = json.loads(epti("audit", "exempting", "--json").out)
    assert (document["status"]["exemptions"], document["audit"]["exempt"]) == ("in-use", ["0x7000"])


@pytest.mark.parametrize(
    ("parameter", "expected_facts"),
    [(None, [False, False, False]), ("deny", [True, True, False]), ("allow", [True, True, True])],
)
def test_check_shows_module_support_and_the_default(
    epti, fake_host, fake_libvirt, parameter, expected_facts
):
    if parameter:
        fake_host.write_file(f"{MODE_PARAMETER}_exemptions", f"{parameter}\n")
        fake_host.set_kvm_capabilities(0b11111 | HostBits.OFFLOAD | HostBits.EXEMPTIONS)
    (host,) = json.loads(epti("check", "--read-only", "--json").out)["hosts"]
    fact_names = ("offload", "exemptions", "exemptions_allowed")
    assert [host["facts"][name] for name in fact_names] == expected_facts
    codes = [issue["code"] for issue in host["lacks"]]
    assert ("exemptions-by-default" in codes) == (parameter == "allow")


def test_remote_check_does_not_infer_the_default_from_one_guest(epti, fake_libvirt):
    fake_libvirt.simulate_remote_host()
    host_stats = {"vm.epti_host.cur": 0b11111 | HostBits.EXEMPTIONS}
    fake_libvirt.start_domain(
        "web", kvm_stats=build_kvm_stats() | build_caveat_stats(exemptions="allow") | host_stats
    )
    facts = json.loads(epti("check", "--read-only", "--json").out)["hosts"][0]["facts"]
    assert (facts["exemptions"], facts["exemptions_allowed"]) == (True, None)


def test_metrics_have_offload_and_exemptions(domains, fake_libvirt):
    fake_libvirt.start_domain("stock", kvm_stats=STOCK_KVM_STATS)
    get_values = scrape_metrics()
    offloaded_uuid, exempting_uuid = (domains[name].UUIDString() for name in list(domains)[:2])
    assert get_values("epti_domain_offload", uuid=offloaded_uuid) == [1, 1]
    assert sorted(get_values("epti_domain_offload")) == [0, 0, 1, 1]
    assert get_values("epti_domain_dropped_mitigation") == [1] * len(DROPPED_CODES)
    assert get_values("epti_domain_exemptions", uuid=exempting_uuid) == [0, 0, 1]
    assert get_values("epti_domain_exemptions", uuid=offloaded_uuid, state="deny") == [1]


def test_dashboard_shows_and_filters_caveats(domains, fake_libvirt):
    dashboard = DashboardClient().poll_hosts()
    assert dashboard.get_texts("/", "//*[@id='caveats']//a") == ["1 VM"] * 3
    assert dashboard.get_vm_names("show=exemptions-in-use") == ["exempting"]
    assert dashboard.get_vm_names("hazard=mds&show=mds-offload") == ["offloaded"]
    assert dashboard.get_vm_names("hazard=dma&show=mds-offload") == []
    for name, caveat in (("offloaded", "meltdown-offload"), ("exempting", "exemptions-in-use")):
        vm_path = get_vm_path(domains[name])
        for path in ("/", "/vms", vm_path, f"{vm_path}/report.html"):
            assert explain_caveat(caveat) in dashboard.get_texts(path, "//main")[0], path
    assert "Caveats" not in dashboard.get_text(get_vm_path(domains["released"]))
    fake_libvirt.stats["exempting"] |= build_caveat_stats()
    changes_text = dashboard.poll_hosts().get_text(get_vm_path(domains["exempting"]), "changes")
    assert "Caveats: none" in changes_text


@pytest.fixture
def host(fake_host, monkeypatch):
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    return RecordedHost(FakeClock(monkeypatch), fake_host.get_path(store.DATABASE_PATH))


def test_report_gives_the_time_of_each_caveat(host, epti, tmp_path):
    offload, in_use = ("meltdown-offload",), ("meltdown-offload", "exemptions-in-use")
    for sequence, caveats in (
        (1, offload),
        (1, offload),
        (2, in_use),
        (2, in_use),
        (3, offload),
        (3, offload),
    ):
        host.poll_domain(10, sequence=sequence, caveats=caveats)
    host.save_spans()
    (history_path := tmp_path / "history.json").write_text(epti("history").out)
    arguments = ("report", "web", "--since=2026-01-01T00:00:10", "--until=2026-01-01T00:01")
    result = epti(*arguments, "--history", history_path, "--json")
    document = json.loads(result.out)
    hazards = document["domains"][0]["hazards"]
    assert {name: hazard["caveat_seconds"] for name, hazard in hazards.items()} == {
        # Both polling intervals in which the exemptions changed count as in use.
        "meltdown": {"meltdown-offload": 50, "exemptions-in-use": 30},
        "mds": {"exemptions-in-use": 30},
        "dma": {},
    }
    intervals = hazards["meltdown"]["intervals"]
    assert [tuple(interval["caveats"]) for interval in intervals] == [offload, in_use, offload]
    assert (len(hazards["dma"]["intervals"]), result.status) == (1, 0)
    assert EXEMPTION_WARNING in document["caveats"]["exemptions-in-use"]
    summary = epti(*arguments, "--html", html_path := tmp_path / "report.html").out
    for text in (summary, html_path.read_text()):
        assert all(part in text for part in ("in-use for 30 s", EXEMPTION_WARNING, "swapgs"))


@pytest.mark.parametrize(
    ("event_exemptions", "expected"),
    [
        (("deny", "deny"), [(0, 12, "protected")]),
        ((None, None), [(0, 12, "protected")]),
        (("allow", "deny"), []),
    ],
)
def test_exemptions_between_two_polls_leave_the_time_unobserved(host, event_exemptions, expected):
    host.poll_domain(0)
    for sequence, exemptions in enumerate(event_exemptions, 2):
        host.send_event(1, "protected", sequence, exemptions)
    host.poll_domain(10, sequence=3)
    host.save_spans()
    assert host.read_observed() == expected


def test_overlapping_spans_have_the_more_severe_caveat():
    spans = [
        Span(build_context(caveats=caveats), "mds", 0, 10, "protected", "none")
        for caveats in ((), ("exemptions-in-use",), ("exemptions-allowed",))
    ]
    for ordered_spans in (spans, spans[::-1]):
        (interval,) = build_timeline(ordered_spans, 0, 10)
        assert interval.caveats == ("exemptions-in-use",)


def test_history_without_caveats_still_opens(host):
    host.poll_domain(0)
    host.poll_domain(10)
    host.save_spans()
    with closing(sqlite3.connect(host.database_path)) as database, database:
        assert database.execute(
            "UPDATE contexts SET json = json_remove(json, '$.caveats')"
        ).rowcount
    assert host.read_observed() == [(0, 10, "protected")]


def test_daemon_logs_and_stores_caveats(fake_host, fake_libvirt, daemon_runner):  # noqa: F811
    stats = build_kvm_stats(policy="require") | build_caveat_stats(1, "in-use")
    fake_libvirt.start_domain("web", kvm_stats=stats)
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("caveats", 'codes="meltdown-offload,exemptions-in-use"')
    fake_libvirt.stats["web"] = build_kvm_stats(sequence=2) | build_caveat_stats()
    daemon_runner.wait_for_event("caveats", "codes=none")
    daemon_runner.stop_daemon()
    spans = store.read_spans(fake_host.get_path(store.DATABASE_PATH), Query())
    assert {span.context.caveats for span in spans} == {
        ("meltdown-offload", "exemptions-in-use"),
        (),
    }


def test_status_compares_both_settings_with_the_policy(epti, fake_host, fake_libvirt):
    fake_host.write_config('[defaults]\noffload = "on"\n')
    kvm_stats = build_kvm_stats() | build_caveat_stats(exemptions="in-use") | NEW_QEMU_STATS
    fake_libvirt.start_domain("web", kvm_stats=kvm_stats | AFFECTED_HOST_STATS)
    (domain,) = json.loads(epti("status", "--json").out)["hosts"][0]["domains"]
    assert domain["drift"] == {"offload": "needs-cold-boot", "exemptions": "not-applied"}
    assert (domain["in_effect"]["offload"], domain["in_effect"]["exemptions"]) == ("off", "allow")
    text = DashboardClient().poll_hosts().get_text("/", "attention")
    assert "Exemptions policy is not in effect" in text
