"""Test the sibling isolation status in a process that cannot read libvirt's root-only files."""

import json

import pytest
from fake_host import build_domain_xml
from fake_libvirt import STOCK_KVM_STATS, build_kvm_stats, build_qemu_stats
from support.policy_xml import build_policy_xml

from epti.core.domain_xml import DomainConfig
from epti.status import assessment
from epti.system.core_scheduling import get_cookie
from epti.system.local_host import QEMU_CONF_PATH

STATUS_FILE = "/run/libvirt/qemu/web.xml"
ISOLATE_POLICY = build_policy_xml("<mds smt='isolate'/>")
THREAD_ID = 41
# Larger than PID_MAX_LIMIT.
MISSING_THREAD_ID = 1 << 23

# Results of get_isolation_status: (MDS state, effective smt mode, drift).
ISOLATED_STATUS = ("protected", "isolate", {})
SHARED_STATUS = ("exposed", "share", {"smt": "shared-siblings"})
UNKNOWN_STATUS = ("unknown", None, {})


@pytest.fixture(autouse=True)
def cookies(fake_host, monkeypatch):
    """Configure libvirt's core scheduling for stock QEMU. Return the cookies by thread ID."""
    fake_host.use_stock_qemu()
    fake_host.enable_smt(core_scheduling=True)
    fake_host.write_file(QEMU_CONF_PATH, "sched_core = 'vcpus'")
    fake_host.write_file(
        STATUS_FILE, f"<domstatus><vcpus><vcpu pid='{THREAD_ID}'/></vcpus></domstatus>"
    )
    cookies = {THREAD_ID: 0xC00C1E}
    monkeypatch.setattr("epti.system.core_scheduling.get_cookie", cookies.get)
    return cookies


def get_isolation_status(epti):
    (report,) = json.loads(epti("status", "--json").out)["hosts"][0]["domains"]
    return report["mds"]["state"], report["in_effect"].get("smt"), report["drift"]


def write_host_record(fake_host, domain):
    domain_config = DomainConfig.from_xml(domain.XMLDesc())
    domain_assessment = assessment.assess_domain(domain_config, fake_host.create_local_host())
    assessment.write_record(
        domain, domain_config, domain.connect().getHostname(), domain_assessment
    )


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize("unreadable_input", [QEMU_CONF_PATH, STATUS_FILE, "cookie"])
def test_unreadable_input_reports_the_recorded_status_or_unknown(
    fake_host, fake_libvirt, epti, cookies, unreadable_input, has_record
):
    domain = fake_libvirt.start_domain("web", ISOLATE_POLICY)
    assert get_isolation_status(epti) == ISOLATED_STATUS
    if has_record:
        write_host_record(fake_host, domain)
    if unreadable_input == "cookie":
        cookies[THREAD_ID] = None
    else:
        fake_host.deny_read_access(unreadable_input)
    assert get_isolation_status(epti) == (ISOLATED_STATUS if has_record else UNKNOWN_STATUS)


def test_recorded_shared_siblings_are_reported(fake_host, fake_libvirt, epti, cookies):
    cookies[THREAD_ID] = 0
    write_host_record(fake_host, fake_libvirt.start_domain("web", ISOLATE_POLICY))
    fake_host.deny_read_access(QEMU_CONF_PATH, STATUS_FILE)
    assert get_isolation_status(epti) == SHARED_STATUS


def test_record_preserves_unknown_isolation(fake_host, fake_libvirt, epti, cookies):
    cookies[THREAD_ID] = None
    write_host_record(fake_host, fake_libvirt.start_domain("web", ISOLATE_POLICY))
    fake_libvirt.simulate_remote_host()
    assert get_isolation_status(epti) == UNKNOWN_STATUS


@pytest.mark.parametrize(
    ("kvm_stats", "expected_status"),
    [
        (build_kvm_stats() | build_qemu_stats(core_scheduling=1), ISOLATED_STATUS),
        (build_kvm_stats() | build_qemu_stats(core_scheduling=0), SHARED_STATUS),
        (STOCK_KVM_STATS, ("exposed", None, {})),
    ],
)
def test_statistics_determine_the_status_if_libvirt_files_are_unreadable(
    fake_host, fake_libvirt, epti, kvm_stats, expected_status
):
    fake_libvirt.start_domain("web", ISOLATE_POLICY, kvm_stats=kvm_stats)
    fake_host.deny_read_access(QEMU_CONF_PATH, STATUS_FILE)
    assert get_isolation_status(epti) == expected_status


def test_failed_cookie_query_returns_none():
    assert get_cookie(MISSING_THREAD_ID) is None


def test_unreadable_qemu_conf_is_an_error_in_the_hook_and_unknown_in_validate(
    fake_host, fake_libvirt, epti, capsys
):
    fake_libvirt.define_domain("web", ISOLATE_POLICY)
    assert epti("policy", "validate", "--all").status == 0
    fake_host.deny_read_access(QEMU_CONF_PATH)
    assert epti("policy", "validate", "--all").status == 3
    assert fake_host.run_hook("prepare", build_domain_xml(ISOLATE_POLICY)) == 1
    assert f"{QEMU_CONF_PATH} requires root" in capsys.readouterr().err
