"""A builder of Nova's domain metadata."""

from xml.sax.saxutils import escape, quoteattr

PROJECT_ID = "8f1d5c0a6b7e4d2f9a3c1e5b7d9f0a24"


def format_properties(tag, properties):
    return "".join(
        f"<nova:{tag} name={quoteattr(key)}>{escape(value)}</nova:{tag}>"
        for key, value in (properties or {}).items()
    )


def build_instance_xml(
    name="billing", project_id=PROJECT_ID, extra_specs=None, image_properties=None, release=32
):
    """Return the metadata that the major version `release` of Nova writes."""
    flavor_xml, image_xml = "<nova:flavor name='m1.large'/>", ""
    if release >= 32:
        flavor_xml = (
            "<nova:flavor name='m1.large' id='4'><nova:extraSpecs>"
            f"{format_properties('extraSpec', extra_specs)}</nova:extraSpecs></nova:flavor>"
        )
        image_xml = (
            "<nova:image uuid=''><nova:properties>"
            f"{format_properties('property', image_properties)}</nova:properties></nova:image>"
        )
    return (
        "<nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'>"
        f"<nova:name>{escape(name)}</nova:name>{flavor_xml}{image_xml}"
        f"<nova:owner><nova:project uuid='{project_id}'>finance</nova:project></nova:owner>"
        "</nova:instance>"
    )
