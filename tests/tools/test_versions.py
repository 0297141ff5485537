"""Test `epti --version`, and hosts whose libvirt or QEMU is too old for VM statistics."""

import json
import shutil
import tomllib

import libvirt
import pytest
from eptilab.paths import PROJECT_DIR
from fake_libvirt import build_libvirt_error

from epti import __version__
from epti.virt import probe


def test_version_matches_the_package_versions():
    project_table = tomllib.loads((PROJECT_DIR / "pyproject.toml").read_text())["project"]
    assert project_table["version"] == __version__
    assert (PROJECT_DIR / "debian/changelog").read_text().startswith(f"epti ({__version__})")
    assert f'MODULE_VERSION("{__version__}");' in (PROJECT_DIR / "kvm/eptI/main.c").read_text()


def test_version_shows_the_loaded_modules(fake_host, epti, monkeypatch):
    def get_modules_line():
        result = epti("--version")
        version_line, modules_line = result.out.splitlines()
        assert (result.status, version_line) == (0, f"epti {__version__}")
        return modules_line

    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    assert get_modules_line() == "modules: EPTI without a version (0.1.0)"
    fake_host.write_file("/sys/module/kvm_intel/version", "7.3.1\n")
    assert get_modules_line() == "modules: EPTI 7.3.1"
    assert json.loads(epti("--version", "--json").out) == {
        "schema_version": 1,
        "version": __version__,
        "modules": {"flavour": "epti", "version": "7.3.1"},
    }
    fake_host.use_stock_modules()
    assert get_modules_line() == "modules: stock KVM"
    shutil.rmtree(fake_host.get_path("/sys/module/kvm_intel"))
    assert get_modules_line() == "modules: kvm_intel is not loaded"


def test_version_does_not_show_local_modules_for_a_remote_uri(fake_host, epti):
    # --version opens no connection.
    assert "modules: unknown" in epti("--version", "-c", "test+ssh://host.invalid/default").out


@pytest.fixture
def set_versions(fake_libvirt, monkeypatch):
    """Return a function that makes the test driver simulate given libvirt and QEMU versions."""
    get_stats = libvirt.virConnect.domainListGetStats
    enforce_flag = libvirt.VIR_CONNECT_GET_ALL_DOMAINS_STATS_ENFORCE_STATS

    def patch_versions(libvirt_version, qemu_version, *, has_stats=False):
        def get_qemu_stats(connection, domains, stats_groups, flags):
            if flags & enforce_flag and not has_stats:
                raise build_libvirt_error("not supported", libvirt.VIR_ERR_ARGUMENT_UNSUPPORTED)
            return get_stats(connection, domains, stats_groups, flags & ~enforce_flag)

        monkeypatch.setattr(libvirt.virConnect, "domainListGetStats", get_qemu_stats)
        monkeypatch.setattr(libvirt.virConnect, "getType", lambda _: "QEMU")
        monkeypatch.setattr(libvirt.virConnect, "getLibVersion", lambda _: libvirt_version)
        monkeypatch.setattr(libvirt.virConnect, "getVersion", lambda _: qemu_version)

    return patch_versions


@pytest.mark.parametrize(
    ("libvirt_version", "qemu_version", "expected_text"),
    [
        (8_008_000, 7_001_000, "the host has libvirt 8.8.0 and QEMU 7.1.0.\n"),
        (8_009_000, 7_000_050, "the host has libvirt 8.9.0 and QEMU 7.0.50.\n"),
        (8_009_000, 7_001_000, "QEMU 7.1.0, but the guest was started with an older QEMU"),
    ],
)
def test_status_reports_required_and_installed_versions(
    fake_libvirt, epti, set_versions, libvirt_version, qemu_version, expected_text
):
    fake_libvirt.start_domain("web", kvm_stats={})
    set_versions(libvirt_version, qemu_version)
    for result in (epti("status"), epti("status", "web")):
        assert "unknown (stats-unsupported)" in result.out
        assert "need libvirt 8.9.0 and QEMU 7.1.0 or later" in result.out
        assert expected_text in result.out
        assert (result.status, "busy" in result.out) == (3, False)


def test_policy_set_wait_reports_stats_unsupported(fake_libvirt, epti, set_versions):
    fake_libvirt.start_domain("web", kvm_stats={})
    set_versions(8_008_000, 7_001_000)
    result = epti("policy", "set", "web", "--meltdown", "auto", "--force", "--wait")
    assert (result.status, "(stats-unsupported)" in result.err) == (1, True)


def test_busy_monitor_is_not_reported_as_stats_unsupported(fake_libvirt, epti, set_versions):
    fake_libvirt.start_domain("web", kvm_stats={})
    set_versions(11_003_000, 10_000_000, has_stats=True)
    assert "unknown (unreadable)" in epti("status").out


def test_probe_error_reports_the_installed_versions(fake_libvirt, set_versions, monkeypatch):
    set_versions(8_000_000, 6_002_000)
    domain = fake_libvirt.start_domain("probe", kvm_stats={})
    monkeypatch.setattr(libvirt.virConnect, "createXML", lambda *_: domain)
    with pytest.raises(libvirt.libvirtError, match=r"has libvirt 8\.0\.0 and QEMU 6\.2\.0"):
        probe.run_probe(fake_libvirt.connection)
