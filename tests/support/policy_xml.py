"""Build the policy XML of a domain's metadata."""

NAMESPACE = "urn:epti:policy:1"


def build_policy_xml(policy_body):
    return f"<policy xmlns='{NAMESPACE}'>{policy_body}</policy>"


def build_meltdown_xml(mode):
    return build_policy_xml(f"<meltdown mode='{mode}'/>")


def build_passthrough_element(mode, *devices):
    device_elements = "".join(f"<device id='{device}'/>" for device in devices)
    return f"<passthrough mode='{mode}'>{device_elements}</passthrough>"


def build_passthrough_xml(mode, *devices):
    return build_policy_xml(build_passthrough_element(mode, *devices))
