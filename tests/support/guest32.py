"""Run guest32.S, a 32-bit guest that EPTI cannot protect, as a libvirt domain."""

from eptilab.guest import GuestConfig
from eptilab.libvirt_host import format_domain_xml

from support.programs import build_guest32

# The host's compartments share /tmp, so the image has the same path on a migration's destination.
IMAGE_PATH = "/tmp/guest32"


def install_guest32(host):
    host.run(f"install -m 644 {host.put_once(build_guest32())} {IMAGE_PATH}")


def create_guest32(libvirt, domain_name, metadata=""):
    """Start the transient domain `domain_name`. Call `install_guest32` first."""
    boot_xml = f"<kernel>{IMAGE_PATH}</kernel>"
    config = GuestConfig(memory_mib=16)
    libvirt.write_file(
        "guest32.xml", format_domain_xml(domain_name, config, metadata, "", boot_xml)
    )
    libvirt.virsh("create guest32.xml")
