"""The passthrough modes with real VFIO devices, and the `smt` setting, under libvirtd.

The host has an IOMMU, two sibling threads, stock KVM and EPTI's QEMU.
"""

from contextlib import contextmanager

import pytest
from eptilab import qemu
from eptilab.iommu_host import IommuHostConfig, iommu_host
from eptilab.libvirt_host import install_hook, running_libvirt
from support.assigned_devices import (
    FIRST_DEVICE,
    HOST_DEVICES,
    MDEV_UUID,
    SECOND_DEVICE,
    SHARED_GROUP_DEVICE,
    count_open_vfio_devices,
    create_mdev,
    get_core_cookies,
)
from support.policy_host import get_domain_report, run_daemon, store_live_policy
from support.policy_xml import build_passthrough_element, build_passthrough_xml, build_policy_xml

pytestmark = pytest.mark.full

on_debian_kernel = pytest.mark.parametrize("libvirt", ["debian"], indirect=True)
on_custom_kernel = pytest.mark.parametrize("libvirt", ["own"], indirect=True)

SMT_CONTROL = "/sys/devices/system/cpu/smt/control"
QEMU_PID = "$(cat /run/libvirt/qemu/gpu.pid)"
ISOLATE_POLICY = build_policy_xml("<mds smt='isolate'/>")
GUEST_IOMMU_XML = "<iommu model='intel'><driver caching_mode='on'/></iommu>"
DOMAIN_XML = """
<domain type='kvm'>
  <name>gpu</name>
  <metadata>{metadata}</metadata>
  <memory unit='MiB'>16</memory>
  <vcpu>2</vcpu>
  <os><type arch='x86_64' machine='q35'>hvm</type></os>
  <devices>
    <controller type='usb' model='none'/><memballoon model='none'/>
    <controller type='pci' model='pcie-root'/>
    <controller type='pci' model='pcie-root-port'/><controller type='pci' model='pcie-root-port'/>
    <controller type='pci' model='pcie-to-pci-bridge'/>
    {devices}
  </devices>
</domain>
"""
NO_GUEST_IOMMU_ERROR = "it is not behind a guest IOMMU"
DENY_ERROR = "no device may be assigned"


@pytest.fixture(scope="module")
def libvirt(request):
    use_custom_kernel = request.param == "own"
    with iommu_host(IommuHostConfig(HOST_DEVICES, use_custom_kernel, threads=2)) as host:
        if use_custom_kernel:
            create_mdev(host)
        qemu.install(host)
        install_hook(host)
        with running_libvirt(host) as libvirt:
            yield libvirt


def build_hostdev_xml(device):
    if device == MDEV_UUID:
        attributes, address = "type='mdev' model='vfio-pci'", f"uuid='{MDEV_UUID}'"
    else:
        attributes, address = (
            "type='pci' managed='yes'",
            f"bus='0' slot='{device[8:10]}' function='0'",
        )
    return f"<hostdev mode='subsystem' {attributes}><source><address {address}/></source></hostdev>"


def count_assigned_devices(libvirt):
    return count_open_vfio_devices(libvirt.host, QEMU_PID)


def create_domain(libvirt, metadata, devices="", check=True):
    libvirt.write_file("gpu.xml", DOMAIN_XML.format(metadata=metadata, devices=devices))
    return libvirt.virsh("create gpu.xml --paused", check)


@contextmanager
def run_domain(libvirt, metadata, devices=""):
    create_domain(libvirt, metadata, devices)
    try:
        yield
    finally:
        libvirt.virsh("destroy gpu", check=False)


def get_start_error(libvirt, metadata, devices=""):
    result = create_domain(libvirt, metadata, devices, check=False)
    if not result.status:
        libvirt.virsh("destroy gpu")
        pytest.fail(f"the domain started, but its policy should refuse it: {metadata}")
    return result.stderr


def attach_device(libvirt, device, check=True):
    libvirt.write_file("device.xml", build_hostdev_xml(device))
    return libvirt.virsh("attach-device gpu device.xml", check)


def assert_hotplug_refused(libvirt, device, expected_error):
    initial_device_count = count_assigned_devices(libvirt)
    assert (
        f"refuses {device}: {expected_error}" in attach_device(libvirt, device, check=False).stderr
    )
    assert count_assigned_devices(libvirt) == initial_device_count


def assert_modes_enforced_at_start(libvirt, device):
    refused_cases = {
        build_passthrough_xml("deny"): DENY_ERROR,
        build_passthrough_xml("viommu"): NO_GUEST_IOMMU_ERROR,
        build_passthrough_xml("listed", SECOND_DEVICE): f"the admitted devices are {SECOND_DEVICE}",
    }
    for metadata, expected_error in refused_cases.items():
        assert f"refuses {device}: {expected_error}" in get_start_error(
            libvirt, metadata, build_hostdev_xml(device)
        )

    admitted_cases = {
        "allow": (build_passthrough_xml("allow"), "", "no-guest-iommu"),
        "viommu": (build_passthrough_xml("viommu"), GUEST_IOMMU_XML, "guest-iommu"),
        "listed": (build_passthrough_xml("listed", device, SECOND_DEVICE), "", "no-guest-iommu"),
    }
    for mode, (metadata, iommu_xml, expected_reason) in admitted_cases.items():
        with run_domain(libvirt, metadata, build_hostdev_xml(device) + iommu_xml):
            assert count_assigned_devices(libvirt) == 1
            report = get_domain_report(libvirt, "gpu")
        assert (report["dma"]["reason"], report["in_effect"]["passthrough"]) == (
            expected_reason,
            mode,
        )
        assert report["drift"] == {}


@on_debian_kernel
def test_live_mode_changes_are_enforced_at_hotplug(libvirt):
    def change_passthrough_mode(mode, *devices):
        store_live_policy(libvirt, "gpu", build_passthrough_element(mode, *devices))
        daemon.wait_for_log("applied", f'passthrough="{mode} (metadata)"')

    with run_domain(libvirt, build_passthrough_xml("deny")):
        # QEMU enforces the mode without the daemon.
        assert_hotplug_refused(libvirt, FIRST_DEVICE, DENY_ERROR)
        with run_daemon(libvirt.host) as daemon:
            change_passthrough_mode("viommu")
            assert_hotplug_refused(libvirt, FIRST_DEVICE, NO_GUEST_IOMMU_ERROR)
            change_passthrough_mode("listed", FIRST_DEVICE)
            assert_hotplug_refused(libvirt, SECOND_DEVICE, "it is not among the admitted devices")
            attach_device(libvirt, FIRST_DEVICE)
            change_passthrough_mode("allow")
            attach_device(libvirt, SECOND_DEVICE)
            assert count_assigned_devices(libvirt) == 2

            store_live_policy(libvirt, "gpu", build_passthrough_element("deny"))
            daemon.wait_for_log("dma", "state=exposed reason=device-not-admitted")
        assert count_assigned_devices(libvirt) == 2


@on_debian_kernel
def test_each_mode_is_enforced_at_start(libvirt):
    assert_modes_enforced_at_start(libvirt, FIRST_DEVICE)


@on_debian_kernel
def test_a_device_behind_a_guest_iommu_can_be_hotplugged(libvirt):
    with run_domain(libvirt, build_passthrough_xml("deny"), GUEST_IOMMU_XML):
        store_live_policy(libvirt, "gpu", build_passthrough_element("listed", SECOND_DEVICE))
        assert get_domain_report(libvirt, "gpu")["drift"] == {"passthrough": "not-applied"}
        with run_daemon(libvirt.host):
            libvirt.epti("policy set gpu --passthrough viommu --live --wait", check=True)
        attach_device(libvirt, FIRST_DEVICE)
        assert count_assigned_devices(libvirt) == 1


@on_debian_kernel
def test_a_device_that_shares_its_group_with_a_host_driver_is_refused(libvirt):
    metadata = build_passthrough_xml("listed", SHARED_GROUP_DEVICE)
    assert "its IOMMU group has" in get_start_error(
        libvirt, metadata, build_hostdev_xml(SHARED_GROUP_DEVICE)
    )
    with run_domain(libvirt, metadata):
        assert "is not viable" in attach_device(libvirt, SHARED_GROUP_DEVICE, check=False).stderr
        assert count_assigned_devices(libvirt) == 0


@on_debian_kernel
def test_without_core_scheduling_isolate_requires_smt_off(libvirt):
    assert "SMT is on, and the kernel has no core scheduling" in get_start_error(
        libvirt, ISOLATE_POLICY
    )
    libvirt.host.run(f"echo off > {SMT_CONTROL}")
    try:
        with run_domain(libvirt, ISOLATE_POLICY):
            assert get_domain_report(libvirt, "gpu")["in_effect"]["smt"] == "isolate"
    finally:
        libvirt.host.run(f"echo on > {SMT_CONTROL}")


@on_custom_kernel
def test_modes_are_enforced_for_a_mediated_device(libvirt):
    assert_modes_enforced_at_start(libvirt, MDEV_UUID)
    with (
        run_domain(libvirt, build_passthrough_xml("listed", SECOND_DEVICE)),
        run_daemon(libvirt.host),
    ):
        assert_hotplug_refused(libvirt, MDEV_UUID, "it is not among the admitted devices")
        options = f"--passthrough listed --device {MDEV_UUID}"
        libvirt.epti(f"policy set gpu {options} --live --wait", check=True)
        attach_device(libvirt, MDEV_UUID)
        assert count_assigned_devices(libvirt) == 1


@on_custom_kernel
def test_with_core_scheduling_isolate_assigns_a_cookie_to_each_vcpu(libvirt):
    def count_vcpu_cookies():
        vcpu_thread_ids = f"$(grep -l '^CPU' /proc/{QEMU_PID}/task/*/comm | cut -d/ -f5)"
        return len(set(get_core_cookies(libvirt.host, vcpu_thread_ids)) - {0})

    def get_effective_smt_mode():
        return get_domain_report(libvirt, "gpu")["in_effect"]["smt"]

    with run_domain(libvirt, ISOLATE_POLICY):
        assert (count_vcpu_cookies(), get_effective_smt_mode()) == (2, "isolate")
    with run_domain(libvirt, build_policy_xml("<mds smt='share'/>")):
        assert (count_vcpu_cookies(), get_effective_smt_mode()) == (0, "share")
        with run_daemon(libvirt.host):
            libvirt.epti("policy set gpu --smt isolate --live --wait", check=True)
        assert count_vcpu_cookies() == 2
