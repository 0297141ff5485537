"""Query a host's KVM and QEMU for EPTI support through a paused, transient domain."""

from contextlib import suppress
from copy import deepcopy
from uuid import uuid4

import libvirt
from lxml import etree

from ..core.domain_xml import PROBE_PREFIX
from ..core.model import Status
from . import client

PROBE_TEMPLATE = """\
<domain type='kvm'>
  <name>{prefix}{uuid}</name>
  <uuid>{uuid}</uuid>
  <memory unit='MiB'>16</memory>
  <os><type arch='x86_64'>hvm</type></os>
  <devices><controller type='usb' model='none'/><memballoon model='none'/></devices>
</domain>
"""


def build_probe_xml(guest_xml: client.Element | None = None) -> str:
    """Return the XML of a probe domain with the emulator and metadata of `guest_xml`.

    The probe has its own name and UUID, so that other hooks and management software can distinguish
    it from the guest. Its title stores the guest's UUID and name, for rule matching.
    """
    probe_element = client.parse_xml(PROBE_TEMPLATE.format(prefix=PROBE_PREFIX, uuid=uuid4()))
    if guest_xml is not None:
        title_element = etree.SubElement(probe_element, "title")
        title_element.text = f"{guest_xml.findtext('uuid')} {guest_xml.findtext('name')}"
        probe_element.extend(map(deepcopy, guest_xml.findall("metadata")))
        probe_element.findall("devices")[0].extend(
            map(deepcopy, guest_xml.findall("devices/emulator"))
        )
    return etree.tostring(probe_element, encoding="unicode")


def run_probe(connection: client.Connection, guest_xml: client.Element | None = None) -> Status:
    """Return the status of a new VM. libvirt destroys the probe when `connection` closes."""
    flags = libvirt.VIR_DOMAIN_START_PAUSED | libvirt.VIR_DOMAIN_START_AUTODESTROY
    domain = connection.createXML(build_probe_xml(guest_xml), flags)
    try:
        # Another client, such as the daemon, may hold the new domain's monitor.
        domain_stats = client.read_stats(domain, wait=True)
        if not domain_stats.stats and (error := client.get_stats_error(domain)):
            raise libvirt.libvirtError(error)
        return domain_stats.status
    finally:
        with suppress(libvirt.libvirtError):
            domain.destroy()


def is_probe(domain: client.Domain) -> bool:
    return bool(domain.name() == PROBE_PREFIX + domain.UUIDString())
