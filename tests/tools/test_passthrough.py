"""Test device admission under each passthrough mode, the DMA finding, and sibling isolation."""

import json

import pytest
from fake_host import (
    GUEST_IOMMU_XML,
    UUID,
    build_domain_config,
    build_domain_xml,
    build_hostdev_xml,
)
from fake_libvirt import build_kvm_stats, build_qemu_stats
from support.policy_xml import build_passthrough_xml, build_policy_xml

from epti.enforcement import admission, passthrough

NIC_ADDRESS = "0000:03:00.0"
NIC_INTERFACE_XML = """
<interface type='hostdev'>
  <source><address type='pci' domain='0' bus='3' slot='0' function='0'/></source>
</interface>"""
IOMMUFD_NIC_XML = build_hostdev_xml(3).replace(
    "<source>", "<driver name='vfio' iommufd='yes'/><source>"
)
MDEV_XML = f"""
<hostdev mode='subsystem' type='mdev' model='vfio-pci'>
  <source><address uuid='{UUID}'/></source>
</hostdev>"""
VDPA_INTERFACE_XML = (
    "<interface type='vdpa'><source dev='/dev/vhost-vdpa-0'/><driver iommu='on'/></interface>"
)
VDPA_DISK_XML = (
    "<disk type='vhostvdpa'><source dev='/dev/vhost-vdpa-0'/><driver iommu='on'/></disk>"
)
COMMAND_LINE_XML = """
<commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
  <arg value='-device'/><arg value='vfio-pci,host=03:00.0'/>
</commandline>"""


@pytest.fixture(autouse=True)
def host_devices(fake_host):
    fake_host.add_device(NIC_ADDRESS, iommu_group_id=1, driver="ixgbe")
    fake_host.add_device(UUID, iommu_group_id=2, bus="mdev")
    # Linux names the IOMMU group of every mediated device "vfio-noiommu".
    fake_host.write_file("/sys/kernel/iommu_groups/2/name", "vfio-noiommu\n")


def is_admitted(fake_host, *arguments, **options):
    return fake_host.run_hook("prepare", build_domain_xml(*arguments, **options)) == 0


def get_dma_finding(fake_host, *arguments):
    domain_config, local_host = build_domain_config(*arguments), fake_host.create_local_host()
    resolved_policy = admission.resolve_domain_policy(domain_config, local_host)
    return str(passthrough.compute_finding(domain_config, resolved_policy, local_host))


@pytest.mark.parametrize(
    ("device_xml", "device_id"),
    [
        pytest.param(build_hostdev_xml(3), NIC_ADDRESS, id="pci"),
        pytest.param(NIC_INTERFACE_XML, NIC_ADDRESS, id="interface"),
        pytest.param(IOMMUFD_NIC_XML, NIC_ADDRESS, id="iommufd"),
        pytest.param(MDEV_XML, UUID.upper(), id="mdev"),
        pytest.param(VDPA_INTERFACE_XML, "/dev/vhost-vdpa-0", id="vdpa"),
        pytest.param(VDPA_DISK_XML, "/dev/vhost-vdpa-0", id="vdpa-disk"),
    ],
)
def test_each_mode_admits_only_permitted_devices(fake_host, device_xml, device_id):
    assert is_admitted(fake_host, build_passthrough_xml("allow"), device_xml)
    assert is_admitted(fake_host, build_passthrough_xml("viommu"), device_xml + GUEST_IOMMU_XML)
    assert not is_admitted(fake_host, build_passthrough_xml("viommu"), device_xml)
    assert is_admitted(fake_host, build_passthrough_xml("listed", device_id), device_xml)
    assert not is_admitted(fake_host, build_passthrough_xml("listed", "0000:04:00.0"), device_xml)
    assert not is_admitted(fake_host, build_passthrough_xml("deny"), device_xml + GUEST_IOMMU_XML)


@pytest.mark.parametrize(
    "device_xml",
    [
        "<interface type='vhostuser'><source type='unix' path='/run/a' mode='server'/></interface>",
        "<hostdev mode='subsystem' type='usb'><source><vendor id='0x1'/></source></hostdev>",
        "<interface type='bridge'><source bridge='br0'/></interface>",
    ],
)
def test_emulated_and_usb_devices_are_not_passthrough(fake_host, device_xml):
    assert is_admitted(fake_host, build_passthrough_xml("deny"), device_xml)
    assert get_dma_finding(fake_host, "", device_xml) == "not-needed (no-devices)"


def test_viommu_refuses_a_device_that_bypasses_the_guest_iommu(fake_host):
    non_translating_iommu = "<iommu model='intel'><driver dma_translation='off'/></iommu>"
    assert not is_admitted(
        fake_host, build_passthrough_xml("viommu"), build_hostdev_xml(3) + non_translating_iommu
    )
    assert not is_admitted(
        fake_host,
        build_passthrough_xml("viommu"),
        VDPA_INTERFACE_XML.replace("'on'", "'off'") + GUEST_IOMMU_XML,
    )


def test_command_line_device_is_admitted_only_under_allow(fake_host):
    assert is_admitted(fake_host, extra_xml=COMMAND_LINE_XML)
    for restrictive_policy in (
        build_passthrough_xml("viommu"),
        build_passthrough_xml("listed", NIC_ADDRESS),
        build_passthrough_xml("deny"),
    ):
        assert not is_admitted(
            fake_host, restrictive_policy, GUEST_IOMMU_XML, extra_xml=COMMAND_LINE_XML
        )


def remove_iommu_group(fake_host):
    fake_host.get_path(f"/sys/bus/pci/devices/{NIC_ADDRESS}/iommu_group").unlink()


def enable_noiommu_mode(fake_host):
    remove_iommu_group(fake_host)
    fake_host.write_file("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y\n")


@pytest.mark.parametrize(
    ("inject_fault", "expected_reason"),
    [
        (remove_iommu_group, "no-host-iommu"),
        (enable_noiommu_mode, "no-iommu-mode"),
        (
            lambda fake_host: fake_host.write_file(
                "/sys/kernel/iommu_groups/1/name", "vfio-noiommu\n"
            ),
            "no-iommu-mode",
        ),
        (
            lambda fake_host: fake_host.write_file("/proc/interrupts", "9: 0 IO-APIC acpi"),
            "no-interrupt-remapping",
        ),
        (lambda fake_host: fake_host.add_device("0000:03:00.1", 1, "ixgbe"), "shared-iommu-group"),
    ],
)
def test_host_isolation_fault_is_reported_and_refused(fake_host, inject_fault, expected_reason):
    devices_xml = build_hostdev_xml(3) + GUEST_IOMMU_XML
    assert get_dma_finding(fake_host, "", devices_xml) == "not-needed (guest-iommu)"
    inject_fault(fake_host)
    assert get_dma_finding(fake_host, "", devices_xml) == f"exposed ({expected_reason})"
    assert is_admitted(fake_host, build_passthrough_xml("allow"), devices_xml)
    assert not is_admitted(fake_host, build_passthrough_xml("viommu"), devices_xml)
    assert not is_admitted(fake_host, build_passthrough_xml("listed", NIC_ADDRESS), devices_xml)


def test_iommu_group_may_contain_bridges_unbound_and_assigned_devices(fake_host):
    fake_host.add_device("0000:00:01.0", 1, "pcieport")
    fake_host.add_device("0000:03:00.1", 1, "ixgbe")
    fake_host.add_device("0000:03:00.2", 1, "vfio-pci")
    fake_host.add_device("0000:03:00.3", 1)
    assert is_admitted(
        fake_host,
        build_passthrough_xml("viommu"),
        build_hostdev_xml(3) + build_hostdev_xml(3, 1) + GUEST_IOMMU_XML,
    )


def test_device_without_a_guest_iommu_is_exposed(fake_host):
    assert (
        get_dma_finding(
            fake_host, build_passthrough_xml("listed", NIC_ADDRESS), build_hostdev_xml(3)
        )
        == "exposed (no-guest-iommu)"
    )


def test_hotplugged_device_that_violates_the_policy_is_reported(fake_host):
    assert (
        get_dma_finding(
            fake_host, build_passthrough_xml("deny"), build_hostdev_xml(3) + GUEST_IOMMU_XML
        )
        == "exposed (device-not-admitted)"
    )


@pytest.mark.parametrize(
    "device_xml", [VDPA_INTERFACE_XML, VDPA_DISK_XML], ids=["interface", "disk"]
)
def test_status_reports_a_vdpa_device_that_qemu_did_not_refuse(
    fake_libvirt, epti, monkeypatch, device_xml
):
    kvm_stats = build_kvm_stats() | build_qemu_stats("deny")
    domain = fake_libvirt.start_domain("web", build_passthrough_xml("deny"), kvm_stats=kvm_stats)
    assert epti("status").status == 0
    # The test driver cannot hotplug these devices.
    live_xml = domain.XMLDesc().replace("</devices>", f"{device_xml}</devices>")
    monkeypatch.setattr(type(domain), "XMLDesc", lambda _: live_xml)
    result = epti("status", "--json")
    (report,) = json.loads(result.out)["hosts"][0]["domains"]
    assert result.status == 2
    assert report["dma"] == {"state": "exposed", "reason": "device-not-admitted"}
    assert report["drift"] == {"passthrough": "device-not-admitted"}


@pytest.mark.parametrize("domain_names", [(), ("web",)])
def test_status_reports_the_guest_iommu_as_unverified(
    fake_libvirt, epti, monkeypatch, domain_names
):
    domain = fake_libvirt.start_domain("web")
    assert "cannot verify" not in epti("status", *domain_names).out
    live_xml = domain.XMLDesc().replace(
        "</devices>", f"{VDPA_INTERFACE_XML}{GUEST_IOMMU_XML}</devices>"
    )
    monkeypatch.setattr(type(domain), "XMLDesc", lambda _: live_xml)
    output = " ".join(epti("status", *domain_names).out.split())
    assert "not-needed (guest-iommu)" in output
    assert "cannot verify that the guest uses it" in output


@pytest.mark.parametrize(
    ("qemu_conf_text", "has_core_scheduling", "vcpu_count", "expected_admitted"),
    [
        ('sched_core = "vcpus"', True, 1, True),
        ('sched_core = "vcpus"', True, 2, False),
        ('sched_core = "vcpus"', False, 1, False),
        ('#sched_core = "full"', True, 1, False),
    ],
)
def test_libvirt_core_scheduling_isolates_only_a_single_vcpu_guest(
    fake_host, qemu_conf_text, has_core_scheduling, vcpu_count, expected_admitted
):
    fake_host.use_stock_qemu()
    fake_host.enable_smt(core_scheduling=has_core_scheduling)
    fake_host.write_file("/etc/libvirt/qemu.conf", qemu_conf_text)
    assert (
        is_admitted(fake_host, build_policy_xml("<mds smt='isolate'/>"), vcpu_count=vcpu_count)
        == expected_admitted
    )
