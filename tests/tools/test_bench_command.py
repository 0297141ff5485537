"""`epti bench report` and `compare`, the guards of `run`, and the estimate in `epti status`."""

import json
import re
from types import SimpleNamespace

import pytest
from bench_samples import build_boots, build_modelled_row
from eptilab.paths import PROJECT_DIR
from fake_libvirt import build_kvm_stats
from lxml import html

from epti.bench import costs, estimate, run_directory, vm, workloads
from epti.bench.configs import CONFIGS, NotInEffectError
from epti.bench.kvm import Kvm
from epti.bench.runner import Selection
from epti.bench.samples import Sample
from epti.core.errors import EptiError
from epti.core.model import State, Tracking

NULL_CALL = build_modelled_row(guest_instruction=330, syscall=2)
ROWS_BY_CONFIG = {
    "none": {"null-call": NULL_CALL},
    "kpti": {"null-call": build_modelled_row(**NULL_CALL[1], cr3_write=2)},
    "epti": {"null-call": build_modelled_row(**NULL_CALL[1], vmfunc=2)},
}


def write_run_files(output_directory, boots):
    run_directory.write_run(output_directory, boots)
    return output_directory


def test_results_have_the_documented_format(tmp_path):
    boots = build_boots(**ROWS_BY_CONFIG) + build_boots(cpu="haswell", none={"null-call": 2})
    results = json.loads((write_run_files(tmp_path, boots) / "results.json").read_text())
    assert [entry["config"] for entry in results] == ["none", "kpti", "epti", "none@haswell"]
    assert results[-1] == {
        "suite": "lmbench",
        "benchmark": "null-call",
        "config": "none@haswell",
        "calibration": "paper",
        "value": 2,
        "unit": "us",
        "ci95": pytest.approx(0.0005, abs=0.00001),
    }


def test_report_is_self_contained_and_escapes_text(tmp_path):
    cpu_name = "<script>alert(1)</script>"
    page = html.parse(
        write_run_files(tmp_path, build_boots(cpu=cpu_name, **ROWS_BY_CONFIG)) / "report.html"
    ).getroot()
    assert page.xpath("//script | //*[@src] | //*[@href][not(starts-with(@href, '#'))]") == []
    assert page.xpath("//svg/rect[title]")
    for expected_text in (
        cpu_name,
        "modelled",
        "Comparison with the paper",
        "Targets",
        "switches",
        "raw output",
    ):
        assert expected_text in page.text_content()


def test_hardware_results_are_not_labelled_modelled(tmp_path, epti):
    write_run_files(tmp_path, build_boots(calibration="hardware", none={"a": 1}, epti={"a": 1.5}))
    assert "odelled" not in (tmp_path / "report.html").read_text()
    assert re.search(r"^a +1.000 \S+ +\+50.0%", epti("bench", "report", tmp_path).out, re.MULTILINE)


def test_instruction_counts_are_labelled_modelled(tmp_path, epti):
    rows = {"null-call": 1}
    write_run_files(tmp_path, build_boots(calibration="instructions", none=rows, epti=rows))
    assert "These figures are modelled" in (tmp_path / "report.html").read_text()
    assert "(modelled, instructions)" in epti("bench", "report", tmp_path).out


def test_report_merges_runs_and_prints_the_breakdown(tmp_path, epti):
    run_directories = [
        write_run_files(tmp_path / name, build_boots(1, **ROWS_BY_CONFIG)) for name in "ab"
    ]
    assert "±" not in epti("bench", "report", run_directories[0], run_directories[0]).out
    merged_output = epti("bench", "report", *run_directories, "--split").out
    assert re.search(r"^null-call +epti +\+128.5% ±\S+ +128.51 +0.00", merged_output, re.MULTILINE)


def test_compare_reports_a_difference_only_for_disjoint_intervals(tmp_path, epti):
    first_run = write_run_files(
        tmp_path / "first", build_boots(3, 0.01, none={"a": 1, "b": 1, "c": 1, "d": 1})
    )
    second_run = write_run_files(
        tmp_path / "second", build_boots(3, 0.01, none={"a": 1.2, "b": 1.02, "c": 0.5})
    )
    # A BOM and CRLF line endings must be accepted.
    results = second_run / "results.json"
    results.write_bytes(b"\xef\xbb\xbf" + results.read_bytes().replace(b"\n", b"\r\n"))
    compare_result = epti("bench", "compare", first_run, results)
    assert (
        compare_result.err == f"rows omitted because they are only in {first_run}: 1,"
        " such as lmbench/d (none, paper)\n"
    )
    lines = [line.split() for line in compare_result.out.splitlines()]
    assert [(fields[0], *fields[-2:]) for fields in lines[1:]] == [
        ("lmbench/a", "+20.0%", "slower"),
        ("lmbench/b", "+2.0%", "same"),
        ("lmbench/c", "-50.0%", "faster"),
    ]


def test_compare_pairs_hardware_with_modelled_results(tmp_path, epti):
    model_run = write_run_files(tmp_path / "model", build_boots(none={"a": 1}))
    hardware_run = write_run_files(
        tmp_path / "hardware", build_boots(1, calibration="hardware", none={"a": 3})
    )
    (pair,) = json.loads(epti("bench", "compare", model_run, hardware_run, "--json").out)
    assert (pair["change"], pair["verdict"]) == (pytest.approx(2), "unknown")


@pytest.mark.parametrize(
    "content",
    ["", "7", "[1]", "[{}]", '{"boots": []}', '{"boots": [{"samples": [1]}]}', "[" * 9999],
)
@pytest.mark.parametrize("command", ["report", "compare"])
def test_invalid_file_error_includes_the_path(tmp_path, epti, command, content):
    (file_path := tmp_path / "broken.json").write_text(content)
    result = epti("bench", command, file_path, file_path)
    assert result.status == 1
    assert str(file_path) in result.err


@pytest.mark.parametrize(
    ("changed_fields", "expected_message"),
    [
        ({"value": "1,5"}, "'value' must be a finite number, got '1,5'"),
        ({"value": True}, "'value' must be a finite number, got True"),
        ({"ci95": 10**400}, "'ci95' must be a finite number, got 1000"),
        ({"suite": None}, "'suite' must be a string, got None"),
        ({"value": 2}, "conflicts with an earlier result for 'lmbench/a'"),
    ],
)
def test_invalid_result_error_includes_the_index(tmp_path, epti, changed_fields, expected_message):
    file_path = write_run_files(tmp_path, build_boots(none={"a": 1})) / "results.json"
    (entry,) = json.loads(file_path.read_text())
    file_path.write_text(json.dumps([entry, entry | changed_fields]))
    result = epti("bench", "compare", file_path, file_path)
    assert (result.status, f"{file_path}: result 2: {expected_message}" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "expected_message"),
    [
        ("1.0", "NaN", "not finite"),
        ("skylake", "\\u001b", "control"),
        ("none", "x", "unknown configuration 'x'"),
    ],
)
def test_invalid_sample_is_rejected(
    tmp_path, epti, original_text, replacement_text, expected_message
):
    file_path = write_run_files(tmp_path, build_boots(1, none={"a": 1})) / "samples.json"
    file_path.write_text(file_path.read_text().replace(original_text, replacement_text))
    result = epti("bench", "report", file_path, "-o", tmp_path / "again")
    assert result.status == 1
    assert expected_message in result.err


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    for name in vm.IMAGE_FILES:
        (tmp_path / name).write_text((PROJECT_DIR / "bench/lmbench/rows.toml").read_text())
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--image", "/nonexistent"], "`make bench-image` builds"),
        (["--rows", "lmbench/nul"], "no row matches 'lmbench/nul'"),
        (["--calibration", "paper", "--calibration", "hardware"], "but got paper, hardware"),
        (["--calibration", "paper", "--calibration", "instructions"], "instructions excludes"),
    ],
)
def test_run_validates_options_before_checking_kvm(
    image_directory, epti, arguments, expected_message
):
    result = epti("bench", "--image", image_directory, *arguments)
    assert result.status == 1
    assert expected_message in result.err


@pytest.fixture
def rows_file(tmp_path):
    suite_paths = [PROJECT_DIR / f"bench/{name}/rows.toml" for name in ("micro", "slow-paths")]
    (file_path := tmp_path / "rows.toml").write_text(
        "\n".join(path.read_text() for path in suite_paths)
    )
    return file_path


@pytest.mark.parametrize(
    ("patterns", "expected_suites"),
    [
        ([], {"default": ["micro", "after-boot", "after-migration"]}),
        (["slow-paths"], {"smp": ["slow-paths"], "numa": ["slow-paths"]}),
        (["after-boot", "slow-paths/*numa*"], {"default": ["after-boot"], "numa": ["slow-paths"]}),
    ],
)
def test_only_the_machines_of_selected_rows_are_booted(rows_file, patterns, expected_suites):
    selections = Selection.from_patterns(rows_file.parent, patterns).split_by_machine()
    assert {
        machine: [*(suite.name for suite in selection.suites), *selection.warmup_suites]
        for machine, selection in selections.items()
    } == expected_suites


def test_row_with_an_unknown_machine_is_rejected(rows_file):
    rows_file.write_text(rows_file.read_text().replace('"numa"', '"large"'))
    with pytest.raises(EptiError, match="'syscall-numa-node-0' has the unknown machine 'large'"):
        Selection.from_patterns(rows_file.parent, [])


@pytest.fixture
def fake_host(tmp_path):
    parameter_path = tmp_path / "sys/module/kvm_intel/parameters/epti"
    parameter_path.parent.mkdir(parents=True)
    parameter_path.write_text("require")

    def start_vm(pid):
        (tmp_path / f"proc/{pid}/fd").mkdir(parents=True)
        (tmp_path / f"proc/{pid}/fd/9").symlink_to("anon_inode:kvm-vm")

    return SimpleNamespace(
        kvm=Kvm(tmp_path), read_policy=parameter_path.read_text, start_vm=start_vm
    )


def test_module_parameter_is_restored_after_an_interrupt(fake_host):
    def raise_interrupt():
        with fake_host.kvm.override_parameters({"epti": "off"}, ()):
            assert fake_host.read_policy() == "off"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        raise_interrupt()
    assert fake_host.read_policy() == "require"


def test_parameter_that_older_modules_lack_is_not_written(fake_host, tmp_path):
    with fake_host.kvm.override_parameters({"epti": "force", "epti_exemptions": "deny"}, ()):
        assert fake_host.read_policy() == "force"
    assert not list(tmp_path.rglob("epti_exemptions"))


def test_module_parameter_is_unchanged_while_another_vm_runs(fake_host):
    fake_host.start_vm(41)
    with pytest.raises(EptiError, match="process 41 runs a VM"):
        fake_host.kvm.override_parameters({"epti": "off"}, ()).__enter__()
    assert fake_host.read_policy() == "require"


def test_vm_started_during_the_override_is_reported(fake_host):
    fake_host.start_vm(40)
    with (
        pytest.raises(EptiError, match=r"process 41 started a VM while kvm_intel\.epti was off"),
        fake_host.kvm.override_parameters({"epti": "off"}, {40}),
    ):
        fake_host.start_vm(41)


@pytest.mark.parametrize(
    ("config", "cpu_flags", "state", "tracking", "expected_message"),
    [
        ("none", "pti pcid", "exposed", "none", "KPTI is on"),
        ("none", "pcid", "protected", "root", "KVM reports protected"),
        ("kpti", "pti", "exposed", "none", "PCID is off"),
        ("kpti-verw", "pti pcid", "exposed", "none", "the guest's VERW is off"),
        ("epti", "pcid", "protected-slow", "root", "KVM reports protected-slow"),
        ("epti", "pcid", "protected", "cr3", "tracking 'cr3'"),
        ("epti-verw", "pcid", "protected", "root", "EPTI's VERW is off"),
        ("epti-offload", "pcid", "protected", "root", "offload is off"),
        ("epti-offload", "pti pcid", "protected", "root", "KPTI is on"),
        ("epti-exempt", "pcid", "protected", "root", "exemption is off"),
    ],
)
def test_configuration_that_is_not_in_effect_raises(
    config, cpu_flags, state, tracking, expected_message
):
    kvm_stats = {
        "epti_state": list(State).index(state),
        "epti_tracking": list(Tracking).index(tracking),
    }
    with pytest.raises(NotInEffectError, match=expected_message):
        CONFIGS[config].check_guest(cpu_flags.split(), "Vulnerable", kvm_stats)


def test_lmbench_counts_are_those_of_the_intervals_with_the_median_time():
    warmup_lines = ["reading 7 1 ns=1 vmfunc=1000"] * 6
    timed_lines = [f"reading 7 {count} ns=1 vmfunc={2 * count}" for count in (12, 10, 11)]
    disturbed_lines = ["reading 7 10 ns=9 vmfunc=22 vm_exit=3"] * 2
    second_phase_lines = ["reading 8 10 ns=1 vmfunc=120"] * 5
    output = "\n".join([*warmup_lines, *timed_lines, *disturbed_lines, *second_phase_lines])
    assert workloads.compute_lmbench_counts(output, [-1, 0.5]) == {"vmfunc": 4}
    with pytest.raises(EptiError, match="2 phases, expected 1"):
        workloads.compute_lmbench_counts(output, [1])


def test_another_calibration_changes_only_the_cost_of_cr3_writes():
    sample = Sample("lmbench", "a", "paper", 1, counts={"cr3_write": 36, "vmfunc": 5}, raw="1")
    converted_sample = workloads.convert_calibration(sample, "behrens")
    assert converted_sample.value == pytest.approx(1 - (300 - 191) / 100)
    assert (converted_sample.calibration, converted_sample.raw) == ("behrens", "")


def test_rows_of_an_older_image_are_accepted(tmp_path):
    (file_path := tmp_path / "rows.toml").write_text(
        '[lmbench]\nmethod = "lmbench"\n'
        'rows.pipe = { command = "lat_pipe", iterations = 120, shortest_us = 1_000_000 }'
    )
    assert workloads.load_suites(file_path)[0].rows[0].command == "lat_pipe"


def test_meter_and_cost_model_have_the_same_events():
    meter_source = (PROJECT_DIR / "bench/guest/meter.c").read_text()
    event_names = dict(re.findall(r'\[ORACLE_COST_(\w+)\] = "(\w+)"', meter_source))
    assert all(constant.lower() == name for constant, name in event_names.items())
    assert set(event_names.values()) == set(costs.EVENTS)


def test_status_estimates_overhead_of_protected_domains(fake_libvirt, epti, monkeypatch):
    zero_counters = {"vcpu.0.exits.sum": 0, "vcpu.0.epti_exits.sum": 0}
    fake_libvirt.start_domain(
        "slow", kvm_stats=build_kvm_stats("protected-slow", "trampolines-off") | zero_counters
    )
    fake_libvirt.start_domain("fast", kvm_stats=build_kvm_stats() | zero_counters)
    fake_libvirt.start_domain(
        "off", kvm_stats=build_kvm_stats("exposed", "policy-off") | zero_counters
    )
    fake_libvirt.start_domain("no-counters")
    clock = SimpleNamespace(now=0)

    def sleep(_seconds):
        clock.now += 2
        for name, epti_exit_count in (("slow", 360_000), ("fast", 0), ("off", 0)):
            fake_libvirt.stats[name]["vcpu.0.exits.sum"] += 360_000
            fake_libvirt.stats[name]["vcpu.0.epti_exits.sum"] += epti_exit_count

    monkeypatch.setattr(estimate, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now))
    assert "overhead" not in json.loads(epti("status", "--json").out)
    assert clock.now == 0

    fast_overhead, slow_overhead = json.loads(epti("status", "--overhead", "--json").out)[
        "overhead"
    ]
    # At 3.6 GHz, 180,000 exits per second is one exit per 20,000 cycles.
    assert slow_overhead["modelled_cpu"] == pytest.approx(
        (1718 + costs.EPTI_EXIT_INSTRUCTIONS / 2) / 2e4
    )
    assert fast_overhead["modelled_cpu"] == pytest.approx(costs.ADDED_INSTRUCTIONS / 2 / 2e4)
    text = epti("status", "--overhead").out
    assert re.search(r"^fast +180,000 +0 +at least 0\.\d+% of a CPU", text, re.MULTILINE)
    assert re.search(r"^slow +180,000 +180,000 +about \d+\.\d+% of a CPU", text, re.MULTILINE)
