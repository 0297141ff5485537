"""Test `epti nova`, with a fake host and scripted replies of Placement."""

import json
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
from fake_libvirt import build_libvirt_error
from fake_openstack import openstack  # noqa: F401
from support.openstack_client import CLOUD_NAME

from epti.cli.commands import nova as nova_command
from epti.host import readiness
from epti.host.check import NO_DAEMON, NO_HOOK, SMT_ON
from epti.nova import publisher
from epti.nova.placement import TRAIT, format_provider_config

OTHER_TRAITS = {"CUSTOM_RACK_1", "HW_CPU_X86_VMX"}


@pytest.fixture
def host(request, fake_libvirt, monkeypatch):
    """Return a host with a provider. `epti check` finds its `issues`, or raises its `error`."""
    cloud = request.getfixturevalue("openstack")
    host = SimpleNamespace(
        name=fake_libvirt.connection.getHostname(), cloud=cloud, issues=[], error=None
    )

    def check_host(uri, write):
        if host.error:
            raise host.error
        return host

    monkeypatch.setattr(publisher, "check_host", check_host)
    monkeypatch.setenv("OS_CLOUD", CLOUD_NAME)
    cloud.set_traits(host.name, OTHER_TRAITS)
    host.get_traits = lambda: cloud.traits[host.name]
    return host


def test_publish_and_withdraw_change_only_the_trait(host, epti):
    assert epti("nova", "status").out == f"{host.name}: ready; {TRAIT} is absent\n"
    assert not host.cloud.is_trait_defined
    result = epti("nova", "publish")
    assert (result.status, result.out) == (0, f"{host.name}: ready; {TRAIT} published\n")
    assert (host.get_traits(), host.cloud.is_trait_defined) == (OTHER_TRAITS | {TRAIT}, True)
    generation = host.cloud.generations[host.name]
    assert json.loads(epti("nova", "publish", "--json").out)["hosts"][0]["changed"] is False
    assert host.cloud.generations[host.name] == generation
    assert (epti("nova", "withdraw").status, host.get_traits()) == (0, OTHER_TRAITS)


@pytest.mark.parametrize(
    ("issues", "error", "expected_status"),
    [
        ([SMT_ON, NO_DAEMON], None, 0),
        ([readiness.NO_MODULES], None, 2),
        ([readiness.STOCK_QEMU], None, 2),
        ([NO_HOOK], None, 2),
        ([], build_libvirt_error("libvirtd is down"), 3),
    ],
)
def test_trait_is_withdrawn_unless_the_host_is_ready(host, epti, issues, error, expected_status):
    host.cloud.set_traits(host.name, {TRAIT})
    host.issues, host.error = issues, error
    assert epti("nova", "publish").status == expected_status
    assert host.get_traits() == (set() if expected_status else {TRAIT})


def test_unreachable_host_is_identified_by_its_uri(host, epti, monkeypatch, tmp_path):
    def fail_to_open(uri):
        raise build_libvirt_error("no route")

    monkeypatch.setattr("libvirt.openReadOnly", fail_to_open)
    (tmp_path / "hosts").write_text("test+ssh://root@a.invalid/x\ntest+ssh://b.invalid/x\n")
    host.cloud.set_traits("a.invalid", {TRAIT})
    result = epti("nova", "publish", "--hosts", tmp_path / "hosts")
    assert (result.status, host.cloud.traits["a.invalid"]) == (1, set())
    assert "Placement has no resource provider 'b.invalid'" in result.out


def test_concurrent_update_of_the_provider_is_preserved(host, epti):
    def update_once():
        host.cloud.before_update = lambda: None
        host.cloud.set_traits(host.name, {"COMPUTE_STATUS_DISABLED"})

    host.cloud.before_update = update_once
    assert epti("nova", "publish").status == 0
    assert host.get_traits() == {"COMPUTE_STATUS_DISABLED", TRAIT}
    host.cloud.before_update = lambda: host.cloud.set_traits(host.name, {TRAIT})
    result = epti("nova", "withdraw")
    assert (result.status, "each of 5 attempts" in result.out) == (1, True)


def test_watch_follows_the_host_and_withdraws_at_sigterm(host, epti, monkeypatch):
    steps = [
        lambda: None,
        lambda: host.issues.append(readiness.NO_MODULES),
        lambda: (host.issues.clear(), host.cloud.failures.update({"traits": 503})),
        host.cloud.failures.clear,
        lambda: host.cloud.set_traits(host.name, OTHER_TRAITS),
        lambda: signal.raise_signal(signal.SIGTERM),
    ]
    observed_states = []

    def run_step(_seconds):
        observed_states.append(TRAIT in host.get_traits())
        steps.pop(0)()

    monkeypatch.setattr(nova_command, "time", SimpleNamespace(sleep=run_step))
    result = epti("nova", "publish", "--watch")
    assert observed_states == [True, True, False, False, True, True]
    assert (result.status, host.get_traits()) == (0, OTHER_TRAITS)
    assert (result.out.count("published"), result.out.count("is present")) == (3, 0)
    assert "HTTP 503: scripted failure" in result.out


def test_hung_check_withdraws_the_trait_and_is_not_repeated(host, monkeypatch):
    release_event, calls = threading.Event(), []
    monkeypatch.setattr(
        publisher, "find_trait_issues", lambda uri: calls.append(release_event.wait(30))
    )
    host.cloud.set_traits(host.name, {TRAIT})
    trait_publisher = publisher.Publisher(
        nova_command.Placement(nova_command.Cloud(None)), ["test:///default"], 0.5, host.name
    )
    results = [*trait_publisher.publish_traits(), *trait_publisher.publish_traits()]
    release_event.set()
    assert [result.is_published for result in results] == [False, False]
    assert "an earlier check" in results[1].issues[0].problem


def test_withdrawal_reports_a_provider_config_that_would_undo_it(host, fake_host, epti):
    config_path = "/etc/nova/provider_config/epti.yaml"
    fake_host.write_file(config_path, epti("nova", "provider-config").out)
    result = epti("nova", "withdraw")
    assert (result.status, f"will add {TRAIT} again" in result.out) == (1, True)
    host.issues = [readiness.NO_MODULES]
    result = epti("nova", "provider-config")
    assert (result.status, result.out) == (2, format_provider_config(is_ready=False))
    fake_host.write_file(config_path, f"{result.out}# {TRAIT}\n")
    assert epti("nova", "withdraw").status == 0


def test_local_check_uses_the_files_of_the_host(fake_host, fake_libvirt):
    fake_host.write_config("defaults.meltdown = 'requrie'")
    assert "bad-config" in [issue.code for issue in publisher.find_trait_issues("test:///default")]


def test_missing_credentials_or_library_are_reported(host, epti, monkeypatch):
    result = epti("nova", "publish", "--os-cloud", "missing")
    assert (result.status, "Cloud missing was not found" in result.err) == (1, True)
    monkeypatch.setitem(sys.modules, "openstack", None)
    result = epti("nova", "publish")
    assert (result.status, "python3-openstacksdk" in result.err) == (1, True)
    assert epti("nova", "provider-config").status == 0
