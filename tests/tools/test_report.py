"""Test `epti report` and `epti history` on recorded histories."""

import io
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from eptilab.browser import launch_chromium, open_strict_page
from history_helpers import FakeClock, RecordedHost, build_context
from lxml import html

from epti import __version__
from epti.evidence import sources, store

PROJECT_DIR = Path(__file__).parents[2]
PERIOD = ("--since", "2026-01-01", "--until", "2026-01-01T01:02+01:00")
HOSTILE_NAME = "<script>alert(1)</script>\x1b"
# Runs the remote command with the directory of the given host name as its root.
FAKE_SSH = """#!{python}
import pathlib, shlex, sys
sys.path.insert(0, "{source_directory}")
from epti.cli import main
from epti.system import local_host
local_host.ROOT = pathlib.Path("{directory}", sys.argv[-2])
sys.exit(main(shlex.split(sys.argv[-1])[1:]))
"""


@pytest.fixture
def history_options(fake_host, epti, tmp_path, monkeypatch):
    """Record a guest that migrates from host-a to host-b. Return the options for both exports."""
    clock, options = FakeClock(monkeypatch), []
    monkeypatch.setenv("LIBVIRT_DEFAULT_URI", "test:///default")
    for host_name, state, instance_name in (("a", "exposed", "old"), ("b", "protected", "shop")):
        monkeypatch.setattr("epti.system.local_host.ROOT", tmp_path / f"host-{host_name}")
        host = RecordedHost(clock, tmp_path / f"host-{host_name}{store.DATABASE_PATH}")
        for delay_seconds in (10, 40):
            host.poll_domain(
                delay_seconds, state, host=f"host-{host_name}", instance_name=instance_name
            )
            host.poll_domain(0, name="neighbor", project="acme-labs", instance_name=HOSTILE_NAME)
        host.recorder.record_stop(build_context().uuid)
        host.save_spans()
        export_path = tmp_path / f"{host_name}.json"
        export_path.write_text(epti("history").out)
        options += ["--history", export_path]
    return options


def get_intervals(result):
    report = json.loads(result.out)
    (domain,) = report["domains"]
    return [
        (
            interval["start"][14:19],
            interval["category"],
            interval["reason"]
            if interval["host_index"] is None
            else report["hosts"][interval["host_index"]]["name"],
        )
        for interval in domain["hazards"]["meltdown"]["intervals"]
    ]


MIGRATED_INTERVALS = [
    ("00:00", "unobserved", "no-history"),
    ("00:10", "exposed", "host-a"),
    ("00:50", "unobserved", "after-stop"),
    ("01:00", "protected", "host-b"),
    ("01:40", "unobserved", "after-stop"),
]


@pytest.mark.parametrize(
    "subject",
    ["web", "shop", "old", build_context().uuid.upper(), "--project=acme", "--project=id-acme"],
)
def test_report_combines_hosts_and_names_no_other_tenant(epti, history_options, tmp_path, subject):
    html_path = tmp_path / "report.html"
    result = epti("report", subject, *PERIOD, *history_options, "--json", "--html", html_path)
    assert (result.status, get_intervals(result)) == (2, MIGRATED_INTERVALS)
    assert json.loads(result.out)["domains"][0]["hazards"]["mds"]["seconds"] == {
        "exposed": 40,
        "unobserved": 40,
        "protected": 40,
        "not-needed": 0,
        "no-user-code": 0,
    }
    for output in (result.out, html_path.read_text()):
        assert all(text in output for text in ("host-a", "host-b", "6.12.1", "shop"))
        assert not re.search(f"neighbor|acme-labs|{build_context('neighbor').uuid}", output)


@pytest.mark.parametrize(("until", "expected_status"), [("00:01:40", 0), ("00:01:40.001", 3)])
def test_exit_status_is_safe_only_for_a_fully_observed_period(
    epti, history_options, until, expected_status
):
    period = ("--since", "2026-01-01T00:01", "--until", f"2026-01-01T{until}")
    result = epti("report", "web", *period, "--only", "meltdown")
    assert result.status == expected_status
    assert re.search(r"web \(shop\) +Meltdown +0 +(0|0.001 s) +40 s", result.out)
    assert "MDS" not in result.out


@pytest.fixture
def local_host(fake_host, monkeypatch):
    monkeypatch.setenv("LIBVIRT_DEFAULT_URI", "test:///default")
    return RecordedHost(FakeClock(monkeypatch), fake_host.get_path(store.DATABASE_PATH))


def test_exposure_on_one_host_overrides_protection_on_another(epti, local_host):
    other_host = RecordedHost(local_host.clock, local_host.database_path.with_name("other.db"))
    local_host.poll_domain(0)
    for _ in range(2):
        other_host.poll_domain(10, "exposed", host="host-b")
    local_host.poll_domain(10)
    other_host.database_path = local_host.database_path
    export_path = local_host.database_path.parents[3] / "other.json"
    other_host.save_spans()
    export_path.write_text(epti("history").out)
    local_host.database_path.unlink()
    local_host.save_spans()
    options = ("--history", export_path, "-c", "test:///default", "--json")
    assert get_intervals(epti("report", "web", *PERIOD, *options))[:3] == [
        ("00:00", "protected", "host-a"),
        ("00:10", "exposed", "host-b"),
        ("00:20", "protected", "host-a"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shop"], "several guests have the name 'shop'"),
        (["--project", "acme"], "several projects have the name 'acme'"),
        (["moved"], "was in several projects"),
        (["instance-0000002a"], "found no history of domain 'instance-0000002a'"),
        (["--project", ""], "found no history of project ''"),
        (["web", "--project", "id-other"], "found no history of domain 'web' in project"),
        ([], "Missing argument DOMAIN or option --project"),
        (["web", "--since", "yesterday"], "is not an ISO 8601 time"),
        (["web", "--since", "2026-02-01"], "--since must be before"),
    ],
)
def test_ambiguous_or_invalid_request_is_refused(epti, local_host, arguments, message):
    local_host.poll_domain(1, instance_name="shop")
    local_host.poll_domain(1, name="db", instance_name="shop", project_id="id-second-acme")
    local_host.poll_domain(1, name="moved", project="first", instance_name="instance-0000002a")
    local_host.poll_domain(1, name="moved", project="other")
    local_host.save_spans()
    result = epti("report", *PERIOD, *arguments)
    assert (result.status, result.out) == (1, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"history_format":1', '"history_format":2', "history_format is 2"),
        ('"groups"', '"other"', "the key 'groups' is missing"),
        ('"meltdown",', '"meltdown",null,', "too many values"),
        ("1767225610000", '"1"', "expected int"),
        ("]]}]}", "", "Expecting"),
    ],
)
def test_malformed_export_is_refused(epti, history_options, old_text, new_text, message):
    path = history_options[1]
    path.write_text(path.read_text().replace(old_text, new_text))
    result = epti("report", "web", *PERIOD, *history_options)
    assert result.status == 1
    assert result.err.startswith(f"epti: {path}: not the output of `epti history`")
    assert message in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_export_is_read_in_the_encodings_of_other_shells(epti, history_options, encoding):
    path = history_options[1]
    path.write_text(path.read_text(), encoding, newline="\r\n")
    result = epti("report", "web", *PERIOD, *history_options, "--json")
    assert get_intervals(result) == MIGRATED_INTERVALS


@pytest.mark.parametrize(
    ("query", "message"),
    [(b"[]", "is malformed"), (b" " * 70000, "larger than 64 KiB")],
    ids=["malformed", "large"],
)
def test_invalid_query_is_refused(epti, monkeypatch, query, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(query)))
    assert message in epti("history", "--query-from-stdin").err


def test_remote_hosts_are_read_with_ssh_and_failures_are_reported(
    epti, history_options, tmp_path, monkeypatch
):
    ssh_path = tmp_path / "ssh"
    ssh_path.write_text(
        FAKE_SSH.format(
            python=sys.executable, source_directory=PROJECT_DIR / "src", directory=tmp_path
        )
    )
    ssh_path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    hosts = [f"--connect={uri}" for uri in ("qemu+ssh://host-a/system", "qemu+ssh://host-c/system")]
    result = epti("report", "--project=id-acme", *PERIOD, *hosts, *history_options[2:], "--json")
    assert get_intervals(result) == MIGRATED_INTERVALS
    (failure,) = json.loads(result.out)["unread"]
    assert failure["uri"] == "qemu+ssh://host-c/system"
    assert "has stored no history" in failure["error"]


@pytest.mark.parametrize(
    ("uri", "expected_arguments"),
    [
        ("qemu+ssh://audit@a:2222/system?keyfile=/a+b", "-p 2222 -l audit -i /a+b {} -- a"),
        ("qemu+ssh://Host-A/system?known_hosts=/k", '-o UserKnownHostsFile="/k" {} -- Host-A'),
        ("qemu+tls://sasl@[::1]:16514/system?no_verify=1", "{} -- ::1"),
        ("qemu+ssh://-oproxycommand=x/system", "{} -- -oproxycommand=x"),
    ],
)
def test_ssh_command_follows_the_uri(uri, expected_arguments):
    expected_arguments = expected_arguments.format("-o BatchMode=yes")
    assert sources.build_ssh_command(uri)[4:-1] == expected_arguments.split()


def test_names_stay_text_in_the_html(epti, history_options, tmp_path):
    html_path = tmp_path / "report.html"
    epti("report", "neighbor", *PERIOD, *history_options, "--html", html_path)
    page = html.parse(html_path)
    assert page.findall(".//script") == []
    assert page.findtext(".//h1").endswith("neighbor (<script>alert(1)</script>\\x1b)")


def test_documented_commands_sign_a_report_and_detect_a_change(epti, history_options, tmp_path):
    def run_script(script):
        return subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=False).returncode

    html_path = tmp_path / "acme.html"
    epti("report", "--project=acme", *PERIOD, *history_options, "--html", html_path)
    manual = (PROJECT_DIR / "docs/evidence.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^    ((?:ssh-keygen|sed) .*)", manual, re.MULTILINE)
    assert run_script("\n".join(commands).replace("-t ed25519", "-t ed25519 -N ''")) == 0
    html_path.write_text(html_path.read_text().replace("exposed", "protected"))
    assert "-Y verify" in commands[-1]
    assert run_script(commands[-1]) != 0


@pytest.mark.full
def test_html_fits_a_phone_and_loads_nothing(epti, history_options, tmp_path):
    html_path = tmp_path / "report.html"
    epti("report", "--project=acme", *PERIOD, *history_options, "--html", html_path)
    with launch_chromium() as browser, open_strict_page(browser, "file:") as page:
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto(html_path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        bar_width = page.locator(".bar").first.bounding_box()["width"]
        exposed_width = page.locator(".bar .exposed").first.bounding_box()["width"]
        assert exposed_width / bar_width == pytest.approx(1 / 3, abs=0.01)


def test_audit_names_its_domain_host_time_and_version(fake_host, fake_libvirt, epti):
    domain = fake_libvirt.start_domain("web")
    fake_host.write_file("/run/libvirt/qemu/web.pid", "42")
    fake_host.write_file("/sys/kernel/debug/kvm/42-9/epti_audit", "repairs 0\n")
    fake_host.write_file("/sys/module/kvm_intel/version", "9.9")
    start_time = datetime.now(UTC).replace(microsecond=0)
    audit = json.loads(epti("audit", domain.UUIDString(), "--json").out)
    assert (audit["name"], audit["uuid"]) == ("web", domain.UUIDString())
    assert audit["host"] == fake_libvirt.connection.getHostname()
    assert start_time <= datetime.fromisoformat(audit["time"]) <= datetime.now(UTC)
    assert (audit["version"], audit["modules"]["version"]) == (__version__, "9.9")
