"""The migration stream equals that of Debian's QEMU, except for a subsection under `require`."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from eptilab import abi
from eptilab.abi import Status
from eptilab.errors import LabError
from eptilab.migration import enable_capabilities
from support.busy_guest import BUSY_GUEST_CONFIG, assert_intact_and_protected, boot_busy_guest
from support.guest_migration import migrate_guest, start_destination
from support.host_settings import override_kvm_parameters, use_kvm_modules
from support.idle_vm import (
    PolicyFile,
    build_preload_launcher,
    format_policy_file,
    get_load_error,
    get_migration_status,
    get_start_error,
    save_vm,
    start_idle_vm,
    wait_for_migration_end,
)
from support.linux_guest import is_secret_readable
from support.markers import build_full_param, skylake_by_default
from support.programs import build_guest32

pytestmark = skylake_by_default

REQUIRE_ACCEL = "kvm,epti=require"
OFF_ACCEL = "kvm,epti=off"
WOULD_BLOCK_ERROR = "EPTI cannot protect the incoming guest (guest-32bit)"
SUBSECTION_NAME = b"configuration/epti-require"
SUBSECTION = bytes([5, len(SUBSECTION_NAME)]) + SUBSECTION_NAME + (1).to_bytes(4)

OMITTED_DEVICES = {"ccid-card-emulated", "ccid-card-passthru"}

DEVICE_OPTIONS = " ".join(
    [
        "-blockdev null-co,node-name=disk -device virtio-blk-pci,drive=disk",
        "-netdev hubport,id=net,hubid=0 -device virtio-net-pci,netdev=net",
        "-device virtio-balloon -device virtio-rng -device virtio-scsi -device virtio-serial",
        "-device virtio-vga -device qemu-xhci -device usb-tablet",
    ]
)


@contextmanager
def start_incoming_vm(host, options="", capabilities=(), exit_on_error=False, **command_options):
    with start_idle_vm(host, f"{options} -incoming defer", **command_options) as vm:
        enable_capabilities(vm, *capabilities)
        vm.execute("migrate-incoming", {"uri": vm.uri, "exit-on-error": exit_on_error})
        yield vm


def list_device_types(vm):
    return {
        type_info["name"] for type_info in vm.execute("qom-list-types", {"implements": "device"})
    }


def migrate_vm(source, target):
    source.execute("migrate", {"uri": target.uri})
    assert wait_for_migration_end(source) == "completed"
    assert wait_for_migration_end(target) == "completed"


@pytest.fixture(scope="module")
def require_image(host):
    with override_kvm_parameters(host, epti="require"), start_idle_vm(host) as vm:
        return save_vm(vm)


def capture_stream(host, options, **command_options):
    """Return the sections of a VM's stream, and the trailing JSON description of their fields."""
    with start_idle_vm(host, options, **command_options) as vm:
        sections, json_prefix, description = host.read(save_vm(vm)).rpartition(b'{"configuration"')
    # Remove the 4-byte length field that precedes the description.
    return sections[:-4], json_prefix + description


def test_only_require_changes_the_stream(host):
    # With a CPU, the stream contains timestamps, so no two streams are equal.
    options = "-machine none"
    stock_stream = capture_stream(host, options, variant="stock")
    assert capture_stream(host, options) == stock_stream

    require_sections, _ = capture_stream(host, options, accel=REQUIRE_ACCEL)
    assert require_sections.index(SUBSECTION) < require_sections.index(b"\x03ram")
    assert require_sections.replace(SUBSECTION, b"") == stock_stream[0]


@pytest.mark.full
@pytest.mark.parametrize("machine", ["pc", "q35"])
def test_a_full_machine_has_the_same_fields_as_in_debians_qemu(host, machine):
    options = f"-machine {machine} {DEVICE_OPTIONS}"
    stock_sections, stock_description = capture_stream(host, options, variant="stock")
    sections, description = capture_stream(host, options, accel="kvm,epti=force")
    assert description == stock_description
    assert len(sections) == len(stock_sections)


@pytest.mark.parametrize("machine", [pytest.param("pc", marks=pytest.mark.full), "q35"])
def test_a_vm_migrates_to_debians_qemu_and_back(host, machine):
    options = f"-machine {machine} {DEVICE_OPTIONS}"
    with (
        start_idle_vm(host, options) as first_vm,
        start_incoming_vm(host, options, variant="stock") as second_vm,
    ):
        assert first_vm.execute("query-machines") == second_vm.execute("query-machines")
        assert list_device_types(second_vm) - list_device_types(first_vm) <= OMITTED_DEVICES
        migrate_vm(first_vm, second_vm)
        with start_incoming_vm(host, options) as third_vm:
            migrate_vm(second_vm, third_vm)
            assert third_vm.get_policy() == ("auto", "default")


def test_the_destination_inherits_and_propagates_require(host, require_image):
    with (
        override_kvm_parameters(host, epti="off"),
        start_idle_vm(host, f"-incoming file:{require_image}") as vm,
    ):
        assert wait_for_migration_end(vm) == "completed"
        assert vm.get_policy() == ("require", "migration")
        assert SUBSECTION in host.read(save_vm(vm))


def test_a_destination_with_explicit_off_rejects_the_stream(host, require_image):
    policy_file = PolicyFile(host, format_policy_file("off"))
    expected_error = "The incoming guest requires EPTI: This VM was given meltdown=off (by file)"
    assert expected_error in get_load_error(host, require_image, policy_file.option)


def test_a_destination_on_stock_kvm_rejects_the_stream(host, require_image):
    with use_kvm_modules(host, "stock"):
        assert "the host's KVM has no EPTI" in get_load_error(host, require_image)


@pytest.mark.parametrize("postcopy", [False, pytest.param(True, marks=pytest.mark.full)])
def test_debians_qemu_rejects_the_stream_and_the_source_keeps_running(host, postcopy):
    capabilities = ["postcopy-ram"] * postcopy
    with (
        start_idle_vm(host, accel=REQUIRE_ACCEL) as source,
        start_incoming_vm(
            host, capabilities=capabilities, exit_on_error=True, variant="stock"
        ) as target,
    ):
        enable_capabilities(source, *capabilities)
        source.execute("cont")
        source.execute("migrate", {"uri": target.uri})
        assert wait_for_migration_end(source) == "failed"
        assert source.get_run_state() == "running"
        assert "load of migration failed" in target.process.wait(check=False).stderr


def test_postcopy_waits_for_the_destinations_reply(host):
    """The listener reads the whole stream and never replies, which simulates a slow link."""
    with start_idle_vm(host, accel=REQUIRE_ACCEL) as source:
        listener_process = host.start(
            f"exec socat -u UNIX-LISTEN:{source.name}.link OPEN:/dev/null"
        )
        host.run(f"until [ -S {source.name}.link ]; do sleep 0.1; done")
        enable_capabilities(source, "postcopy-ram")
        source.execute("cont")
        source.execute("migrate", {"uri": f"unix:{source.name}.link"})
        source.execute("migrate-start-postcopy")
        source.wait_until(lambda: get_migration_status(source) != "setup", "the setup")
        host.run("sleep 0.5")
        assert get_migration_status(source) == "active"
        listener_process.kill()
        assert wait_for_migration_end(source) == "failed"
        assert source.get_run_state() == "running"


def test_postcopy_transfers_require(host):
    with (
        start_idle_vm(host, "-monitor stdio", accel=REQUIRE_ACCEL) as source,
        start_incoming_vm(host, capabilities=["postcopy-ram"]) as target,
    ):
        enable_capabilities(source, "postcopy-ram", "events")
        source.execute("migrate-set-parameters", {"max-bandwidth": 4096})
        # Send both commands in one write. Otherwise precopy may finish between them.
        source.process.write(f"migrate -d {target.uri}\nmigrate_start_postcopy\n".encode())
        assert wait_for_migration_end(source) == "completed"
        assert {"status": "postcopy-active"} in [event.get("data") for event in source.qmp.events]
        assert target.get_policy() == ("require", "migration")


def test_require_cannot_be_set_during_an_outgoing_migration(host):
    policy_file = PolicyFile(host)
    with start_idle_vm(host, policy_file.option) as source, start_incoming_vm(host) as target:
        enable_capabilities(source, "pause-before-switchover")
        source.execute("migrate", {"uri": target.uri})
        with pytest.raises(LabError, match="during an outgoing migration"):
            source.set_policy("require")

        policy_file.write(format_policy_file("require"))
        source.wait_until(lambda: "policy-file-error" in source.query_epti(), "the deferral")
        assert source.get_policy() == ("auto", "default")
        source.execute("migrate_cancel")
        source.wait_until(lambda: source.get_policy() == ("require", "file"), "the file")


def test_require_depends_on_the_configuration_section(host):
    policy_file = PolicyFile(host)
    # Debian's QEMU aborts if it writes the VM description of a stream without configuration.
    options = "-global migration.send-configuration=off -machine suppress-vmdesc=on"
    with start_idle_vm(host, f"{policy_file.option} {options}") as vm:
        # QEMU reads the file before it migrates, without waiting for its next poll.
        policy_file.write(format_policy_file("require"))
        with pytest.raises(LabError, match="send-configuration=off"):
            save_vm(vm)
        vm.set_policy("auto")
        assert SUBSECTION_NAME not in host.read(save_vm(vm))


def test_a_snapshot_restores_require(host):
    host.run("qemu-img create -f qcow2 snapshots.qcow2 1M")
    disk_option = "-drive if=none,file=snapshots.qcow2"
    with start_idle_vm(host, disk_option) as vm:
        assert vm.execute_hmp("savevm relaxed") == ""
        vm.set_policy("require")
        assert vm.execute_hmp("savevm strict") == ""
        assert vm.execute_hmp("loadvm relaxed") == ""
        assert vm.get_policy() == ("require", "monitor")
        vm.set_policy("auto")
        assert vm.execute_hmp("loadvm strict") == ""
        assert vm.get_policy() == ("require", "migration")
    assert "meltdown=off" in get_start_error(
        host, f"{disk_option} -loadvm strict", accel="kvm,epti=off"
    )


@pytest.mark.full
def test_an_inherited_require_hides_the_kernel_if_the_default_is_off(host):
    config = replace(BUSY_GUEST_CONFIG, qemu="epti", accel="kvm,dirty-ring-size=4096")
    with (
        boot_busy_guest(host, config) as first_vm,
        start_destination(host, config, epti="off") as second_vm,
    ):
        first_vm.qmp.execute("epti-set-policy", {"meltdown": "require"})
        migrate_guest(first_vm, second_vm)
        assert_intact_and_protected(second_vm, Status("require", "protected", "none", "root"))

        second_vm.qmp.execute("epti-set-policy", {"meltdown": "auto"})
        with start_destination(host, config, epti="off") as third_vm:
            migrate_guest(second_vm, third_vm, live=False)
            assert is_secret_readable(third_vm)


@pytest.fixture(scope="module")
def guest32_options(host):
    """QEMU's options for a guest that EPTI cannot protect. Its second vCPU stays offline."""
    return f"-cpu host -smp 2 -bios qboot.rom -kernel {host.put_once(build_guest32())}"


def get_iteration_count(vm):
    """Return the loop counter in EBX, or None if the guest is not in user mode."""
    registers = vm.execute_hmp("info registers")
    return registers.partition("EBX=")[2][:8] if "CPL=3" in registers else None


def assert_runs_user_code(vm):
    iteration_count = get_iteration_count(vm)
    vm.wait_until(
        lambda: get_iteration_count(vm) not in (None, iteration_count), "the guest's process"
    )
    assert vm.get_run_state() == "running"


@contextmanager
def start_guest32(host, options, capabilities=()):
    with start_idle_vm(host, options, accel=OFF_ACCEL) as vm:
        enable_capabilities(vm, *capabilities)
        vm.execute("cont")
        assert_runs_user_code(vm)
        yield vm


def wait_until_blocked(vm):
    vm.execute("cont")
    vm.wait_until(lambda: vm.get_run_state() == "paused", "the pause")
    assert vm.query_epti()["meltdown"]["state"] == "blocked"


def assert_resumes_under_auto(vm):
    vm.set_policy("auto")
    vm.execute("cont")
    assert_runs_user_code(vm)


def assert_migration_refused(target):
    assert wait_for_migration_end(target) == "failed"
    assert WOULD_BLOCK_ERROR in target.execute("query-migrate")["error-desc"]


def get_prediction(vm):
    stats = vm.qmp.query_stats("vm")[0]
    return tuple(
        abi.get_enum_names(enum_name)[stats[f"qemu_epti_require_{enum_name}"]]
        for enum_name in ("state", "reason")
    )


@pytest.mark.parametrize(
    ("policy_source", "capabilities"),
    [
        ("property", ["return-path"]),
        build_full_param("file", ["return-path"]),
        build_full_param("default", ["return-path"]),
        build_full_param("monitor", ["return-path", "multifd"]),
        build_full_param("property", ["postcopy-ram"]),
    ],
)
def test_precopy_fails_and_the_source_runs_if_the_destination_would_block_the_guest(
    host, guest32_options, policy_source, capabilities
):
    policy_file = PolicyFile(host)
    options = f"{guest32_options} {policy_file.option}"
    with (
        start_guest32(host, options, capabilities) as source,
        override_kvm_parameters(host, epti="require" if policy_source == "default" else "off"),
        start_incoming_vm(
            host,
            options,
            capabilities,
            accel=REQUIRE_ACCEL if policy_source == "property" else "kvm",
        ) as target,
    ):
        if policy_source == "file":
            policy_file.write(format_policy_file("require"))
        if policy_source == "monitor":
            target.set_policy("require")
        source.execute("migrate", {"uri": target.uri})
        assert wait_for_migration_end(source) == "failed"
        assert_migration_refused(target)
        assert target.get_policy() == ("require", policy_source)
        assert_runs_user_code(source)


@pytest.mark.full
def test_the_destination_checks_the_guest_if_the_stream_sets_require(host, guest32_options):
    with (
        start_guest32(host, guest32_options) as source,
        start_incoming_vm(host, guest32_options) as target,
    ):
        source.set_policy("require")
        wait_until_blocked(source)
        source.execute("migrate", {"uri": target.uri})
        assert_migration_refused(target)
        assert target.get_policy() == ("require", "migration")
        # Without a return path, the source is not notified of the refusal.
        assert wait_for_migration_end(source) == "completed"
        assert_resumes_under_auto(source)


@pytest.mark.full
def test_a_destination_under_auto_accepts_the_guest(host, guest32_options):
    with (
        start_guest32(host, guest32_options) as source,
        start_incoming_vm(host, guest32_options) as target,
    ):
        assert get_prediction(source) == ("blocked", "guest-32bit")
        assert source.query_epti()["meltdown"]["reason"] == "policy-off"
        assert get_prediction(target) == ("unknown", "none")
        migrate_vm(source, target)
        target.execute("cont")
        assert_runs_user_code(target)
        assert get_prediction(target) == ("blocked", "guest-32bit")


@pytest.mark.full
def test_a_kvm_without_the_prediction_ioctl_accepts_and_blocks_the_guest(host, guest32_options):
    launcher = build_preload_launcher(host, "older_kvm")
    with (
        start_guest32(host, guest32_options) as source,
        start_incoming_vm(host, guest32_options, accel=REQUIRE_ACCEL, launcher=launcher) as target,
    ):
        migrate_vm(source, target)
        assert get_prediction(target) == ("unknown", "none")
        wait_until_blocked(target)


@pytest.mark.full
def test_a_postcopy_is_not_checked_before_its_memory_is_transferred(host, guest32_options):
    capabilities = ["postcopy-ram"]
    # QEMU flushes a whole buffer ten times a second at any bandwidth, so use nonzero pages.
    host.run("yes | head -c 8M > nonzero-pages")
    options = f"{guest32_options} -device loader,file=nonzero-pages,addr=0x400000,force-raw=on"
    with (
        start_guest32(host, options, capabilities) as source,
        start_incoming_vm(host, options, capabilities, accel=REQUIRE_ACCEL) as target,
    ):
        bandwidth_parameters = {"max-bandwidth": 4096, "max-postcopy-bandwidth": 4096}
        source.execute("migrate-set-parameters", bandwidth_parameters)
        # The emulator skips idle time, which would make the bandwidth limit ineffective.
        busy_loop = host.start("exec nice -n 19 sh -c 'while :; do :; done'")
        source.execute("migrate", {"uri": target.uri})
        source.execute("migrate-start-postcopy")
        try:
            target.wait_until(lambda: target.get_run_state() == "paused", "the switch to postcopy")
            assert get_prediction(target) == ("unknown", "none")
            assert get_migration_status(target) == "postcopy-active"
        finally:
            busy_loop.kill()

        source.execute("migrate-set-parameters", {"max-postcopy-bandwidth": 0})
        assert (wait_for_migration_end(source), wait_for_migration_end(target)) == (
            "completed",
            "completed",
        )
        wait_until_blocked(target)
        assert_resumes_under_auto(target)


@pytest.mark.full
def test_a_blocked_guest_loads_from_a_saved_image_and_a_snapshot(host, guest32_options):
    """The image and the snapshot contain `require`, so a refusal would make them unloadable."""
    host.run("qemu-img create -f qcow2 guest32.qcow2 1M")
    options = f"{guest32_options} -drive if=none,file=guest32.qcow2"
    with start_guest32(host, options) as vm:
        vm.set_policy("require")
        wait_until_blocked(vm)
        iteration_count = get_iteration_count(vm)
        assert vm.execute_hmp("savevm blocked") == ""
        image_path = save_vm(vm)

    for load_option in (
        f"-incoming file:{image_path}",
        f"-incoming 'exec:cat {image_path}'",
        "-loadvm blocked",
    ):
        with start_idle_vm(host, f"{options} {load_option}") as vm:
            vm.wait_until(lambda vm=vm: vm.get_run_state() != "inmigrate", "the load")
            assert get_iteration_count(vm) == iteration_count
            wait_until_blocked(vm)
            assert_resumes_under_auto(vm)
