"""The settings `offload` and `exemptions` in the hook, the daemon, `epti policy` and migrations."""

from dataclasses import replace

import pytest
from eptilab.polling import wait_until
from fake_host import CPU_SYSFS, MODE_PARAMETER, QEMU_PATH, build_domain_config, build_domain_xml
from fake_libvirt import build_caveat_stats, build_kvm_stats, build_qemu_stats, set_policy
from support.policy_xml import build_policy_xml
from test_daemon import daemon_runner  # noqa: F401
from test_migration_plan import (
    CASCADE_LAKE,
    GUEST_STATUSES,
    HOST_READINESS,
    STOCK_KVM_STATUS,
    SUPPORTED_HOST_BITS,
    build_epti_readiness,
)

from epti.core.model import (
    HostBits,
    MeltdownMode,
    OffloadBits,
    OffloadMode,
    PassthroughMode,
    QemuStatus,
)
from epti.enforcement import admission
from epti.host.readiness import Readiness
from epti.migration.offload import remove_provided_features
from epti.migration.plan import plan_migration
from epti.virt import client

OFFLOAD_XML = build_policy_xml("<meltdown offload='on'/>")
BOTH_HAZARDS = OffloadBits.MELTDOWN | OffloadBits.MDS
NO_HAZARDS = OffloadBits(0)
OFFLOAD_HOST_BITS = SUPPORTED_HOST_BITS | HostBits.OFFLOAD | HostBits.MDS_AFFECTED
RELEASED_QEMU_STATS = build_kvm_stats() | build_qemu_stats() | build_caveat_stats()
OFFLOADED_STATS = (
    build_kvm_stats(policy="require")
    | build_qemu_stats()
    | build_caveat_stats(BOTH_HAZARDS, "allow")
    | {"vm.qemu_epti_offload.cur": 1}
)
HYPERV_XML = "<features><hyperv><relaxed state='on'/></hyperv></features>"


def build_libosinfo_xml(os_id):
    namespace = "http://libosinfo.org/xmlns/libvirt/domain/1.0"
    return f"<o:libosinfo xmlns:o='{namespace}'><o:os id='http://{os_id}'/></o:libosinfo>"


def build_image_xml(key, value):
    return (
        "<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'><image><properties>"
        f"<property name='{key}'>{value}</property></properties></image></instance>"
    )


@pytest.fixture
def offload_host(fake_host):
    fake_host.add_mds_parameter()
    fake_host.write_file(f"{MODE_PARAMETER}_exemptions", "deny\n")
    fake_host.write_file("/sys/module/kvm_intel/parameters/nested", "Y\n")
    fake_host.write_file(QEMU_PATH, "\x7fELF epti-policy-dir\0epti-offload\0")
    fake_host.set_kvm_capabilities(OFFLOAD_HOST_BITS)
    return fake_host


def run_hook(host, metadata=OFFLOAD_XML, extra_xml=""):
    return host.run_hook("prepare", build_domain_xml(metadata, extra_xml=extra_xml))


@pytest.mark.parametrize(
    ("policy_body", "cpu_xml", "expected_lines"),
    [
        ("", "", ["offload=off"]),
        ("<meltdown exemptions='allow'/>", "", ["offload=off", "exemptions=allow"]),
        ("<meltdown offload='on'/>", "<cpu check='partial'/>", ["offload=on"]),
        ("<meltdown offload='on'/>", "<cpu check='full'/>", ["offload=accept"]),
        (
            "<meltdown offload='on'/><mds smt='share'/>",
            "",
            ["offload=on", "offload-check-siblings=off"],
        ),
    ],
)
def test_hook_writes_the_new_keys(offload_host, policy_body, cpu_xml, expected_lines):
    offload_host.enable_smt()
    assert run_hook(offload_host, build_policy_xml(policy_body), cpu_xml) == 0
    lines = offload_host.read_policy_file().splitlines()
    assert lines == ["[epti]", "passthrough=allow", *expected_lines]


def use_released_qemu(host):
    host.write_file(QEMU_PATH, "\x7fELF epti-policy-dir\0")


def test_hook_writes_no_new_key_for_the_released_qemu(offload_host):
    use_released_qemu(offload_host)
    assert run_hook(offload_host, build_policy_xml("<meltdown exemptions='allow'/>")) == 0
    assert offload_host.read_policy_file() == "[epti]\npassthrough=allow\n"


@pytest.mark.parametrize(
    ("inject_fault", "expected_message"),
    [
        (lambda host: host.use_stock_modules(), "modules are not loaded"),
        (lambda host: host.set_kvm_capabilities(SUPPORTED_HOST_BITS), "does not enforce offload"),
        (use_released_qemu, "a version without offload"),
        (lambda host: host.write_file(MODE_PARAMETER, "off"), "meltdown=off (kvm_intel.epti)"),
    ],
)
def test_only_an_affected_host_refuses_offload(
    offload_host, capsys, inject_fault, expected_message
):
    inject_fault(offload_host)
    assert run_hook(offload_host) == 1
    assert expected_message in capsys.readouterr().err
    assert offload_host.read_policy_file() is None

    offload_host.write_file(f"{CPU_SYSFS}/vulnerabilities/meltdown", "Not affected")
    assert run_hook(offload_host) == 0


@pytest.mark.parametrize(
    ("metadata", "extra_xml", "expected_message"),
    [
        (build_libosinfo_xml("microsoft.com/win/11"), "", "microsoft.com/win/11"),
        (build_libosinfo_xml("freebsd.org/freebsd/14.0"), "", "not Linux"),
        (build_image_xml("os_type", "Windows"), "", "os_type=windows"),
        (build_image_xml("os_distro", "openbsd"), "", "os_distro=openbsd"),
        ("", HYPERV_XML, "<hyperv>"),
        ("", "<cpu><model>kvm32</model></cpu>", "not 64-bit"),
        (build_libosinfo_xml("debian.org/debian/13"), HYPERV_XML, None),
        (build_libosinfo_xml("oracle.com/ol/9.4"), "", None),
        (build_image_xml("os_type", "linux"), "", None),
    ],
)
def test_hook_refuses_a_guest_that_is_not_linux(
    offload_host, capsys, metadata, extra_xml, expected_message
):
    assert run_hook(offload_host, OFFLOAD_XML + metadata, extra_xml) == bool(expected_message)
    assert (expected_message or "") in capsys.readouterr().err
    assert run_hook(offload_host, metadata, extra_xml) == 0


@pytest.mark.parametrize(
    ("cpu_xml", "is_refused"),
    [
        ("<cpu mode='host-model'/>", True),
        ("<cpu mode='host-passthrough'><feature policy='disable' name='vmx'/></cpu>", False),
        ("<cpu mode='custom'><feature policy='require' name='vmx'/></cpu>", True),
        ("<cpu mode='custom' check='full'><feature policy='require' name='vmx'/></cpu>", False),
        ("<cpu mode='custom'/>", False),
    ],
)
def test_qemus_refusal_of_vmx_is_predicted(offload_host, cpu_xml, is_refused):
    domain = build_domain_config(OFFLOAD_XML, extra_xml=cpu_xml)
    local_host = offload_host.create_local_host()
    policy = admission.resolve_domain_policy(domain, local_host)
    reasons = admission.get_refusal_reasons(domain, policy, local_host)
    assert ["VMX" in reason for reason in reasons] == [True] * is_refused
    assert run_hook(offload_host, extra_xml=cpu_xml) == 0


def test_the_minimum_forbids_both_settings(offload_host):
    offload_host.write_config("[minimum]\noffload = 'off'\nexemptions = 'deny'")
    metadata = build_policy_xml("<meltdown offload='on' exemptions='allow'/>")
    assert run_hook(offload_host, metadata) == 0
    assert offload_host.read_policy_file().endswith("offload=off\nexemptions=deny\n")


@pytest.mark.parametrize("setting", ["offload = 'on'", "exemptions = 'allow'"])
def test_a_tenant_cannot_enable_either_setting(offload_host, capsys, setting):
    offload_host.write_config(f"[[rule]]\ninstance_name = 'fast-*'\n{setting}")
    assert run_hook(offload_host, "") == 1
    assert "trust_tenant" in capsys.readouterr().err


def test_daemon_writes_only_what_the_running_qemu_accepts(
    offload_host,
    fake_libvirt,
    daemon_runner,  # noqa: F811
):
    released = fake_libvirt.start_domain("released", kvm_stats=RELEASED_QEMU_STATS)
    offloaded = fake_libvirt.start_domain("offloaded", OFFLOAD_XML, kvm_stats=OFFLOADED_STATS)
    daemon_runner.thread.start()
    daemon_runner.wait_for_event("connected")
    for domain in (released, offloaded):
        set_policy(domain, "<meltdown mode='off' exemptions='deny'/><mds mode='off'/>")
    expected_contents = {
        released: "[epti]\nmeltdown=off\nmds=off\npassthrough=allow\n",
        offloaded: "[epti]\nmeltdown=auto\nmds=auto\npassthrough=allow\noffload=on\n"
        "offload-check-siblings=off\nexemptions=deny\n",
    }
    wait_until(
        lambda: all(
            offload_host.read_policy_file(domain.UUIDString()) == content
            for domain, content in expected_contents.items()
        ),
        "the policy files",
    )


def test_daemon_assumes_offload_while_the_monitor_is_busy(
    offload_host,
    fake_libvirt,
    daemon_runner,  # noqa: F811
):
    def wait_for_content(suffix):
        wait_until(lambda: offload_host.read_policy_file().endswith(suffix), suffix)

    run_hook(offload_host, build_policy_xml("<meltdown offload='on' exemptions='allow'/>"))
    fake_libvirt.stats["web-1"] = {}
    fake_libvirt.connection.defineXML(build_domain_xml(domain_type="test")).create()
    daemon_runner.thread.start()
    # The resolved `deny` is the module parameter's, which QEMU may have latched as `allow`.
    wait_for_content("offload=on\noffload-check-siblings=off\nexemptions=deny\n")
    fake_libvirt.stats["web-1"] = RELEASED_QEMU_STATS | {"vm.qemu_epti_offload.cur": 1}
    wait_for_content("offload=off\nexemptions=deny\n")


def test_policy_set_warns_of_a_managed_save_image(fake_libvirt, epti):
    command = ("policy", "set", "web", "--exemptions", "deny", "--config")
    domain = fake_libvirt.start_domain("web")
    assert epti(*command).err == ""
    domain.managedSave()
    assert "managed save image" in epti(*command).err
    domain.managedSaveRemove()


@pytest.mark.parametrize("key", ["meltdown", "mds", "offload"])
@pytest.mark.usefixtures("offload_host")
def test_policy_set_refuses_to_expose_a_running_guest(fake_libvirt, epti, key):
    domain = fake_libvirt.start_domain("web", OFFLOAD_XML, kvm_stats=OFFLOADED_STATS)
    initial_xml = domain.XMLDesc()
    result = epti("policy", "set", "web", f"--{key}", "off", "--live")
    assert (result.status, domain.XMLDesc()) == (1, initial_xml)
    assert f"{key}=off would expose the running guest" in result.err

    assert epti("policy", "set", "web", f"--{key}", "off", "--live", "--force").status == 0
    assert epti("policy", "set", "web", "--exemptions", "deny", "--live").status == 0


def test_preview_shows_a_configuration_that_conflicts_with_a_running_guest(
    offload_host, fake_libvirt, epti, tmp_path
):
    offload_host.write_config("defaults.offload = 'on'")
    fake_libvirt.start_domain("web", kvm_stats=OFFLOADED_STATS)
    assert "would expose" not in epti("policy", "validate", "--all").out
    (tmp_path / "new.toml").write_text("")
    result = epti("policy", "validate", "--all", "--host-config", tmp_path / "new.toml")
    assert "offload=off would expose the running guest" in result.out
    assert "on -> off (built-in)" in result.out


def build_qemu_status(mode=OffloadMode.ON, stream_offload=NO_HAZARDS):
    return QemuStatus(PassthroughMode.ALLOW, 0, False, mode, False, stream_offload)


def build_offload_readiness(hazards, mode=OffloadMode.ON, host_bits=HostBits.MD_CLEAR):
    return build_epti_readiness(
        policy=MeltdownMode.REQUIRE if hazards else MeltdownMode.AUTO,
        host=OFFLOAD_HOST_BITS | host_bits,
        offload=hazards,
        qemu=build_qemu_status(mode, hazards),
    )


DESTINATIONS = HOST_READINESS | {
    "offload": build_offload_readiness(BOTH_HAZARDS),
    "offload-off": build_offload_readiness(NO_HAZARDS, OffloadMode.OFF),
    "shared-siblings": build_offload_readiness(OffloadBits.MELTDOWN),
    "no-microcode": build_offload_readiness(OffloadBits.MELTDOWN, host_bits=HostBits(0)),
    "unaffected-epti-qemu": Readiness(
        CASCADE_LAKE, probe=replace(STOCK_KVM_STATUS, qemu=build_qemu_status(OffloadMode.OFF))
    ),
}
IMMUNE_FEATURES = ("rdctl-no", "mds-no")
# The status and the required CPU features of each guest.
GUESTS = {
    "booted-here": (
        replace(
            GUEST_STATUSES["required"],
            offload=BOTH_HAZARDS,
            qemu=build_qemu_status(stream_offload=BOTH_HAZARDS),
        ),
        (),
    ),
    "from-immune-host": (
        replace(GUEST_STATUSES["required"], offload=BOTH_HAZARDS, qemu=build_qemu_status()),
        IMMUNE_FEATURES,
    ),
    "on-immune-host": (GUEST_STATUSES["on-unaffected-cpu"], IMMUNE_FEATURES),
    "with-vmx": (GUEST_STATUSES["on-unaffected-cpu"], (*IMMUNE_FEATURES, "vmx")),
    "32-bit": (GUEST_STATUSES["32-bit"], ()),
}


def build_cpu_xml(features):
    elements = "".join(f"<feature policy='require' name='{name}'/>" for name in features)
    return client.parse_xml(f"<domain><cpu>{elements}</cpu></domain>")


@pytest.mark.parametrize(
    ("guest_name", "destination_name", "expected_cause"),
    [
        ("booted-here", "offload", None),
        ("booted-here", "unaffected-epti-qemu", None),
        ("booted-here", "unaffected-stock", "its QEMU is not EPTI's"),
        ("booted-here", "stock", "its KVM has no EPTI"),
        ("booted-here", "ready", "a version without offload"),
        ("booted-here", "offload-off", "offload=off"),
        ("booted-here", "shared-siblings", "sibling threads"),
        ("booted-here", "no-microcode", "no microcode"),
        ("from-immune-host", "unaffected-stock", None),
        ("from-immune-host", "stock", "its KVM has no EPTI"),
        ("on-immune-host", "offload", None),
        ("on-immune-host", "offload-off", "offload=off"),
        ("with-vmx", "offload", "VMX"),
        ("32-bit", "offload", None),
    ],
)
def test_migration_needs_the_offloaded_mitigations(guest_name, destination_name, expected_cause):
    status, features = GUESTS[guest_name]
    destination = DESTINATIONS[destination_name]
    plan = plan_migration(status, destination, allow_exposed=True, xml=build_cpu_xml(features))
    if expected_cause:
        assert plan.blocker.code == "offload-unavailable"
        assert expected_cause in plan.blocker.message
    else:
        assert plan.blocker is None
        # Only a guest that is unverified and relies on offload must not migrate by postcopy.
        assert plan.may_block == (guest_name == "on-immune-host")


def test_the_cpu_comparison_omits_only_the_provided_features():
    cpu = remove_provided_features(build_cpu_xml(IMMUNE_FEATURES)[0], OffloadBits.MELTDOWN)
    policies = {feature.get("name"): feature.get("policy") for feature in cpu}
    assert policies == {"rdctl-no": "disable", "mds-no": "require"}
