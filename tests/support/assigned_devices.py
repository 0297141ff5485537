"""The devices of the host with an IOMMU, and queries of a QEMU's VFIO and scheduling state."""

from eptilab.builders import programs

from support.programs import HOST_PROGRAMS_DIRECTORY

PCI_DEVICES_DIRECTORY = "/sys/bus/pci/devices"
FIRST_DEVICE, SECOND_DEVICE, SHARED_GROUP_DEVICE = "0000:00:05.0", "0000:00:06.0", "0000:00:07.0"
IOMMU_BYPASS_DEVICE = "0000:81:00.0"
MDEV_UUID = "83b8f4f2-509f-382f-3c1e-e6bfe0fa1001"

HOST_DEVICES = (
    "edu,addr=5",
    "edu,addr=6",
    # Two functions without ACS form one IOMMU group. A host driver is bound to the second function.
    "edu,addr=7.0,multifunction=on",
    "pci-serial,addr=7.1",
    "pxb-pcie,id=bypass,bus_nr=0x80,bypass_iommu=on,addr=8",
    "pcie-root-port,id=outside,bus=bypass",
    "edu,bus=outside",
)


def bind_to_vfio(host, *devices):
    for device in devices:
        host.run(
            f"echo vfio-pci > {PCI_DEVICES_DIRECTORY}/{device}/driver_override"
            f" && echo {device} > /sys/bus/pci/drivers_probe"
        )


def create_mdev(host):
    """Create a mediated device of the mtty sample driver, which only the custom kernel has."""
    host.run(f"echo {MDEV_UUID} > /sys/class/mtty/mtty/mdev_supported_types/mtty-1/create")


def count_open_vfio_devices(host, pid):
    """Return the number of VFIO devices open in process `pid`, through a group or iommufd."""
    # The process must exist, but may close a file between the glob expansion and readlink.
    link_targets = host.run(f"cd /proc/{pid}/fd && {{ readlink * || true; }}").stdout
    return link_targets.count("[vfio-device]") + link_targets.count("/dev/vfio/devices/")


def get_core_cookies(host, *thread_ids):
    """Return each thread's core-scheduling cookie, or 0 for a thread without a cookie."""
    program_name = host.put_once(
        programs.prepare_job_file(HOST_PROGRAMS_DIRECTORY / "core_cookie.c")
    )
    return list(
        map(int, host.run(f"{program_name} {' '.join(map(str, thread_ids))}").stdout.split())
    )
