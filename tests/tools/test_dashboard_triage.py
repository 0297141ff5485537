"""Test the dashboard's filters, counts and remedies, on a host with SMT and several tenants."""

import shlex
from dataclasses import replace

import libvirt
import pytest
from dashboard_client import DashboardClient, get_vm_path
from fake_cluster import Cluster
from fake_libvirt import URI, build_kvm_stats
from lxml import html
from support.policy_xml import build_meltdown_xml
from web_helpers import build_nova_metadata

from epti.system.kvm_modules import ModuleVariant
from epti.system.versions import ModuleVersions, QemuVersion
from epti.web.dashboard.filters import format_timestamp

ACME_ID, OTHER_ACME_ID, LABS_ID = "4fdb" * 8, "0a0a" * 8, "77aa" * 8


@pytest.fixture
def dashboard(fake_host, fake_libvirt):
    fake_host.enable_smt()
    fake_libvirt.start_domain("instance-000001db", build_nova_metadata("acme", ACME_ID, "web"))
    fake_libvirt.start_domain(
        "instance-00000002", build_nova_metadata("acme", OTHER_ACME_ID, "mail")
    )
    fake_libvirt.start_domain(
        "instance-00000003",
        build_nova_metadata("acme-labs", LABS_ID, "batch") + build_meltdown_xml("off"),
        kvm_stats=build_kvm_stats("exposed", "policy-off", "off", mds=("exposed", "policy-off")),
    )
    fake_libvirt.start_domain(
        "old-db",
        build_meltdown_xml("require"),
        kvm_stats=build_kvm_stats("blocked", "guest-32bit", "require"),
    ).suspend()
    fake_libvirt.define_domain("typo", build_meltdown_xml("requrie"))
    return DashboardClient().poll_hosts()


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("", "old-db batch mail web typo"),
        ("sort=name", "batch mail old-db typo web"),
        ("project=acme", "mail web"),
        (f"project={ACME_ID}", "web"),
        ("project=acm", ""),
        ("q=db", "old-db"),
        ("q=4fdb4f", "web"),
        ("q=instance-000001db", "web"),
        ("q=MAIL", "mail"),
        ("show=exposed", "old-db batch mail web"),
        ("hazard=meltdown&show=exposed", "batch"),
        ("hazard=meltdown&show=protected", "mail web"),
        ("hazard=meltdown&show=fine", "mail web"),
        ("hazard=meltdown", "old-db batch"),
        ("hazard=dma", ""),
        ("hazard=mds&show=exposed&project=acme-labs", "batch"),
        ("show=paused", "old-db"),
        ("show=fine", ""),
    ],
)
def test_filters_match_exactly(dashboard, query, expected_names):
    assert dashboard.get_vm_names(query) == expected_names.split()


def test_projects_with_one_name_are_separate_options(dashboard):
    assert dashboard.get_texts("/vms", "//select[@name='project']/option") == [
        "All projects",
        "acme (0a0a0a0a)",
        "acme (4fdb4fdb)",
        "acme-labs",
    ]


def test_host_filter_matches_the_whole_name(fake_host, monkeypatch, tmp_path):
    cluster = Cluster(monkeypatch, tmp_path)
    for index in (1, 10):
        cluster.add_host(f"node-{index}").start_domain(f"vm-{index}", uuid=f"{index:032}")
    dashboard = DashboardClient(["fake://node-1", "fake://node-10"]).poll_hosts()
    for host in dashboard.fleet.hosts.values():
        for value in (host.name, host.key):
            assert dashboard.get_vm_names(f"host={value}") == [host.name.replace("node", "vm")]


def test_overview_counts_by_hazard_and_each_count_links_to_its_guests(dashboard):
    assert dashboard.get_texts("/", "//*[@id='hazards']//dd") == [
        "1 blocked 1 exposed 2 protected",
        "4 exposed",
        "4 not needed",
    ]
    for link in html.fromstring(dashboard.client.get("/").text).xpath("//*[@id='hazards']//a"):
        listed_names = dashboard.get_vm_names(link.get("href").partition("?")[2])
        assert len(listed_names) == int(link.text_content().split()[0])
    assert dashboard.get_texts("/hosts", "//td[@data-label='Attention']//a") == [
        "1 blocked",
        "1 exposed to Meltdown",
        "4 exposed to MDS",
    ]


def test_blocked_guest_is_listed_first_with_the_commands_that_resume_it(dashboard):
    expected_commands = [
        f"epti policy set old-db --meltdown auto --live --wait -c {URI}",
        f"virsh -c {URI} resume old-db",
    ]
    assert dashboard.get_texts("/", "//*[@id='attention']//li[1]//code")[:2] == expected_commands
    assert dashboard.get_texts("/vms/old-db", "//*[@id='meltdown']//code")[1:3] == expected_commands
    saved_report = dashboard.client.get("/vms/old-db/report.html").text
    assert "virsh resume old-db" in saved_report
    assert URI not in saved_report


def test_policy_off_command_changes_the_policy(dashboard, epti):
    command = dashboard.get_texts("/vms/batch", "//*[@id='meltdown']//code")[0]
    assert epti(*shlex.split(command)[1:]).status == 0
    assert dashboard.poll_hosts().get_texts("/vms/batch", "//*[@id='policy']//td")[0] == "auto"


def test_invalid_policy_is_named_whether_or_not_the_guest_runs(dashboard, fake_libvirt):
    error = "unknown value 'requrie'"
    for path in ("/vms/typo", "/vms?q=typo"):
        assert error in dashboard.get_text(path)
    fake_libvirt.connection.lookupByName("typo").create()
    for path in ("/vms/typo", "/", "/vms?cause=drift.invalid-policy"):
        assert error in dashboard.poll_hosts().get_text(path)


def test_nova_name_selects_a_guest_only_if_it_is_unambiguous(dashboard, fake_libvirt):
    assert "Domaininstance-000001db" in dashboard.get_text("/vms/web", "facts")
    fake_libvirt.start_domain("instance-00000004", build_nova_metadata("x", "", "web"))
    fake_libvirt.start_domain("instance-00000005", build_nova_metadata("x", "", "typo"))
    assert dashboard.poll_hosts().client.get("/vms/web").status_code == 409
    assert dashboard.get_texts("/vms/typo", "//h1") == ["typo shut off"]
    assert dashboard.get_texts("/", "//ol[@class='changes']//a") == ["typo", "web"]


@pytest.mark.parametrize(
    ("state", "reason", "expected_tag"),
    [
        ("CRASHED", "PANICKED", "crashed"),
        ("PAUSED", "CRASHED", "crashed"),
        ("PAUSED", "IOERROR", "paused by I/O error"),
        ("PMSUSPENDED", "UNKNOWN", "suspended"),
        ("SHUTDOWN", "USER", "shutting down"),
        ("SHUTOFF", "CRASHED", "shut off by crash"),
    ],
)
def test_guest_that_does_not_execute_is_tagged(fake_libvirt, state, reason, expected_tag):
    domain = fake_libvirt.start_domain("web")
    dashboard = DashboardClient().poll_hosts()
    if state == "SHUTOFF":
        domain.destroy()
    fake_libvirt.stats["web"] |= {
        "state.state": getattr(libvirt, f"VIR_DOMAIN_{state}"),
        "state.reason": getattr(libvirt, f"VIR_DOMAIN_{state}_{reason}"),
    }
    path = get_vm_path(domain)
    dashboard.poll_hosts().poll_hosts()
    for page_path in (path, f"{path}/report.html"):
        assert dashboard.get_texts(page_path, "//h1") == [f"web {expected_tag}"]
    assert dashboard.get_texts("/vms", "//tbody//th") == [f"web {expected_tag}"]
    assert dashboard.get_text(path, "changes").count("Crashed") == ("crash" in expected_tag)
    if expected_tag == "crashed":
        assert dashboard.get_vm_names("show=crashed") == ["web"]
        assert dashboard.get_vm_names("show=fine") == []
        assert "0 running VMs" in dashboard.get_text("/")


def test_live_pages_show_the_time_of_the_last_poll(dashboard):
    (host,) = dashboard.fleet.hosts.values()
    expected_text = f"Read at {format_timestamp(host.snapshot.time).striptags()}"
    for path in ("/", "/vms", "/hosts", f"/hosts/{host.key}", "/migrations"):
        assert dashboard.get_text(path, "read-time") == expected_text


def test_pages_show_the_versions_of_the_modules_and_qemu(dashboard):
    (host,) = dashboard.fleet.hosts.values()
    module_versions = ModuleVersions(ModuleVariant.EPTI, "0.1.0", "0.2.0", is_outdated=True)
    qemu_version = QemuVersion(ModuleVariant.STOCK, "10.0.2", "Debian 1:10.0.2+ds-2")
    snapshot = replace(
        host.snapshot,
        host_check=replace(host.snapshot.host_check, module_versions=module_versions),
        guests=[
            replace(guest, report=replace(guest.report, qemu=qemu_version))
            if guest.report.name == "old-db"
            else guest
            for guest in host.snapshot.guests
        ],
    )
    dashboard.fleet.pollers[host.key].poll_host = lambda: snapshot
    dashboard.poll_hosts()
    for path in ("/hosts", "/vms/old-db", "/vms/old-db/report.html"):
        assert "epti 0.1.0 (outdated) 0.2.0 is installed" in dashboard.get_texts(path, "//main")[0]
    assert "stock 10.0.2 Debian 1:10.0.2+ds-2" in dashboard.get_text("/vms/old-db", "facts")
    host_path = f"/hosts/{host.key}"
    assert "Installed EPTI modules0.2.0" in dashboard.get_text(host_path, "facts")
    assert dashboard.get_texts(host_path, "//td[@data-label='QEMU']")[0] == "stock 10.0.2"
    assert dashboard.get_vm_names("q=10.0.2") == ["old-db"]
