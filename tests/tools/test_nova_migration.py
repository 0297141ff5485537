"""Test migrations through Nova's API, with fake libvirt connections and scripted replies."""

import json

import pytest
from fake_openstack import openstack  # noqa: F401
from nova_xml import build_instance_xml
from support.openstack_client import CLOUD_NAME
from test_migration_plan import GUEST_STATUSES
from test_migration_run import FakeDomain, hosts, run_drain  # noqa: F401

from epti.core.model import Reason, State, Status
from epti.migration import downtime, nova_job

CLOUD_OPTIONS = ("--os-cloud", CLOUD_NAME)


def move_domain(domain, destination):
    domain.host.domains.remove(domain)
    domain.host, domain.statuses = destination, domain.destination_statuses
    destination.domains.append(domain)


@pytest.fixture
def cloud(request, monkeypatch):
    cloud, cloud_hosts = map(request.getfixturevalue, ("openstack", "hosts"))
    monkeypatch.setattr(nova_job, "POLL_SECONDS", 0)
    monkeypatch.setattr(downtime, "EVENT_TIMEOUT_SECONDS", 0)
    for hostname in ("larger", "large", "small", "stock"):
        cloud.add_hypervisor(hostname)

    def add_instance(name, display_name="billing"):
        domain = FakeDomain(cloud_hosts.source, name, metadata=build_instance_xml(display_name))
        cloud.add_server(domain.UUIDString())
        return domain

    cloud.on_completed = lambda uuid, hostname: move_domain(
        cloud_hosts.source.lookup_domain(uuid), getattr(cloud_hosts, hostname)
    )
    cloud.hosts, cloud.add_instance = cloud_hosts, add_instance
    cloud.instance = add_instance("instance-1")
    return cloud


def test_drain_migrates_instances_through_nova_and_other_guests_through_libvirt(cloud, epti):
    web_domain = FakeDomain(cloud.hosts.source, "web")
    cloud.migrations[cloud.instance.UUIDString()] = [
        {"id": 0, "uuid": "earlier", "status": "error", "script": []}
    ]
    assert run_drain(epti, "large", "--dry-run", *CLOUD_OPTIONS) == (0, ["would-move"] * 2)
    assert cloud.actions == []
    result = epti("host", "drain", "--to", "stock", "large", *CLOUD_OPTIONS)
    assert (result.status, cloud.hosts.source.domains) == (0, [])
    assert "instance-1 (billing): moved to large: protected" in result.out
    assert cloud.actions == [{"host": "nova-large", "block_migration": "auto"}]
    assert (cloud.instance.flags, web_domain.flags is None) == (None, False)


def test_destination_check_precedes_the_request(cloud, epti):
    report = json.loads(epti("migrate", "billing", "stock", "--json", *CLOUD_OPTIONS).out)
    assert (report["obstacle"]["code"], report["instance_name"]) == ("would-be-exposed", "billing")
    assert cloud.actions == []


def test_verdict_is_read_from_the_destination(cloud, epti):
    cloud.instance.destination_statuses = [GUEST_STATUSES["32-bit"]]
    assert epti("migrate", "instance-1", "large", *CLOUD_OPTIONS).status == 2
    cloud.add_instance("instance-2").destination_statuses = [
        Status(State.BLOCKED, Reason.GUEST_32BIT)
    ]
    cloud.add_instance("instance-3")
    assert run_drain(epti, "large", *CLOUD_OPTIONS) == (1, ["moved", "drain-stopped"])


@pytest.mark.parametrize(
    ("server_fields", "expected_code"),
    [
        ({"hostname": "other"}, "nova-state"),
        ({"hostname": None}, "nova-state"),
        ({"status": "RESCUE"}, "nova-state"),
        ({"task_state": "image_uploading"}, "busy"),
    ],
)
def test_server_that_nova_cannot_migrate_stays(cloud, epti, server_fields, expected_code):
    cloud.add_server(cloud.instance.UUIDString(), **server_fields)
    assert run_drain(epti, "large", "--dry-run", *CLOUD_OPTIONS) == (1, [expected_code])


def test_disabled_or_unknown_destination_is_skipped(cloud, epti):
    cloud.add_hypervisor("large", status="disabled")
    assert run_drain(epti, "large", "strict", *CLOUD_OPTIONS) == (1, ["nova-host"])
    assert run_drain(epti, "large", "small", *CLOUD_OPTIONS) == (0, ["moved"])
    assert cloud.hosts.small.domains == [cloud.instance]


@pytest.mark.parametrize(
    ("final_status", "expected_result"), [("error", (0, ["moved"])), ("failed", (1, ["failed"]))]
)
def test_only_a_rejection_is_retried_elsewhere(cloud, epti, final_status, expected_result):
    cloud.status_scripts["nova-large"] = ["accepted", final_status]
    assert "No valid host was found" in epti("migrate", "instance-1", "large", *CLOUD_OPTIONS).out
    assert run_drain(epti, "large", "small", *CLOUD_OPTIONS) == expected_result


def test_timeout_aborts_the_migration_in_nova(cloud, epti):
    cloud.status_scripts["nova-large"] = ["running"]
    assert run_drain(epti, "large", "--timeout", 0.001, *CLOUD_OPTIONS) == (1, ["timeout"])
    assert cloud.migrations[cloud.instance.UUIDString()][0]["status"] == "cancelled"


@pytest.mark.parametrize(
    ("failures", "expected_code"),
    [
        ({"POST": 409}, "nova-failed"),
        ({"GET /compute/v2.1/servers": 403}, "nova-failed"),
        ({"POST": 504}, "nova-unfinished"),
        ({"DELETE": 400}, "nova-unfinished"),
    ],
)
def test_api_error_is_not_retried_elsewhere(cloud, epti, monkeypatch, failures, expected_code):
    monkeypatch.setattr(nova_job, "GRACE_SECONDS", 0.1)
    cloud.status_scripts["nova-large"], cloud.failures = ["running"], failures
    options = ("--timeout", 0.001, *CLOUD_OPTIONS)
    assert run_drain(epti, "large", "small", *options) == (1, [expected_code])


def test_option_that_nova_would_ignore_is_refused(cloud, epti):
    result = epti("migrate", "instance-1", "large", "--nova", "--tls")
    assert (result.status, "--tls cannot be passed to Nova" in result.err) == (1, True)
