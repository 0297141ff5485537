"""Test that `epti status` on two hosts lists each guest once."""

import json

import pytest
from fake_cluster import EXPOSED_STATS, Cluster, generate_migration_steps
from fake_libvirt import build_kvm_stats

SOURCE_RESULT = (0, [("source", "protected")])
DESTINATION_RESULT = (2, [("destination", "exposed")])
# The exit status and the listed domains at each stage of a migration.
EXPECTED_RESULTS = {
    "setup": SOURCE_RESULT,
    "precopy": SOURCE_RESULT,
    "switchover": SOURCE_RESULT,
    "postcopy": (3, [("destination", "unknown")]),
    "finished": DESTINATION_RESULT,
    "confirmed": DESTINATION_RESULT,
}


@pytest.fixture
def hosts(fake_host, monkeypatch, tmp_path):
    cluster = Cluster(monkeypatch, tmp_path)
    source, destination = cluster.add_host("source"), cluster.add_host("destination")
    source.start_domain()
    return source, destination


@pytest.fixture
def read_status(epti):
    """Return a function that returns the exit status, and each domain's host and Meltdown state."""

    def run_status(*arguments, host_keys=("destination", "source")):
        options = [f"--connect=fake://{host_key}" for host_key in host_keys]
        result = epti("status", "--json", "--only=meltdown", *options, *arguments)
        return result.status, [
            (host["uri"].removeprefix("fake://"), report["meltdown"]["state"])
            for host in json.loads(result.out)["hosts"]
            for report in host["domains"]
        ]

    return run_status


@pytest.mark.parametrize("domain_names", [(), ("web",)])
@pytest.mark.parametrize("postcopy", [False, True])
def test_migrating_guest_is_listed_once(hosts, read_status, postcopy, domain_names):
    for stage in generate_migration_steps(*hosts, postcopy=postcopy):
        assert read_status(*domain_names) == EXPECTED_RESULTS[stage], stage


def test_guest_renamed_during_migration_is_listed_once(hosts, read_status):
    for stage in generate_migration_steps(*hosts, name="renamed", postcopy=True):
        assert read_status() == EXPECTED_RESULTS[stage], stage


def test_guest_is_listed_if_both_monitors_are_busy(hosts, read_status):
    hosts[1].start_domain()
    for host in hosts:
        host.set_state("PAUSED", "MIGRATION")
    assert read_status() == (3, [("destination", "unknown")])


def test_incoming_domain_is_listed_if_its_source_is_not_queried(hosts, read_status):
    hosts[1].start_domain()
    hosts[1].set_state("PAUSED", "MIGRATION")
    assert read_status(host_keys=["destination"]) == (3, [("destination", "unknown")])


@pytest.mark.parametrize(
    "state_and_reason", [("RUNNING", "BOOTED"), ("PAUSED", "USER"), ("PAUSED", "MIGRATION")]
)
def test_clone_with_the_same_uuid_is_listed(hosts, read_status, state_and_reason):
    """`virsh restore --paused` sets the state (PAUSED, MIGRATION) without a migration job."""
    hosts[1].start_domain()
    hosts[1].set_state(*state_and_reason, EXPOSED_STATS)
    assert read_status() == (2, [("destination", "exposed"), ("source", "protected")])


def test_all_option_lists_the_definition_on_the_other_host(hosts, read_status):
    hosts[0].stop_domain("MIGRATED")
    hosts[1].start_domain(kvm_stats=build_kvm_stats())
    assert read_status("--all") == (0, [("destination", "protected"), ("source", "unknown")])
    assert read_status("web") == (0, [("destination", "protected")])
