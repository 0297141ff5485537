"""The policy in a domain's metadata. policy.rng is its schema; libvirt does not validate it."""

import re
from collections.abc import Iterator, Sequence

from lxml import etree

from ..core.domain_xml import DomainConfig, Element
from .settings import (
    PASSTHROUGH,
    SETTINGS,
    Layer,
    PolicyError,
    build_choice_error,
    check_devices,
    quote_value,
)

NAMESPACE = "urn:epti:policy:1"
PREFIX = "epti"
# The namespace of the host record; see epti.status.assessment.
RECORD_NAMESPACE = "urn:epti:record:1"

SOURCE = "metadata"
ELEMENT_NAMES = tuple(dict.fromkeys(setting.element for setting in SETTINGS))


def find_policy_elements(domain: DomainConfig) -> list[Element]:
    """Return the metadata elements of `domain` that resemble a policy, in any namespace."""
    return [
        metadata_element
        for metadata_element in domain.metadata
        if _is_policy_element(metadata_element)
    ]


def get_policy_namespaces(domain: DomainConfig) -> set[str]:
    return {
        etree.QName(metadata_element).namespace or ""
        for metadata_element in find_policy_elements(domain)
    }


def _is_policy_element(metadata_element: Element) -> bool:
    namespace = etree.QName(metadata_element).namespace or ""
    return namespace != RECORD_NAMESPACE and (
        metadata_element.prefix == PREFIX
        or re.search(r"\bepti\b", namespace, re.IGNORECASE) is not None
        or metadata_element.find("{*}meltdown") is not None
    )


def parse_domain_policy(domain: DomainConfig) -> Layer:
    layers = [parse_policy(metadata_element) for metadata_element in find_policy_elements(domain)]
    if len(layers) > 1:
        raise PolicyError(
            SOURCE, f"found {len(layers)} policy elements; more than one is not allowed"
        )
    return layers[0] if layers else Layer(SOURCE)


def parse_policy(policy: Element, namespace: str | None = NAMESPACE) -> Layer:
    """Parse `policy`. `namespace` is None for the unqualified form of `virsh metadata`."""
    _check_name(policy, ("policy",), namespace, SOURCE)
    location = f"{SOURCE}: policy"
    _check_attributes(policy, (), location)

    setting_values: dict[str, str] = {}
    devices: list[str] = []
    seen_names = set()
    for element_name, element in _iterate_children(policy, ELEMENT_NAMES, namespace, location):
        child_location = f"{location}/{element_name}"
        if element_name in seen_names:
            raise PolicyError(child_location, "duplicate element")
        seen_names.add(element_name)
        setting_values |= _parse_values(element_name, element, child_location)
        child_names = ("device",) if element_name == PASSTHROUGH.element else ()
        for _, device in _iterate_children(element, child_names, namespace, child_location):
            devices.append(_parse_device(device, namespace, f"{child_location}/device"))
    location = f"{location}/{PASSTHROUGH.element}"
    return Layer(
        SOURCE,
        setting_values,
        check_devices(setting_values.get(PASSTHROUGH.key), devices, location),
    )


def _parse_values(element_name: str, element: Element, location: str) -> dict[str, str]:
    settings_by_attribute = {
        setting.attribute: setting for setting in SETTINGS if setting.element == element_name
    }
    _check_attributes(element, tuple(settings_by_attribute), location)
    return {
        setting.key: setting.validate_value(value.strip(), f"{location}/@{attribute}")
        for attribute, setting in settings_by_attribute.items()
        if (value := element.get(attribute)) is not None
    }


def _parse_device(element: Element, namespace: str | None, location: str) -> str:
    _check_attributes(element, ("id",), location)
    list(_iterate_children(element, (), namespace, location))
    return element.get("id", "").strip()


def _check_name(
    element: Element, allowed_names: Sequence[str], namespace: str | None, location: str
) -> str:
    qualified_name = etree.QName(element)
    if qualified_name.localname not in allowed_names:
        raise build_choice_error(location, "element", qualified_name.localname, allowed_names)
    if qualified_name.namespace != namespace:
        actual_namespace = (
            f"the namespace {quote_value(qualified_name.namespace)}"
            if qualified_name.namespace
            else "no namespace"
        )
        raise PolicyError(
            location,
            f"<{qualified_name.localname}> has {actual_namespace};"
            f" expected {namespace or 'no namespace'}",
        )
    return qualified_name.localname


def _check_attributes(element: Element, allowed_names: Sequence[str], location: str) -> None:
    for attribute in element.attrib:
        if attribute not in allowed_names:
            raise build_choice_error(location, "attribute", attribute, allowed_names)
    if allowed_names and not element.attrib:
        raise PolicyError(location, f"requires the attribute {' or '.join(allowed_names)}")


def _iterate_children(
    parent: Element, allowed_names: Sequence[str], namespace: str | None, location: str
) -> Iterator[tuple[str, Element]]:
    for text in (parent.text, *(child.tail for child in parent)):
        if text and text.strip():
            raise PolicyError(
                location,
                f"unexpected text {quote_value(text.strip())}; specify values as attributes",
            )
    for child in parent:
        if not isinstance(child.tag, str):
            raise PolicyError(
                location, f"entity references are not allowed: {quote_value(child.text)}"
            )
        yield _check_name(child, allowed_names, namespace, location), child


def serialize_policy(layer: Layer) -> str:
    """Return `layer` as XML without a namespace, which libvirt adds."""
    policy_element = etree.Element("policy")
    elements: dict[str, Element] = {}
    for setting in SETTINGS:
        if setting.key in layer.values:
            if setting.element not in elements:
                elements[setting.element] = etree.SubElement(policy_element, setting.element)
            elements[setting.element].set(setting.attribute, layer.values[setting.key])
    for device in layer.devices:
        etree.SubElement(elements[PASSTHROUGH.element], "device", id=device)
    return etree.tostring(policy_element, encoding="unicode")
