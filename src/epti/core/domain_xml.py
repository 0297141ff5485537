"""Parse the parts of a domain's XML that policies depend on, without calling libvirt."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import PurePosixPath
from typing import Self

from lxml import etree

from .errors import AmbiguousDomainError, EptiError
from .serialization import json_keys

type Element = etree._Element

# libvirt's own limit for a string is 4 MiB.
MAX_XML_BYTES = 8 << 20

# A probe domain's name is this prefix and its UUID; see epti.virt.probe.
PROBE_PREFIX = "epti-probe-"

NOVA_NAMESPACE = "http://openstack.org/xmlns/libvirt/nova/"
# A UUID, or a libvirt name from Nova's default instance_name_template.
DOMAIN_IDENTIFIER = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|instance-[0-9a-f]{8}")
QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
DMA_ARGUMENT = re.compile(r"\b(vfio-(pci|platform|user)|vhost-vdpa)")
# The models in libvirt's CPU map that lack the feature `lm`.
MODEL_WITHOUT_LONG_MODE = re.compile(
    r"(486|athlon|coreduo|kvm32|n270|pentium(2|3|pro)?|qemu32)(-v\d+)?"
)


class _ThreadState(threading.local):
    """One parser for each thread. A shared parser would serialize them, and a new one is slow."""

    def __init__(self) -> None:
        self.parser = etree.XMLParser(
            resolve_entities=False, remove_comments=True, remove_pis=True, remove_blank_text=True
        )


_thread_state = _ThreadState()


def parse_xml(content: bytes, source_name: str) -> Element:
    if len(content) > MAX_XML_BYTES:
        raise EptiError(f"{source_name}: the document is larger than {MAX_XML_BYTES >> 20} MiB")
    try:
        return etree.fromstring(content, _thread_state.parser)
    except etree.XMLSyntaxError as error:
        # libxml2 quotes names of any length, and ends the message with the line and column.
        message = re.sub(r"(\S{80})\S+", r"\1...", error.msg)
        raise EptiError(f"{source_name}: not well-formed XML: {message}") from error


class DeviceKind(StrEnum):
    PCI = "pci"
    MDEV = "mdev"
    VDPA = "vdpa"
    # A device in <qemu:commandline>, whose host device and guest address are unknown.
    UNMANAGED = "unmanaged"


@json_keys("kind", "id", "behind_guest_iommu")
@dataclass(frozen=True)
class Device:
    """An assigned device, which accesses guest memory by DMA."""

    kind: DeviceKind
    # A PCI address, the UUID of a mediated device, or the path of a vDPA device.
    id: str
    behind_guest_iommu: bool


@dataclass(frozen=True)
class NovaInstance:
    """Nova's metadata of a domain. A field is None if the XML lacks it."""

    # The display name. The tenant chooses it, and it need not be unique.
    name: str | None
    project_id: str | None
    project_name: str | None
    flavor_name: str | None
    # Only Nova 32 (2025.2) and later write the remaining fields.
    flavor_id: str | None
    extra_specs: Mapping[str, str] | None
    # The tenant chooses these, by uploading an image or editing a volume's image metadata.
    image_properties: Mapping[str, str] | None

    @classmethod
    def from_metadata(cls, metadata_elements: Iterable[Element]) -> Self | None:
        """Parse Nova's element of `metadata_elements`. Return None if there is none."""
        element = next(iter(find_nova_metadata(metadata_elements)), None)
        if element is None:
            return None
        return cls(
            name=_get_display_name(element),
            project_id=_get_attribute(element, "{*}owner/{*}project", "uuid") or None,
            project_name=element.findtext("{*}owner/{*}project", "").strip() or None,
            flavor_name=_get_attribute(element, "{*}flavor", "name") or None,
            flavor_id=_get_attribute(element, "{*}flavor", "id") or None,
            extra_specs=_parse_properties(element.find("{*}flavor/{*}extraSpecs")),
            image_properties=_parse_properties(element.find("{*}image/{*}properties")),
        )


@dataclass(frozen=True)
class DomainConfig:
    name: str
    uuid: str
    # The UUID and name that rules match. For a probe domain, these identify the guest that it
    # represents.
    rule_identity: tuple[str, str]
    # libvirt's domain ID, which changes at each start. None if the domain is inactive.
    domain_id: str | None
    uses_kvm: bool
    emulator: str
    max_vcpus: int
    # The names and IDs from Nova's metadata.
    project: tuple[str, ...]
    flavor: tuple[str, ...]
    devices: tuple[Device, ...]
    metadata: tuple[Element, ...]
    # The <domain> element, for the properties that few callers need.
    element: Element = field(compare=False, repr=False)

    @cached_property
    def nova(self) -> NovaInstance | None:
        """Nova's metadata. A probe domain has that of the guest that it represents."""
        return NovaInstance.from_metadata(self.metadata)

    @property
    def instance_name(self) -> str | None:
        """Nova's display name, for output and lookup. It is None for a probe domain."""
        nova_instances = find_nova_metadata(self.metadata)
        is_probe = self.name == PROBE_PREFIX + self.uuid
        return _get_display_name(nova_instances[0]) if nova_instances and not is_probe else None

    @classmethod
    def from_xml(cls, xml: str) -> Self:
        return cls.from_element(parse_xml(xml.encode(), "the domain's XML"))

    @classmethod
    def from_element(cls, domain_element: Element) -> Self:
        metadata = tuple(_find_elements(domain_element, "metadata", "*"))
        nova_instances = find_nova_metadata(metadata)
        name = _find_text(domain_element, "name")
        uuid = _find_text(domain_element, "uuid").strip().lower()
        probe_title = _find_text(domain_element, "title") if name == PROBE_PREFIX + uuid else None
        try:
            return cls(
                name=name,
                uuid=uuid,
                rule_identity=probe_title.partition(" ")[::2] if probe_title else (uuid, name),
                domain_id=domain_element.get("id"),
                uses_kvm=domain_element.get("type") != "qemu",
                emulator=_find_text(domain_element, "devices", "emulator").strip(),
                max_vcpus=int(_find_text(domain_element, "vcpu", default="1")),
                project=_get_identifiers(nova_instances, "{*}owner", "{*}project"),
                flavor=_get_identifiers(nova_instances, "{*}flavor"),
                devices=tuple(_parse_devices(domain_element)),
                metadata=metadata,
                element=domain_element,
            )
        except ValueError as error:
            raise EptiError(f"the domain's XML has a malformed number: {error}") from error


def find_nova_metadata(metadata_elements: Iterable[Element]) -> list[Element]:
    """Return the elements of `metadata_elements` that are in any version of Nova's namespace."""
    return [
        element for element in metadata_elements if element.tag.startswith(f"{{{NOVA_NAMESPACE}")
    ]


def find_32bit_setting(xml: Element) -> str | None:
    """Return the setting that makes the domain a 32-bit machine, or None.

    A 64-bit machine can run a 32-bit kernel too, so None does not imply a 64-bit guest.
    """
    if xml.find("os/type[@arch='i686']") is not None:
        return "the architecture i686"
    if PurePosixPath(xml.findtext("devices/emulator", "")).name == "qemu-system-i386":
        return "the emulator qemu-system-i386"
    if (long_mode_feature := xml.find("cpu/feature[@name='lm']")) is not None:
        is_disabled = long_mode_feature.get("policy") in ("disable", "forbid")
        return "the CPU feature lm disabled" if is_disabled else None
    cpu_model = xml.findtext("cpu/model", "")
    return f"the CPU model {cpu_model}" if MODEL_WITHOUT_LONG_MODE.fullmatch(cpu_model) else None


def find_instance_uuid(name: str, instance_names_by_uuid: Mapping[str, str | None]) -> str | None:
    """Return the UUID of the only instance whose display name is `name`, or None.

    Call this only if no domain has `name` as its libvirt name or UUID. Tenants choose display
    names, so a `name` in the format of DOMAIN_IDENTIFIER matches none, and a `name` that several
    instances have raises AmbiguousDomainError.
    """
    if DOMAIN_IDENTIFIER.fullmatch(name.lower()):
        return None
    uuids = sorted(
        uuid for uuid, instance_name in instance_names_by_uuid.items() if instance_name == name
    )
    if len(uuids) > 1:
        raise AmbiguousDomainError(
            f"{len(uuids)} Nova instances have the name '{name}'; specify a UUID:"
            f" {', '.join(uuids[:10])}{', ...' if len(uuids) > 10 else ''}"
        )
    return uuids[0] if uuids else None


def format_domain_name(name: str, instance_name: str | None) -> str:
    """Return libvirt's `name`, followed by Nova's `instance_name` if there is one."""
    return f"{name} ({instance_name})" if instance_name else name


def _parse_properties(parent: Element | None) -> dict[str, str] | None:
    if parent is None:
        return None
    return {child.get("name", ""): (child.text or "").strip() for child in parent.iterfind("*")}


def _find_elements(parent: Element, tag: str, child_tag: str | None = None) -> Iterable[Element]:
    """Return `parent.iterfind("tag/child_tag")`, which would take several times as long."""
    elements = parent.iterchildren(tag)
    if child_tag is None:
        return elements
    return [child for element in elements for child in element.iterchildren(child_tag)]


def _find_text(parent: Element, tag: str, child_tag: str | None = None, default: str = "") -> str:
    for element in _find_elements(parent, tag, child_tag):
        return element.text or ""
    return default


def _get_display_name(nova_instance: Element) -> str | None:
    return _find_text(nova_instance, "{*}name").strip() or None


def _get_identifiers(nova_instances: list[Element], *tags: str) -> tuple[str, ...]:
    elements = [
        element for instance in nova_instances for element in _find_elements(instance, *tags)
    ]
    texts = [
        text
        for element in elements
        for text in (element.text, *map(element.get, ("name", "uuid", "id")))
    ]
    return tuple(text.strip() for text in texts if text and text.strip())


def _get_attribute(parent: Element, element_path: str, attribute_name: str) -> str:
    element = parent.find(element_path)
    return "" if element is None else element.get(attribute_name, "")


def _parse_address_part(text: str) -> int:
    """Parse `text` as libvirt does: a number with a leading zero is octal."""
    number = int(text, 8 if re.fullmatch(r"0\d+", text) else 0)
    if not 0 <= number < 1 << 32:
        raise ValueError(f"PCI address component {text!r:.40} is not an unsigned 32-bit integer")
    return number


def _get_pci_address(device: Element) -> str:
    attribute_names = ("domain", "bus", "slot", "function")
    address_components = (
        _parse_address_part(_get_attribute(device, "source/address", attribute_name) or "0")
        for attribute_name in attribute_names
    )
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*address_components)


def _parse_devices(domain_element: Element) -> Iterator[Device]:
    iommu = next(iter(_find_elements(domain_element, "devices", "iommu")), None)
    has_dma_translation = (
        iommu is not None and _get_attribute(iommu, "driver", "dma_translation") != "off"
    )

    for device in _find_elements(domain_element, "devices", "*"):
        match device.tag, device.get("type"):
            case "hostdev", "pci":
                yield Device(DeviceKind.PCI, _get_pci_address(device), has_dma_translation)
            case "interface", "hostdev" if (
                _get_attribute(device, "source/address", "type") != "usb"
            ):
                yield Device(DeviceKind.PCI, _get_pci_address(device), has_dma_translation)
            case "hostdev", "mdev":
                uuid = _get_attribute(device, "source/address", "uuid").lower()
                yield Device(
                    DeviceKind.MDEV, uuid, has_dma_translation and device.get("model") == "vfio-pci"
                )
            case ("interface", "vdpa") | ("disk", "vhostvdpa"):
                # A virtio device bypasses the guest's IOMMU unless it has iommu='on'.
                uses_iommu = _get_attribute(device, "driver", "iommu") == "on"
                yield Device(
                    DeviceKind.VDPA,
                    _get_attribute(device, "source", "dev"),
                    has_dma_translation and uses_iommu,
                )

    for argument in _find_elements(
        domain_element, f"{{{QEMU_NAMESPACE}}}commandline", f"{{{QEMU_NAMESPACE}}}arg"
    ):
        if argument_match := DMA_ARGUMENT.search(argument.get("value", "")):
            yield Device(DeviceKind.UNMANAGED, f"{argument_match[0]} in <qemu:commandline>", False)
