"""Ballooning, CPU and memory hotplug, and nested virtualization in a protected guest."""

import pytest
from eptilab.guest import GuestConfig
from support.linux_guest import boot_linux, run_and_parse_counters, wait_for_guest
from support.programs import build_guest_program
from support.recovery import assert_recovers, wait_for_fast_path

pytestmark = pytest.mark.full

MIB = 1 << 20
DIMM_MIB = 128
BALLOON_MIB = 48


@pytest.fixture(scope="module")
def guest(host):
    config = GuestConfig(
        append="pti=off memhp_default_state=online_movable",
        memory_mib=256,
        qemu_arguments=[
            "-smp",
            "1,maxcpus=2",
            "-m",
            "256M,slots=1,maxmem=2G",
            "-device",
            "virtio-balloon",
        ],
        files=[build_guest_program("nested_vm")],
        modules=["virtio_pci", "virtio_balloon", "kvm_intel"],
    )
    with boot_linux(host, config) as guest:
        wait_for_fast_path(guest)
        yield guest


def get_total_memory_mib(guest):
    return int(guest.run("grep MemTotal /proc/meminfo").stdout.split()[1]) >> 10


def unplug_device(guest, device_id):
    guest.qmp.execute("device_del", {"id": device_id})

    def is_removed():
        devices = guest.qmp.execute("qom-list", {"path": "/machine/peripheral"})
        return device_id not in [child_property["name"] for child_property in devices]

    wait_for_guest(is_removed, f"the guest to release {device_id}")


def test_guest_recovers_from_balloon_inflation_and_deflation(guest):
    initial_mib = get_total_memory_mib(guest)
    initial_bytes = guest.qmp.execute("query-balloon")["actual"]
    for balloon_mib in (BALLOON_MIB, 0):
        guest.qmp.execute("balloon", {"value": initial_bytes - balloon_mib * MIB})
        wait_for_guest(
            lambda balloon_mib=balloon_mib: (
                get_total_memory_mib(guest) == initial_mib - balloon_mib
            ),
            "the balloon",
        )
        guest.probe("touch-memory")
        assert_recovers(guest)


def test_guest_recovers_from_memory_hotplug(guest):
    initial_mib = get_total_memory_mib(guest)
    memory_backend = {"qom-type": "memory-backend-ram", "id": "extra", "size": DIMM_MIB * MIB}
    guest.qmp.execute("object-add", memory_backend)
    guest.qmp.execute("device_add", {"driver": "pc-dimm", "id": "dimm", "memdev": "extra"})
    wait_for_guest(lambda: get_total_memory_mib(guest) == initial_mib + DIMM_MIB, "the new memory")
    guest.probe("touch-memory")
    assert_recovers(guest)

    unplug_device(guest, "dimm")
    assert get_total_memory_mib(guest) == initial_mib
    assert_recovers(guest)


def test_guest_runs_a_kvm_guest(guest):
    assert run_and_parse_counters(guest, f"nested_vm {guest.secret_address}") == {
        "secret_translated": 0
    }
    assert_recovers(guest)


# Last of the tests that share `guest`: the allow-list keeps the pages of an unplugged vCPU.
def test_guest_recovers_from_vcpu_hotplug(guest):
    cpu_directory = "/sys/devices/system/cpu/cpu1"
    (free_slot,) = [
        cpu_slot
        for cpu_slot in guest.qmp.execute("query-hotpluggable-cpus")
        if "qom-path" not in cpu_slot
    ]
    guest.qmp.execute(
        "device_add", {"driver": free_slot["type"], "id": "cpu", **free_slot["props"]}
    )
    wait_for_guest(
        lambda: guest.run(f"ls {cpu_directory}/online", check=False).status == 0, "the new vCPU"
    )

    # In the second iteration, the vCPU has already been in long mode.
    for _ in range(2):
        guest.run(f"echo 1 > {cpu_directory}/online")
        # Commands inherit their CPU affinity from the agent, which is PID 1.
        for affinity_mask in (2, 1):
            guest.run(f"taskset -p {affinity_mask} 1")
            assert_recovers(guest, vcpus=2)
        guest.run(f"echo 0 > {cpu_directory}/online")

    unplug_device(guest, "cpu")
    assert_recovers(guest, vcpus=2)


def test_guest_is_protected_with_a_900_gib_empty_virtio_mem_region(host):
    qemu_arguments = [
        *("-m", "192M,maxmem=901G"),
        *("-object", "memory-backend-ram,id=region,size=900G,reserve=off"),
        *("-device", "virtio-mem-pci,memdev=region,requested-size=0,block-size=1G"),
    ]
    with boot_linux(host, GuestConfig(qemu_arguments=qemu_arguments)) as guest:
        assert_recovers(guest)
