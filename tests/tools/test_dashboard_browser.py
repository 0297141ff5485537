"""Test the dashboard in Chromium, with libvirt's test driver."""

import re
from xml.sax.saxutils import escape

import pytest
from bench_samples import build_boots
from dashboard_client import get_vm_path
from eptilab.browser import launch_chromium, open_strict_page
from fake_libvirt import URI, build_caveat_stats, build_kvm_stats
from playwright.sync_api import expect
from support.policy_xml import build_meltdown_xml
from web_helpers import (
    NAME_WITH_HTML,
    TEXT_WITH_HTML,
    build_nova_metadata,
    build_vcpu_counters,
    serve_application,
)

from epti.bench.configs import CONFIGS
from epti.bench.run_directory import write_run
from epti.status.collector import StatusCollector
from epti.web.dashboard.fleet import Fleet
from epti.web.dashboard.pages import create_application

DEVICE_WIDTHS = (360, 768, 820)
# The narrowest viewport of each layout in style.css.
BREAKPOINT_WIDTHS = (510, 945, 1040, 1101, 1176, 1280)
# Returns the text of each element that extends beyond its card, or beyond the viewport.
FIND_CLIPPED_ELEMENTS_SCRIPT = """() => [...document.querySelectorAll("main *")].filter(element => {
    const container = element.parentElement.closest(".card, .tile, html");
    const limit = container.getBoundingClientRect().right;
    const overflows = element.getBoundingClientRect().right > limit + 0.5
        || element.matches(".card, .alert") && element.scrollWidth > element.clientWidth;
    return overflows && !element.closest(".scroll, svg");
}).map(element => element.textContent.trim().slice(0, 40))"""


def write_benchmark_run(output_directory):
    rows = {f"row-{index}": 1.0 + index for index in range(40)}
    write_run(output_directory, build_boots(2, **dict.fromkeys(list(CONFIGS)[:5], rows)))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, fake_libvirt, tmp_path):
    fake_libvirt.start_domain(
        "web", kvm_stats=build_kvm_stats() | build_vcpu_counters(exits=1, epti_slow_entries=1)
    )
    fake_libvirt.start_domain(
        "x" * 200,
        kvm_stats=build_kvm_stats("exposed", "kernel-in-lower-half")
        | build_caveat_stats(offload_mask=3, exemptions="in-use"),
    )
    fake_libvirt.start_domain(
        NAME_WITH_HTML,
        build_meltdown_xml(escape(TEXT_WITH_HTML)) + build_nova_metadata(TEXT_WITH_HTML),
    )
    fleet = Fleet([URI], 0.3, 60)
    fleet.refresh_host(*fleet.hosts)
    with (
        fleet,
        serve_application(create_application(fleet, [tmp_path])) as server,
        open_strict_page(browser, f"http://127.0.0.1:{server.port}/") as page,
    ):
        page.server = server
        yield page


def test_html_in_a_name_or_metadata_is_escaped(page, tmp_path):
    def assert_html_is_escaped():
        expect(page.locator("main")).to_contain_text(NAME_WITH_HTML)
        assert page.locator("main img, main script").count() == 0

    for path in ("/", "vms"):
        page.goto(path)
        assert_html_is_escaped()
    page.get_by_role("link", name=NAME_WITH_HTML).click()
    expect(page.locator(".alert.drift")).to_contain_text(TEXT_WITH_HTML)
    assert_html_is_escaped()

    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").click()
    report_path = tmp_path / download.value.suggested_filename
    download.value.save_as(report_path)
    page.goto(report_path.as_uri())
    assert_html_is_escaped()
    expect(page.locator("#facts")).to_contain_text(TEXT_WITH_HTML)
    expect(page.locator("#meltdown")).to_have_css("border-top-width", "3px")


def test_search_filters_the_table_and_persists_across_a_refresh(page, fake_libvirt):
    page.goto("vms")
    page.keyboard.press("/")
    page.keyboard.type("WEB")
    name_cells = page.locator("tbody th")
    expect(name_cells).to_have_text(["web"])
    fake_libvirt.start_domain("web-2", kvm_stats=build_kvm_stats("exposed", "call-gates"))
    expect(name_cells).to_have_text(["web-2", "web"])
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_label("State").select_option("fine")
    expect(name_cells).to_have_text(["web"])
    page.reload()
    expect(name_cells).to_have_text(["web"])


def test_page_refreshes_and_reports_a_server_outage(page, fake_libvirt):
    page.goto("vms?q=web")
    page.get_by_role("link", name="web").click()
    expect(page.locator("#charts h2")).to_contain_text(["VM exits", "Slow transitions"])
    fake_libvirt.stats["web"] = build_kvm_stats("exposed", "call-gates") | build_vcpu_counters(
        exits=10**6
    )
    expect(page.locator("#meltdown .badge")).to_have_text("exposed")
    expect(page.locator("figcaption").first).to_contain_text(re.compile(r"peak [1-9]"))
    expect(page.get_by_role("alert")).to_be_hidden()
    page.server.shutdown()
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_refresh_preserves_the_keyboard_focus(page, fake_libvirt):
    page.goto("vms")
    page.get_by_label("State").select_option("attention")
    expect(page.locator("tbody tr")).to_have_count(2)
    host_link = page.locator("tr", has_text=NAME_WITH_HTML).locator("[data-label=Host] a")
    host_link.focus()
    # Every row has this link, and the new row takes the index of the focused row.
    new_domain = fake_libvirt.start_domain("y", kvm_stats=build_kvm_stats("exposed", "call-gates"))
    expect(page.locator("tbody tr")).to_have_count(3)
    expect(host_link).to_be_focused(timeout=1)
    page.get_by_role("link", name="y", exact=True).focus()
    new_domain.destroy()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("#listing")).to_be_focused(timeout=1)

    page.get_by_label("Project").focus()
    fake_libvirt.start_domain("z", build_nova_metadata("acme"))
    expect(page.get_by_label("Project")).to_contain_text("acme")
    expect(page.get_by_label("Project")).to_be_focused(timeout=1)
    expect(page.get_by_label("State")).to_have_value("attention")


@pytest.mark.parametrize(
    "widths",
    [DEVICE_WIDTHS, pytest.param(BREAKPOINT_WIDTHS, marks=pytest.mark.full)],
    ids=["devices", "breakpoints"],
)
def test_no_page_is_clipped(page, fake_host, fake_libvirt, monkeypatch, tmp_path, widths):
    monkeypatch.setattr(StatusCollector, "hostname", "compute0123.rack45.eu_west_1.example.org")
    fake_host.write_config("[minimum]\npassthrough = 'viommu'\n")
    slow_finding = ("protected-slow", "guest-switches-cr3")
    slow_domain = fake_libvirt.start_domain(
        "slow",
        build_meltdown_xml("force") + build_nova_metadata("p" * 64, "0" * 32, "n" * 255),
        kvm_stats=build_kvm_stats(*slow_finding, mds=slow_finding),
    )
    write_benchmark_run(tmp_path)
    page.goto("vms")
    expect(page.locator("tbody tr")).to_have_count(4)
    links = {link.get_attribute("href") for link in page.locator("nav a, tbody a").all()}
    links = {link for link in links if "?" not in link}
    assert len(links) == 10
    report_path = tmp_path / "saved.html"
    report_path.write_text(page.request.get(f"{get_vm_path(slow_domain)}/report.html").text())
    for link in (*links, report_path.as_uri()):
        page.goto(link)
        for width in widths:
            page.set_viewport_size({"width": width, "height": 640})
            assert page.evaluate(FIND_CLIPPED_ELEMENTS_SCRIPT) == [], (link, width)


def test_benchmark_headers_stay_visible_while_scrolling(page, tmp_path):
    write_benchmark_run(tmp_path)
    page.set_viewport_size({"width": 360, "height": 640})
    for link in ("benchmarks", (tmp_path / "report.html").as_uri()):
        page.goto(link)
        table = page.locator("table:visible", has_text="row-39").last
        last_row = table.locator("tr", has_text="row-39")
        last_row.locator("td").last.evaluate("cell => cell.scrollIntoView({block: 'center'})")
        expect(table.locator("tbody td").first).not_to_be_in_viewport()
        for header in (table.locator("thead th").last, last_row.locator("th")):
            expect(header).to_be_in_viewport(ratio=0.9)


def test_theme_matches_the_system_preference_until_it_is_toggled(page):
    def is_dark():
        background_colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", background_colour)[0]) < 128

    page.goto("/")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    assert not is_dark()


def test_benchmark_report_runs_in_an_opaque_origin(page, tmp_path):
    (tmp_path / "results.json").write_text("[]")
    (tmp_path / "report.html").write_text("<body><script>document.body.append(origin)</script>")
    page.goto("benchmarks")
    page.get_by_role("link", name="full report").click()
    expect(page.locator("body")).to_have_text("null")
