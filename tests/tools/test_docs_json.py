"""Compare the keys and types in docs/json.md with the output of each `--json` command."""

import json
import re
import subprocess
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import click
import pytest
from bench_samples import build_boots, build_modelled_row
from calibration_host import CalibrationHost
from dashboard_client import DashboardClient, get_vm_path
from eptilab.builders import guest_tools
from fake_guest import FakeGuest, start_guest  # noqa: F401
from fake_host import build_hostdev_xml
from fake_libvirt import build_kvm_stats, build_qemu_stats
from fake_openstack import openstack  # noqa: F401
from history_helpers import FakeClock, RecordedHost
from manual_pages import PROJECT_DIR, format_anchor, read_table_rows
from test_activation import kmod  # noqa: F401
from test_migration_run import FakeDomain, hosts  # noqa: F401
from test_nova_trait import host as nova_host  # noqa: F401

from epti.bench import run_directory
from epti.cli.entry_point import epti as root_command
from epti.core.model import PassthroughMode, QemuStatus
from epti.evidence.store import DATABASE_PATH
from epti.host.readiness import NO_MODULES
from epti.system import tracing

SCALAR_TYPES = {"string": (str,), "number": (int, float), "boolean": (bool,)}
HOST_CONFIG = """
[[rule]]
name = "unused-*"
meltdown = "require"
"""
POLICY_XML = """
<e:policy xmlns:e="urn:epti:policy:1">
  <e:meltdown mode="auto" offload="off" exemptions="deny"/>
  <e:mds mode="auto" smt="auto"/>
  <e:passthrough mode="listed"><e:device id="0000:03:00.0"/></e:passthrough>
</e:policy>
"""
# Maps the name of a setup fixture to {command line: anchor of its section in json.md}.
COMMANDS = {
    "running_domain": {
        "status --overhead": "status",
        "check --read-only": "check",
        "check --next-boot": "check---next-boot",
        "policy show web": "policy-show",
        "policy set web --meltdown auto --live --wait": "policy-set",
        "policy validate --all": "policy-validate---all",
        "audit web": "audit",
        "top --interval 0.1": "top",
        "--version": "epti---version",
    },
    "stock_guest": {"survey --target meltdown": "survey"},
    "exported_history": {
        "report web --until 2026-01-02 --history history.json -c unknown": "report"
    },
    "kmod": {
        "host activate": "host-activate-and-host-rollback",
        "host rollback": "host-activate-and-host-rollback",
    },
    "source_domains": {"migrate web stock": "migrate", "host drain --to small": "host-drain"},
    "unready_nova_host": {
        "nova publish": "nova-publish-status-and-withdraw",
        "nova status": "nova-publish-status-and-withdraw",
        "nova withdraw": "nova-publish-status-and-withdraw",
        "nova provider-config": "nova-provider-config",
    },
    "benchmark_run": {
        "bench report run": "bench-and-bench-report",
        "bench compare run run": "bench-compare",
    },
    "calibration_host": {"bench calibrate": "bench-calibrate"},
}


@cache
def read_schema():
    """Return the documented type of each key, by the anchor of its section in json.md."""
    schema = {}
    for heading, (keys, type_name, _) in read_table_rows(PROJECT_DIR / "docs/json.md"):
        section = schema.setdefault(format_anchor(heading), {})
        section.update(dict.fromkeys(re.findall(r"`([^`]+)`", keys), type_name))
    return schema


def validate_object(members, anchor, key_prefix=""):
    """Assert that section `anchor` documents `members`. Return their (anchor, key) pairs."""
    section, output_keys = read_schema()[anchor], set()
    for name, value in members.items():
        key = key_prefix + name
        assert key in section, f"json.md#{anchor} does not document the key {key!r}"
        output_keys |= {(anchor, key)} | validate_value(value, section[key], anchor, key)
    return output_keys


def validate_value(value, type_name, anchor, key):
    """Assert that `value` has the type `type_name`. Return its nested (anchor, key) pairs."""
    if value is None:
        return set()
    error_message = (
        f"json.md#{anchor} gives {key!r} the type {type_name!r}, but its value is {value!r}"
    )
    if container_match := re.fullmatch(r"(list|map)s? of (.*)", type_name):
        is_list = container_match[1] == "list"
        assert type(value) is (list if is_list else dict), error_message
        elements = value if is_list else value.values()
        return set().union(
            *(validate_value(item, container_match[2], anchor, key) for item in elements)
        )
    if scalar_types := SCALAR_TYPES.get(type_name.removesuffix("s")):
        assert type(value) in scalar_types, error_message
        return set()
    assert type(value) is dict, error_message
    if link_match := re.fullmatch(r"\[.*\]\(#(.*)\)", type_name):
        return validate_object(value, link_match[1])
    return validate_object(value, anchor, f"{key}.")


def validate_document(json_text, anchor, is_versioned=False):
    """Validate `json_text`, which is one object of section `anchor` or a list of them."""
    document = json.loads(json_text)
    objects = document if isinstance(document, list) else [document]
    if is_versioned:
        assert {members.pop("schema_version") for members in objects} == {1}
    return set().union(*(validate_object(members, anchor) for members in objects))


def assert_keys_match(output_keys, anchor):
    """Assert that `output_keys` has every key of section `anchor` and of its nested objects."""
    anchors = {anchor} | {key_anchor for key_anchor, _ in output_keys}
    documented_keys = {
        (section_anchor, key) for section_anchor in anchors for key in read_schema()[section_anchor]
    }
    assert documented_keys - output_keys == set()


def list_json_commands(command, command_path=()):
    """Return the name of each subcommand of `command` that has the option --json."""
    if not isinstance(command, click.Group):
        has_option = any("--json" in parameter.opts for parameter in command.params)
        return [" ".join(command_path)] if has_option else []
    context = click.Context(command)
    return [
        full_name
        for subcommand_name in command.list_commands(context)
        for full_name in list_json_commands(
            command.get_command(context, subcommand_name), (*command_path, subcommand_name)
        )
    ]


@pytest.fixture
def running_domain(fake_host, fake_libvirt, monkeypatch):
    """Return a protected domain with a value for every optional key."""
    fake_host.add_mds_parameter()
    fake_host.write_config(HOST_CONFIG)
    fake_host.add_device("0000:03:00.0", iommu_group_id=1)
    fake_host.write_file("/boot/vmlinuz-6.12.1", "")
    fake_host.write_file("/boot/config-6.12.1", "CONFIG_MODULE_SIG=y\n")
    fake_host.write_file("/run/libvirt/qemu/web.pid", "42")
    fake_host.write_file(
        "/sys/kernel/debug/kvm/42-9/epti_audit",
        "repairs 0\ntranslates 0x1000 gdt\nexecutable 0x2000 patched\n",
    )
    trace_sites = Counter([tracing.TraceSite("web", "slow_entry", "0x10", "0x20")])
    tracer = SimpleNamespace(start_tracing=lambda _names: None, collect_sites=lambda: trace_sites)
    monkeypatch.setattr(tracing, "can_trace", lambda _host: True)
    monkeypatch.setattr(tracing, "create_tracer", lambda _host: nullcontext(tracer))
    vcpu_counters = {"vcpu.0.exits.sum": 0, "vcpu.0.epti_exits.sum": 0}
    return fake_libvirt.start_domain(
        "web",
        POLICY_XML,
        build_hostdev_xml(3),
        kvm_stats=build_kvm_stats() | build_qemu_stats() | vcpu_counters,
    )


@pytest.fixture
def stock_guest(start_guest):  # noqa: F811
    start_guest(FakeGuest())


@pytest.fixture
def unready_nova_host(nova_host):  # noqa: F811
    nova_host.issues = [NO_MODULES]


@pytest.fixture
def source_domains(hosts):  # noqa: F811
    qemu_status = QemuStatus(PassthroughMode.ALLOW, 0, False)
    domain = FakeDomain(hosts.source, "web")
    domain.statuses = [replace(domain.statuses[0], qemu=qemu_status)]
    FakeDomain(hosts.source, "large-db", memory_mib=8192)


@pytest.fixture
def exported_history(fake_host, epti, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    host = RecordedHost(FakeClock(monkeypatch), fake_host.get_path(DATABASE_PATH))
    host.poll_domain(0)
    host.save_spans()
    (tmp_path / "history.json").write_text(epti("history").out)


@pytest.fixture
def calibration_host(fake_host, monkeypatch):
    return CalibrationHost(fake_host, monkeypatch)


@pytest.fixture
def benchmark_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows_by_config = {
        "none": {"fork": build_modelled_row(syscall=9)},
        "epti": {"fork": build_modelled_row(syscall=9, vmfunc=2)},
    }
    run_directory.write_run(tmp_path / "run", build_boots(2, **rows_by_config))


@pytest.mark.parametrize(
    ("fixture_name", "command_line", "anchor"),
    [(name, *command) for name, commands in COMMANDS.items() for command in commands.items()],
)
def test_command_prints_documented_keys(request, epti, fixture_name, command_line, anchor):
    request.getfixturevalue(fixture_name)
    result = epti("--json", *command_line.split())
    assert result.out, result.err
    assert_keys_match(validate_document(result.out, anchor, is_versioned=True), anchor)


@pytest.mark.parametrize(
    ("file_name", "content", "anchor"),
    [("epti.toml", HOST_CONFIG, "policy-validate"), ("web.xml", POLICY_XML, "policy-layer")],
    ids=["toml", "xml"],
)
def test_file_validation_prints_documented_keys(epti, tmp_path, file_name, content, anchor):
    path = tmp_path / file_name
    path.write_text(content)
    document = json.loads(epti("policy", "validate", path, "--json").out)
    assert list(document) == [str(path)]
    assert document[str(path)].pop("schema_version") == 1
    assert_keys_match(validate_object(document[str(path)], anchor), anchor)


def test_dashboard_report_has_documented_keys(fake_libvirt, running_domain):
    dashboard = DashboardClient().poll_hosts()
    fake_libvirt.stats["web"] |= build_kvm_stats("exposed", "guest-la57", sequence=2)
    response = dashboard.poll_hosts().client.get(f"{get_vm_path(running_domain)}/report.json")
    output_keys = validate_document(response.text, "dashboard-report", is_versioned=True)
    assert_keys_match(output_keys, "dashboard-report")


@pytest.mark.parametrize(
    "arguments", ["status", "selftest --control-only", "cost --samples 10", "tlb --samples 10"]
)
def test_guest_tool_prints_documented_keys(arguments):
    command = [guest_tools.build_program(), *arguments.split(), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    anchor = f"epti-guest-{arguments.split()[0]}"
    assert_keys_match(validate_document(result.stdout, anchor, is_versioned=True), anchor)


def test_every_json_command_is_compared():
    command_lines = [line for commands in COMMANDS.values() for line in commands]
    untested_commands = [
        name
        for name in list_json_commands(root_command)
        if not any(line.startswith(name) for line in command_lines)
    ]
    # `bench run` boots guests. It prints its results with the same function as `bench report`.
    assert untested_commands == ["bench run"]
