"""Test the versions of the modules and of each guest's QEMU, in `epti status` and the metrics."""

import json
import os

import pytest
from fake_libvirt import STOCK_KVM_STATS, build_kvm_stats
from test_metrics import scrape_metrics
from version_files import RELEASE, install_modules, load_modules, write_qemu_files

from epti.core.domain_xml import DomainConfig
from epti.status import assessment
from epti.system.local_host import LocalHost

LOG_PATH = "/var/log/libvirt/qemu/web.log"
OUTDATED_MODULES = {"flavour": "epti", "loaded": "0.2.0", "installed": "0.3.0", "outdated": True}
OUTDATED_QEMU = {
    "flavour": "epti",
    "version": "10.0.2",
    "package": "Debian 1:10.0.2+ds-2+epti",
    "outdated": True,
}


@pytest.fixture
def read_versions(epti):
    def run_status():
        (host,) = json.loads(epti("status", "--json").out)["hosts"]
        return host["modules"], *(domain["qemu"] for domain in host["domains"])

    return run_status


@pytest.fixture
def upgraded_host(fake_host, fake_libvirt):
    """Return a domain that was started before an upgrade of the modules and of QEMU."""
    load_modules(fake_host, "0.2.0", "old-build")
    install_modules(fake_host, "0.3.0")
    write_qemu_files(fake_host, "web", ["9.2.0", "10.0.2"])
    os.utime(fake_host.get_path("/run/libvirt/qemu/web.pid"), (1, 1))
    return fake_libvirt.start_domain("web")


def write_record(domain):
    domain_config = DomainConfig.from_xml(domain.XMLDesc())
    domain_assessment = assessment.assess_domain(domain_config, LocalHost())
    hostname = domain.connect().getHostname()
    assessment.write_record(domain, domain_config, hostname, domain_assessment)
    # The daemon would rewrite a record that differs from the assessment at each poll.
    record = assessment.read_record(DomainConfig.from_xml(domain.XMLDesc()), hostname)
    assert record == domain_assessment


@pytest.mark.parametrize(
    ("version", "build_id", "expected_version", "is_outdated"),
    [
        ("0.2.0", "installed-build", "0.2.0", False),
        ("0.2.0", "rebuild", "0.2.0", True),
        (None, "old-build", "0.1.0", True),
    ],
)
def test_modules_are_compared_by_build_id(
    fake_host, fake_libvirt, read_versions, version, build_id, expected_version, is_outdated
):
    load_modules(fake_host, "0.2.0")
    install_modules(fake_host, version, build_id)
    assert read_versions() == (
        OUTDATED_MODULES | {"installed": expected_version, "outdated": is_outdated},
    )


def test_corrupt_module_has_no_version(fake_host, upgraded_host, read_versions):
    fake_host.write_file(f"/usr/lib/modules/{RELEASE}/updates/dkms/kvm.epti.ko.xz", "corrupt")
    assert read_versions()[0] == OUTDATED_MODULES | {"installed": None, "outdated": None}


def test_stock_host_shows_the_installed_version(fake_host, fake_libvirt, read_versions):
    fake_host.use_stock_modules()
    install_modules(fake_host, "0.3.0")
    fake_libvirt.start_domain("web", kvm_stats=STOCK_KVM_STATS)
    assert read_versions() == (
        {"flavour": "stock", "loaded": None, "installed": "0.3.0", "outdated": None},
        dict.fromkeys(OUTDATED_QEMU) | {"flavour": "stock"},
    )


def test_each_guest_has_its_own_qemu(fake_host, fake_libvirt, upgraded_host, epti):
    write_qemu_files(fake_host, "db", ["10.0.3"])
    fake_libvirt.start_domain("db", kvm_stats=build_kvm_stats(managed=0))
    output = epti("status").out
    assert [line.rpartition("  ")[2] for line in output.splitlines()[:3]] == [
        "QEMU",
        "stock 10.0.3",
        "epti 10.0.2 (outdated)",
    ]
    assert "\nepti 0.2.0 (outdated)  0.3.0\n" in output
    assert "(outdated), from Debian 1:10.0.2+ds-2+epti\n" in epti("status", "web").out


def test_remote_versions_are_from_the_host_record(fake_libvirt, upgraded_host, read_versions):
    fake_libvirt.simulate_remote_host()
    assert read_versions() == (None, dict.fromkeys(OUTDATED_QEMU) | {"flavour": "epti"})
    write_record(upgraded_host)
    assert read_versions() == (OUTDATED_MODULES, OUTDATED_QEMU)


def test_unprivileged_exporter_reads_the_qemu_version_from_the_record(fake_host, upgraded_host):
    write_record(upgraded_host)
    fake_host.deny_read_access(LOG_PATH)
    # Invalidate the cached version.
    os.utime(fake_host.get_path("/run/libvirt/qemu/web.pid"), (2, 2))
    get_values = scrape_metrics()
    assert get_values("epti_domain_qemu_info", flavour="epti", version="10.0.2") == [1]
    assert get_values("epti_host_modules_info", loaded="0.2.0", installed="0.3.0") == [1]
    assert get_values("epti_domain_qemu_outdated") == [1]
    assert get_values("epti_host_modules_outdated") == [1]
