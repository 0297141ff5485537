"""QEMU enforces the passthrough mode for real VFIO devices, and core scheduling for vCPUs.

These tests require features that Debian's kernel does not have: iommufd, a mediated device,
no-IOMMU mode and core scheduling.
"""

import itertools
from contextlib import contextmanager

import pytest
from eptilab.errors import LabError
from eptilab.iommu_host import IommuHostConfig, iommu_host
from support.assigned_devices import (
    FIRST_DEVICE,
    HOST_DEVICES,
    IOMMU_BYPASS_DEVICE,
    MDEV_UUID,
    PCI_DEVICES_DIRECTORY,
    SECOND_DEVICE,
    SHARED_GROUP_DEVICE,
    bind_to_vfio,
    count_open_vfio_devices,
    create_mdev,
    get_core_cookies,
)
from support.idle_vm import SANDBOX_OPTION, PolicyFile, get_start_error, start_idle_vm

pytestmark = pytest.mark.full

MACHINE_OPTIONS = "-machine q35 -object iommufd,id=io -device pcie-pci-bridge,id=slots"
VIOMMU_OPTION = "-device intel-iommu,caching-mode=on"
# Maps each VFIO backend to the device's QEMU properties and the device's name.
BACKENDS = {
    "container": ({"host": FIRST_DEVICE}, FIRST_DEVICE),
    "iommufd": ({"host": FIRST_DEVICE, "iommufd": "io"}, FIRST_DEVICE),
    "descriptor": ({"fd": "9", "iommufd": "io"}, FIRST_DEVICE),
    "mdev": ({"sysfsdev": f"/sys/bus/mdev/devices/{MDEV_UUID}"}, MDEV_UUID),
    "mdev-iommufd": (
        {"sysfsdev": f"/sys/bus/mdev/devices/{MDEV_UUID}", "iommufd": "io"},
        MDEV_UUID,
    ),
}
FD_REDIRECTION = f"9<> /dev/vfio/devices/$(ls {PCI_DEVICES_DIRECTORY}/{FIRST_DEVICE}/vfio-dev)"

device_ids = itertools.count()


@contextmanager
def boot_vfio_host(**options):
    with iommu_host(IommuHostConfig(HOST_DEVICES, own_kernel=True, **options)) as host:
        bind_to_vfio(host, FIRST_DEVICE, SECOND_DEVICE, SHARED_GROUP_DEVICE)
        create_mdev(host)
        yield host


def format_device_option(properties):
    return "-device vfio-pci," + ",".join(f"{key}={value}" for key, value in properties.items())


def hotplug_device(vm, properties):
    device = {"driver": "vfio-pci", "bus": "slots", "id": f"d{next(device_ids)}", **properties}
    vm.execute("device_add", device)


def count_assigned_devices(vm):
    return count_open_vfio_devices(vm.host, vm.execute("query-cpus-fast")[0]["thread-id"])


def assert_hotplug_refused(vm, properties, expected_error, **policy):
    vm.execute("epti-set-policy", policy)
    with pytest.raises(LabError, match=expected_error):
        hotplug_device(vm, properties)


@pytest.fixture(scope="class")
def vfio_host():
    with boot_vfio_host(threads=2) as host:
        yield host


class TestWithInterruptRemapping:
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_each_mode_is_enforced_at_start(self, vfio_host, backend):
        properties, device_name = BACKENDS[backend]
        device_option = (
            f"{format_device_option(properties)} {FD_REDIRECTION if 'fd' in properties else ''}"
        )
        refused_cases = {
            "deny": "no device may be assigned",
            "viommu": "it is not behind a guest IOMMU",
            f"listed,epti-devices={SECOND_DEVICE}": "it is not among the admitted devices",
        }
        for mode, expected_error in refused_cases.items():
            error_message = get_start_error(
                vfio_host,
                f"{MACHINE_OPTIONS} {device_option}",
                accel=f"kvm,epti-passthrough={mode}",
            )
            assert f"refuses {device_name}: {expected_error}" in error_message

        admitted_cases = {
            "allow": "",
            "viommu": VIOMMU_OPTION,
            f"listed,epti-devices='{SECOND_DEVICE} {device_name}'": "",
        }
        for mode, iommu_option in admitted_cases.items():
            accel = f"kvm,epti-passthrough={mode}"
            with start_idle_vm(
                vfio_host, f"{iommu_option} {MACHINE_OPTIONS} {device_option}", accel=accel
            ) as vm:
                assert count_assigned_devices(vm) == 1

    @pytest.mark.parametrize("backend", ["container", "iommufd", "mdev", "mdev-iommufd"])
    def test_each_mode_is_enforced_at_hotplug(self, vfio_host, backend):
        device_properties, device_name = BACKENDS[backend]
        for policy in (
            {"passthrough": "allow"},
            {"passthrough": "listed", "devices": [device_name]},
        ):
            with start_idle_vm(vfio_host, MACHINE_OPTIONS) as vm:
                assert_hotplug_refused(
                    vm, device_properties, "no device may be", passthrough="deny"
                )
                assert_hotplug_refused(
                    vm, device_properties, "not behind a guest IOMMU", passthrough="viommu"
                )
                assert_hotplug_refused(
                    vm,
                    device_properties,
                    "not among",
                    passthrough="listed",
                    devices=[SECOND_DEVICE],
                )
                assert count_assigned_devices(vm) == 0
                vm.execute("epti-set-policy", policy)
                hotplug_device(vm, device_properties)
                assert count_assigned_devices(vm) == 1

        with start_idle_vm(vfio_host, f"{VIOMMU_OPTION} {MACHINE_OPTIONS}") as vm:
            assert_hotplug_refused(
                vm, device_properties, "not among", passthrough="viommu", devices=[SECOND_DEVICE]
            )
            vm.execute("epti-set-policy", {"passthrough": "viommu"})
            hotplug_device(vm, device_properties)
            assert count_assigned_devices(vm) == 1

    def test_a_new_file_takes_effect_before_the_next_hotplug(self, vfio_host):
        policy_file = PolicyFile(vfio_host, "[epti]\n")
        with start_idle_vm(
            vfio_host, f"{MACHINE_OPTIONS} {policy_file.option} {SANDBOX_OPTION}"
        ) as vm:
            policy_file.write("[epti]\npassthrough=deny\n")
            with pytest.raises(LabError, match="passthrough=deny refuses"):
                hotplug_device(vm, {"host": FIRST_DEVICE})
            policy_file.write(
                "\ufeff[epti]\r\npassthrough=listed\r\n"
                f"devices = {SECOND_DEVICE}, {FIRST_DEVICE} # b\r\n"
            )
            hotplug_device(vm, {"host": FIRST_DEVICE})
            assert vm.query_epti()["devices"] == [SECOND_DEVICE, FIRST_DEVICE]

    @pytest.mark.parametrize(
        "options",
        [
            f"{VIOMMU_OPTION},dma-translation=off",
            f"{VIOMMU_OPTION} -machine default_bus_bypass_iommu=on",
        ],
    )
    def test_viommu_refuses_a_device_that_the_guest_iommu_does_not_translate(
        self, vfio_host, options
    ):
        options = f"{options} {MACHINE_OPTIONS} {format_device_option({'host': FIRST_DEVICE})}"
        error_message = get_start_error(vfio_host, options, accel="kvm,epti-passthrough=viommu")
        assert "not behind a guest IOMMU" in error_message

    def test_a_device_that_the_host_cannot_isolate_is_refused(self, vfio_host):
        listed_policy = {
            "passthrough": "listed",
            "devices": [SHARED_GROUP_DEVICE, IOMMU_BYPASS_DEVICE],
        }
        with start_idle_vm(vfio_host, MACHINE_OPTIONS) as vm:
            assert_hotplug_refused(
                vm, {"host": SHARED_GROUP_DEVICE}, "is not viable", **listed_policy
            )
            assert_hotplug_refused(
                vm, {"host": SHARED_GROUP_DEVICE, "iommufd": "io"}, "error bind", **listed_policy
            )
            assert_hotplug_refused(
                vm, {"host": IOMMU_BYPASS_DEVICE}, "no IOMMU for the device", **listed_policy
            )
            vfio_host.run("echo Y > /sys/module/vfio/parameters/enable_unsafe_noiommu_mode")
            bind_to_vfio(vfio_host, IOMMU_BYPASS_DEVICE)
            assert_hotplug_refused(
                vm, {"host": IOMMU_BYPASS_DEVICE}, "in no-IOMMU mode", **listed_policy
            )
            assert count_assigned_devices(vm) == 0

    def test_each_vcpu_has_a_distinct_cookie(self, vfio_host):
        with start_idle_vm(vfio_host, f"-smp 2,maxcpus=3 {SANDBOX_OPTION}") as vm:
            assert get_vcpu_cookies(vm) == [0, 0]
            assert not vm.query_epti()["core-scheduling"]

            vm.execute("epti-set-policy", {"core-scheduling": True})
            (free_slot,) = [
                cpu_slot
                for cpu_slot in vm.execute("query-hotpluggable-cpus")
                if "qom-path" not in cpu_slot
            ]
            vm.execute("device_add", {"driver": free_slot["type"], **free_slot["props"]})
            assert len(set(get_vcpu_cookies(vm)) - {0}) == 3
            assert vm.query_epti()["core-scheduling"]
            assert vm.qmp.query_stats("vm")[0]["qemu_epti_core_scheduling"] == 1


def get_vcpu_cookies(vm):
    thread_ids = [cpu["thread-id"] for cpu in vm.execute("query-cpus-fast")]
    return get_core_cookies(vm.host, *thread_ids)


def test_without_interrupt_remapping_only_allow_admits_a_physical_device():
    unsafe_arguments = (
        "vfio_iommu_type1.allow_unsafe_interrupts=1 iommufd.allow_unsafe_interrupts=1"
    )
    listed_policy = {"passthrough": "listed", "devices": [FIRST_DEVICE, MDEV_UUID]}
    with (
        boot_vfio_host(append=f"intremap=off {unsafe_arguments}") as host,
        start_idle_vm(host, MACHINE_OPTIONS) as vm,
    ):
        for backend in ("container", "iommufd"):
            assert_hotplug_refused(
                vm, BACKENDS[backend][0], "does not remap interrupts", **listed_policy
            )
        hotplug_device(vm, BACKENDS["mdev"][0])
        vm.execute("epti-set-policy", {"passthrough": "allow"})
        hotplug_device(vm, {"host": FIRST_DEVICE})
        assert count_assigned_devices(vm) == 2
