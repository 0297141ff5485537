"""`epti host drain` between two hosts over TCP."""

import pytest
from eptilab.builders import images
from eptilab.guest import GuestConfig
from eptilab.libvirt_host import TIMEOUT_SECONDS, format_domain_xml
from support.linux_guest import is_secret_readable, write_secret
from support.two_hosts import (
    LONG_TIMEOUT_OPTIONS,
    SMALL_GUEST_CONFIG,
    list_domains,
    parse_json_result,
    remove_domains,
    start_slow_precopy,
    start_two_hosts,
)

pytestmark = pytest.mark.full

# libvirt starts a domain whose optional device is absent, and the lab has no USB device.
USB_DEVICE_XML = """
<hostdev mode='subsystem' type='usb'>
  <source startupPolicy='optional'><vendor id='0x1234'/><product id='0x5678'/></source>
</hostdev>
"""
LOCAL_DISK_XML = "<disk type='file'><source file='/job/local.img'/><target dev='vda'/></disk>"


@pytest.fixture(scope="module")
def host_pair():
    with start_two_hosts() as hosts:
        yield hosts


@pytest.fixture
def hosts(host_pair):
    yield host_pair
    for libvirt in (host_pair.stock, host_pair.epti):
        remove_domains(libvirt)


def start_transient_domain(libvirt, domain_name, memory_mib=16):
    libvirt.write_file(
        "transient.xml", format_domain_xml(domain_name, GuestConfig(memory_mib=memory_mib), "", "")
    )
    libvirt.virsh("create --paused transient.xml")


def start_empty_domain(libvirt, domain_name, devices=""):
    libvirt.define_empty_domain(domain_name, devices=devices)
    libvirt.virsh(f"start --paused {domain_name}")


def run_drain(source, destination, options="", expected_status=0):
    return parse_json_result(
        source.epti(f"host drain --to {destination.uri} {LONG_TIMEOUT_OPTIONS} --json {options}"),
        expected_status,
    )


def get_drain_results(drain_report):
    return {
        guest["name"]: guest["obstacle"]["code"] if guest["obstacle"] else guest["result"]
        for guest in drain_report["guests"]
    }


def test_a_drain_lists_the_unmigratable_guests_and_migrates_the_others(hosts):
    source, destination = hosts.stock, hosts.epti
    source.host.run("truncate -s 1M local.img")
    start_empty_domain(source, "a-local-disk", LOCAL_DISK_XML)
    for module_path in images.resolve_debian_modules(["usbcore"]):
        source.host.run(f"insmod {source.host.put_once(module_path)}")
    start_empty_domain(source, "b-device", USB_DEVICE_XML)
    start_transient_domain(source, "c-large", memory_mib=1400)
    start_empty_domain(source, "d-persistent")
    start_transient_domain(source, "e-transient")
    source.define_empty_domain("f-off")
    expected_blockers = {"b-device": "host-devices", "c-large": "no-room", "f-off": "shut-off"}

    initial_domains = list_domains(source)
    migratable_domains = ["d-persistent", "e-transient"]
    expected_results = expected_blockers | dict.fromkeys(
        ["a-local-disk", *migratable_domains], "would-move"
    )
    assert (
        get_drain_results(run_drain(source, destination, "--dry-run", expected_status=1))
        == expected_results
    )
    assert (list_domains(source), list_domains(destination)) == (initial_domains, [])

    drain_report = run_drain(source, destination, expected_status=1)
    assert get_drain_results(drain_report) == expected_blockers | {
        "a-local-disk": "failed"
    } | dict.fromkeys(migratable_domains, "moved")
    assert drain_report["remaining"] == ["a-local-disk", "b-device", "c-large"]
    assert list_domains(source) == [*drain_report["remaining"], "f-off"]
    assert (list_domains(destination), list_domains(destination, "--persistent")) == (
        migratable_domains,
        ["d-persistent"],
    )

    assert get_drain_results(run_drain(destination, source, expected_status=1)) == dict.fromkeys(
        migratable_domains, "would-be-exposed"
    )
    assert list_domains(destination) == migratable_domains


def test_a_parallel_drain_migrates_every_guest(hosts):
    source, destination = hosts.stock, hosts.epti
    domain_names = ["a", "b", "c"]
    for domain_name in domain_names:
        start_empty_domain(source, domain_name)
    drain_report = run_drain(source, destination, "--parallel 3")
    assert get_drain_results(drain_report) == dict.fromkeys(domain_names, "moved")
    assert (list_domains(source), list_domains(destination)) == ([], domain_names)
    issue_codes = {issue["code"] for guest in drain_report["guests"] for issue in guest["lacks"]}
    assert "compatibility-unchecked" not in issue_codes


def test_an_interrupted_drain_can_be_restarted(hosts):
    source, destination = hosts.stock, hosts.epti
    with source.boot("a-linux", SMALL_GUEST_CONFIG) as guest:
        guest.admit(destination)
        write_secret(guest)
        # Detection starts when the guest runs user code.
        guest.run(f"memory_checker {guest.secret_address}")
        assert is_secret_readable(guest)
        start_empty_domain(source, "b-half-moved")
        start_empty_domain(source, "c-untouched")
        all_domains = list_domains(source)

        with start_slow_precopy(source, f"host drain --to {destination.uri}") as process:
            process.send_signal("INT")
            drain_report = parse_json_result(process.wait(TIMEOUT_SECONDS, check=False), 1)
        assert get_drain_results(drain_report) == dict.fromkeys(all_domains, "cancelled")
        assert (list_domains(source, ""), list_domains(destination)) == (all_domains, [])

        # b-half-moved becomes transient on the destination, and stays defined on the source.
        source.virsh(f"migrate --live b-half-moved {destination.uri}")
        # The peer-to-peer migration of a-linux continues after the command is killed.
        with start_slow_precopy(source, f"host drain --to {destination.uri} --p2p") as process:
            process.send_signal("KILL")

        second_drain = source.host.start(
            f"epti host drain --to {destination.uri} {LONG_TIMEOUT_OPTIONS} --json"
        )
        source.host.wait_for(
            lambda: b"a-linux: waiting" in second_drain.stderr, "the second drain", TIMEOUT_SECONDS
        )
        source.virsh("migrate-setspeed a-linux 1000")
        drain_report = parse_json_result(second_drain.wait(TIMEOUT_SECONDS, check=False), 0)
        expected_results = {"a-linux": "arrived", "b-half-moved": "arrived", "c-untouched": "moved"}
        assert get_drain_results(drain_report) == expected_results
        assert (list_domains(source), list_domains(destination, "--persistent")) == (
            [],
            all_domains,
        )
        guest.libvirt = destination
        assert not is_secret_readable(guest)
        assert run_drain(source, destination)["guests"] == []
