"""Test the hosts file, parallel visits, and the selection of a domain among several hosts."""

import json
import threading
from uuid import NAMESPACE_OID, uuid5

import pytest
from fake_cluster import EXPOSED_STATS, Cluster
from fake_host import UUID, build_domain_xml
from fake_libvirt import URI, build_kvm_stats
from web_helpers import open_unresponsive_host
from werkzeug.test import Client

from epti.core.errors import EptiError
from epti.host.poller import HostPoller
from epti.virt import client, hosts
from epti.web import metrics

FLEET_COMMANDS = ["status", "check", "policy validate --all", "top -d 0.1"]
LISTING_COMMANDS = ["status", "status --all", "policy validate --all", "top -d 0.1"]


def get_uuid(name):
    return str(uuid5(NAMESPACE_OID, name))


def start_instance(host, name, instance_name, version="1.1"):
    namespace = f"http://openstack.org/xmlns/libvirt/nova/{version}"
    metadata = f"<n:instance xmlns:n='{namespace}'><n:name>{instance_name}</n:name></n:instance>"
    xml = build_domain_xml(metadata, name=name, uuid=get_uuid(name), domain_type="test")
    host.connection.defineXML(xml).create()
    host.set_state("RUNNING", "BOOTED", build_kvm_stats())


def list_domains(document):
    domains = document.get("domains") or [
        domain | {"uri": host["uri"]} for host in document["hosts"] for domain in host["domains"]
    ]
    return [(domain["uri"].removeprefix("fake://"), domain["uuid"]) for domain in domains]


@pytest.fixture
def cluster(fake_host, monkeypatch, tmp_path):
    cluster = Cluster(monkeypatch, tmp_path)
    cluster.add_host("a")
    cluster.add_host("b")
    monkeypatch.setattr(client, "connect", lambda uri, write=False: cluster.connect(uri))
    return cluster


@pytest.fixture
def run_on_hosts(epti, tmp_path):
    """Return a function that runs a command line with a hosts file, and parses its JSON output."""

    def run_command(command_line, uris=("fake://a", "fake://b")):
        (tmp_path / "hosts").write_text("\n".join(uris))
        result = epti("--hosts", tmp_path / "hosts", "--json", *command_line.split())
        return result.status, json.loads(result.out)

    return run_command


@pytest.mark.parametrize(
    "content",
    [
        b"qemu+ssh://a/system\nalias",
        b"\xef\xbb\xbfqemu+ssh://a/system\r\n\r\nalias\r\n",
        b"# Rack 1\n\t qemu+ssh://a/system  # caf\xc3\xa9\n#qemu:///system\nalias \n",
    ],
)
def test_hosts_file_is_parsed(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert hosts.read_hosts_file(tmp_path / "hosts") == ["qemu+ssh://a/system", "alias"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# test:///default\n", "has no URI"),
        (b"\ncompute-1.example", "hosts:2: expected one libvirt URI"),
        (b"test:///default test:///default", "hosts:1: expected one libvirt URI"),
        (b"test:///default\0", "hosts:1: expected one libvirt URI"),
        (URI.encode("utf-16"), "not UTF-8"),
        (b"#" * (hosts.MAX_HOSTS_FILE_BYTES + 1), "larger than 1 MiB"),
    ],
    ids=["empty", "host-name", "two-uris", "nul", "utf-16", "large"],
)
def test_invalid_hosts_file_is_refused(fake_libvirt, epti, tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    result = epti("status", "--hosts", tmp_path / "hosts")
    assert (result.status, result.out) == (1, "")
    assert message in result.err


def test_hosts_are_visited_concurrently():
    barrier = threading.Barrier(20)

    def visit_host(uri):
        barrier.wait(30)
        if uri == "3":
            raise EptiError("failure")
        return int(uri)

    results = hosts.visit_hosts(visit_host, list(map(str, range(20))), 60)
    assert [result.error or result.value for result in results] == [
        0,
        1,
        2,
        "failure",
        *range(4, 20),
    ]


def test_timed_out_visit_does_not_block_queued_hosts(monkeypatch):
    monkeypatch.setattr(hosts, "MAX_PARALLEL_HOSTS", 1)
    events = {"hung": threading.Event(), "queued": threading.Event()}
    events["queued"].set()
    results = hosts.visit_hosts(lambda uri: events[uri].wait(), list(events), 1)
    events["hung"].set()
    assert [result.error or result.value for result in results] == [
        "no response within 1 seconds",
        True,
    ]


@pytest.mark.parametrize("command_line", FLEET_COMMANDS)
def test_unresponsive_host_is_unknown(fake_libvirt, run_on_hosts, tmp_path_factory, command_line):
    with open_unresponsive_host(tmp_path_factory.mktemp("socket")) as uri:
        status, document = run_on_hosts(f"{command_line} --timeout 0.1", [uri, f"{uri}&no_tty=1"])
    assert status == 3
    assert json.dumps(document).count("no response") == 2


@pytest.mark.parametrize("command_line", LISTING_COMMANDS)
def test_host_with_two_uris_is_listed_once(cluster, run_on_hosts, command_line):
    cluster.hosts["a"].start_domain()
    _, document = run_on_hosts(command_line, ["fake://a/1", "fake://a/2"])
    assert list_domains(document) == [("a/1", UUID)]


def test_inactive_domain_of_a_host_with_two_uris_is_listed_once(cluster, run_on_hosts):
    cluster.hosts["a"].define_domain()
    _, document = run_on_hosts("status --all", ["fake://a/1", "fake://a/2"])
    assert list_domains(document) == [("a/1", UUID)]


@pytest.mark.parametrize("options", [{"kvm_stats": EXPOSED_STATS}, {"uuid": get_uuid("other")}])
def test_guests_of_a_cloned_host_are_listed(cluster, run_on_hosts, options):
    cluster.hosts["a"].start_domain()
    cluster.add_host("b", hostname="a").start_domain(**options)
    assert [uri for uri, _ in list_domains(run_on_hosts("status")[1])] == ["a", "b"]


def test_policy_is_set_on_the_host_that_runs_the_domain(cluster, run_on_hosts):
    cluster.hosts["a"].define_domain()
    cluster.hosts["b"].start_domain()
    status, document = run_on_hosts("policy set web --mds off --config")
    assert (status, document["uuid"]) == (0, UUID)
    # The flag 2 selects the persistent definition.
    assert ["epti" in host.domain.XMLDesc(2) for host in cluster.hosts.values()] == [False, True]


def test_ambiguous_name_is_refused(cluster, run_on_hosts):
    cluster.hosts["a"].start_domain()
    cluster.hosts["b"].start_domain(uuid=get_uuid("other"))
    assert run_on_hosts("policy set web --mds off")[1]["error_code"] == "ambiguous-domain"
    assert run_on_hosts(f"policy show {UUID}")[1]["uuid"] == UUID
    cluster.hosts["b"].is_unreachable = True
    assert run_on_hosts("policy set web --mds off")[1]["error_code"] == "unreachable"
    assert run_on_hosts(f"policy show {UUID}")[1]["uuid"] == UUID


@pytest.mark.parametrize("uris", [["fake://b"], ["fake://a", "fake://b"]])
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_commands_accept_nova_names(cluster, run_on_hosts, uris, version):
    start_instance(cluster.hosts["b"], "instance-00000001", "billing", version)
    start_instance(cluster.hosts["b"], "instance-00000002", "mail", version)
    uuid = get_uuid("instance-00000001")
    for command in ("status", "top -d 0.1"):
        assert list_domains(run_on_hosts(f"{command} billing", uris)[1]) == [("b", uuid)]
    _, document = run_on_hosts("policy show billing", uris)
    assert (document["uuid"], document["instance_name"]) == (uuid, "billing")


@pytest.mark.parametrize("command_line", [*LISTING_COMMANDS, "policy show billing"])
def test_commands_show_nova_names(cluster, epti, command_line):
    start_instance(cluster.hosts["a"], "instance-00000001", "billing")
    assert "instance-00000001 (billing)" in epti("-c", "fake://a", *command_line.split()).out


def test_nova_name_neither_shadows_a_domain_nor_selects_one_of_two(cluster, run_on_hosts):
    start_instance(cluster.hosts["a"], "instance-00000001", "web")
    start_instance(cluster.hosts["b"], "instance-00000002", "web")
    status, document = run_on_hosts("policy set web --mds off")
    assert (status, "2 Nova instances" in document["error"]) == (1, True)
    cluster.hosts["b"].start_domain()
    assert list_domains(run_on_hosts("status web")[1]) == [("b", UUID)]


@pytest.mark.parametrize(
    ("command_line", "error_code"),
    [
        ("status --no-such-option", "usage"),
        ("status missing", "no-domain"),
        ("policy show missing", "no-domain"),
        ("policy show web -c test:///missing/node.xml", "unreachable"),
        ("bench report /dev/null", "failed"),
    ],
)
def test_errors_are_json(fake_libvirt, epti, command_line, error_code):
    result = epti(*command_line.split(), "--json")
    document = json.loads(result.out)
    assert document.pop("error") in result.err
    assert (result.status, document) == (1, {"schema_version": 1, "error_code": error_code})
    assert epti(*command_line.split()).out == ""


def test_exporter_serves_only_its_own_targets(cluster):
    cluster.hosts["b"].start_domain()
    pollers = [HostPoller(uri, 60) for uri in ("fake://a", "fake://b")]
    http_client = Client(metrics.create_application(*pollers))
    assert "\nepti_domains 0.0" in http_client.get("/metrics?target=fake%3A%2F%2Fa").text
    assert "\nepti_domains 1.0" in http_client.get("/metrics?target=fake://b").text
    for path in ("/metrics", "/metrics?target=fake://c"):
        assert http_client.get(path).status_code == 404


def test_xml_timeout_grows_with_the_host_count(cluster, run_on_hosts, monkeypatch):
    timeouts = set()
    monkeypatch.setattr(
        "epti.status.collector.fetch_domain_xmls",
        lambda _, seconds, **_options: timeouts.add(seconds) or [],
    )
    run_on_hosts("status", [f"fake://a/{index}" for index in range(11)])
    assert timeouts == {3.0}
