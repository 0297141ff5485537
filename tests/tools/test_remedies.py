"""Test that the commands in remedies are complete, and that they have the stated effect."""

import re
import shlex

import click
import pytest
from fake_host import UUID
from fake_libvirt import URI, build_kvm_stats
from support.policy_xml import build_meltdown_xml

from epti.cli import entry_point
from epti.core.reasons import EXPLANATIONS, fill_commands
from epti.status import remedies
from epti.status.collector import StatusCollector


def find_commands(text):
    """Return the arguments of each `epti` command in `text`."""
    return [shlex.split(command) for command in re.findall(r"`epti ([^`]+)`", text)]


def read_report(fake_libvirt):
    collector = StatusCollector.from_connection(fake_libvirt.connection)
    (report,) = collector.build_reports(collector.read_stats())
    return report


@pytest.mark.parametrize(
    "text", [text for text in (*EXPLANATIONS.values(), remedies.RESUME_REMEDY) if "`epti" in text]
)
def test_each_command_has_its_required_arguments(text):
    for arguments in find_commands(fill_commands(text, "web", UUID, URI).replace("MODE", "auto")):
        assert URI in arguments
        command = entry_point.epti
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), arguments.pop(0))
        assert not command.make_context("epti", arguments).args


@pytest.mark.parametrize(
    ("name", "expected_argument"),
    [("web-1.a", "web-1.a"), *((name, UUID) for name in ("7", "-h", "a b", "a`id`", "a;b", "a\n"))],
)
def test_unsafe_name_is_replaced_by_the_uuid(name, expected_argument):
    uri = "qemu+ssh://host/system?a=1&b= DOMAIN"
    command = fill_commands("virsh -c URI resume DOMAIN", name, UUID, uri)
    assert shlex.split(command) == ["virsh", "-c", uri, "resume", expected_argument]


@pytest.mark.parametrize(
    ("hazard", "requested_mode", "effective_modes", "expected_options"),
    [
        ("meltdown", "off", ("off", "off"), "--meltdown auto"),
        ("meltdown", "require", ("off", "auto"), "--meltdown require"),
        ("mds", "off", ("off", "auto"), "--meltdown auto"),
        ("mds", "auto", ("auto", "off"), "--mds auto"),
        ("mds", "off", ("off", "off"), "--meltdown auto --mds auto"),
    ],
)
def test_policy_off_remedy_enables_the_settings_that_cause_it(
    fake_libvirt, hazard, requested_mode, effective_modes, expected_options
):
    meltdown_mode, mds_mode = effective_modes
    finding = ("exposed", "policy-off")
    kvm_stats = build_kvm_stats(*finding, meltdown_mode, mds=finding)
    kvm_stats["vm.epti_mds_policy.cur"] = int(mds_mode == "auto")
    fake_libvirt.start_domain("web", build_meltdown_xml(requested_mode), kvm_stats=kvm_stats)
    report = read_report(fake_libvirt)
    remedy = remedies.explain_finding(report, report.get_findings()[hazard], [hazard])
    assert f"`epti policy set DOMAIN {expected_options} --live -c URI`" in remedy


@pytest.mark.parametrize("method_name", ["start_domain", "define_domain"])
def test_invalid_policy_remedy_removes_the_error(epti, fake_libvirt, method_name):
    getattr(fake_libvirt, method_name)("web", build_meltdown_xml("requrie"))
    remedy = remedies.explain_policy_error(read_report(fake_libvirt))
    (arguments,) = find_commands(fill_commands(remedy, "web", UUID, URI))
    assert epti(*arguments).status == 0
    assert read_report(fake_libvirt).policy_error is None


def test_invalid_host_configuration_is_not_attributed_to_the_domain(fake_host, fake_libvirt):
    fake_host.write_config("[defaults]\nmeltdown = 'requrie'\n")
    fake_libvirt.start_domain("web")
    remedy = remedies.explain_policy_error(read_report(fake_libvirt))
    assert find_commands(remedy) == [["policy", "validate"]]
