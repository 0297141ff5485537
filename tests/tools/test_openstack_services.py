"""Test `epti nova` and drains against the real Placement and Nova, which run on loopback.

openstack_services/control_plane.py lists the parts that are real. libvirt is fake here.
"""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest
from eptilab.cache import ensure_cache_entry
from eptilab.polling import wait_until
from eptilab.process import run_command
from fake_host import build_domain_config
from nova_xml import build_instance_xml
from support.openstack_client import CLOUD_NAME, configure_cloud
from test_migration_run import FakeDomain, hosts, run_drain  # noqa: F401
from test_nova_migration import CLOUD_OPTIONS, move_domain

from epti.core.domain_xml import NovaInstance
from epti.host.readiness import NO_MODULES
from epti.migration import downtime, nova_job
from epti.nova import publisher
from epti.nova.cloud import Cloud, CloudError
from epti.nova.compute import Compute
from epti.nova.placement import TRAIT, Placement, format_provider_config

pytestmark = pytest.mark.full

SERVICES_DIR = Path(__file__).with_name("openstack_services")
HOST_NAMES = ("source", "small", "large")
# An image of Nova's Glance fixture.
IMAGE_ID = "155d900f-4e14-4e4c-a73d-069cbf4541e6"
START_TIMEOUT_SECONDS = 1200


@pytest.fixture(scope="module")
def python_command():
    """Return the command of a Python in the cache that has Nova and Placement."""
    requirements_path = SERVICES_DIR / "requirements.txt"

    def install_packages(directory):
        run_command([sys.executable, "-m", "venv", "--without-pip", directory])
        pip_command = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
        run_command([*pip_command, "install", "--no-compile", "--requirement", requirements_path])

    directory = ensure_cache_entry("openstack", [requirements_path, sys.version], install_packages)
    return ["env", "OS_NOVA_DISABLE_EVENTLET_PATCHING=true", directory / "bin/python", "-I"]


@pytest.fixture(scope="module")
def base_url(python_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("openstack")
    port_path, log_path = directory / "port", directory / "log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [*python_command, SERVICES_DIR / "control_plane.py", directory],
            stdout=log_file,
            stderr=subprocess.STDOUT,
        ) as process,
    ):

        def read_port():
            assert process.poll() is None, log_path.read_text()
            return port_path.exists() and port_path.read_text()

        try:
            yield f"http://127.0.0.1:{wait_until(read_port, 'Nova', START_TIMEOUT_SECONDS, 0.5)}"
        finally:
            process.kill()


@pytest.fixture
def cloud(base_url, monkeypatch, tmp_path, fake_libvirt, epti):
    """Return clients of the services. No host has the trait, and each is ready by default."""
    configure_cloud(monkeypatch, tmp_path, base_url)
    monkeypatch.setenv("OS_CLOUD", CLOUD_NAME)
    session, issues = Cloud(None), []
    monkeypatch.setattr(publisher, "find_trait_issues", lambda uri: issues)

    def run_nova_command(command, host_name):
        return epti("nova", command, "--provider", host_name, "-c", "test:///default")

    for host_name in HOST_NAMES:
        assert run_nova_command("withdraw", host_name).status == 0
    return SimpleNamespace(
        issues=issues,
        run=run_nova_command,
        placement=Placement(session),
        compute=Compute(session),
        send=lambda *arguments, **options: session.send_request(*arguments, **options).body,
        run_task=lambda path: build_opener(ProxyHandler({})).open(f"{base_url}/{path}").close(),
    )


def get_traits(cloud, host_name):
    path = f"/resource_providers/{cloud.placement.get_provider_uuid(host_name)}/traits"
    return set(cloud.send("placement", "GET", path)["traits"])


def create_server(cloud, extra_specs, **fields):
    """Build a server with a new flavor that has `extra_specs`, and return its UUID."""
    flavor = {"name": os.urandom(8).hex(), "ram": 64, "vcpus": 1, "disk": 1}
    flavor_id = cloud.send("compute", "POST", "/flavors", body={"flavor": flavor})["flavor"]["id"]
    body = {"extra_specs": extra_specs}
    cloud.send("compute", "POST", f"/flavors/{flavor_id}/os-extra_specs", body=body)
    server = {"name": "web", "imageRef": IMAGE_ID, "flavorRef": flavor_id, "networks": "none"}
    uuid = cloud.send("compute", "POST", "/servers", body={"server": server | fields})["server"][
        "id"
    ]
    wait_until(lambda: cloud.compute.find_server(uuid).status != "BUILD", "the server", 300, 0.5)
    return uuid


def test_trait_survives_the_resource_tracker_and_follows_readiness(cloud):
    original_traits = get_traits(cloud, "small")
    assert "COMPUTE_NODE" in original_traits
    assert cloud.run("publish", "small").status == 0
    cloud.run_task("update-resources")
    assert get_traits(cloud, "small") == original_traits | {TRAIT}
    assert TRAIT not in get_traits(cloud, "large")
    cloud.issues.append(NO_MODULES)
    assert cloud.run("publish", "small").status == 2
    cloud.run_task("update-resources")
    assert get_traits(cloud, "small") == original_traits
    assert "no resource provider 'smal'" in cloud.run("publish", "smal").out


def test_placement_refuses_a_stale_generation(cloud):
    path = f"/resource_providers/{cloud.placement.get_provider_uuid('small')}/traits"
    stale_body = cloud.send("placement", "GET", path)
    cloud.run("publish", "small")
    with pytest.raises(CloudError, match=r"HTTP 409: .*generation"):
        cloud.send("placement", "PUT", path, body=stale_body)


def test_flavor_recipe_schedules_only_to_a_ready_host(cloud):
    extra_specs = {f"trait:{TRAIT}": "required", "epti:meltdown": "require"}
    assert cloud.compute.find_server(create_server(cloud, extra_specs)).status == "ERROR"
    cloud.run("publish", "small")
    server = cloud.compute.find_server(create_server(cloud, extra_specs))
    assert (server.status, server.hypervisor_hostname) == ("ACTIVE", "small")


def test_aggregate_recipe_reserves_its_hosts(cloud):
    cloud.run("publish", "large")
    body = {"aggregate": {"name": "epti"}}
    aggregate = cloud.send("compute", "POST", "/os-aggregates", body=body)["aggregate"]
    path = f"/os-aggregates/{aggregate['id']}/action"
    metadata = {f"trait:{TRAIT}": "required"}
    cloud.send("compute", "POST", path, body={"set_metadata": {"metadata": metadata}})
    cloud.send("compute", "POST", path, body={"add_host": {"host": "large"}})
    try:
        uuids = [create_server(cloud, extra_specs, host="large") for extra_specs in ({}, metadata)]
    finally:
        cloud.send("compute", "POST", path, body={"remove_host": {"host": "large"}})
    assert [cloud.compute.find_server(uuid).status for uuid in uuids] == ["ERROR", "ACTIVE"]


def test_nova_loads_the_provider_config_and_never_withdraws_its_trait(cloud, tmp_path):
    def load_config(is_ready):
        (tmp_path / "provider_config").mkdir(exist_ok=True)
        (tmp_path / "provider_config/epti.yaml").write_text(format_provider_config(is_ready))
        cloud.run_task(f"load-provider-config{tmp_path}/provider_config")

    load_config(is_ready=True)
    assert TRAIT in get_traits(cloud, "small")
    cloud.run("withdraw", "small")
    cloud.run_task("update-resources")
    assert TRAIT in get_traits(cloud, "small")
    load_config(is_ready=False)
    assert TRAIT in get_traits(cloud, "small")
    cloud.run("withdraw", "small")
    cloud.run_task("update-resources")
    assert TRAIT not in get_traits(cloud, "small")


@pytest.fixture
def instance(request, cloud, monkeypatch):
    """Return a fake domain on `source`, whose server requires the trait. It follows the server."""
    fake_hosts = request.getfixturevalue("hosts")
    monkeypatch.setattr(downtime, "EVENT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(nova_job, "POLL_SECONDS", 0.2)
    cloud.run("publish", "source")
    uuid = create_server(cloud, {f"trait:{TRAIT}": "required"})
    domain = FakeDomain(fake_hosts.source, "instance-1", metadata=build_instance_xml())
    domain.UUIDString = lambda: uuid
    find_server = Compute.find_server

    def follow_server(compute, server_uuid):
        server = find_server(compute, server_uuid)
        move_domain(domain, getattr(fake_hosts, server.hypervisor_hostname))
        return server

    monkeypatch.setattr(Compute, "find_server", follow_server)
    return domain


def test_drain_moves_on_to_the_destination_that_the_scheduler_accepts(cloud, instance, epti):
    result = epti("migrate", "instance-1", "large", *CLOUD_OPTIONS)
    assert (result.status, "No valid host" in result.out) == (1, True), result.out
    cloud.run("publish", "small")
    assert run_drain(epti, "large", "small", *CLOUD_OPTIONS) == (0, ["moved"])
    assert cloud.compute.find_server(instance.UUIDString()).hypervisor_hostname == "small"


def test_timeout_aborts_the_migration(cloud, instance, epti):
    cloud.run("publish", "small")
    assert run_drain(epti, "small", "--timeout", 0.001, *CLOUD_OPTIONS) == (1, ["timeout"])
    (migration,) = cloud.compute.list_live_migrations(instance.UUIDString())
    server = cloud.compute.find_server(instance.UUIDString())
    assert (migration.status, server.hypervisor_hostname) == ("cancelled", "source")


def test_metadata_from_the_serializer_of_nova_is_parsed(python_command):
    metadata = run_command([*python_command, SERVICES_DIR / "guest_metadata.py"])
    assert build_domain_config(metadata).nova == NovaInstance(
        name="<billing> & co",
        project_id="22bb",
        project_name="finance",
        flavor_name="m1.large",
        flavor_id="4",
        extra_specs={"epti:meltdown": "require"},
        image_properties={"os_distro": "freebsd", "os_require_quiesce": "True"},
    )
