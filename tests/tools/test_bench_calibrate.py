"""`epti bench calibrate` on synthetic loop times, and the event counts of its prediction."""

import json
import re
import runpy
import sys

import pytest
from bench_samples import build_boots, build_modelled_row
from calibration_host import HOST_CYCLES, TSC_MHZ, CalibrationHost, build_round
from fake_host import CPU_SYSFS, MODE_PARAMETER
from manual_pages import PROJECT_DIR, read_table_rows

from epti.bench import calibration, calibration_shares, costs, samples
from epti.core.errors import EptiError

SHARE_TOLERANCES = {"null-call": 0.02, "lmbench": 0.03, "apps": 0.03}


@pytest.fixture
def host(fake_host, monkeypatch):
    return CalibrationHost(fake_host, monkeypatch)


@pytest.fixture
def run_calibration(host, epti):
    def run_command():
        result = epti("bench", "calibrate", "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_command


def get_cycles(document):
    return {cost["event"]: cost["cycles"] for cost in document["costs"]}


def test_costs_are_in_core_cycles_without_loop_overhead(run_calibration):
    document = run_calibration()
    assert get_cycles(document) == pytest.approx(HOST_CYCLES)
    assert (document["clock"], document["clock_mhz"], document["notes"]) == ("core", 3000, [])
    assert document["costs"][0]["nanoseconds"] == pytest.approx(140 / 3, abs=0.001)


def test_frequency_changes_and_preempted_rounds_do_not_change_the_costs(host, run_calibration):
    rounds = [build_round(core_mhz=core_mhz) for core_mhz in range(1200, 4000, 400)]
    for loop in rounds[0]:
        rounds.append(build_round())
        rounds[-1][loop] *= 50
    host.set_rounds(rounds)
    assert get_cycles(run_calibration()) == pytest.approx(HOST_CYCLES)


def test_cycles_are_tsc_ticks_if_the_multiply_latency_is_unknown(host, run_calibration):
    loop_ticks = build_round(core_mhz=2 * TSC_MHZ)
    host.set_rounds([{**loop_ticks, "multiply": loop_ticks["add"]}] * 3)
    document = run_calibration()
    assert (document["clock"], document["clock_mhz"]) == ("tsc", TSC_MHZ)
    assert get_cycles(document)["vmfunc"] == HOST_CYCLES["vmfunc"] / 2
    assert "Cycles are the TSC's" in document["notes"][0]


@pytest.mark.parametrize(
    ("vulnerability", "status", "clears_buffers"),
    [
        ("mds", "Vulnerable; SMT vulnerable", False),
        ("mds", "Vulnerable: Clear CPU buffers attempted, no microcode; SMT disabled", True),
        ("tsx_async_abort", "Mitigation: Clear CPU buffers; SMT disabled", True),
        ("reg_file_data_sampling", "Mitigation: Clear Register File", True),
        # With only this vulnerability, KVM executes VERW only for a VM with an assigned device.
        ("mmio_stale_data", "Mitigation: Clear CPU buffers; SMT disabled", False),
    ],
)
def test_vm_exit_excludes_the_hosts_verw(
    host, fake_host, run_calibration, vulnerability, status, clears_buffers
):
    fake_host.write_file(f"{CPU_SYSFS}/vulnerabilities/mds", "Not affected\n")
    fake_host.write_file(f"{CPU_SYSFS}/vulnerabilities/{vulnerability}", f"{status}\n")
    host.set_rounds([build_round(clears_buffers=clears_buffers)] * 3)
    assert get_cycles(run_calibration())["vm_exit"] == HOST_CYCLES["vm_exit"]


@pytest.mark.parametrize(
    ("is_stock", "cause"), [(True, "stock KVM is loaded"), (False, "does not support this host")]
)
def test_only_kpti_is_predicted_without_vmfunc(host, fake_host, epti, is_stock, cause):
    if is_stock:
        fake_host.get_path(MODE_PARAMETER).unlink()
    event_cycles = {event: cycles for event, cycles in HOST_CYCLES.items() if event != "vmfunc"}
    host.set_rounds([build_round(event_cycles)] * 3)
    result = epti("bench", "calibrate")
    assert result.status == 0
    assert re.search(r"^VMFUNC +- +- +- +160 +160$", result.out, re.MULTILINE)
    assert re.search(r"^CR3 write +230.0 ", result.out, re.MULTILINE)
    assert re.search(r"^lmbench +\+[\d.]+% +- +-$", result.out, re.MULTILINE)
    assert re.search(f"^VMFUNC is not measured.*{cause}", result.out, re.MULTILINE)


def test_notes_name_missing_microcode_and_nesting(host, run_calibration):
    host.set_cpu_flags("pcid hypervisor")
    microcode_note, nesting_note = run_calibration()["notes"]
    assert "lacks MD_CLEAR" in microcode_note
    assert "The host is a VM" in nesting_note


def test_null_call_share_follows_the_measured_costs(run_calibration):
    null_call = run_calibration()["predictions"][0]
    # EPTI adds two VMFUNCs and about 20 instructions, and KPTI two CR3 writes.
    assert null_call["workload"] == "null-call"
    assert null_call["share"] == pytest.approx((2 * 140 + 20 * 0.8) / (2 * 230), abs=0.01)


def test_costs_of_zero_give_no_share(host, run_calibration):
    host.set_rounds([build_round(dict.fromkeys(HOST_CYCLES, 0))] * 3)
    assert {prediction["share"] for prediction in run_calibration()["predictions"]} == {None}


@pytest.mark.parametrize(
    ("break_host", "message"),
    [
        (lambda host: host.program.unlink(), "install the package epti-calibrate, or run `make"),
        (lambda host: host.program.chmod(0o644), "epti-calibrate: Permission denied"),
        (lambda host: host.set_parameter("ept", "N"), "needs EPT, but kvm_intel.ept is N"),
        (
            lambda host: host.fake_host.get_path(f"{calibration.PARAMETER_DIRECTORY}/ept").unlink(),
            "needs an Intel host with kvm_intel loaded",
        ),
        (lambda host: host.set_cpu_flags("vmx"), "needs PCID"),
        (lambda host: host.set_script("echo 'KVM_RUN failed' >&2; exit 1"), "KVM_RUN failed"),
        (lambda host: host.set_script("exit 7"), "failed with status 7"),
        (lambda host: host.set_script("echo text"), "is not this version's epti-calibrate"),
        (lambda host: host.set_rounds([]), "is not this version's epti-calibrate"),
        (lambda host: host.set_rounds([{"add": 1}]), "KeyError('multiply')"),
    ],
)
def test_error_names_its_cause(host, epti, break_host, message):
    break_host(host)
    result = epti("bench", "calibrate")
    assert (result.status, result.out) == (1, "")
    assert message in result.err


def test_a_hung_program_times_out(host, epti, monkeypatch):
    monkeypatch.setattr(calibration, "TIMEOUT_SECONDS", 0.05)
    host.set_script("exec sleep 30")
    assert "did not finish within 0.05 s" in epti("bench", "calibrate").err


def test_program_is_found_in_the_checkout_or_by_option(host, epti, monkeypatch):
    host.program.rename(calibration.CHECKOUT_PROGRAM)
    host.set_script("exit 1")
    assert epti("bench", "calibrate").status == 0
    monkeypatch.chdir(calibration.CHECKOUT_PROGRAM.parent)
    calibration.CHECKOUT_PROGRAM.rename("copy")
    assert epti("bench", "calibrate", "--program", "copy").status == 0


@pytest.mark.parametrize("calibration_name", costs.EVENT_CYCLES)
def test_shares_from_the_model_costs_match_the_figures(calibration_name):
    predictions = calibration_shares.predict_overheads(
        calibration_shares.load_event_counts(), costs.EVENT_CYCLES[calibration_name]
    )
    documented_shares = {
        cells[0].strip("`"): (float(cells[2]), float(cells[3]))
        for heading, cells in read_table_rows(PROJECT_DIR / "docs/figures.md")
        if heading == "Predicted shares" and cells[1] == f"`{calibration_name}`"
    }
    assert list(documented_shares) == [prediction.workload for prediction in predictions]
    for prediction in predictions:
        predicted_share, benchmark_share = documented_shares[prediction.workload]
        assert prediction.share == pytest.approx(predicted_share, abs=0.005)
        assert prediction.share == pytest.approx(
            benchmark_share, abs=SHARE_TOLERANCES[prediction.workload]
        )


def write_event_counts(tmp_path, monkeypatch, boots):
    """Run bench/event_counts.py on `boots`, and return the counts that it writes."""
    counts_path = tmp_path / "counts.json"
    samples.save_boots(tmp_path, boots)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--output", str(counts_path)])
    monkeypatch.setattr(calibration_shares, "COUNTS_PATH", counts_path)
    runpy.run_path(str(PROJECT_DIR / "bench/event_counts.py"))["main"]()
    return calibration_shares.load_event_counts()


def test_event_counts_are_extracted_from_a_run(tmp_path, monkeypatch):
    counts_by_config = {
        "none": {"guest_instruction": 300, "host_instruction": 100, "vm_exit": 0.5},
        "kpti": {"guest_instruction": 333, "cr3_write": 2},
        "epti": {"guest_instruction": 280, "stub_instruction": 20, "vmfunc": 2, "vm_exit": 3},
    }
    rows_by_config = {
        config: {"null-call": build_modelled_row(**counts)}
        for config, counts in counts_by_config.items()
    }
    lmbench_boots = build_boots(**rows_by_config)
    with pytest.raises(EptiError, match="lacks the suite 'apps'"):
        write_event_counts(tmp_path, monkeypatch, lmbench_boots)
    counts = write_event_counts(
        tmp_path, monkeypatch, lmbench_boots + build_boots(suite="apps", **rows_by_config)
    )
    assert counts.suites["lmbench"]["null-call"] == {
        "none": {"vm_exit": 0.5, "instruction": 400},
        "kpti": {"cr3_write": 2},
        "epti": {"vmfunc": 2, "instruction": 20 + costs.ADDED_INSTRUCTIONS / 2},
    }
    assert "skylake, guest kernel 6.12; boots for each configuration: 3" in counts.source
