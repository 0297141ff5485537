"""`epti survey` with the real survey library, on guests behind a simulated QEMU monitor."""

import itertools
import json
import random
import re
import sys
import threading

import click
import libvirt
import pytest
from fake_guest import (
    ADDRESS_MASK,
    CONDITIONAL_LOAD_CR3,
    DEVICE_ADDRESS,
    GDT,
    KERNEL_CR3,
    LOAD_CR3,
    PAGE_SIZE,
    PRESENT,
    RECURSIVE_ADDRESS,
    RET,
    SAVE_RSP,
    SWAPGS,
    SYSCALL_HANDLER,
    TABLE_FLAGS,
    TEXT,
    USER,
    USER_CR3,
    FakeGuest,
    add_recursive_entry,
    build_gate,
    start_guest,  # noqa: F401
)
from fake_libvirt import build_libvirt_error
from manual_pages import PROJECT_DIR, read_table_rows

from epti.core.errors import EptiError
from epti.survey import library, monitor, sampler
from epti.survey.model import SURVEY_EXPLANATIONS, SurveyReason
from epti.survey.targets import CURRENT_TARGET, TARGET_FEATURES, get_host_features
from epti.virt import client
from epti.virt.cpu import Cpu

# ruff: noqa: F811

PROTECTED = "protected none"
HAS_KPTI = "not-needed guest-kpti"
CLEARS = "not-needed guest-clears"
IMMUNE = "not-needed cpu-not-affected"
KPTI = {"cr3_load": LOAD_CR3, "has_kpti": True}
NOVA_METADATA = (
    "<n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.1'>"
    "<n:name>shop</n:name></n:instance>"
)
CPUID = bytes.fromhex("0fa2")


@pytest.fixture
def run_survey(epti):
    def run_command(*arguments):
        return epti("survey", "--target", "meltdown", "--sample-time", "0.02", *arguments)

    return run_command


@pytest.fixture
def survey_guest(run_survey, start_guest):
    """Return a function that starts a guest, and returns its JSON object from the survey."""

    def get_guest_object(guest, *arguments):
        start_guest(guest)
        (host,) = json.loads(run_survey("--json", *arguments).out)["hosts"]
        (guest_object,) = host["domains"]
        return guest_object

    return get_guest_object


def get_verdicts(guest_object):
    return tuple("{state} {reason}".format(**guest_object[name]) for name in ("meltdown", "mds"))


def get_needs(guest_object):
    return tuple(guest_object[name]["needs_protection"] for name in ("meltdown", "mds"))


@pytest.mark.parametrize("cpl", [0, 3])
@pytest.mark.parametrize(
    ("options", "expected_verdicts", "expected_needs"),
    [
        ({}, (PROTECTED, PROTECTED), (True, True)),
        ({"verw": "sites"}, (PROTECTED, PROTECTED), (True, False)),
        (KPTI, (HAS_KPTI, PROTECTED), (False, True)),
        ({**KPTI, "verw": "sites"}, (HAS_KPTI, CLEARS), (False, False)),
        ({**KPTI, "verw": "function"}, (HAS_KPTI, CLEARS), (False, False)),
        ({**KPTI, "exit_code": CPUID}, (HAS_KPTI, "exposed guest-kpti"), (False, True)),
        ({"exit_code": CPUID}, ("protected-slow unfamiliar-kernel",) * 2, (True, True)),
    ],
)
def test_idle_and_busy_guests_get_the_same_prediction(
    survey_guest, cpl, options, expected_verdicts, expected_needs
):
    guest_object = survey_guest(FakeGuest(cpls=[cpl], **options))
    assert get_verdicts(guest_object) == expected_verdicts
    assert get_needs(guest_object) == expected_needs


@pytest.mark.parametrize(
    ("target", "expected_verdicts", "expected_needs"),
    [
        ("no-microcode", (PROTECTED, "exposed no-microcode"), (True, False)),
        ("nested", ("protected-slow nested-host",) * 2, (True, False)),
        ("no-vmfunc", ("exposed host-unsupported",) * 2, (True, False)),
        ("mds-only", (IMMUNE, CLEARS), (False, False)),
        ("immune", (IMMUNE, IMMUNE), (False, False)),
    ],
)
def test_prediction_follows_the_target(survey_guest, target, expected_verdicts, expected_needs):
    guest = FakeGuest(verw="function")
    guest_object = survey_guest(guest, "--target", target)
    assert get_verdicts(guest_object) == expected_verdicts
    assert get_needs(guest_object) == expected_needs
    assert bool(guest.commands) == (target != "immune")


@pytest.mark.parametrize(
    ("vendor", "features", "expected_target"),
    [
        ("Intel", "vmx-ept vmx-eptp-switching md-clear", "meltdown"),
        ("Intel", "invpcid md-clear", "meltdown"),
        ("Intel", "invpcid", "no-microcode"),
        ("Intel", "md-clear", "no-vmfunc"),
        ("Intel", "vmx-ept invpcid md-clear", "no-vmfunc"),
        ("Intel", "vmx-eptp-switching md-clear hypervisor", "nested"),
        ("Intel", "invpcid md-clear rdctl-no", "mds-only"),
        ("AMD", "invpcid md-clear", "immune"),
    ],
)
def test_current_target_follows_the_cpu(vendor, features, expected_target):
    cpu = Cpu(vendor, None, None, tuple(features.split()))
    assert get_host_features(cpu) == TARGET_FEATURES[expected_target]


def test_current_target_is_refused_if_vmfunc_is_unknown():
    with pytest.raises(EptiError, match="specify --target"):
        get_host_features(Cpu("Intel", None, None, ("invpcid", "hypervisor")))


def add_call_gate(guest):
    guest.write_memory(guest.gdt_address + 0x60, build_gate(TEXT, 0xEC))


def add_low_supervisor_table(guest):
    guest.set_entry(KERNEL_CR3, 0, 0, guest.allocate_page() | PRESENT)


def make_gdt_user_accessible(guest):
    guest.set_entry(KERNEL_CR3, GDT, 3, guest.gdt_address | PRESENT | USER)


@pytest.mark.parametrize(
    ("modify_guest", "reason"),
    [
        (add_recursive_entry, "recursive-tables"),
        (add_call_gate, "call-gates"),
        (add_low_supervisor_table, "kernel-in-lower-half"),
        (make_gdt_user_accessible, "kernel-on-user-pages"),
    ],
)
@pytest.mark.parametrize(("mode", "state"), [("auto", "exposed"), ("require", "blocked")])
def test_unsupported_guest_gets_its_reason(survey_guest, modify_guest, reason, mode, state):
    guest = FakeGuest(cpls=[3])
    modify_guest(guest)
    guest_object = survey_guest(guest, "--meltdown", mode)
    assert get_verdicts(guest_object) == (f"{state} {reason}", f"exposed {reason}")


def test_process_in_compatibility_mode_is_a_valid_sample(survey_guest):
    guest = FakeGuest(cpls=[3])
    guest.is_64bit_code = False
    assert get_verdicts(survey_guest(guest)) == (PROTECTED, PROTECTED)


@pytest.mark.parametrize(
    ("has_kpti", "cpls", "expected_verdict"),
    [
        (True, [0], "unknown no-user-mode"),
        (False, [0], "unknown no-user-mode"),
        (True, [0, 0, 3, 0, 3, 0], HAS_KPTI),
        (False, [0, 0, 3, 0, 3, 0], PROTECTED),
    ],
)
def test_conditional_cr3_load_needs_a_process(survey_guest, has_kpti, cpls, expected_verdict):
    guest = FakeGuest(CONDITIONAL_LOAD_CR3, has_kpti, cpls=cpls)
    sample_seconds = 10 if 3 in cpls else 0.02
    assert get_verdicts(survey_guest(guest, "--sample-time", sample_seconds))[0] == expected_verdict


def test_low_supervisor_table_in_kernel_mode_needs_a_process(survey_guest):
    guest = FakeGuest()
    add_low_supervisor_table(guest)
    guest_object = survey_guest(guest, "--target", "no-microcode")
    assert get_verdicts(guest_object) == ("unknown no-user-mode", "exposed no-microcode")
    assert get_needs(guest_object) == (None, None)


def remove_syscall_handler(guest):
    guest.add_page(SYSCALL_HANDLER, RET, PRESENT)


def add_handler_with_another_verdict(guest):
    guest.add_page(TEXT + 2 * PAGE_SIZE, SWAPGS + SAVE_RSP + RET, PRESENT | USER)


def add_many_handlers(guest):
    guest.add_page(TEXT + 2 * PAGE_SIZE, (SWAPGS + SAVE_RSP + RET) * 300, PRESENT)


def switch_tables_in_unknown_code(guest):
    guest.has_kpti = True


@pytest.mark.parametrize(
    "modify_guest",
    [
        remove_syscall_handler,
        add_handler_with_another_verdict,
        add_many_handlers,
        switch_tables_in_unknown_code,
    ],
)
def test_verdict_that_depends_on_lstar_is_unknown(survey_guest, modify_guest):
    guest = FakeGuest(cpls=[3])
    modify_guest(guest)
    assert get_verdicts(survey_guest(guest)) == ("unknown no-syscall-handler",) * 2


def test_unused_handler_without_a_cr3_load_is_ignored(survey_guest):
    guest = FakeGuest(**KPTI)
    guest.add_page(TEXT - PAGE_SIZE, SWAPGS + SAVE_RSP + RET, PRESENT)
    assert get_verdicts(survey_guest(guest))[0] == HAS_KPTI


def test_unresolvable_guest_is_not_sampled_for_the_sample_time(survey_guest):
    guest = FakeGuest()
    remove_syscall_handler(guest)
    survey_guest(guest, "--sample-time", 10)
    assert guest.commands.count("info registers") == sampler.MAX_REPEAT_COUNT


def test_temporary_state_of_an_idle_guest_does_not_end_the_sampling(survey_guest):
    guest = FakeGuest()
    add_low_supervisor_table(guest)

    def remove_table(_command):
        if guest.commands.count("info registers") == 3:
            guest.set_entry(KERNEL_CR3, 0, 0, 0)

    guest.run_guest = remove_table
    assert get_verdicts(survey_guest(guest, "--sample-time", 10)) == (PROTECTED, PROTECTED)


def test_unrecognized_output_is_reported_without_its_values(survey_guest):
    guest = FakeGuest()
    guest.format_registers = lambda: "PC=00000000deadbeef X00=0000000012345678"
    guest_object = survey_guest(guest)
    assert get_verdicts(guest_object) == ("unknown unreadable",) * 2
    assert guest_object["error"] == "unexpected output of `info registers`: 'PC=* X00=*'"


def test_firmware_is_pending(survey_guest):
    guest = FakeGuest()
    guest.cr0 = 0x11
    guest_object = survey_guest(guest)
    assert (get_verdicts(guest_object), get_needs(guest_object)) == (
        ("pending none",) * 2,
        (None, None),
    )


def test_one_sample_of_a_reused_table_does_not_determine_the_verdict(survey_guest):
    guest = FakeGuest(cpls=[3])
    add_recursive_entry(guest)

    def restore_table(_command):
        if guest.commands.count("info registers") == 2:
            guest.set_entry(KERNEL_CR3, RECURSIVE_ADDRESS, 0, 0)

    guest.run_guest = restore_table
    assert get_verdicts(survey_guest(guest, "--sample-time", 10)) == (PROTECTED, PROTECTED)


@pytest.mark.parametrize(
    ("nested_stats", "expected_verdict"),
    [
        (itertools.repeat((False, 7)), PROTECTED),
        (itertools.repeat((True, 7)), "unknown nested-guest"),
        (zip(itertools.repeat(False), itertools.count()), "unknown nested-guest"),
    ],
)
def test_sample_that_may_show_a_nested_guest_is_discarded(
    survey_guest, nested_stats, expected_verdict
):
    guest = FakeGuest()
    guest.cr4 |= monitor.CR4_VMXE
    guest.nested_stats = nested_stats
    assert get_verdicts(survey_guest(guest))[0] == expected_verdict


@pytest.mark.parametrize("address", [DEVICE_ADDRESS, 0xFE000000, ADDRESS_MASK])
def test_table_that_points_outside_ram_is_not_read(survey_guest, address):
    guest = FakeGuest()
    guest.set_entry(KERNEL_CR3, GDT, 0, address | TABLE_FLAGS)
    assert get_verdicts(survey_guest(guest)) == ("unknown inconsistent",) * 2
    assert not any(f"{address:#x}" in command for command in guest.commands)


def test_reads_are_limited(survey_guest, monkeypatch):
    monkeypatch.setattr(monitor, "MAX_PAGE_READS", 8)
    guest = FakeGuest()
    assert get_verdicts(survey_guest(guest)) == ("unknown read-limit",) * 2
    assert sum(command.startswith("xp") for command in guest.commands) == 8


def test_corrupted_guests_each_get_a_result(run_survey, start_guest):
    generator = random.Random(1)
    guests = [FakeGuest(cpls=[index % 2 * 3], **KPTI) for index in range(30)]
    for index, guest in enumerate(guests):
        for page in generator.sample(list(guest.pages.values()), 3):
            # Keep some of the page, so that the parsers get past their first check.
            offset = generator.randrange(1, 64) * 8
            page[offset:] = generator.randbytes(PAGE_SIZE - offset)
        guest.set_entry(USER_CR3, RECURSIVE_ADDRESS, 0, USER_CR3 | TABLE_FLAGS)
        start_guest(guest, f"guest-{index}")
    (host,) = json.loads(run_survey("--json", "--sample-time", 0).out)["hosts"]
    assert [guest_object["error"] for guest_object in host["domains"]] == [None] * len(guests)
    assert len({get_verdicts(guest_object) for guest_object in host["domains"]}) > 2


def test_failed_guest_does_not_affect_the_others(run_survey, start_guest):
    def refuse_command(_command):
        raise build_libvirt_error("access denied")

    failing_guest = FakeGuest()
    failing_guest.run_guest = refuse_command
    start_guest(failing_guest, "db")
    start_guest(FakeGuest())
    result = run_survey()
    assert result.status == 3
    assert re.search(r"^db +unknown +unknown \(unreadable\)", result.out, re.MULTILINE)
    assert re.search(r"^web +yes +protected ", result.out, re.MULTILINE)
    assert "db on test:///default: access denied" in result.out


def test_domain_with_a_job_is_not_read(survey_guest, monkeypatch):
    monkeypatch.setattr(client, "has_job", lambda _domain: True)
    guest = FakeGuest()
    assert (get_verdicts(survey_guest(guest)), guest.commands) == (("unknown busy",) * 2, [])


def test_paused_guest_is_not_sampled_for_the_sample_time(run_survey, start_guest):
    guest = FakeGuest(CONDITIONAL_LOAD_CR3)
    domain = start_guest(guest)
    domain.suspend()
    assert "no-user-mode" in run_survey("--sample-time", 10).out
    assert guest.commands.count("info registers") == 2
    assert domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED


def test_timeout_keeps_the_finished_guests_and_ends_the_reads(run_survey, start_guest):
    hung_guest, release_event = FakeGuest(), threading.Event()
    hung_guest.run_guest = lambda _command: release_event.wait(30)
    start_guest(hung_guest, "db")
    start_guest(FakeGuest())
    earlier_threads = set(threading.enumerate())
    result = run_survey("--json", "--timeout", 2)
    release_event.set()
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(30)

    (host,) = json.loads(result.out)["hosts"]
    verdicts = {guest["name"]: get_verdicts(guest)[0] for guest in host["domains"]}
    assert (result.status, verdicts) == (3, {"db": "unknown not-surveyed", "web": PROTECTED})
    assert len(hung_guest.commands) == 1


def test_fleet_has_names_errors_and_a_summary(run_survey, start_guest, tmp_path):
    unsupported_guest = FakeGuest()
    add_recursive_entry(unsupported_guest)
    start_guest(unsupported_guest, "appliance")
    start_guest(FakeGuest(), "db")
    domain = start_guest(FakeGuest(), "instance-00000001", NOVA_METADATA)
    hosts_path = tmp_path / "hosts.txt"
    hosts_path.write_text(f"test:///default\ntest://{tmp_path}/missing.xml\n")

    result = run_survey("--json", "--hosts", hosts_path)
    document = json.loads(result.out)
    assert result.status == 2
    assert [bool(host["error"]) for host in document["hosts"]] == [False, True]
    assert [(row["state"], row["count"]) for row in document["summary"]["meltdown"]] == [
        ("protected", 2),
        ("exposed", 1),
    ]

    (guest_object,) = json.loads(run_survey("--json", "shop").out)["hosts"][0]["domains"]
    assert (guest_object["uuid"], guest_object["instance_name"]) == (domain.UUIDString(), "shop")
    assert json.loads(run_survey("--json", "missing").out)["error_code"] == "no-domain"


def test_dry_run_prints_the_access_and_connects_to_no_host(epti, monkeypatch):
    monkeypatch.setattr(client, "connect", None)
    result = epti("survey", "--dry-run")
    assert result.status == 0
    assert all(word in result.out for word in ("read-write", "tainted", "registers"))


@pytest.mark.parametrize(
    ("arguments", "reply", "is_surveyed"), [([], "n", False), ([], "y", True), (["-y"], "n", True)]
)
def test_terminal_user_confirms_before_any_read(
    run_survey, start_guest, monkeypatch, arguments, reply, is_surveyed
):
    guest = FakeGuest()
    start_guest(guest)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(click.termui, "visible_prompt_func", lambda _prompt: reply)
    result = run_survey(*arguments)
    assert "tainted" in result.err
    assert (result.status, bool(guest.commands)) == (0 if is_surveyed else 1, is_surveyed)


def test_missing_library_is_an_error_with_a_remedy(run_survey, monkeypatch, tmp_path):
    monkeypatch.setenv(library.PATH_VARIABLE, str(tmp_path / "missing.so"))
    result = run_survey("--json")
    assert result.status == 1
    assert re.search("missing.so.*epti-survey", json.loads(result.out)["error"], re.DOTALL)


@pytest.mark.usefixtures("start_guest")
def test_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(library, "INTERFACE_VERSION", 0)
    with pytest.raises(EptiError, match="interface version"):
        library.SurveyLibrary()


def test_binding_matches_the_header():
    header = re.sub(r"/\*.*?\*/", "", (PROJECT_DIR / "kvm/survey/survey.h").read_text())
    register_fields = re.search(r"struct epti_survey_registers \{(.*?)\}", header, re.DOTALL)[1]
    assert re.findall(r"(\w+)[,;]", register_fields) == list(dict(library.Registers._fields_))
    assert re.findall(r"\tEPTI_SURVEY_(\w+),", header) == list(library.SampleResult.__members__)


def test_manual_lists_each_reason_and_target():
    rows = list(read_table_rows(PROJECT_DIR / "docs/survey.md"))

    def get_first_cells(heading):
        return [cells[0].strip("`") for row_heading, cells in rows if row_heading == heading]

    assert get_first_cells("Unknown verdicts") == list(SurveyReason) == list(SURVEY_EXPLANATIONS)
    assert get_first_cells("Targets") == [CURRENT_TARGET, *TARGET_FEATURES]
