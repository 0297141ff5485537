"""The emulator's added features, tested with the small hypervisor in firmware/."""

import re
from pathlib import Path

import pytest
from eptilab import bochs
from eptilab.builders import debian
from eptilab.paths import LAB_DIR
from eptilab.process import run_command

FIRMWARE_DIRECTORY = Path(__file__).parent / "firmware"

ROM_SIZE = 0x10000
SCENARIO_NAME_OFFSET = 0xFF00
RESET_VECTOR_OFFSET = 0xFFF0
JUMP_TO_OFFSET_0 = b"\xe9\x0d\x00"

STRICT_ENVIRONMENT = {"BOCHS_STALE": "strict"}
WATCH_ENVIRONMENT = {"BOCHS_WATCH": "1"}
STALE_EPT_FAULT = "lab fault: stale EPT translation"
STALE_COMBINED_FAULT = "lab fault: stale combined mapping"


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    image_path = tmp_path_factory.mktemp("firmware") / "image"
    compiler_flags = (
        "-std=gnu23 -O2 -Wall -Werror -ffreestanding -nostdlib -static -fno-pie -no-pie"
        " -mno-red-zone -mgeneral-regs-only -fno-stack-protector -Wno-array-bounds"
        " -Wl,--build-id=none"
    )
    sources = sorted(FIRMWARE_DIRECTORY.glob("*.[cS]"))
    options = ["-I", LAB_DIR / "guest", "-T", FIRMWARE_DIRECTORY / "firmware.lds", "-o", image_path]
    run_command(
        debian.wrap_command(
            "gcc", *compiler_flags.split(), *options, *sources, shared_paths=[image_path.parent]
        )
    )
    return image_path.read_bytes()


@pytest.fixture
def run_scenario(firmware, tmp_path, monkeypatch):
    """A function that runs one scenario and returns the emulator's output."""

    def run_scenario(scenario, environment=None, **machine_options):
        rom_content = bytearray(firmware.ljust(ROM_SIZE, b"\0"))
        rom_content[SCENARIO_NAME_OFFSET : SCENARIO_NAME_OFFSET + len(scenario)] = scenario.encode()
        rom_content[RESET_VECTOR_OFFSET : RESET_VECTOR_OFFSET + len(JUMP_TO_OFFSET_0)] = (
            JUMP_TO_OFFSET_0
        )
        (tmp_path / "rom").write_bytes(rom_content)

        for variable_name in (*STRICT_ENVIRONMENT, *WATCH_ENVIRONMENT):
            monkeypatch.delenv(variable_name, raising=False)
        for variable_name, value in (environment or {}).items():
            monkeypatch.setenv(variable_name, value)
        devices = ["romimage: file=rom", "port_e9_hack: enabled=1"]
        with bochs.run_machine(
            bochs.Machine(devices=devices, **machine_options), tmp_path
        ) as process:
            process.wait(timeout=120)
        return (tmp_path / "bochs.out").read_text()

    return run_scenario


def assert_scenario_passed(output):
    assert not re.findall(r"^FAIL: .*", output, re.MULTILINE)
    assert "PASS: " in output
    assert "\nEND\n" in output


def assert_scenario_aborted(expected_fault, output):
    assert not re.findall(r"^FAIL: .*", output, re.MULTILINE)
    assert expected_fault in output
    assert "\nEND\n" not in output


def list_scenarios(source_name):
    return re.findall(
        r"^SCENARIO\((\w+)\)", (FIRMWARE_DIRECTORY / source_name).read_text(), re.MULTILINE
    )


@pytest.mark.parametrize("scenario", list_scenarios("conformance.c"))
def test_emulator_conforms_to_the_sdm(run_scenario, scenario):
    assert_scenario_passed(run_scenario(scenario, STRICT_ENVIRONMENT))


@pytest.mark.parametrize(
    ("scenario", "access_type"),
    [
        ("stale_frame", "read"),
        ("stale_after_other_flushes", "read"),
        ("stale_page_table", "read"),
        ("stale_alias", "read"),
        ("stale_execute_permission", "fetch"),
        ("stale_write_permission", "write"),
    ],
)
def test_a_missing_invept_aborts_the_run(run_scenario, scenario, access_type):
    assert_scenario_aborted(f"{STALE_EPT_FAULT}: {access_type}", run_scenario(scenario))


@pytest.mark.parametrize(
    "scenario",
    [
        "stale_guest_page",
        "stale_unmapped_guest_page",
        "stale_global_page",
        "stale_pcid",
        "stale_vpid",
    ],
)
def test_a_missing_guest_flush_aborts_a_strict_run(run_scenario, scenario):
    assert_scenario_aborted(STALE_COMBINED_FAULT, run_scenario(scenario, STRICT_ENVIRONMENT))


@pytest.mark.parametrize(
    "scenario",
    [
        "correct_flushes",
        "invlpg_invalidates_both_views",
        "added_permission",
        "aged_page",
        "oracle_uses_retained_mappings",
        "oracle_uses_retained_pml4_entry",
    ],
)
def test_strict_mode_accepts_correct_flushing(run_scenario, scenario):
    assert_scenario_passed(run_scenario(scenario, STRICT_ENVIRONMENT))


def test_a_guest_may_flush_lazily_by_default(run_scenario):
    assert_scenario_passed(run_scenario("stale_guest_page"))


def test_write_protection_may_be_flushed_late_unless_strict(run_scenario):
    assert_scenario_passed(run_scenario("late_flush"))
    assert_scenario_aborted(STALE_EPT_FAULT, run_scenario("late_flush", STRICT_ENVIRONMENT))


def test_two_cpus_have_a_grace_period_for_a_tlb_shootdown(run_scenario):
    assert_scenario_passed(run_scenario("stale_frame", cpus=2))
    assert_scenario_aborted("no INVEPT followed", run_scenario("stale_frame_past_timeout", cpus=2))


def test_a_slow_host_has_a_longer_grace_period_but_must_flush(run_scenario):
    assert_scenario_passed(run_scenario("stale_write_permission", slow_host=True))
    output = run_scenario("stale_write_permission_past_timeout", slow_host=True)
    assert_scenario_aborted("no INVEPT followed", output)


def test_translation_retention_can_be_disabled(run_scenario):
    assert_scenario_passed(run_scenario("stale_frame", {"BOCHS_STALE": "off"}))


def test_an_unknown_setting_is_refused(run_scenario):
    assert_scenario_aborted(
        "BOCHS_STALE must be", run_scenario("stale_frame", {"BOCHS_STALE": "yes"})
    )


@pytest.mark.parametrize("scenario", ["watch_counts", "watch_allow_list"])
def test_a_guest_can_enable_return_checks(run_scenario, scenario):
    assert_scenario_passed(run_scenario(scenario))


@pytest.mark.parametrize(
    ("scenario", "fault"),
    [
        ("return_exposed", "kernel address ffff800000000000 translates"),
        ("return_in_kernel_view", "user code runs in the kernel view"),
    ],
)
def test_an_exposed_return_aborts_the_run_under_bochs_watch(run_scenario, scenario, fault):
    assert_scenario_passed(run_scenario(scenario))
    assert_scenario_aborted(f"lab fault: {fault}", run_scenario(scenario, WATCH_ENVIRONMENT))


def test_verw_clears_cpu_buffers_only_with_md_clear(run_scenario):
    assert_scenario_passed(run_scenario("verw_clears", md_clear=True))
    assert_scenario_passed(run_scenario("verw_without_microcode"))


@pytest.mark.parametrize("scenario", list_scenarios("cost.c"))
def test_cost_model_scenario_passes(run_scenario, scenario):
    assert_scenario_passed(run_scenario(scenario, cost_model=True, md_clear=True))


def test_a_protected_return_passes_under_bochs_watch(run_scenario):
    assert_scenario_passed(run_scenario("return_hidden", WATCH_ENVIRONMENT))


@pytest.mark.parametrize("cpus", [1, 2])
@pytest.mark.parametrize(
    "scenario",
    ["debug_trap_at_instruction", "hold_for_event", "hold_for_host", "hold_times_out"],
)
def test_events_occur_at_the_selected_instruction(run_scenario, scenario, cpus):
    assert_scenario_passed(run_scenario(scenario, cpus=cpus))
