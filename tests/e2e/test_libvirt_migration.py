"""`epti migrate` between two hosts over TCP. All tests share one guest that runs memory_checker."""

import re
from contextlib import contextmanager
from dataclasses import replace

import pytest
from eptilab.abi import get_enum_names
from eptilab.libvirt_host import TIMEOUT_SECONDS, install_hook
from support.busy_guest import check_guest_memory
from support.host_settings import override_kvm_parameters
from support.linux_guest import OOPS_PATTERN, get_status, is_secret_readable, write_secret
from support.policy_host import CONFIG_PATH
from support.two_hosts import (
    LONG_TIMEOUT_OPTIONS,
    SMALL_GUEST_CONFIG,
    list_domains,
    parse_json_result,
    start_slow_precopy,
    start_two_hosts,
    wait_for_domain_exit,
)

pytestmark = pytest.mark.full

TRACEFS = "/sys/kernel/tracing"
RULE_TEMPLATE = '[[rule]]\nname = "{name}"\nmeltdown = "off"\n'


@pytest.fixture(scope="module")
def hosts():
    with start_two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def guest(hosts):
    with hosts.stock.boot("busy", replace(SMALL_GUEST_CONFIG, vcpus=2)) as guest:
        guest.admit(hosts.epti)
        write_secret(guest)
        guest.run(f"memory_checker {guest.secret_address}")
        yield guest


def run_migrate(guest, destination, options="", expected_status=0):
    command = f"migrate busy {destination.uri} {LONG_TIMEOUT_OPTIONS} --json {options}"
    report = parse_json_result(guest.libvirt.epti(command), expected_status)
    if report["result"] == "moved":
        guest.libvirt = destination
    return report


@pytest.fixture
def exposed_guest(hosts, guest):
    if guest.libvirt is not hosts.stock:
        run_migrate(guest, hosts.stock, "--allow-exposed", expected_status=2)
    return guest


@pytest.fixture
def protected_guest(hosts, guest):
    if guest.libvirt is not hosts.epti:
        run_migrate(guest, hosts.epti)
        check_guest_memory(guest)
    return guest


def get_issue_impacts(report):
    return {issue["code"]: issue["impact"] for issue in report["lacks"]}


def assert_protected(guest):
    """Assert that `guest` runs, has lost no write, and has not leaked since the last check."""
    assert not is_secret_readable(guest)
    assert check_guest_memory(guest)["leaks"] == 0
    assert get_status(guest).state in ("protected", "protected-slow")
    assert not OOPS_PATTERN.search(guest.read_console())


@contextmanager
def trace_state_changes(host):
    """Yield a list that, after the block, contains the state changes of `host`'s VM.

    Each item is a tuple (seconds since the first VM entry, state name).
    """
    host.run(
        f"echo > {TRACEFS}/trace && echo 1 > {TRACEFS}/events/kvm_epti/kvm_epti_state/enable"
        f" && echo stacktrace:1 > {TRACEFS}/events/kvm/kvm_entry/trigger"
    )
    state_changes = []
    yield state_changes
    trace_text = host.run(f"cat {TRACEFS}/trace; echo 0 > {TRACEFS}/events/enable").stdout
    first_entry_time = float(re.search(r"([\d.]+): <stack trace>", trace_text)[1])
    for timestamp, state in re.findall(r"([\d.]+): kvm_epti_state: state (\d+)", trace_text):
        state_changes.append(
            (float(timestamp) - first_entry_time, get_enum_names("state")[int(state)])
        )


def test_a_leaking_guest_is_protected_from_its_first_instruction(hosts, exposed_guest):
    guest = exposed_guest
    assert is_secret_readable(guest)
    hosts.stock.virsh("autostart busy")
    return_checker = guest.start("return_checker")
    return_count, exposure_count, _ = map(int, return_checker.read_line().split())
    assert exposure_count == return_count > 0

    with trace_state_changes(hosts.epti.host) as state_changes:
        report = run_migrate(guest, hosts.epti)

    return_count, exposure_count, escape_count = map(int, return_checker.read_line().split())
    assert return_count > 0
    assert (exposure_count, escape_count) == (0, 0)
    print(state_changes, report)
    assert "exposed" not in {state for _, state in state_changes}
    assert next(timestamp for timestamp, state in state_changes if state == "protected") < 1

    assert (report["before"]["state"], report["after"]["state"]) == ("exposed", "protected")
    assert report["total_ms"] > 0
    assert report["downtime_ms"] is not None
    assert report["time_to_protected_ms"] is not None
    assert set(get_issue_impacts(report).values()) <= {"note"}
    assert "stock-qemu" not in get_issue_impacts(report)
    assert list_domains(hosts.stock) == []
    assert (
        list_domains(hosts.epti) == list_domains(hosts.epti, "--persistent --autostart") == ["busy"]
    )

    # These leaks occurred before the migration.
    assert check_guest_memory(guest)["leaks"] > 0
    assert_protected(guest)


def test_migration_to_a_stock_host_is_refused_with_the_host_issues(hosts, protected_guest):
    result = hosts.epti.epti(f"migrate busy {hosts.stock.uri}")
    assert result.status == 1
    for expected_text in (
        "(no-modules)",
        "(stock-qemu)",
        "(no-microcode)",
        "remedy:",
        "--allow-exposed",
    ):
        assert expected_text in result.stdout
    assert "no-vmfunc" not in result.stdout
    assert list_domains(hosts.stock) == []
    assert_protected(protected_guest)


def start_migration_to_stock(hosts, options=""):
    return start_slow_precopy(
        hosts.epti, f"migrate busy {hosts.stock.uri} --allow-exposed {options}"
    )


def assert_guest_on_source(hosts, guest, result, blocker_code):
    report = parse_json_result(result, 1)
    assert (report["result"], report["obstacle"]["code"]) == ("stayed", blocker_code)
    assert report["after"]["state"].startswith("protected")
    assert bool(report["warnings"]) == (blocker_code == "link-lost")
    assert list_domains(hosts.epti, "--persistent --state-running") == ["busy"]
    assert_protected(guest)


def test_sigint_leaves_the_guest_on_the_source(hosts, protected_guest):
    with start_migration_to_stock(hosts) as process:
        process.send_signal("INT")
        assert_guest_on_source(
            hosts, protected_guest, process.wait(TIMEOUT_SECONDS, check=False), "cancelled"
        )
    assert list_domains(hosts.stock) == []


def test_a_link_failure_leaves_the_guest_on_the_source(hosts, protected_guest):
    with start_migration_to_stock(hosts) as process, hosts.link.cut():
        assert_guest_on_source(
            hosts, protected_guest, process.wait(TIMEOUT_SECONDS, check=False), "link-lost"
        )
    wait_for_domain_exit(hosts.stock, "busy")


def test_killing_the_destination_qemu_leaves_the_guest_on_the_source(hosts, protected_guest):
    with start_migration_to_stock(hosts) as process:
        hosts.stock.host.run("kill -KILL $(cat /run/libvirt/qemu/busy.pid)")
        assert_guest_on_source(
            hosts, protected_guest, process.wait(TIMEOUT_SECONDS, check=False), "failed"
        )
    assert list_domains(hosts.stock) == []


def test_no_option_migrates_a_guest_under_require_to_a_stock_host(hosts, protected_guest):
    def set_policy(mode):
        hosts.epti.write_file("/run/policy", f"[epti]\nmeltdown={mode}\n")
        hosts.epti.host.run(
            f"mkdir -p /run/epti; mv /run/policy /run/epti/{protected_guest.uuid}; sleep 1"
        )
        assert get_status(protected_guest).policy == mode

    set_policy("require")
    report = run_migrate(protected_guest, hosts.stock, "--allow-exposed", expected_status=1)
    assert report["obstacle"]["code"] == "refused"
    assert get_issue_impacts(report)["stock-qemu"] == "refuses"
    set_policy("auto")
    assert_protected(protected_guest)


def test_allow_exposed_permits_migration_to_a_stock_host(hosts, protected_guest):
    report = run_migrate(protected_guest, hosts.stock, "--allow-exposed", expected_status=2)
    assert (report["after"]["state"], report["after"]["reason"]) == ("exposed", "no-modules")
    assert list_domains(hosts.epti) == []
    assert is_secret_readable(protected_guest)
    assert check_guest_memory(protected_guest)["leaks"] > 0


def test_a_dry_run_reports_a_destination_whose_policy_is_off(hosts, exposed_guest):
    with override_kvm_parameters(hosts.epti.host, epti="off"):
        report = run_migrate(exposed_guest, hosts.epti, "--dry-run", expected_status=2)
    assert report["result"] == "would-move"
    assert get_issue_impacts(report)["policy-off"] == "exposes"
    assert list_domains(hosts.epti) == []


def test_a_dry_run_applies_the_destinations_rules(hosts, exposed_guest):
    destination = hosts.epti
    destination.stop()
    install_hook(destination.host)
    destination.start()
    try:
        destination.write_file(CONFIG_PATH, RULE_TEMPLATE.format(name="busy"))
        assert "policy-off" in get_issue_impacts(
            run_migrate(exposed_guest, destination, "--dry-run", expected_status=2)
        )
        destination.write_file(CONFIG_PATH, RULE_TEMPLATE.format(name="another"))
        report = run_migrate(exposed_guest, destination, "--dry-run", expected_status=3)
        assert "policy-off" not in get_issue_impacts(report)
        assert (
            "the destination checks the guest at the end of the migration" in report["prediction"]
        )
    finally:
        destination.host.run(f"rm -f {CONFIG_PATH}")


def test_postcopy_shows_progress_on_a_terminal(hosts, exposed_guest):
    options = f"{LONG_TIMEOUT_OPTIONS} --postcopy --auto-converge --migrate-uri tcp://new"
    process = hosts.stock.host.start(
        f"TERM=xterm COLUMNS=100 epti migrate busy {hosts.epti.uri} {options}", terminal=True
    )
    terminal_output = process.wait(TIMEOUT_SECONDS).stdout
    exposed_guest.libvirt = hosts.epti
    assert re.search(r"[\d.]+/[\d.]+ MiB.*pass 1", terminal_output)
    assert re.search(r"protected; total .+, downtime .+, protected within ", terminal_output)
    check_guest_memory(exposed_guest)
    assert_protected(exposed_guest)


def test_a_crash_of_the_destination_host_leaves_the_guest_on_the_source(hosts, protected_guest):
    """This test crashes the stock host, so it runs last."""
    with start_migration_to_stock(hosts) as process:
        hosts.stock.host.start("echo c > /proc/sysrq-trigger")
        assert_guest_on_source(
            hosts, protected_guest, process.wait(TIMEOUT_SECONDS, check=False), "link-lost"
        )
    assert hosts.stock.host.disconnect_reason
