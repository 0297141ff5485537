"""QEMU reads a VM's policy from the file named after its UUID, at startup and at run time."""

import pytest
from support.idle_vm import (
    SANDBOX_OPTION,
    PolicyFile,
    format_policy_file,
    get_start_error,
    start_idle_vm,
)
from support.markers import skylake_by_default

pytestmark = skylake_by_default

UNPRIVILEGED_LAUNCHER = "setpriv --reuid=nobody --regid=nogroup --clear-groups"

FORMATTING_VARIANTS = [
    "\ufeff[epti]\r\nmeltdown=require\r\n",
    "\ufeff; Größe\n# meltdown=off\n\n[epti] # why\n  ; how\nmeltdown=require # for now\n",
    "  [epti]  \n\tmeltdown = require \t",
    "[epti]\r\n# a comment\r\nmeltdown=require\r",
]

INVALID_CONTENTS = {
    format_policy_file("requir"): "'meltdown' does not accept value 'requir'",
    format_policy_file(""): "'meltdown' does not accept value ''",
    "[epti]\nmeltdwn=require\n": "'meltdwn' is unexpected",
    "[epti]\nmds=on\n": "'mds' does not accept value 'on'",
    "[epti]\npassthrough=listed\ndevices=\n": "devices is missing or empty",
    "[epti]\ndevices=0000:03:00.0\n": "only with passthrough=listed",
    "[epti]\nmeltdown[de]=require\n": "'meltdown[de]' is unexpected",
    format_policy_file("require") + "meltdown=off\n": "'meltdown' is given twice",
    format_policy_file("auto") + "[other]\n": "the group [epti], and no other",
    "meltdown=require\n": "does not start with a group",
    "": "must have the group [epti]",
    format_policy_file("require").encode("utf-16"): "not UTF-8",
    "[epti]\n\0meltdown=require\n": "not UTF-8",
    "[epti]\n\x1b[2J" + "x" * 9000: "?[2Jxxx",
    format_policy_file("auto") + "#" * 65536: "larger than 65536 bytes",
}

UNREADABLE_FILE_COMMANDS = {
    "mkfifo": "not a regular file",
    "ln -s /dev/zero": "not a regular file",
    "ln -s absent": "No such file or directory",
    "install -m 600 /dev/null": "Permission denied",
}


@pytest.fixture(scope="module")
def vm_and_policy_file(host):
    """A sandboxed VM whose policy directory does not exist at startup, and its policy file."""
    host.run("chmod 666 /dev/kvm")
    policy_file = PolicyFile(host, directory="/run/later")
    accel = f"kvm,epti-policy-dir={policy_file.directory}"
    with start_idle_vm(
        host, f"{policy_file.option} {SANDBOX_OPTION}", accel=accel, launcher=UNPRIVILEGED_LAUNCHER
    ) as vm:
        assert vm.get_policy() == ("auto", "default")
        assert vm.query_epti()["policy-file"] == policy_file.path
        yield vm, policy_file


def apply_policy_file(vm, policy_file, mode, content=None):
    policy_file.write(content or format_policy_file(mode))
    vm.wait_until(lambda: vm.get_policy() == (mode, "file"), f"{content or mode!r}")
    vm.wait_until(lambda: "policy-file-error" not in vm.query_epti(), "the error to clear")


def wait_for_error(vm, expected_error):
    vm.wait_until(
        lambda: expected_error in vm.query_epti().get("policy-file-error", ""), expected_error
    )


def test_a_bom_crlf_comments_and_whitespace_are_accepted(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    for content in FORMATTING_VARIANTS:
        vm.set_policy("off")
        apply_policy_file(vm, policy_file, "require", content)


def test_an_invalid_file_causes_one_warning_and_no_policy_change(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    for content, expected_error in INVALID_CONTENTS.items():
        apply_policy_file(vm, policy_file, "require")
        policy_file.write(content)
        wait_for_error(vm, expected_error)
        assert vm.get_policy() == ("require", "file")
        assert len(vm.query_epti()["policy-file-error"]) < 300
    vm.host.run("sleep 1")
    assert vm.read_stderr().count(f"warning: EPTI policy file '{policy_file.path}'") == len(
        INVALID_CONTENTS
    )


def test_an_unreadable_file_does_not_change_the_policy(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    for command, expected_error in UNREADABLE_FILE_COMMANDS.items():
        apply_policy_file(vm, policy_file, "require")
        policy_file.replace_using_command(command)
        wait_for_error(vm, expected_error)
        assert vm.get_policy() == ("require", "file")


def test_file_removal_preserves_the_policy_and_an_empty_group_resets_it(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    apply_policy_file(vm, policy_file, "require")
    vm.host.run(f"rm -r {policy_file.directory}; sleep 1")
    assert vm.get_policy() == ("require", "file")
    policy_file.write("[epti]\n")
    vm.wait_until(lambda: vm.get_policy() == ("auto", "default"), "the default")


def test_the_monitor_overrides_the_file_until_the_file_is_replaced(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    apply_policy_file(vm, policy_file, "force")
    vm.set_policy("require")
    vm.host.run(f"chmod 444 {policy_file.path}; sleep 1")
    assert vm.get_policy() == ("require", "monitor")
    apply_policy_file(vm, policy_file, "force")


def test_a_file_takes_effect_before_a_resumed_guest_runs(vm_and_policy_file):
    vm, policy_file = vm_and_policy_file
    for mode in ("off", "require") * 2:
        policy_file.write(format_policy_file(mode))
        vm.execute("cont")
        assert vm.get_policy() == (mode, "file")
        vm.execute("stop")


def test_the_property_overrides_the_file(host):
    policy_file = PolicyFile(host, format_policy_file("off"))
    with start_idle_vm(host, policy_file.option, accel="kvm,epti=require") as vm:
        assert vm.get_policy() == ("require", "property")
        policy_file.write(format_policy_file("auto"))
        vm.execute("cont")
        assert vm.get_policy() == ("require", "property")


def test_qemu_exits_at_startup_on_an_invalid_file(host):
    policy_file = PolicyFile(host, format_policy_file("requir"))
    expected_error = INVALID_CONTENTS[format_policy_file("requir")]
    assert f"EPTI policy file '{policy_file.path}': Parameter {expected_error}" in get_start_error(
        host, policy_file.option
    )


@pytest.mark.parametrize("command", ["mkfifo", "install -m 600 /dev/null"])
def test_qemu_exits_at_startup_on_an_unreadable_file(host, command):
    host.run("chmod 666 /dev/kvm")
    policy_file = PolicyFile(host)
    policy_file.replace_using_command(command)
    error_message = get_start_error(host, policy_file.option, launcher=UNPRIVILEGED_LAUNCHER)
    assert policy_file.path in error_message
    assert UNREADABLE_FILE_COMMANDS[command] in error_message
