"""Test the MDS, SMT and device keys of QEMU's policy file, and the reporting of their status."""

import json
import zlib

import pytest
from fake_host import CPU_SYSFS, MODE_PARAMETER, build_domain_xml
from fake_libvirt import STOCK_KVM_STATS, build_kvm_stats, build_qemu_stats
from support.policy_xml import build_passthrough_xml, build_policy_xml

from epti.host import check
from epti.policy.settings import MAX_DEVICES

DEVICE_A, DEVICE_B = "0000:03:00.0", "0000:04:00.0"
MAX_POLICY_FILE_BYTES = 64 << 10


@pytest.fixture(autouse=True)
def mds_parameter(fake_host):
    fake_host.add_mds_parameter()


def get_policy_file_keys(fake_host, metadata, **options):
    assert fake_host.run_hook("prepare", build_domain_xml(metadata, **options)) == 0
    return dict(line.split("=") for line in fake_host.read_policy_file().splitlines()[1:])


def get_web_domain_report(epti):
    return json.loads(epti("status", "web", "--json").out)["hosts"][0]["domains"][0]


@pytest.mark.parametrize(
    ("minimum_toml", "metadata", "expected_mode", "expected_devices"),
    [
        ("", "", "allow", None),
        ("", build_passthrough_xml("viommu"), "viommu", None),
        (
            "",
            build_passthrough_xml("listed", DEVICE_B, DEVICE_A),
            "listed",
            f"{DEVICE_A},{DEVICE_B}",
        ),
        ("passthrough = 'deny'", build_passthrough_xml("listed", DEVICE_A), "deny", None),
        ("passthrough = 'viommu'", build_passthrough_xml("listed", DEVICE_A), "viommu", DEVICE_A),
        (
            f"passthrough = 'listed'\ndevices = '{DEVICE_A}'",
            build_passthrough_xml("viommu"),
            "viommu",
            DEVICE_A,
        ),
        (
            f"passthrough = 'listed'\ndevices = '{DEVICE_A}'",
            build_passthrough_xml("listed", DEVICE_A, DEVICE_B),
            "listed",
            DEVICE_A,
        ),
        (
            f"passthrough = 'listed'\ndevices = '{DEVICE_A}'",
            build_passthrough_xml("listed", DEVICE_B),
            "deny",
            None,
        ),
    ],
)
def test_passthrough_keys_combine_metadata_and_minimum(
    fake_host, minimum_toml, metadata, expected_mode, expected_devices
):
    fake_host.write_config(f"[minimum]\n{minimum_toml}")
    policy_file_keys = get_policy_file_keys(fake_host, metadata)
    assert (policy_file_keys["passthrough"], policy_file_keys.get("devices")) == (
        expected_mode,
        expected_devices,
    )


def test_maximum_device_list_fits_in_the_policy_file(fake_host):
    devices = [f"{index:08x}-0000-0000-0000-000000000000" for index in range(MAX_DEVICES)]
    assert get_policy_file_keys(fake_host, build_passthrough_xml("listed", *devices))[
        "devices"
    ] == ",".join(devices)
    assert len(fake_host.read_policy_file()) < MAX_POLICY_FILE_BYTES
    oversized_policy = build_passthrough_xml(
        "listed", f"/dev/vhost-vdpa-{'1' * MAX_POLICY_FILE_BYTES}"
    )
    assert fake_host.run_hook("prepare", build_domain_xml(oversized_policy)) == 1


def test_mds_key_is_omitted_if_the_module_parameter_applies(fake_host):
    assert "mds" not in get_policy_file_keys(fake_host, "")
    fake_host.write_config("minimum.mds = 'clear'")
    assert get_policy_file_keys(fake_host, build_policy_xml("<mds mode='off'/>"))["mds"] == "clear"


def test_minimum_is_written_even_if_it_equals_the_module_parameter(fake_host):
    fake_host.write_file(MODE_PARAMETER, "require\n")
    fake_host.write_file(f"{MODE_PARAMETER}_mds", "clear\n")
    assert get_policy_file_keys(fake_host, "") == {"passthrough": "allow"}
    fake_host.write_config("[minimum]\nmeltdown = 'require'\nmds = 'clear'")
    assert get_policy_file_keys(fake_host, "") == {
        "meltdown": "require",
        "mds": "clear",
        "passthrough": "allow",
    }


@pytest.mark.parametrize(
    ("policy_body", "has_mds", "expected_core_scheduling"),
    [
        ("", True, True),
        ("", False, False),
        ("<mds smt='share'/>", True, False),
        ("<mds mode='off'/>", True, False),
        ("<meltdown mode='off'/>", True, False),
        ("<meltdown mode='off'/><mds mode='clear'/>", True, True),
        ("<mds mode='off' smt='isolate'/>", False, True),
    ],
)
def test_core_scheduling_key_depends_on_policy_and_cpu(
    fake_host, policy_body, has_mds, expected_core_scheduling
):
    fake_host.enable_smt(core_scheduling=True)
    if not has_mds:
        fake_host.write_file(f"{CPU_SYSFS}/vulnerabilities/mds", "Not affected\n")
    assert (
        "core-scheduling"
        in get_policy_file_keys(fake_host, build_policy_xml(policy_body), vcpu_count=4)
    ) == expected_core_scheduling


def test_only_isolate_is_refused_without_core_scheduling(fake_host, capsys):
    fake_host.enable_smt(core_scheduling=False)
    assert "core-scheduling" not in get_policy_file_keys(fake_host, "")
    assert (
        fake_host.run_hook("prepare", build_domain_xml(build_policy_xml("<mds smt='isolate'/>")))
        == 1
    )
    assert "the kernel has no core scheduling" in capsys.readouterr().err


@pytest.mark.parametrize("core_scheduling", [False, True])
def test_check_reports_smt_on_only_without_core_scheduling(fake_host, core_scheduling):
    fake_host.enable_smt(core_scheduling)
    issues = check._find_fact_issues(
        {"mds": True, "smt": True, "meltdown": False, "exemptions_allowed": False},
        fake_host.create_local_host(),
    )
    assert list(issues) == ([] if core_scheduling else [check.SMT_ON])


@pytest.mark.parametrize(
    ("has_cookies", "expected_mds_state", "expected_smt_mode", "expected_drift"),
    [(1, "protected", "isolate", {}), (0, "exposed", "share", {"smt": "shared-siblings"})],
)
def test_qemu_core_scheduling_status_overrides_libvirt_config(
    fake_host,
    fake_libvirt,
    epti,
    has_cookies,
    expected_mds_state,
    expected_smt_mode,
    expected_drift,
):
    fake_host.enable_smt(core_scheduling=True)
    fake_host.write_file("/etc/libvirt/qemu.conf", "" if has_cookies else "sched_core = 'vcpus'")
    kvm_stats = build_kvm_stats() | build_qemu_stats(core_scheduling=has_cookies)
    fake_libvirt.start_domain("web", build_policy_xml("<mds smt='isolate'/>"), kvm_stats=kvm_stats)
    report = get_web_domain_report(epti)
    assert (report["mds"]["state"], report["in_effect"]["smt"], report["drift"]) == (
        expected_mds_state,
        expected_smt_mode,
        expected_drift,
    )


@pytest.mark.parametrize(
    ("thread_id", "expected_mds_state"), [(41, "protected"), (42, "exposed"), (None, "exposed")]
)
def test_guest_started_before_sched_core_is_exposed(
    fake_host, fake_libvirt, epti, monkeypatch, thread_id, expected_mds_state
):
    fake_host.enable_smt(core_scheduling=True)
    fake_host.write_file("/etc/libvirt/qemu.conf", "sched_core = 'vcpus'")
    monkeypatch.setattr("epti.system.core_scheduling.get_cookie", {41: 0xC00C1E, 42: 0}.get)
    if thread_id:
        status_xml = f"<domstatus><vcpus><vcpu id='0' pid='{thread_id}'/></vcpus></domstatus>"
        fake_host.write_file("/run/libvirt/qemu/web.xml", status_xml)
    fake_libvirt.start_domain("web")
    assert get_web_domain_report(epti)["mds"]["state"] == expected_mds_state


@pytest.mark.parametrize(
    ("kvm_stats", "expected_mode", "expected_drift_cause"),
    [
        (
            build_kvm_stats() | build_qemu_stats("listed", zlib.crc32(f"{DEVICE_A},".encode())),
            "listed",
            None,
        ),
        (
            STOCK_KVM_STATS | build_qemu_stats("listed", zlib.crc32(f"{DEVICE_A},".encode())),
            "listed",
            None,
        ),
        (
            build_kvm_stats() | build_qemu_stats("listed", zlib.crc32(f"{DEVICE_B},".encode())),
            "listed",
            "not-applied",
        ),
        (build_kvm_stats() | build_qemu_stats("allow"), "allow", "not-applied"),
        (build_kvm_stats(), "at-start-only", "at-start-only"),
        ({}, None, None),
    ],
)
def test_effective_passthrough_mode_is_read_from_qemu(
    fake_libvirt, epti, kvm_stats, expected_mode, expected_drift_cause
):
    fake_libvirt.start_domain("web", build_passthrough_xml("listed", DEVICE_A), kvm_stats=kvm_stats)
    report = get_web_domain_report(epti)
    assert report["in_effect"].get("passthrough") == expected_mode
    assert report["drift"].get("passthrough") == expected_drift_cause


@pytest.mark.parametrize("setting_options", [("--mds", "clear"), ("--passthrough", "deny")])
def test_policy_set_warns_of_settings_that_stock_qemu_ignores(fake_libvirt, epti, setting_options):
    fake_libvirt.start_domain("stock")
    result = epti("policy", "set", "stock", *setting_options)
    assert (result.status, "Install EPTI's QEMU" in result.err) == (0, True)
    assert epti("policy", "set", "stock", *setting_options, "--wait").status == 1
    assert epti("policy", "set", "stock", "--meltdown", "auto", "--wait").status == 0

    fake_libvirt.start_domain("epti", kvm_stats=build_kvm_stats() | build_qemu_stats())
    assert epti("policy", "set", "epti", *setting_options).err == ""
    assert (
        "(not-applied)"
        in epti("policy", "set", "epti", *setting_options, "--wait", "--timeout", 0).err
    )
