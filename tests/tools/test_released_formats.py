"""JSON output and stored data stay compatible with release 0.1.0.

The files in released/ are that release's output for these scenarios. Never regenerate them.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import libvirt
import pytest
from bench_samples import build_boots, build_modelled_row
from dashboard_client import DashboardClient, get_vm_path
from fake_host import GUEST_IOMMU_XML, build_domain_config, build_hostdev_xml
from fake_libvirt import build_kvm_stats, build_qemu_stats
from lxml import etree
from support.policy_xml import build_meltdown_xml
from test_migration_run import FakeDomain, hosts  # noqa: F401

from epti.bench import results, run_directory, samples
from epti.core.serialization import json_keys, serialize_object
from epti.status import assessment

RELEASED_DIR = Path(__file__).parent / "released"
HOST_CONFIG = """
[defaults]
mds = "clear"
[[rule]]
name = "web*"
passthrough = "listed"
devices = ["0000:03:00.0"]
[minimum]
meltdown = "auto"
"""
# Only the type of these values is compared: they are times, or human-readable messages.
VARIABLE_KEYS = {"time", "saved", "recorded", "changes_since", "total_ms", "time_to_protected_ms"}
VARIABLE_KEYS |= {"problem", "remedy", "message", "host"}
# The `downtime_ms` of release 0.1.0 was too low: it omitted the switchover between the hosts.
CORRECTED_VALUES = {"migrate.downtime_ms": 900, "drain.guests[1].downtime_ms": 900}


def assert_superset(actual, expected, json_path="$"):
    """Assert that `actual` has every key of `expected`, at any depth, with the same value."""
    expected = CORRECTED_VALUES.get(json_path, expected)
    assert type(actual) is type(expected), json_path
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{json_path}.{key}"
            if key in VARIABLE_KEYS and not isinstance(value, dict):
                assert type(actual[key]) is type(value), f"{json_path}.{key}"
            else:
                assert_superset(actual[key], value, f"{json_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), json_path
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_superset(item, expected_item, f"{json_path}[{index}]")
    else:
        assert actual == expected, json_path


def assert_compatible(json_text, document_name):
    assert_superset(
        json.loads(json_text),
        json.loads((RELEASED_DIR / f"{document_name}.json").read_text()),
        document_name,
    )


@pytest.fixture
def web_domain(fake_host, fake_libvirt):
    fake_host.add_mds_parameter()
    fake_host.write_config(HOST_CONFIG)
    fake_host.get_path("/dev/kvm").unlink()
    fake_host.add_device("0000:03:00.0", iommu_group_id=1)
    fake_host.write_file("/boot/vmlinuz-6.12.1", "")
    fake_host.write_file("/boot/config-6.12.1", "CONFIG_MODULE_SIG=y\n")
    fake_host.write_file("/run/libvirt/qemu/web.pid", "42")
    fake_host.write_file(
        "/sys/kernel/debug/kvm/42-9/epti_audit",
        "repairs 2\ntranslates 0xfffffe0000001000 gdt\nexecutable 0x1e00000 patched\n",
    )
    kvm_stats = build_kvm_stats() | build_qemu_stats() | {"vm.epti_tracking.cur": 3}
    return fake_libvirt.start_domain(
        "web", build_meltdown_xml("off"), build_hostdev_xml(3), kvm_stats=kvm_stats
    )


@pytest.mark.parametrize(
    ("document_name", "command"),
    [
        ("status", "status"),
        ("check", "check --read-only"),
        ("check-next-boot", "check --next-boot"),
        ("policy-show", "policy show web"),
        ("policy-validate-all", "policy validate --all"),
        ("audit", "audit web"),
        ("top", "top --interval 0.1"),
    ],
)
@pytest.mark.usefixtures("web_domain")
def test_command_output_is_compatible(epti, document_name, command):
    assert_compatible(epti(*command.split(), "--json").out, document_name)


def test_config_validation_output_is_compatible(fake_host, epti, monkeypatch):
    fake_host.write_config(HOST_CONFIG)
    monkeypatch.chdir(fake_host.get_path("/etc/epti"))
    assert_compatible(epti("policy", "validate", "epti.toml", "--json").out, "policy-validate")


@pytest.mark.parametrize(
    ("document_name", "command"),
    [
        ("migrate", "migrate web large"),
        ("migrate-refused", "migrate web stock"),
        ("drain", "host drain --to small"),
    ],
)
def test_migration_output_is_compatible(hosts, epti, document_name, command):  # noqa: F811
    FakeDomain(hosts.source, "web")
    FakeDomain(hosts.source, "large-db", memory_mib=8192)
    assert_compatible(epti(*command.split(), "--json").out, document_name)


def test_dashboard_report_is_compatible(fake_libvirt, web_domain):
    dashboard = DashboardClient().poll_hosts()
    fake_libvirt.stats["web"] |= build_kvm_stats("exposed", "guest-la57", sequence=2)
    assert_compatible(
        dashboard.poll_hosts().client.get(f"{get_vm_path(web_domain)}/report.json").text, "report"
    )


@pytest.mark.usefixtures("web_domain")
def test_host_record_is_compatible(fake_host):
    class RecordingDomain:
        def setMetadata(self, metadata_type, xml, _prefix, _namespace, _flags):  # noqa: N802
            assert metadata_type == libvirt.VIR_DOMAIN_METADATA_ELEMENT
            self.record = etree.fromstring(xml)

    xml_fragments = (
        build_meltdown_xml("off"),
        build_hostdev_xml(3) + build_hostdev_xml(4) + GUEST_IOMMU_XML,
    )
    domain_config, recording_domain = build_domain_config(*xml_fragments), RecordingDomain()
    current_assessment = assessment.assess_domain(domain_config, fake_host.create_local_host())
    assessment.write_record(recording_domain, domain_config, "compute-1", current_assessment)
    released_xml = (RELEASED_DIR / "record.xml").read_text()
    released_record = etree.fromstring(released_xml)
    assert recording_domain.record.get("basis") == released_record.get("basis")
    assert_superset(json.loads(recording_domain.record.text), json.loads(released_record.text))

    loaded_assessment = assessment.read_record(
        build_domain_config(xml_fragments[0] + released_xml, xml_fragments[1]), "compute-1"
    )
    assert_superset(
        json.loads(json.dumps(loaded_assessment, default=serialize_object)),
        json.loads(released_record.text),
    )


def test_benchmark_files_are_compatible(tmp_path, epti):
    rows_by_config = {
        "none": {"fork": build_modelled_row(syscall=9)},
        "epti": {"fork": build_modelled_row(syscall=9, vmfunc=2)},
    }
    boots = build_boots(2, **rows_by_config)
    run_directory.write_run(tmp_path, boots)
    assert_compatible((tmp_path / "samples.json").read_text(), "samples")
    assert_compatible((tmp_path / "results.json").read_text(), "results")
    assert_compatible(epti("bench", "compare", tmp_path, tmp_path, "--json").out, "bench-compare")
    assert samples.load_boots(RELEASED_DIR) == boots
    assert results.load_results(RELEASED_DIR) == results.load_results(tmp_path)


def test_json_keys_are_independent_of_field_names():
    @json_keys("key", key="field")
    @dataclass
    class Declared:
        field: int
        private_field: int

    assert serialize_object(Declared(1, 2)) == {"key": 1}
    with pytest.raises(TypeError, match="Declared has no field key"):
        json_keys("key")(Declared)
    with pytest.raises(TypeError, match="object does not declare @json_keys"):
        serialize_object(object())
