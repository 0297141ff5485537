"""Define libvirt domains with offload, and check their guests."""

from contextlib import contextmanager

from eptilab.abi import Status, get_enum_names
from eptilab.builders import guest_tools
from eptilab.guest import GuestConfig

from support.cpu_buffers import build_clearing_programs, measure_clearing
from support.linux_guest import get_status, is_secret_readable, write_secret
from support.policy_xml import build_policy_xml

# The values of the statistic epti_offload.
MELTDOWN_OFFLOAD, MDS_OFFLOAD = 1, 2
FULL_OFFLOAD = MELTDOWN_OFFLOAD | MDS_OFFLOAD

OFFLOAD_METADATA = build_policy_xml("<meltdown offload='on'/>")
EXEMPTIONS_METADATA = build_policy_xml("<meltdown offload='on' exemptions='allow'/>")
NO_VMX_XML = "<feature policy='disable' name='vmx'/>"
PASSTHROUGH_CPU_XML = f"<cpu mode='host-passthrough'>{NO_VMX_XML}</cpu>"


def build_model_xml(model, *required_features):
    features = "".join(f"<feature policy='require' name='{name}'/>" for name in required_features)
    # Under check='partial', libvirt refuses a feature that the host does not list.
    return f"<cpu mode='custom' check='none'><model>{model}</model>{features}</cpu>"


def redefine_domain(libvirt, cpu_xml):
    """Give the most recently defined domain `cpu_xml`, and let its guest reboot."""
    xml = libvirt.host.read("domain.xml").decode()
    xml = xml.replace("<cpu mode='host-passthrough'/>", cpu_xml)
    libvirt.write_file("domain.xml", xml.replace("<on_reboot>destroy</on_reboot>", ""))
    libvirt.virsh("define domain.xml")


@contextmanager
def boot_default_guest(libvirt, name, cpu_xml, metadata, kernel="6.12", devices=""):
    """Boot `kernel` with no argument that affects its mitigations, and write a secret to it."""
    files = [*build_clearing_programs(), guest_tools.build_program()]
    # init_on_free=1 zeroes free pages, and QEMU sends no data for a zero page.
    config = GuestConfig(kernel, "init_on_free=1", memory_mib=128, files=files)
    guest = libvirt.define_linux_domain(name, config, metadata, devices)
    try:
        redefine_domain(libvirt, cpu_xml)
        guest.boot()
        write_secret(guest)
        yield guest
    finally:
        guest.remove()


def read_vulnerability(guest, name):
    return guest.run(f"cat /sys/devices/system/cpu/vulnerabilities/{name}").stdout.strip()


def get_exemption_state(guest):
    return get_enum_names("exemptions")[guest.stats()["epti_exemptions"]]


def assert_offloaded_and_protected(guest):
    """Assert that `guest` has no mitigation of its own, and that EPTI provides both."""
    assert read_vulnerability(guest, "meltdown") == "Not affected"
    assert read_vulnerability(guest, "mds") == "Not affected"
    assert not is_secret_readable(guest)
    assert not measure_clearing(guest, "clearing syscall")["uncleared"]
    stats = guest.stats()
    assert (stats["epti_offload"], Status.from_stats(stats).policy) == (FULL_OFFLOAD, "require")


def assert_on_fast_path(guest):
    assert get_status(guest) == Status("require", "protected", "none", "root")


def assert_exempt_process_leaks(guest):
    """The control: without EPTI's isolation, a process of this guest reads the secret."""
    # A process becomes exempt at a VM exit, so its first reads may still be isolated.
    loop = f"until probe read {guest.secret_address} | grep -q 'leaked 1'; do :; done"
    guest.run(f'timeout 20 epti-guest run --exempt -- sh -c "{loop}"')
    assert get_exemption_state(guest) == "in-use"
