"""Test parallel drains, the copy of storage, and the checks of the CPU and machine type."""

import json
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import libvirt
import pytest
from fake_libvirt import build_libvirt_error
from test_migration_run import FakeDomain, hosts, run_drain  # noqa: F401

from epti.cli.commands import drain as drain_command
from epti.migration import downtime

PLATFORM_XML = "<os><type arch='x86_64' machine='pc-q35-10.0'>hvm</type></os>"
CUSTOM_CPU_XML = "<cpu mode='custom'><model>Skylake-Server</model></cpu>"
CAPABILITIES_XML = """
<domainCapabilities><cpu><mode name='host-model'><model>Skylake-Server</model></mode></cpu>
</domainCapabilities>
"""
POOL_XML = "<pool type='dir'><name>images</name><target><path>/images</path></target></pool>"


@pytest.fixture
def cluster(request, monkeypatch):
    monkeypatch.setattr(downtime, "EVENT_TIMEOUT_SECONDS", 0)
    cluster = request.getfixturevalue("hosts")
    for host in vars(cluster).values():
        host.getDomainCapabilities = lambda *platform: CAPABILITIES_XML
        host.compareHypervisorCPU = lambda *arguments: libvirt.VIR_CPU_COMPARE_IDENTICAL
        host.open_copy = lambda host=host: nullcontext(host)
    return cluster


def add_domain(cluster, name, xml="", **options):
    domain = FakeDomain(cluster.source, name, **options)
    domain_xml = domain.XMLDesc().replace("</domain>", f"{xml}</domain>")
    domain.XMLDesc = lambda: domain_xml
    domain.blockInfo = lambda target: [100 << 30, 60 << 30, 60 << 30]
    return domain


def build_failing_call(code, calls=None, message="scripted error"):
    def raise_error(*arguments):
        if calls is not None:
            calls.append(arguments)
        raise build_libvirt_error(message, code)

    return raise_error


def test_parallel_drain_runs_exactly_the_requested_number_of_jobs(cluster, epti):
    barrier, running_names, running_counts = threading.Barrier(3, timeout=30), set(), []

    def add_synchronized_domain(name):
        domain = add_domain(cluster, name, memory_mib=128)

        def migrate(*arguments):
            running_names.add(name)
            barrier.wait()
            running_counts.append(len(running_names))
            barrier.wait()
            running_names.remove(name)
            domain.migrate_to(*arguments)

        domain.migrate3 = migrate

    for name in "fedcba":
        add_synchronized_domain(name)
    result = epti("host", "drain", "--to", "large", "--parallel", 3, "--json")
    assert [guest["name"] for guest in json.loads(result.out)["guests"]] == list("abcdef")
    assert (result.status, running_counts, cluster.source.domains) == (0, [3] * 6, [])


def test_memory_is_reserved_while_a_migration_is_in_progress(cluster, epti):
    for name in "abc":
        add_domain(cluster, name, memory_mib=1800, converges=False)
    exit_status, results = run_drain(epti, "large", "--parallel", 3, "--postcopy")
    assert (exit_status, sorted(results)) == (1, ["moved", "moved", "no-room"])


def test_memory_of_a_failed_migration_is_released(cluster, epti):
    add_domain(cluster, "a", memory_mib=3000, error="disk missing")
    add_domain(cluster, "b", memory_mib=3000)
    assert run_drain(epti, "large") == (1, ["failed", "moved"])


def test_parallel_drain_shows_each_progress_bar(cluster, epti, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("guest-a", "guest-b"):
        add_domain(cluster, name, converges=False)
    result = epti("host", "drain", "--to", "large", "--parallel", 2, "--postcopy")
    assert (result.status, result.out.count("moved to large")) == (0, 2)
    assert all(name in result.err for name in ("guest-a", "guest-b"))
    # The cursor is visible again.
    assert result.err.rindex("\x1b[?25h") > result.err.rindex("\x1b[?25l")


@pytest.mark.parametrize(("wait_seconds", "expected_status"), [(0, 1), (60, 0)])
def test_wait_extends_the_connection_timeout(
    cluster, epti, monkeypatch, wait_seconds, expected_status
):
    def open_slow_host(uri):
        time.sleep(0.3 if uri == "large" else 0)
        return nullcontext(getattr(cluster, uri))

    monkeypatch.setattr(drain_command, "open_host", open_slow_host)
    monkeypatch.setattr(drain_command, "MIN_CONNECT_TIMEOUT_SECONDS", 0.001)
    result = epti("-c", "source", "host", "drain", "--to", "large", "--wait", wait_seconds)
    assert result.status == expected_status
    assert ("no response within" in result.err) == bool(expected_status)


def test_hosts_file_provides_the_destinations(cluster, epti, tmp_path, monkeypatch):
    monkeypatch.setattr(
        drain_command, "open_host", lambda uri: nullcontext(getattr(cluster, uri.strip("2")))
    )
    domain = add_domain(cluster, "web")
    (tmp_path / "hosts").write_text("source2\nsmall\nlarge\n")
    assert epti("host", "drain", "--hosts", tmp_path / "hosts").status == 0
    assert cluster.large.domains == [domain]


@pytest.mark.parametrize(
    ("method_name", "error_code", "expected_code"),
    [
        ("getDomainCapabilities", libvirt.VIR_ERR_INVALID_ARG, "machine-type"),
        ("compareHypervisorCPU", libvirt.VIR_ERR_CPU_INCOMPATIBLE, "cpu-incompatible"),
    ],
)
def test_incompatible_destination_is_avoided(cluster, epti, method_name, error_code, expected_code):
    domain, calls = add_domain(cluster, "web", PLATFORM_XML + CUSTOM_CPU_XML), []
    setattr(cluster.large, method_name, build_failing_call(error_code, calls))
    assert run_drain(epti, "large", "--dry-run") == (1, [expected_code])
    assert calls[0][1:3] == ("x86_64", "pc-q35-10.0")
    expected_status = 1 if expected_code == "machine-type" else 0
    assert run_drain(epti, "large", "--dry-run", "--skip-cpu-check")[0] == expected_status
    assert run_drain(epti, "large", "small") == (0, ["moved"])
    assert cluster.small.domains == [domain]


def test_host_passthrough_guest_prefers_a_destination_with_its_features(cluster, epti):
    domain, calls = add_domain(cluster, "web", PLATFORM_XML + "<cpu mode='host-passthrough'/>"), []
    cluster.large.compareHypervisorCPU = build_failing_call(libvirt.VIR_ERR_CPU_INCOMPATIBLE, calls)
    result = epti("host", "drain", "--to", "large", "--dry-run")
    assert (result.status, "(cpu-differs)" in result.out) == (0, True)
    assert "<model>Skylake-Server</model>" in calls[0][4]
    assert run_drain(epti, "large", "small") == (0, ["moved"])
    assert cluster.small.domains == [domain]


def test_cpu_model_that_the_destination_does_not_know_is_incompatible(cluster, epti):
    add_domain(cluster, "web", PLATFORM_XML + CUSTOM_CPU_XML)
    cluster.large.compareHypervisorCPU = build_failing_call(
        libvirt.VIR_ERR_INTERNAL_ERROR, message="internal error: Unknown CPU model Skylake-Server"
    )
    assert run_drain(epti, "large", "--dry-run") == (1, ["cpu-incompatible"])


def test_failed_compatibility_check_is_reported(cluster, epti):
    add_domain(cluster, "web", PLATFORM_XML + CUSTOM_CPU_XML)
    cluster.large.compareHypervisorCPU = build_failing_call(libvirt.VIR_ERR_NO_SUPPORT)
    result = epti("migrate", "web", "large", "--dry-run")
    assert (result.status, "(compatibility-unchecked)" in result.out) == (0, True)


@pytest.fixture
def pool(cluster, tmp_path):
    """Return a pool of libvirt's test driver on the host `large`, with 100 GiB free."""
    (tmp_path / "node.xml").write_text(f"<node>{POOL_XML}</node>")
    connection = libvirt.open(f"test://{tmp_path}/node.xml")
    cluster.large.storagePoolLookupByName = connection.storagePoolLookupByName
    # The test driver lacks this call.
    cluster.large.storagePoolLookupByTargetPath = lambda path: connection.storagePoolLookupByName(
        path.lstrip("/")
    )
    pool = connection.storagePoolLookupByName("images")
    pool.createXML("<volume><name>existing</name><capacity>1</capacity></volume>")
    return pool


def add_domain_with_disks(cluster, name, *disk_bodies):
    disks_xml = "".join(
        f"<disk>{body}<target dev='vd{letter}'/></disk>"
        for letter, body in zip("abcdefg", disk_bodies, strict=False)
    )
    domain = add_domain(cluster, name, f"<devices>{disks_xml}</devices>")
    domain.call = SimpleNamespace()

    def migrate(destination, parameters, flags):
        domain.call.disks = parameters.get("migrate_disks")
        domain.call.copies = bool(flags & libvirt.VIR_MIGRATE_NON_SHARED_DISK)
        domain.migrate_to(destination, parameters, flags)

    domain.migrate3 = migrate
    return domain


@pytest.mark.parametrize(
    ("disk_body", "expected_disks", "expected_text"),
    [
        ("<source file='/images/new'/>", ["vda"], "vda was copied"),
        ("<source pool='images' volume='new'/>", ["vda"], "vda was copied"),
        ("<source file='/images/existing'/>", None, "already has the volume 'existing'"),
        ("<source file='/other/new'/>", None, "no active storage pool for /other"),
        ("<source file='/images/new'/><readonly/>", None, "moved"),
        ("<source dev='/dev/mapper/lun'/>", None, "moved"),
        ("<source protocol='rbd' name='pool/image'/>", None, "moved"),
    ],
)
def test_copy_storage_overwrites_no_volume(
    cluster, pool, epti, disk_body, expected_disks, expected_text
):
    domain = add_domain_with_disks(cluster, "web", disk_body)
    assert expected_text in epti("host", "drain", "--to", "large", "--copy-storage").out
    assert (domain.call.disks, domain.call.copies) == (expected_disks, bool(expected_disks))


def test_storage_is_copied_only_on_request(cluster, pool, epti):
    domain = add_domain_with_disks(cluster, "web", "<source file='/images/new'/>")
    assert epti("migrate", "web", "large").status == 0
    assert (domain.call.disks, domain.call.copies) == (None, False)


def test_dry_run_accounts_for_the_disks_of_earlier_guests(cluster, pool, epti):
    for name in "ab":
        add_domain_with_disks(cluster, name, f"<source file='/images/{name}'/>")
    assert run_drain(epti, "large", "--copy-storage", "--dry-run") == (1, ["would-move", "no-room"])
