"""QEMU's CPU features, refusals and migration subsection for offload, in VMs without a guest."""

import pytest
from eptilab.errors import LabError
from support.host_settings import override_host_setting, override_kvm_parameters, use_kvm_modules
from support.idle_vm import (
    PolicyFile,
    build_command_line,
    build_preload_launcher,
    get_load_error,
    get_start_error,
    get_state_changes,
    save_vm,
    start_idle_vm,
    wait_for_migration_end,
)

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

ON_ACCEL = "kvm,epti-offload=on"
ACCEPT_ACCEL = "kvm,epti-offload=accept"
HOST_CPU = "-cpu host,-vmx"
IMMUNE_CPU = "-cpu Nehalem,+arch-capabilities,+rdctl-no,+mds-no"
FORCED_CPU = f"{IMMUNE_CPU},x-force-features=on"
ALL_FEATURES = ["arch-capabilities", "rdctl-no", "mds-no"]
SUBSECTION_NAME = b"configuration/epti-offload"
SUBSECTION = bytes([5, len(SUBSECTION_NAME)]) + SUBSECTION_NAME + (1).to_bytes(4)
BOTH_MITIGATIONS = bytes([0b11])
SMT_CONTROL_PATH = "/sys/devices/system/cpu/smt/control"
OFFLOAD_AND_EXEMPTION_CAPABILITIES = 0b11 << 8
RDCL_NO_AND_MDS_NO = 0x21
CPUID_FLUSH_L1D = 1 << 28


@pytest.fixture(scope="module")
def host_cpus():
    return 2


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True}


@pytest.fixture(scope="module", autouse=True)
def disable_smt(host):
    host.run(f"echo off > {SMT_CONTROL_PATH}")


@pytest.fixture(scope="module")
def offload_image(host):
    with start_idle_vm(host, HOST_CPU, accel=ON_ACCEL) as vm:
        return save_vm(vm)


def get_features(vm, cpu_index=0):
    path = vm.execute("query-cpus-fast")[cpu_index]["qom-path"]
    return [
        name
        for name in (*ALL_FEATURES, "fb-clear")
        if vm.execute("qom-get", {"path": path, "property": name})
    ]


def get_offloaded_hazards(vm):
    return sorted(name for name, is_offloaded in vm.query_epti()["offload"].items() if is_offloaded)


def hotplug_vcpu(vm):
    slot = next(slot for slot in vm.execute("query-hotpluggable-cpus") if "qom-path" not in slot)
    vm.execute("device_add", {"driver": slot["type"], "id": "hotplugged", **slot["props"]})


def test_a_cold_boot_adds_the_features_to_every_vcpu_and_a_weaker_policy_is_refused(host):
    policy_file = PolicyFile(host, "[epti]\noffload=on\n")
    with start_idle_vm(host, f"{policy_file.option} -cpu Nehalem -smp 1,maxcpus=2") as vm:
        hotplug_vcpu(vm)
        assert get_features(vm) == get_features(vm, 1) == ALL_FEATURES
        assert vm.get_policy() == ("require", "default")
        assert "offload: meltdown=yes mds=yes" in vm.execute_hmp("info epti")

        initial_info = vm.query_epti()
        for key in ("meltdown", "mds", "offload"):
            with pytest.raises(LabError, match=f"Cannot set {key}=off: the guest has rdctl-no and"):
                vm.execute("epti-set-policy", {key: "off", "exemptions": "allow"})
        assert vm.query_epti() == initial_info

        assert vm.execute_hmp("epti_set_policy force clear accept") == ""
        assert get_state_changes(vm.qmp)[-1]["offload"] == {"meltdown": True, "mds": True}
        assert "offload policy: accept (monitor)" in vm.execute_hmp("info epti")
        vm.set_policy("auto")
        vm.execute("system_reset")
        assert vm.get_policy() == ("require", "monitor")

        vm.execute("epti-set-policy", {"exemptions": "allow"})
        policy_file.write("[epti]\n")
        vm.wait_until(lambda: "policy-file-error" in vm.query_epti(), "the refusal")
        assert vm.query_epti()["exemptions"] == "deny"
        assert get_offloaded_hazards(vm) == ["mds", "meltdown"]


@pytest.mark.parametrize(
    ("accel", "options", "expected_hazards"),
    [
        ("kvm", IMMUNE_CPU, []),
        (ACCEPT_ACCEL, HOST_CPU, []),
        (ACCEPT_ACCEL, f"{IMMUNE_CPU},enforce", ["mds", "meltdown"]),
        (ON_ACCEL, f"{HOST_CPU},-mds-no", ["meltdown"]),
        (f"{ON_ACCEL},epti-mds=off", HOST_CPU, ["meltdown"]),
    ],
)
def test_the_guest_gets_only_features_that_are_enforced(host, accel, options, expected_hazards):
    with start_idle_vm(host, options, accel=accel) as vm:
        assert get_offloaded_hazards(vm) == expected_hazards
        features = get_features(vm)
        assert ("rdctl-no" in features) == ("meltdown" in expected_hazards)
        assert ("mds-no" in features) == ("mds" in expected_hazards)


@pytest.mark.parametrize(
    ("accel", "options", "expected_error"),
    [
        (ON_ACCEL, "-cpu host", "a guest with the CPU feature vmx"),
        (ON_ACCEL, f"{HOST_CPU},-arch-capabilities", "cannot have the feature arch-capabilities"),
        (
            f"{ON_ACCEL},epti=off",
            HOST_CPU,
            "rdctl-no on an affected CPU: its EPTI policy has meltdown=off",
        ),
        (f"{ACCEPT_ACCEL},epti-mds=off", IMMUNE_CPU, "its EPTI policy has mds=off"),
        ("kvm", FORCED_CPU, "its EPTI policy has offload=off"),
    ],
)
def test_a_start_is_refused_with_its_cause(host, accel, options, expected_error):
    assert expected_error in get_start_error(host, options, accel=accel)


def test_mds_is_offloaded_only_with_isolated_siblings(host):
    with override_host_setting(host, SMT_CONTROL_PATH, "on"):
        with start_idle_vm(host, accel=ON_ACCEL) as vm:
            assert get_offloaded_hazards(vm) == ["meltdown"]
        with start_idle_vm(host, accel=f"{ON_ACCEL},epti-offload-check-siblings=off") as vm:
            assert get_offloaded_hazards(vm) == ["mds", "meltdown"]
        error = get_start_error(host, IMMUNE_CPU, accel=ACCEPT_ACCEL)
        assert "sibling threads are not isolated" in error


def test_mds_no_keeps_an_implied_fb_clear(host):
    """The emulated CPUs lack FLUSH_L1D, so a preloaded library reports it to QEMU."""
    launcher = f"{build_preload_launcher(host, 'changed_kvm')} ADDED_CPUID_7_EDX={CPUID_FLUSH_L1D}"
    with start_idle_vm(host, "-cpu Nehalem,enforce", accel=ON_ACCEL, launcher=launcher) as vm:
        assert get_features(vm) == [*ALL_FEATURES, "fb-clear"]


def test_modules_that_do_not_enforce_offload_are_refused(host, offload_image):
    launcher = build_preload_launcher(host, "changed_kvm")
    launcher += f" REMOVED_EPTI_CAPABILITIES={OFFLOAD_AND_EXEMPTION_CAPABILITIES}"
    assert "do not enforce offload" in get_start_error(host, accel=ON_ACCEL, launcher=launcher)
    with start_idle_vm(host, accel="kvm,epti-exemptions=allow", launcher=launcher) as vm:
        assert vm.query_epti()["exemptions"] == "deny"

    with use_kvm_modules(host, "stock"):
        for error in (
            get_start_error(host, accel=ON_ACCEL),
            get_start_error(host, FORCED_CPU),
            get_load_error(host, offload_image, HOST_CPU, accel=ON_ACCEL),
        ):
            assert "the host's KVM has no EPTI" in error


def test_kvm_refuses_features_that_debians_qemu_forces_without_protection(host):
    command = build_command_line(host, f"{FORCED_CPU} -monitor stdio", variant="stock")
    with override_kvm_parameters(host, epti="off"):
        result = host.run(f"echo quit | {command}", check=False)
    assert result.status
    assert "failed to set MSR 0x10a" in result.stderr
    assert "refused IA32_ARCH_CAPABILITIES" in host.run("dmesg | tail").stdout


def test_an_incoming_guest_gets_the_features_that_it_booted_with(host, offload_image):
    assert SUBSECTION + BOTH_MITIGATIONS in host.read(offload_image)
    with start_idle_vm(host, f"{HOST_CPU} -incoming file:{offload_image}", accel=ON_ACCEL) as vm:
        assert wait_for_migration_end(vm) == "completed"
        assert (get_features(vm), get_offloaded_hazards(vm)) == (ALL_FEATURES, ["mds", "meltdown"])
        assert SUBSECTION + BOTH_MITIGATIONS in host.read(save_vm(vm))

    with start_idle_vm(host, "-cpu host") as vm:
        image_path = save_vm(vm)
    with start_idle_vm(host, f"-cpu host -incoming file:{image_path}", accel=ON_ACCEL) as vm:
        assert wait_for_migration_end(vm) == "completed"
        assert get_offloaded_hazards(vm) == []
        assert SUBSECTION not in host.read(save_vm(vm))


@pytest.mark.parametrize(
    ("accel", "options", "expected_error"),
    [
        ("kvm", HOST_CPU, "its EPTI policy has offload=off"),
        (f"{ON_ACCEL},epti-mds=off", HOST_CPU, "its EPTI policy has mds=off"),
        (ON_ACCEL, "-cpu host", "a guest with the CPU feature vmx"),
        (ACCEPT_ACCEL, "-cpu Nehalem", "lacks the feature arch-capabilities"),
        ("tcg,tb-size=16", "", "The accelerator is not KVM"),
    ],
)
def test_a_stream_is_refused_with_its_cause(host, offload_image, accel, options, expected_error):
    error = get_load_error(host, offload_image, options, accel=accel)
    assert "The incoming guest relies on EPTI's offload" in error
    assert expected_error in error


def test_a_named_model_has_the_subsection_only_if_it_booted_on_an_affected_host(host):
    with start_idle_vm(host, IMMUNE_CPU, accel=ACCEPT_ACCEL) as vm:
        assert SUBSECTION in host.read(save_vm(vm))
    # Debian's QEMU writes the same stream as on an immune host.
    with start_idle_vm(host, FORCED_CPU, variant="stock") as vm:
        image_path = save_vm(vm)
    with start_idle_vm(host, f"{IMMUNE_CPU} -incoming file:{image_path}", accel=ON_ACCEL) as vm:
        assert wait_for_migration_end(vm) == "completed"
        assert get_offloaded_hazards(vm) == ["mds", "meltdown"]
        assert b"configuration/epti" not in host.read(save_vm(vm))


def test_an_immune_host_adds_no_feature_that_the_guest_must_not_have(host):
    """A preloaded library makes QEMU treat the host as immune."""
    launcher = build_preload_launcher(host, "changed_kvm")
    launcher += f" ADDED_ARCH_CAPABILITIES={RDCL_NO_AND_MDS_NO}"
    accel = f"{ON_ACCEL},epti-mds=off"
    with start_idle_vm(host, "-cpu Nehalem", accel=accel, launcher=launcher) as vm:
        assert get_features(vm) == ["arch-capabilities", "rdctl-no"]

    with start_idle_vm(host, HOST_CPU, accel=accel) as vm:
        options = f"{HOST_CPU} -incoming file:{save_vm(vm)}"
    with start_idle_vm(host, options, accel=ON_ACCEL, launcher=launcher) as vm:
        assert wait_for_migration_end(vm) == "completed"
        assert get_features(vm) == ["arch-capabilities", "rdctl-no"]
        assert SUBSECTION + bytes([0b01]) in host.read(save_vm(vm))
