"""`epti migrate` and `epti host drain` to a host under `require`, in one emulator."""

import re

import pytest
from eptilab import qemu
from eptilab.compartment import compartment
from eptilab.libvirt_host import TIMEOUT_SECONDS, get_domain_uuid, install_hook, running_libvirt
from support.guest32 import create_guest32, install_guest32
from support.host_settings import override_kvm_parameters
from support.policy_host import CONFIG_PATH
from support.two_hosts import (
    LONG_TIMEOUT_OPTIONS,
    list_domains,
    parse_json_result,
    remove_domains,
    wait_for_domain_exit,
)

from epti.migration.downtime import TOLERANCE_MS

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

NOVA_METADATA = "<nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'/>"


@pytest.fixture(scope="module")
def libvirt_pair(host):
    qemu.install(host)
    install_hook(host)
    install_guest32(host)
    with (
        running_libvirt(host) as source,
        compartment(host, "peer") as peer_host,
        running_libvirt(peer_host, "peer") as destination,
    ):
        peer_host.run("mkdir -p /job/epti && mount --bind /job/epti /etc/epti")
        yield source, destination


@pytest.fixture
def source(libvirt_pair):
    yield libvirt_pair[0]
    remove_domains(libvirt_pair[0])


@pytest.fixture
def destination(libvirt_pair):
    set_default_mode(libvirt_pair[1], "require")
    yield libvirt_pair[1]
    remove_domains(libvirt_pair[1])


def set_default_mode(libvirt, mode):
    libvirt.write_file(CONFIG_PATH, f'[defaults]\nmeltdown = "{mode}"\n')


def wait_for_console_output(libvirt, domain_name):
    """Wait until the guest's user process writes its next dot to the console."""
    console_path = f"/job/{get_domain_uuid(domain_name)}.console"
    libvirt.host.run(
        f"size=$(wc -c < {console_path});"
        f" while [ $(wc -c < {console_path}) = $size ]; do sleep 0.2; done",
        TIMEOUT_SECONDS,
    )


def start_guest32(libvirt, domain_name, mode, metadata=""):
    set_default_mode(libvirt, mode)
    create_guest32(libvirt, domain_name, metadata)
    wait_for_console_output(libvirt, domain_name)
    # The guest never halts and the host has one CPU, so lower the vCPU thread's priority.
    thread_name_files = f"/proc/$(cat /run/libvirt/qemu/{domain_name}.pid)/task/*/comm"
    libvirt.host.run(f"renice 19 $(grep -l 'CPU 0/KVM' {thread_name_files} | cut -d/ -f5)")


def run_epti(source, arguments, expected_status):
    return parse_json_result(
        source.epti(f"{arguments} {LONG_TIMEOUT_OPTIONS} --json"), expected_status
    )


def get_blocker_codes(drain_report):
    return {
        guest["name"]: guest["obstacle"] and guest["obstacle"]["code"]
        for guest in drain_report["guests"]
    }


def test_a_detected_32_bit_guest_is_not_migrated_to_a_host_under_require(source, destination):
    start_guest32(source, "old", "auto")
    result = source.epti(f"migrate old {destination.uri} --dry-run")
    assert result.status == 1
    assert "would pause the guest: it is exposed (guest-32bit) on the source" in result.stdout

    drain_report = run_epti(source, f"host drain --to {destination.uri} --allow-exposed", 1)
    assert get_blocker_codes(drain_report) == {"old": "would-be-blocked"}
    assert list_domains(destination) == []
    wait_for_console_output(source, "old")


def test_the_downtime_includes_the_switchover(source, destination):
    set_default_mode(destination, "auto")
    start_guest32(source, "old", "auto")
    report = run_epti(source, f"migrate old {destination.uri}", 2)
    job_info = destination.virsh("domjobinfo old --completed --rawstats").stdout
    downtime_stats = dict(re.findall(r"(downtime\w*): (\d+)", job_info))
    print(report["downtime_ms"], downtime_stats)
    assert report["downtime_ms"] > int(downtime_stats["downtime_net"])
    assert abs(report["downtime_ms"] - int(downtime_stats["downtime"])) <= TOLERANCE_MS


def test_a_nova_instance_is_not_migrated(source, destination):
    start_guest32(source, "instance-1", "auto", NOVA_METADATA)
    set_default_mode(destination, "auto")
    result = source.epti(f"migrate instance-1 {destination.uri}")
    assert result.status == 1
    assert (
        f"openstack server migrate --live-migration {get_domain_uuid('instance-1')}"
        in result.stdout
    )
    drain_report = run_epti(source, f"host drain --to {destination.uri}", 1)
    assert get_blocker_codes(drain_report) == {"instance-1": "nova-instance"}
    assert (list_domains(source, "--state-running"), list_domains(destination)) == (
        ["instance-1"],
        [],
    )


def test_the_destination_refuses_a_32_bit_guest_that_the_source_has_not_checked(
    source, destination
):
    start_guest32(source, "old", "off")
    result = source.epti(f"migrate old {destination.uri} --dry-run")
    assert result.status == 3
    assert re.search(
        r"unverified; .* the destination checks the guest at the end of the migration",
        result.stdout,
    )

    report = run_epti(source, f"migrate old {destination.uri} --postcopy", 1)
    assert "precopy-only" in [issue["code"] for issue in report["lacks"]]
    assert report["obstacle"]["code"] == "refused", report["obstacle"]
    assert "guest-32bit" in report["obstacle"]["message"]
    wait_for_domain_exit(destination, "old")
    wait_for_console_output(source, "old")


def test_a_drain_stops_when_a_migrated_guest_is_blocked(host, source, destination):
    """Stock QEMU accepts any guest. This test replaces the destination's QEMU, so it runs last."""
    start_guest32(source, "a-old", "off")
    start_guest32(source, "b-old", "off")
    destination.host.run(f"rm {CONFIG_PATH}")
    destination.stop()
    qemu.uninstall(destination.host)
    destination.start()
    with override_kvm_parameters(host, epti="require"):
        drain_report = run_epti(source, f"host drain --to {destination.uri}", 1)
    assert get_blocker_codes(drain_report) == {"a-old": None, "b-old": "drain-stopped"}
    assert drain_report["guests"][0]["after"]["state"] == "blocked"
    assert (list_domains(source, "--state-running"), list_domains(destination)) == (
        ["b-old"],
        ["a-old"],
    )
