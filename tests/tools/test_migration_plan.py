"""Test a destination's host issues, and the migration plan for each guest status."""

from dataclasses import replace

import pytest

from epti.core.model import ExitStatus, HostBits, MeltdownMode, Reason, State, Status, ToolReason
from epti.host.readiness import Readiness
from epti.migration.plan import SourceDomain, plan_migration
from epti.virt import client, probe
from epti.virt.cpu import Cpu

HASWELL = Cpu("Intel", "Haswell", "73", ("md-clear", "vmx-eptp-switching", "vmx-invept"))
IVY_BRIDGE = replace(HASWELL, features=("md-clear", "vmx-invept"))
CASCADE_LAKE = replace(HASWELL, features=(*HASWELL.features, "rdctl-no", "mds-no"))
EPYC = Cpu("AMD", "EPYC", None, ())

SUPPORTED_HOST_BITS = HostBits.IOCTLS | HostBits.AFFECTED | HostBits.SUPPORTED | HostBits.VMFUNC
NEW_VM_STATUS = Status(
    State.PENDING, Reason.NONE, MeltdownMode.AUTO, host=SUPPORTED_HOST_BITS, managed=True
)
STOCK_KVM_STATUS = Status(State.EXPOSED, ToolReason.NO_MODULES)


def build_epti_readiness(cpu=HASWELL, **status_changes):
    return Readiness(cpu, probe=replace(NEW_VM_STATUS, **status_changes))


HOST_READINESS = {
    "ready": build_epti_readiness(),
    "stock": Readiness(HASWELL, probe=STOCK_KVM_STATUS),
    "stock-qemu": build_epti_readiness(managed=False),
    "off": build_epti_readiness(policy=MeltdownMode.OFF),
    "require": build_epti_readiness(policy=MeltdownMode.REQUIRE),
    "require-no-ept": build_epti_readiness(
        policy=MeltdownMode.REQUIRE, host=SUPPORTED_HOST_BITS & ~HostBits.SUPPORTED
    ),
    "require-unaffected": build_epti_readiness(
        CASCADE_LAKE, policy=MeltdownMode.REQUIRE, host=SUPPORTED_HOST_BITS & ~HostBits.AFFECTED
    ),
    "mbec": build_epti_readiness(host=SUPPORTED_HOST_BITS | HostBits.MBEC),
    "no-ept": build_epti_readiness(host=SUPPORTED_HOST_BITS & ~HostBits.SUPPORTED),
    "old-cpu": build_epti_readiness(IVY_BRIDGE, host=HostBits.IOCTLS | HostBits.AFFECTED),
    "old-cpu-stock": Readiness(IVY_BRIDGE, probe=STOCK_KVM_STATUS),
    "not-nested-stock": Readiness(replace(HASWELL, features=("md-clear",)), probe=STOCK_KVM_STATUS),
    "old-microcode": build_epti_readiness(replace(HASWELL, features=())),
    "unaffected": build_epti_readiness(CASCADE_LAKE, host=SUPPORTED_HOST_BITS & ~HostBits.AFFECTED),
    "unaffected-stock": Readiness(CASCADE_LAKE, probe=STOCK_KVM_STATUS),
    "amd": Readiness(EPYC, probe=STOCK_KVM_STATUS),
    "no-probe": Readiness(HASWELL, probe_error="denied"),
    "no-stats": Readiness(HASWELL, probe=Status.from_stats({})),
    "no-kvm": Readiness(HASWELL, kvm=False),
    "hook-refuses": replace(build_epti_readiness(), refusal="no core scheduling"),
}
GUEST_STATUSES = {
    "protected": Status(State.PROTECTED, Reason.NONE, MeltdownMode.AUTO, managed=True),
    "slow": Status(State.PROTECTED_SLOW, Reason.LAYOUT_CHANGED, MeltdownMode.AUTO),
    "pending": Status(State.PENDING, Reason.NONE, MeltdownMode.AUTO),
    "unknown": Status.from_stats({}),
    "on-unaffected-cpu": EPYC.refine_status(STOCK_KVM_STATUS),
    "kpti": Status(State.NOT_NEEDED, Reason.GUEST_KPTI, MeltdownMode.AUTO),
    "on-stock": HASWELL.refine_status(STOCK_KVM_STATUS),
    "32-bit": Status(State.EXPOSED, Reason.GUEST_32BIT, MeltdownMode.AUTO),
    "off": Status(State.EXPOSED, Reason.POLICY_OFF, MeltdownMode.OFF),
    "blocked": Status(State.BLOCKED, Reason.GUEST_32BIT, MeltdownMode.REQUIRE, managed=True),
    "with-mbec": Status(
        State.PROTECTED, Reason.NONE, MeltdownMode.AUTO, host=SUPPORTED_HOST_BITS | HostBits.MBEC
    ),
    "without-nx": Status(
        State.EXPOSED, Reason.GUEST_WITHOUT_NX, MeltdownMode.AUTO, host=SUPPORTED_HOST_BITS
    ),
    "required": Status(State.PROTECTED, Reason.NONE, MeltdownMode.REQUIRE, managed=True),
    "required-kpti": Status(
        State.NOT_NEEDED, Reason.GUEST_KPTI, MeltdownMode.REQUIRE, managed=True
    ),
    "required-by-module": Status(State.PROTECTED, Reason.NONE, MeltdownMode.REQUIRE, managed=False),
}
EXPOSING_HOSTS = ["stock", "off", "no-ept", "old-cpu", "old-cpu-stock"]
UNVERIFIED_HOSTS = ["no-probe", "no-stats"]


GUESTS_WITHOUT_VERDICT = ["on-stock", "off", "pending", "unknown", "on-unaffected-cpu"]


def get_plan_outcome(guest_key, host_key, allow_exposed=False, allow_blocked=False, xml=""):
    domain_xml = client.parse_xml(f"<domain>{xml}</domain>")
    plan = plan_migration(
        GUEST_STATUSES[guest_key],
        HOST_READINESS[host_key],
        allow_exposed,
        allow_blocked,
        domain_xml,
    )
    return plan.blocker.code if plan.blocker else plan.expected_status


@pytest.mark.parametrize(
    ("host_key", "expected_codes"),
    [
        ("ready", []),
        ("stock", ["no-modules", "stock-qemu"]),
        ("stock-qemu", ["stock-qemu"]),
        ("off", ["policy-off"]),
        ("no-ept", ["host-unsupported"]),
        ("old-cpu", ["no-vmfunc"]),
        ("old-cpu-stock", ["no-vmfunc", "no-modules", "stock-qemu"]),
        ("not-nested-stock", ["no-modules", "stock-qemu"]),
        ("old-microcode", ["no-microcode"]),
        ("unaffected-stock", []),
        ("amd", []),
        ("no-probe", ["unverified"]),
        ("no-stats", ["unverified"]),
        ("no-kvm", ["no-kvm"]),
        ("hook-refuses", ["policy-refused"]),
    ],
)
def test_readiness_reports_issue_codes(host_key, expected_codes):
    assert [issue.code for issue in HOST_READINESS[host_key].issues] == expected_codes


@pytest.mark.parametrize("host_key", EXPOSING_HOSTS + UNVERIFIED_HOSTS)
@pytest.mark.parametrize(
    "guest_key",
    ["protected", "slow", "pending", "unknown", "on-unaffected-cpu", "required-by-module"],
)
def test_migration_to_an_exposing_host_requires_allow_exposed(guest_key, host_key):
    assert get_plan_outcome(guest_key, host_key) == "would-be-exposed"
    assert get_plan_outcome(guest_key, host_key, True) == (
        ExitStatus.EXPOSED if host_key in EXPOSING_HOSTS else ExitStatus.UNKNOWN
    )


@pytest.mark.parametrize(
    "host_key", ["ready", "stock-qemu", "old-microcode", "unaffected-stock", "amd"]
)
def test_host_issues_with_impact_note_do_not_block_migration(host_key):
    assert get_plan_outcome("protected", host_key) == ExitStatus.SAFE
    assert get_plan_outcome("on-stock", host_key) == (
        ExitStatus.UNKNOWN if HOST_READINESS[host_key].affected else ExitStatus.SAFE
    )


@pytest.mark.parametrize("guest_key", GUESTS_WITHOUT_VERDICT)
def test_guest_without_a_verdict_migrates_with_unknown_prediction(guest_key):
    assert (
        get_plan_outcome(guest_key, "ready")
        == get_plan_outcome(guest_key, "require")
        == ExitStatus.UNKNOWN
    )
    assert get_plan_outcome(guest_key, "require-unaffected") == ExitStatus.SAFE


@pytest.mark.parametrize(
    ("guest_key", "host_key"),
    [
        ("32-bit", "require"),
        ("without-nx", "require"),
        ("blocked", "ready"),
        ("on-stock", "require-no-ept"),
        ("kpti", "require-no-ept"),
    ],
)
def test_migration_that_would_pause_the_guest_requires_allow_blocked(guest_key, host_key):
    assert (
        get_plan_outcome(guest_key, host_key)
        == get_plan_outcome(guest_key, host_key, True)
        == "would-be-blocked"
    )
    assert get_plan_outcome(guest_key, host_key, allow_blocked=True) == ExitStatus.ERROR


def test_require_accepts_a_guest_that_is_predicted_safe():
    assert (
        get_plan_outcome("protected", "require")
        == get_plan_outcome("kpti", "require")
        == ExitStatus.SAFE
    )
    assert get_plan_outcome("32-bit", "require-unaffected") == ExitStatus.SAFE


def test_prediction_is_unknown_if_mbec_support_differs():
    assert (
        get_plan_outcome("with-mbec", "ready")
        == get_plan_outcome("without-nx", "mbec")
        == ExitStatus.UNKNOWN
    )
    assert get_plan_outcome("with-mbec", "mbec") == ExitStatus.SAFE
    assert get_plan_outcome("without-nx", "ready") == ExitStatus.EXPOSED


@pytest.mark.parametrize(
    "xml",
    [
        "<os><type arch='i686'>hvm</type></os>",
        "<devices><emulator>/usr/bin/qemu-system-i386</emulator></devices>",
        "<cpu mode='host-passthrough'><feature policy='disable' name='lm'/></cpu>",
        "<cpu><model>qemu32</model></cpu>",
        "<cpu><model>pentium3-v1</model></cpu>",
    ],
)
def test_32_bit_xml_predicts_exposed_unless_the_guest_has_kpti(xml):
    assert get_plan_outcome("on-stock", "ready", xml=xml) == ExitStatus.EXPOSED
    assert get_plan_outcome("on-stock", "require", xml=xml) == "would-be-blocked"
    assert get_plan_outcome("on-unaffected-cpu", "ready", xml=xml) == "would-be-exposed"
    assert get_plan_outcome("kpti", "require", xml=xml) == ExitStatus.SAFE


@pytest.mark.parametrize(
    "xml",
    [
        "<os><type arch='x86_64'>hvm</type></os><cpu><model>qemu64</model></cpu>",
        "<cpu><model>qemu32</model><feature policy='require' name='lm'/></cpu>",
    ],
)
def test_64_bit_xml_leaves_the_prediction_unknown(xml):
    assert get_plan_outcome("on-stock", "require", xml=xml) == ExitStatus.UNKNOWN


@pytest.mark.parametrize("host_key", EXPOSING_HOSTS)
def test_exposed_or_kpti_guest_does_not_require_allow_exposed(host_key):
    assert get_plan_outcome("kpti", host_key) == ExitStatus.SAFE
    assert get_plan_outcome("on-stock", host_key) == ExitStatus.EXPOSED


def test_unsupported_guest_is_safe_only_on_an_unaffected_cpu():
    assert get_plan_outcome("32-bit", "ready") == ExitStatus.EXPOSED
    assert get_plan_outcome("32-bit", "unaffected") == ExitStatus.SAFE


@pytest.mark.parametrize("guest_key", ["required", "required-kpti"])
def test_allow_exposed_does_not_override_require(guest_key):
    for host_key in (*EXPOSING_HOSTS, "stock-qemu", "unaffected-stock"):
        assert get_plan_outcome(guest_key, host_key, True) == "refused"
    assert (
        get_plan_outcome(guest_key, "ready")
        == get_plan_outcome(guest_key, "unaffected")
        == ExitStatus.SAFE
    )


@pytest.mark.parametrize("host_key", ["no-kvm", "hook-refuses"])
def test_allow_exposed_does_not_override_a_refusal(host_key):
    assert get_plan_outcome("on-stock", host_key, True) == "refused"


DOMAIN_XML = client.parse_xml("""
<domain type='kvm'>
  <name>web</name><uuid>6b1e3f0c-52d7-4a39-9c1e-0d8f4b7a2e55</uuid>
  <metadata><p:policy xmlns:p='urn:epti:policy:1'><p:meltdown mode='off'/></p:policy></metadata>
  <devices>
    <emulator>/opt/qemu</emulator>
    <disk type='file'><source file='/web.img'/></disk>
    <hostdev mode='subsystem' type='pci'/>
    <interface type='hostdev'/>
    <interface type='hostdev'><teaming type='transient' persistent='ua-backup'/></interface>
    <interface type='bridge'/>
  </devices>
</domain>""")


def test_probe_copies_only_the_guest_metadata_and_emulator():
    domain_xml = client.parse_xml(probe.build_probe_xml(DOMAIN_XML))
    assert domain_xml.find("metadata//{urn:epti:policy:1}meltdown").get("mode") == "off"
    assert domain_xml.findtext("devices/emulator") == "/opt/qemu"
    assert domain_xml.findtext("title") == f"{DOMAIN_XML.findtext('uuid')} web"
    assert domain_xml.findtext("uuid") != DOMAIN_XML.findtext("uuid")
    assert {device.tag for device in domain_xml.find("devices")} == {
        "emulator",
        "controller",
        "memballoon",
    }
    assert DOMAIN_XML.find("metadata") is not None


def test_host_devices_excludes_failover_nics():
    assert SourceDomain(None, DOMAIN_XML, STOCK_KVM_STATUS).host_devices == ["pci", "network"]
