"""`epti bench` on the emulated host, with the cost model and in hardware mode."""

import json

import pytest
from eptilab import bench_host
from eptilab.abi import Status
from eptilab.builders import bench_image
from eptilab.guest import GuestConfig, booted_guest, start_guest
from eptilab.host import HostConfig, emulated_host
from eptilab.libvirt_host import running_libvirt
from support.calibration import assert_costs_are_recovered, assert_exit_instructions_are_current
from support.host_settings import override_kvm_parameters

from epti.bench import analysis, costs, samples

TIMEOUT_SECONDS = 1800
READ_PARAMETERS_COMMAND = "cat /sys/module/kvm_intel/parameters/epti*"


@pytest.fixture(scope="module")
def model_host():
    bench_image.build_image("6.12")
    with emulated_host(HostConfig(md_clear=True, cost_model=True)) as host:
        bench_host.install_image(host, "6.12")
        yield host


def run_bench(model_host, options, check=True):
    return model_host.run(
        f"{bench_host.BENCH_COMMAND} --boots 1 --scale 1 {options}",
        TIMEOUT_SECONDS,
        check,
    )


@pytest.fixture(scope="module")
def modelled_platform(model_host, tmp_path_factory):
    samples_path = tmp_path_factory.mktemp("bench") / samples.SAMPLES_FILE

    def collect_samples(options):
        run_bench(
            model_host,
            f"{options} --rows lmbench/null-call --rows lmbench/signal-handler"
            " --rows lmbench/pipe --rows tlb",
        )
        samples_path.write_bytes(
            model_host.read(f"{bench_host.RESULTS_DIR}/{samples.SAMPLES_FILE}")
        )
        return samples.load_boots(samples_path)

    # The emulator applies the first calibration, and the other is computed. Test both orders.
    boot_samples = collect_samples(
        "--config none --config epti-offload --config epti-exempt"
        " --calibration paper --calibration behrens"
    ) + collect_samples("--config kpti-nopcid --calibration behrens --calibration paper")
    (platform,) = analysis.analyse_boots(boot_samples)
    return platform


@pytest.mark.parametrize(
    ("row", "syscall_count"), [("null-call", 1), ("signal-handler", 1), ("pipe", 4)]
)
def test_view_switches_are_counted_for_each_operation(modelled_platform, row, syscall_count):
    cells = modelled_platform.get_table("lmbench", "paper").cells[row]
    assert "vmfunc" not in cells["none"].counts
    assert cells["epti-offload"].counts["vmfunc"] == pytest.approx(2 * syscall_count, abs=0.1)
    assert "vmfunc" not in cells["epti-exempt"].counts


@pytest.mark.parametrize("calibration", costs.EVENT_CYCLES)
def test_lmbench_times_match_the_modelled_event_costs(modelled_platform, calibration):
    for cells in modelled_platform.get_table("lmbench", calibration).cells.values():
        for cell in cells.values():
            cycle_count = costs.compute_cycles(calibration, cell.counts)
            expected_microseconds = cycle_count / costs.CYCLES_PER_MICROSECOND
            assert cell.estimate.value == pytest.approx(expected_microseconds, rel=0.02)


def test_tlb_entries_persist_under_epti_but_not_under_kpti_without_pcid(modelled_platform):
    lost_translations = modelled_platform.get_table("tlb", "paper").cells["lost"]
    assert lost_translations["epti-offload"].estimate.value < 10
    assert lost_translations["kpti-nopcid"].estimate.value > 90


def test_hardware_mode_reports_results_and_restores_the_parameters(model_host):
    initial_parameters = model_host.run(READ_PARAMETERS_COMMAND).stdout
    result = run_bench(
        model_host, "--config epti-trap --config stock --rows lmbench/null-call --json"
    )
    (result_entry,) = json.loads(result.stdout)
    assert (result_entry["config"], result_entry["calibration"], result_entry["ci95"]) == (
        "epti-trap",
        "hardware",
        None,
    )
    assert result_entry["value"] > 0
    assert "stock: skipped, since EPTI's modules are loaded" in result.stderr
    assert b"Simple syscall:" in model_host.read(f"{bench_host.RESULTS_DIR}/lmbench.txt")
    assert model_host.run(READ_PARAMETERS_COMMAND).stdout == initial_parameters


def test_a_host_with_a_vm_is_refused(model_host):
    with start_guest(model_host, GuestConfig(qemu_arguments=["-S"])) as other_guest:
        other_guest.qmp.execute("query-status")
        result = run_bench(model_host, "--config none", check=False)
    assert result.status == 1
    assert "runs a VM, and the benchmarks need exclusive use of KVM" in result.stderr


def test_calibrate_recovers_the_costs_beside_a_running_guest(model_host):
    initial_parameters = model_host.run(READ_PARAMETERS_COMMAND).stdout
    with booted_guest(model_host, GuestConfig(memory_mib=128)) as guest:
        # The guest wakes up often enough to preempt the measurement on the host's only CPU.
        workload = guest.start("echo started; while usleep 2000; do :; done")
        workload.read_line()
        initial_stats = guest.stats()
        for calibration_name in costs.EVENT_CYCLES:
            assert_costs_are_recovered(model_host, calibration_name)
        final_stats = guest.stats()
    assert Status.from_stats(initial_stats).state == "protected"
    assert final_stats["epti_sequence"] == initial_stats["epti_sequence"]
    assert final_stats["halt_exits"] > initial_stats["halt_exits"] + 50
    assert model_host.run(READ_PARAMETERS_COMMAND).stdout == initial_parameters
    assert_exit_instructions_are_current(model_host)


@pytest.mark.full
def test_calibrate_measures_all_but_vmfunc_on_stock_kvm(model_host):
    model_host.load_kvm("stock")
    try:
        document = assert_costs_are_recovered(model_host, "paper", unmeasured_events=["vmfunc"])
    finally:
        model_host.load_kvm("epti")
    assert "stock KVM is loaded" in document["notes"][0]


@pytest.mark.full
def test_status_estimates_the_trap_path_overhead(model_host):
    """A guest that only makes system calls spends about 95% of its time on the trap path."""
    guest_files = [file for file in bench_image.build_guest_files() if file.name == "measure"]
    with (
        running_libvirt(model_host) as libvirt,
        override_kvm_parameters(model_host, epti_trampolines="N"),
        libvirt.boot("slow", GuestConfig(files=guest_files)) as guest,
    ):

        def estimate_overhead():
            (overhead,) = json.loads(libvirt.epti("status --overhead --json").stdout)["overhead"]
            print(overhead)
            return overhead

        assert estimate_overhead()["modelled_cpu"] < 0.01
        # The emulated clock applies the calibration's cycle costs only under `measure`.
        workload_command = "sh -c 'yes | probe repeat syscall 100000'"
        guest.start(f"{costs.format_environment('paper')} measure {workload_command}").read_line()
        loaded_estimate = estimate_overhead()
    assert loaded_estimate["complete"]
    # The estimate excludes TLB misses, and `epti status` shares the only CPU with the guest.
    assert 0.75 < loaded_estimate["modelled_cpu"] < 1
