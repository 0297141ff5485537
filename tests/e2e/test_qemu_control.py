"""QEMU's properties, monitor commands and event, and its refusal of `require` on some hosts."""

import itertools
import re
import zlib

import pytest
import runner
from eptilab import abi
from eptilab.builders import qemu_binary
from eptilab.errors import LabError
from eptilab.guest import GuestConfig
from eptilab.polling import wait_until_on_host_clock
from support.host_settings import override_kvm_parameters, use_kvm_modules
from support.idle_vm import (
    PolicyFile,
    build_preload_launcher,
    format_policy_file,
    get_start_error,
    get_state_changes,
    start_idle_vm,
)
from support.linux_guest import assert_kernel_hidden, boot_linux, is_secret_readable
from support.markers import skylake_by_default

pytestmark = skylake_by_default

EVENT_BURST_SIZE = 128
EVENTS_PER_SECOND = 10
KVM_HISTORY_LENGTH = 64


def build_meltdown_status(policy, state, reason="none", tracking="none"):
    return {"policy": policy, "state": state, "reason": reason, "tracking": tracking}


def get_event_fields(epti_info):
    return {key: epti_info[key] for key in ("sequence", "meltdown", "mds", "exemptions", "offload")}


def test_each_policy_source_controls_whether_a_guest_leaks(host):
    policy_file = PolicyFile(host, format_policy_file("require"))
    config = GuestConfig(qemu="epti", qemu_arguments=policy_file.option.split())
    with boot_linux(host, config, epti="off") as guest:
        qmp = guest.qmp

        def get_policy_source():
            return qmp.execute("query-epti")["meltdown-source"]

        assert_kernel_hidden(guest)
        epti_info = qmp.execute("query-epti")
        assert epti_info["meltdown"] == build_meltdown_status(
            "require", "protected", tracking="root"
        )
        assert guest.stats()["epti_managed"] == 1

        qmp.execute("epti-set-policy", {"meltdown": "off"})
        assert is_secret_readable(guest)

        policy_file.write(format_policy_file("auto"))
        wait_until_on_host_clock(host, lambda: get_policy_source() == "file", "the new file")
        assert_kernel_hidden(guest)

        qmp.execute_hmp("epti_set_policy off")
        assert is_secret_readable(guest)

        events = get_state_changes(qmp)
        final_epti_info = qmp.execute("query-epti")
        assert events[-1] == get_event_fields(final_epti_info)
        sequence_numbers = [event["sequence"] for event in events]
        assert sequence_numbers == list(range(sequence_numbers[0], final_epti_info["sequence"] + 1))
        assert "protected" in [event["meltdown"]["state"] for event in events]


def test_require_pauses_a_32_bit_guest_until_the_policy_is_relaxed(host):
    runner.build_images()
    image_name = host.put_once(runner.IMAGE_DIRECTORY / "unsupported32.flat")
    options = f"-cpu host -m 32 -bios qboot.rom -kernel {image_name} -serial stdio"
    with start_idle_vm(host, options, accel="kvm,epti=require") as vm:
        for _ in range(2):
            vm.execute("cont")
            vm.wait_until(lambda: vm.get_run_state() == "paused", "the pause")
        assert vm.query_epti()["meltdown"] == build_meltdown_status(
            "require", "blocked", "guest-32bit"
        )
        assert get_state_changes(vm.qmp)[-1] == get_event_fields(vm.query_epti())
        event_names = [event["event"] for event in vm.qmp.events]
        assert event_names[-4:] == ["EPTI_STATE_CHANGED", "STOP", "RESUME", "STOP"]
        assert vm.read_stderr().count("EPTI cannot protect the guest (guest-32bit)") == 1
        assert vm.process.stdout == b""

        # The next boot may use another kernel, so the guest must run until detection blocks it.
        vm.execute("system_reset")
        vm.wait_until(lambda: "EIP=0000fff0" in vm.execute_hmp("info registers"), "the reset")
        vm.execute("cont")
        vm.wait_until(lambda: vm.get_run_state() == "paused", "the pause")
        assert [event["meltdown"]["state"] for event in get_state_changes(vm.qmp)[-2:]] == [
            "pending",
            "blocked",
        ]
        assert "EIP=0000fff0" not in vm.execute_hmp("info registers")

        vm.set_policy("auto")
        vm.execute("cont")
        assert vm.process.read_line().startswith("PASS")
        assert vm.get_run_state() == "running"
        assert vm.query_epti()["meltdown"] == build_meltdown_status(
            "auto", "exposed", "guest-32bit"
        )


def test_monitor_commands_query_and_set_the_policy(host):
    with override_kvm_parameters(host, epti="force"), start_idle_vm(host) as vm:
        epti_info = vm.query_epti()
        assert epti_info["meltdown"] == build_meltdown_status("force", "pending")
        assert epti_info["meltdown-source"] == "default"
        assert all(
            epti_info["host"][host_flag] for host_flag in ("affected", "supported", "vmfunc")
        )
        assert epti_info["host"]["nested"] is False
        assert "policy-file" not in epti_info

        vm.execute("epti-set-policy")
        with pytest.raises(LabError, match="'meltdown' does not accept value 'on'"):
            vm.set_policy("on")
        assert "invalid parameter value: on" in vm.execute_hmp("epti_set_policy on")
        assert vm.query_epti() == epti_info

        vm.set_policy("off")
        vm.set_policy("off")
        exposed_status = build_meltdown_status("off", "exposed", "policy-off")
        (state_change,) = get_state_changes(vm.qmp)
        assert (state_change["sequence"], state_change["meltdown"]) == (
            epti_info["sequence"] + 1,
            exposed_status,
        )
        assert vm.execute_hmp("info epti").splitlines()[:3] == [
            "meltdown policy: off (monitor)",
            "meltdown state: exposed",
            "meltdown reason: policy-off",
        ]


def test_each_setting_has_an_independent_source(host):
    def get_settings():
        epti_info = vm.query_epti()
        modes = {key: epti_info[key]["policy"] for key in ("meltdown", "mds")}
        modes["passthrough"] = epti_info["passthrough"]
        return [f"{mode} {epti_info[f'{key}-source']}" for key, mode in modes.items()]

    def replace_file(content):
        policy_file.write(content)
        vm.execute("cont")
        vm.execute("stop")

    policy_file = PolicyFile(host, "[epti]\nmds=clear\npassthrough=listed\ndevices=a, b\n")
    with (
        override_kvm_parameters(host, epti_mds="off"),
        start_idle_vm(host, policy_file.option) as vm,
    ):
        assert get_settings() == ["auto default", "clear file", "listed file"]
        assert vm.qmp.query_stats("vm")[0]["qemu_epti_devices"] == zlib.crc32(b"a,b,")
        assert "qemu_epti_passthrough (instant): 2" in vm.execute_hmp("info stats vm")

        vm.execute("epti-set-policy", {"mds": "auto"})
        assert get_settings() == ["auto default", "auto monitor", "listed file"]
        assert get_state_changes(vm.qmp)[-1]["mds"]["policy"] == "auto"
        vm.execute_hmp("epti_set_policy force clear")
        assert "mds policy: clear (monitor)" in vm.execute_hmp("info epti")

        initial_info = vm.query_epti()
        for invalid_arguments in (
            {"passthrough": "listed"},
            {"devices": ["a"]},
            {"core-scheduling": True},
        ):
            with pytest.raises(LabError, match=r"[Dd]evices|no core scheduling"):
                vm.execute("epti-set-policy", {"meltdown": "off", **invalid_arguments})
        assert vm.query_epti() == initial_info

        replace_file("[epti]\n")
        assert get_settings() == ["auto default", "off default", "allow default"]

    with start_idle_vm(
        host, policy_file.option, accel="kvm,epti-mds=clear,epti-passthrough=deny"
    ) as vm:
        replace_file("[epti]\nmeltdown=off\nmds=off\npassthrough=allow\n")
        assert get_settings() == ["off file", "clear property", "deny property"]


@pytest.mark.full
def test_exemptions_are_set_by_each_source(host):
    def get_exemptions():
        epti_info = vm.query_epti()
        return epti_info["exemptions"], epti_info["exemptions-source"]

    policy_file = PolicyFile(host, "[epti]\nexemptions=deny\n")
    with (
        override_kvm_parameters(host, epti_exemptions="allow"),
        start_idle_vm(host, policy_file.option) as vm,
    ):
        assert get_exemptions() == ("deny", "file")
        policy_file.write("[epti]\n")
        vm.wait_until(lambda: get_exemptions() == ("allow", "default"), "the new file")
        assert vm.execute_hmp("epti_set_policy -e deny") == ""
        assert "exemptions: deny (monitor)" in vm.execute_hmp("info epti")
        assert get_state_changes(vm.qmp)[-1] == get_event_fields(vm.query_epti())
        assert "No setting was given" in vm.execute_hmp("epti_set_policy")
    with start_idle_vm(host, accel="kvm,epti-exemptions=allow") as vm:
        assert get_exemptions() == ("allow", "property")


@pytest.mark.full
def test_without_microcode_only_meltdown_is_offloaded(host):
    accel = "kvm,epti-offload=on"
    with start_idle_vm(host, accel=accel) as vm:
        assert vm.query_epti()["offload"] == {"meltdown": True, "mds": False}
    assert "has no microcode" in get_start_error(
        host, "-cpu qemu64,+arch-capabilities,+mds-no", accel=accel
    )


def test_the_schema_lists_kvms_values_in_order(host, tmp_path):
    qemu_binary.stage_patched_files(tmp_path)
    schema_text = (tmp_path / "qapi/epti.json").read_text()
    kvm_enum_names = {"MeltdownMode": "policy", "MdsMode": "mds", "ExemptionState": "exemptions"}
    kvm_enum_names |= {
        qapi_enum_name: qapi_enum_name.lower() for qapi_enum_name in ("State", "Reason", "Tracking")
    }
    for qapi_enum_name, kvm_enum_name in kvm_enum_names.items():
        match = re.search(
            rf"'enum': 'Epti{qapi_enum_name}',\s+'data': \[(.*?)\]", schema_text, re.DOTALL
        )
        value_names = dict(enumerate(re.findall(r"'(.*?)'", match[1])))
        assert abi.get_enum_names(kvm_enum_name).items() <= value_names.items()


def test_a_burst_of_changes_is_coalesced_and_ends_with_the_current_state(host):
    change_count = 4 * EVENT_BURST_SIZE
    modes = itertools.islice(itertools.cycle(("off", "auto", "force")), change_count)
    commands = "".join(f"epti_set_policy {mode}\n" for mode in modes)
    with start_idle_vm(host, "-monitor stdio") as vm:
        first_sequence = vm.query_epti()["sequence"] + 1
        last_sequence = first_sequence + change_count - 1
        vm.process.write(commands.encode())
        vm.wait_until(lambda: vm.query_epti()["sequence"] == last_sequence, "the switches")
        vm.wait_until(
            lambda: get_state_changes(vm.qmp)[-1] == get_event_fields(vm.query_epti()),
            "the last event",
        )

        sequence_numbers = [event["sequence"] for event in get_state_changes(vm.qmp)]
        assert sequence_numbers[:EVENT_BURST_SIZE] == list(
            range(first_sequence, first_sequence + EVENT_BURST_SIZE)
        )
        assert sequence_numbers == sorted(set(sequence_numbers))
        # QEMU does not replay KVM's status history after the burst.
        assert (
            sum(
                sequence_number > last_sequence - KVM_HISTORY_LENGTH
                for sequence_number in sequence_numbers
            )
            < KVM_HISTORY_LENGTH // 2
        )
        timestamps = [event["timestamp"]["seconds"] for event in vm.qmp.events]
        max_event_count = EVENT_BURST_SIZE + EVENTS_PER_SECOND * (
            timestamps[-1] - timestamps[0] + 1
        )
        assert len(sequence_numbers) <= max_event_count < change_count


def test_enum_values_of_a_newer_kvm_are_reported_as_unknown(host):
    with start_idle_vm(host, launcher=build_preload_launcher(host, "newer_kvm")) as vm:
        unknown_status = dict.fromkeys(("state", "reason", "tracking"), "unknown")
        vm.set_policy("off")
        assert vm.query_epti()["meltdown"] == unknown_status
        assert get_state_changes(vm.qmp)[-1]["meltdown"] == unknown_status
        assert "policy: unknown" in vm.execute_hmp("info epti")
        assert "reason: unknown" in vm.execute_hmp("info epti")


@pytest.mark.parametrize(
    ("accel", "expected_message"),
    [
        ("kvm,epti=on", "'epti' does not accept value 'on'"),
        ("kvm,epti-policy-dir=", "'epti-policy-dir' must not be empty"),
        ("kvm,epti=require,device=/job/absent -accel tcg", "the accelerator is not KVM"),
        ("kvm -accel kvm,epti=require", "another -accel option is in use"),
    ],
)
def test_an_accelerator_that_would_ignore_the_policy_does_not_start(host, accel, expected_message):
    assert expected_message in get_start_error(host, accel=accel)


def test_tcg_runs_unless_the_file_requires_protection(host):
    policy_file = PolicyFile(host, format_policy_file("require"))
    assert "the accelerator is not KVM" in get_start_error(host, policy_file.option, accel="tcg")
    policy_file.write(format_policy_file("auto"))
    with start_idle_vm(host, policy_file.option, accel="tcg,tb-size=16") as vm:
        assert vm.query_epti()["meltdown"] == build_meltdown_status("auto", "unknown", "no-kvm")


def test_stock_kvm_is_never_reported_as_protected(host):
    expected_error = "Cannot meet meltdown=require: the host's KVM has no EPTI"
    policy_file = PolicyFile(host)
    with use_kvm_modules(host, "stock"):
        with start_idle_vm(host, policy_file.option) as vm:
            vm.execute("cont")
            assert vm.query_epti()["meltdown"] == build_meltdown_status(
                "off", "exposed", "no-modules"
            )
            assert vm.read_stderr() == ""

            vm.set_policy("force")
            with pytest.raises(LabError, match=expected_error):
                vm.set_policy("require")
            policy_file.write(format_policy_file("require"))
            vm.wait_until(
                lambda: vm.query_epti().get("policy-file-error") == expected_error, "the refusal"
            )
            assert vm.query_epti()["meltdown"] == build_meltdown_status(
                "force", "exposed", "no-modules"
            )
            assert "host" not in vm.query_epti()
        assert f"'{policy_file.path}': {expected_error}" in get_start_error(
            host, policy_file.option
        )
        assert expected_error in get_start_error(host, accel="kvm,epti=require")


def test_a_host_without_ept_refuses_require(host):
    expected_error = "lacks a required feature"
    with use_kvm_modules(host, "epti", "ept=0", "epti=require"):
        assert expected_error in get_start_error(host)
        with start_idle_vm(host, accel="kvm,epti=auto") as vm:
            with pytest.raises(LabError, match=expected_error):
                vm.set_policy("require")
            assert vm.query_epti()["meltdown"] == build_meltdown_status(
                "auto", "exposed", "host-unsupported"
            )
        # libvirt probes the binary with this machine type.
        with start_idle_vm(host, "-machine none") as vm:
            assert vm.execute("query-kvm")["enabled"]
