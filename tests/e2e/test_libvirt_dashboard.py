"""The dashboard in Chromium, and the metrics in Prometheus, for real guests under libvirtd.

The pages and the metrics must match the results of the leak oracle.
"""

import json
import re
from urllib.parse import urlsplit
from xml.sax.saxutils import escape

import pytest
from eptilab import dashboard
from eptilab.browser import launch_chromium, open_strict_page
from eptilab.compartment import compartment
from eptilab.libvirt_host import HOOK_PATH, TIMEOUT_SECONDS, get_domain_uuid, running_libvirt
from eptilab.prometheus import run_prometheus
from eptilab.tunnel import forward_libvirt_socket
from playwright.sync_api import expect
from support.linux_guest import is_secret_readable, write_secret
from support.policy_host import set_live_meltdown_mode

pytestmark = pytest.mark.parametrize("host", ["skylake"], indirect=True)

# libvirt allows no slash in a name.
DOMAIN_NAME = "<img src=x onerror=alert(1)>"
PROJECT_NAME = "</td><script>alert(2)</script>"


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True}


@pytest.fixture(scope="module")
def libvirt(host):
    with dashboard.run_policy_services(host) as libvirt:
        yield libvirt


@pytest.fixture(scope="module")
def guest(libvirt):
    guest = dashboard.boot_demo_guest(
        libvirt, dashboard.DemoGuest(DOMAIN_NAME, escape(PROJECT_NAME), "require")
    )
    write_secret(guest)
    yield guest
    guest.remove()


@pytest.fixture(scope="module")
def uri(libvirt):
    with forward_libvirt_socket(libvirt.host) as uri:
        yield uri


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def start_server(command, *uris):
    connect_options = [f"--connect={uri}" for uri in uris]
    return dashboard.run_server(
        command, *connect_options, "--listen=0", f"--timeout={TIMEOUT_SECONDS}"
    )


def build_state_query(state, hazard="meltdown"):
    return f'epti_domain_state{{hazard="{hazard}", state="{state}"}} == 1'


def test_pages_and_metrics_track_a_guests_status(libvirt, guest, uri, browser):
    with (
        start_server("dashboard", uri) as url,
        start_server("metrics", uri) as metrics_url,
        run_prometheus(urlsplit(metrics_url).netloc, interval_seconds=15) as prometheus,
        open_strict_page(browser, url) as page,
    ):
        assert not is_secret_readable(guest)
        page.goto("vms")
        expect(page.locator("tbody th")).to_have_text(f"{DOMAIN_NAME} {PROJECT_NAME}")
        page.get_by_role("link", name=DOMAIN_NAME).click()
        expect(page.locator("h1")).to_have_text(DOMAIN_NAME)
        expect(page.locator("#facts")).to_contain_text(PROJECT_NAME)
        for hazard, expected_state in (
            ("meltdown", "protected"),
            ("mds", "protected"),
            ("dma", "not-needed"),
        ):
            expect(page.locator(f"#{hazard} .badge")).to_have_text(expected_state)
        expect(page.locator("#policy tbody tr").first).to_have_text(
            re.compile(r"Meltdown\s+require\s+metadata\s+require")
        )
        expect(page.locator("#charts figcaption div").first).to_have_text(re.compile("peak [1-9]"))
        assert page.locator("main img, main script").count() == 0

        (series,) = prometheus.wait_for(build_state_query("protected"))
        assert series["uuid"] == guest.uuid
        (domain_info,) = prometheus.query("epti_domain_info")
        assert (domain_info["name"], domain_info["project"]) == (DOMAIN_NAME, PROJECT_NAME)
        assert prometheus.query('epti_host_readiness{state="ready"} == 1')

        # Control: the page must update without a reload.
        set_live_meltdown_mode(libvirt, guest.uuid, "off")
        expect(page.locator("#meltdown .badge")).to_have_text("exposed")
        assert is_secret_readable(guest)
        expect(page.locator("#changes")).to_contain_text(re.compile(r"protected\s+exposed"))
        prometheus.wait_for(build_state_query("exposed"))
        prometheus.wait_for("rate(epti_domain_vm_exits_total[5m]) > 0")

        page.get_by_role("link", name="Overview").click()
        expect(page.locator("#attention li", has_text=DOMAIN_NAME).first).to_contain_text(
            "policy-off"
        )
        page.get_by_role("link", name="Hosts").click()
        page.get_by_role("link", name=dashboard.HOST_NAME).click()
        expect(page.locator("h1 .badge")).to_have_text("ready")


@pytest.mark.full
def test_status_is_unknown_while_libvirtd_is_stopped(libvirt, guest, uri, browser):
    with start_server("dashboard", uri) as url, open_strict_page(browser, url) as page:
        page.goto(f"vms/{guest.uuid}")
        known_state_pattern = re.compile("protected|exposed")
        expect(page.locator("#meltdown .badge")).to_have_text(known_state_pattern)
        libvirt.stop()
        expect(page.locator("#meltdown .badge")).to_have_text("unknown")
        assert fetch_json_report(page)["host"] == dashboard.HOST_NAME
        libvirt.start()
        expect(page.locator("#meltdown .badge")).to_have_text(known_state_pattern)
        expect(page.locator("#changes")).to_contain_text(
            re.compile("is reachable again.*became unreachable", re.S)
        )


@pytest.fixture(scope="module")
def peer(host, guest):
    with compartment(host, "peer") as peer_host, running_libvirt(peer_host, "peer") as peer:
        guest.admit(peer)
        yield peer


@pytest.fixture
def fleet_page(libvirt, peer, uri, browser):
    """A dashboard page for two hosts. The dashboard has two URIs for the first host."""
    with (
        forward_libvirt_socket(libvirt.host) as alias_uri,
        forward_libvirt_socket(peer.host) as peer_uri,
        start_server("dashboard", uri, alias_uri, peer_uri) as url,
        open_strict_page(browser, url) as page,
    ):
        assert_one_guest_listed(page)
        yield page


def assert_one_guest_listed(page):
    page.goto("/")
    expect(page.locator(".heading p")).to_have_text("1 running VM on 2 hosts.")
    page.goto("vms")
    expect(page.locator("tbody tr")).to_have_count(1)


def fetch_json_report(page):
    """Return the JSON report of the guest that the current URL of `page` selects."""
    url = urlsplit(page.url)
    return page.request.get(f"{url.path}/report.json?{url.query}").json()


@pytest.mark.full
def test_a_migration_is_shown_and_does_not_block_status_queries(
    host, libvirt, guest, peer, fleet_page
):
    page = fleet_page
    page.goto("migrations")
    migration_process = host.start(
        f"virsh migrate --live --bandwidth 1 {guest.uuid} {peer.uri} 2>&1"
    )
    # While the destination's QEMU is stopped, the migration stays in progress.
    host.run(
        f"until virsh domjobinfo {guest.uuid} | grep -q processed; do sleep 1; done",
        TIMEOUT_SECONDS,
    )
    destination_pid = int(peer.host.run("pgrep -x qemu-system-x86").stdout)
    peer.host.run(f"kill -STOP {destination_pid}")
    try:
        migration_row = page.locator("tbody tr")
        progress_pattern = re.compile(rf"{dashboard.HOST_NAME}\s+peer.*iB of", re.S)
        expect(migration_row).to_contain_text(progress_pattern, timeout=1000 * TIMEOUT_SECONDS)
        expect(migration_row).to_contain_text(DOMAIN_NAME)
        assert_one_guest_listed(page)
        expect(page.locator("[data-label=Host]")).to_have_text(dashboard.HOST_NAME)

        # A query of the incoming domain would block in libvirt for 30 seconds of host time.
        timed_command = (
            f"date +%s >&2; epti status --json -c qemu:///system -c {peer.uri}; date +%s >&2"
        )
        result = host.run(timed_command, TIMEOUT_SECONDS)
        start_time, end_time = map(int, result.stderr.split())
        source_report, destination_report = (
            host_report["domains"][0] for host_report in json.loads(result.stdout)["hosts"]
        )
        assert source_report["meltdown"]["state"] != "unknown"
        assert destination_report["meltdown"] == {"state": "unknown", "reason": "unreadable"}
        assert end_time - start_time < 30
        assert migration_process.status is None
    finally:
        peer.host.run(f"kill -CONT {destination_pid}")
        libvirt.virsh(f"domjobabort {guest.uuid}", check=False)
        print(migration_process.wait(TIMEOUT_SECONDS, check=False).stdout)
    page.goto("migrations")
    expect(page.locator("main")).to_contain_text("No migration is in progress")
    page.goto(f"vms/{guest.uuid}")
    expect(page.locator("#changes")).to_contain_text("The migration was aborted or failed")
    expect(page.locator("#changes")).not_to_contain_text("Stopped")


@pytest.mark.full
def test_a_guests_page_tracks_a_round_trip_migration(libvirt, guest, peer, fleet_page):
    page = fleet_page
    heading = page.locator(".heading p")
    page.get_by_role("link", name=DOMAIN_NAME).click()
    # The source retains a shut-off definition of the domain, and the page's URL refers to that
    # host.
    libvirt.virsh(f"migrate --live --bandwidth 1000 {guest.uuid} {peer.uri}")
    guest.libvirt = peer
    assert libvirt.virsh(f"domstate --reason {guest.uuid}").stdout.strip() == "shut off (migrated)"
    expect(heading).to_contain_text(f"On peer. Also defined on {dashboard.HOST_NAME}")
    expect(page.locator("#meltdown .badge")).to_have_text(re.compile("protected|exposed"))
    json_report = fetch_json_report(page)
    assert (json_report["host"], json_report["domain"]["running"], json_report["migration"]) == (
        "peer",
        True,
        None,
    )
    assert (json_report["domain"]["meltdown"]["state"] == "exposed") == is_secret_readable(guest)
    assert_one_guest_listed(page)

    # The domain is transient on the peer, so the migration removes it from the host in the page's
    # URL.
    page.get_by_role("link", name=DOMAIN_NAME).click()
    peer.virsh(f"migrate --live {guest.uuid} {libvirt.uri}")
    guest.libvirt = libvirt
    expect(heading).to_have_text(f"On {dashboard.HOST_NAME}.")
    expect(page.locator("#changes")).to_contain_text("Stopped, or migrated to another host")
    change_log_entries = {
        (change["host"], change["text"]) for change in fetch_json_report(page)["changes"]
    }
    assert {
        ("peer", "Incoming migration completed"),
        (dashboard.HOST_NAME, "Outgoing migration completed"),
    } <= change_log_entries
    assert_one_guest_listed(page)


@pytest.mark.full
def test_a_failed_postcopy_is_reported(host, guest, peer, fleet_page):
    """This test destroys the guest, because libvirt 11.3 crashes on --postcopy-resume."""
    page = fleet_page
    page.get_by_role("link", name=DOMAIN_NAME).click()
    options = "--live --postcopy --bandwidth 1 --postcopy-bandwidth 1"
    migration_process = host.start(f"virsh migrate {options} {guest.uuid} {peer.uri} 2>&1")
    host.run(
        f"until virsh domjobinfo {guest.uuid} | grep -q processed; do sleep 1; done;"
        f" virsh migrate-postcopy {guest.uuid};"
        f" until virsh -c {peer.uri} domstate --reason {guest.uuid} | grep -q 'running (post-copy';"
        f" do sleep 0.2; done; virsh domjobabort --postcopy {guest.uuid}",
        TIMEOUT_SECONDS,
    )
    print(migration_process.wait(TIMEOUT_SECONDS, check=False).stdout)
    expect(page.locator("h1 .tag")).to_have_text("postcopy failed")
    expect(page.locator(".heading p")).to_contain_text("On peer")
    expect(page.locator("#meltdown .badge")).to_have_text("unknown")
    assert fetch_json_report(page)["migration"] == "postcopy-failed"
    assert_one_guest_listed(page)


@pytest.mark.full
def test_a_guest_under_require_on_a_stock_host_raises_the_alert(host, libvirt, guest, uri):
    guest.remove()
    host.run(f"rm {HOOK_PATH}")
    libvirt.stop()
    host.load_kvm("stock")
    host.run("chgrp kvm /dev/kvm && chmod 660 /dev/kvm")
    libvirt.start()
    libvirt.define_empty_domain(
        "escaped", dashboard.METADATA_TEMPLATE.format(mode="require", project="shop")
    )
    libvirt.virsh("start escaped --paused")
    try:
        with (
            start_server("metrics", uri) as metrics_url,
            run_prometheus(urlsplit(metrics_url).netloc, interval_seconds=15) as prometheus,
        ):
            (alert,) = prometheus.wait_for('ALERTS{alertname="EptiRequiredButUnprotected"}')
            assert (alert["name"], alert["uuid"]) == ("escaped", get_domain_uuid("escaped"))
            assert prometheus.query('epti_domain_reason{hazard="meltdown", reason="no-modules"}')
    finally:
        libvirt.virsh("destroy escaped")
