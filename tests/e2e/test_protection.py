"""An unmodified guest with pti=off is exposed under epti=off, and protected by default."""

import pytest
from eptilab.abi import Status
from eptilab.guest import GuestConfig
from support.linux_guest import (
    VMFUNC_ATTEMPT_COUNT,
    assert_few_pages_translate,
    assert_kernel_hidden,
    boot_linux,
    count_vmfunc_leaks,
    get_status,
    get_symbol_address,
    is_secret_readable,
    measure_stat_deltas,
    start_repeat_probe,
)
from support.markers import build_full_param

PAGES_PER_MIB = 256
UNRANDOMIZED_TEXT_ADDRESS = 0xFFFFFFFF81000000
UNRANDOMIZED_DIRECT_MAP_ADDRESS = 0xFFFF888000000000

RUN_COUNTS = {
    "syscall": 2000,
    "fault": 2000,
    "interrupt": 50,
    "switch": 500,
    "fork": 100,
    "exec": 100,
}
# The first execution of a kernel page may cause a VM exit, so warm-up takes several rounds.
MAX_WARMUP_ROUNDS = 5


@pytest.fixture(
    scope="class",
    params=[
        "6.12-kaslr",
        build_full_param("6.1-nokaslr"),
        build_full_param("6.12-nokaslr"),
        build_full_param("6.1-kaslr"),
    ],
)
def config(request):
    kernel, kaslr_mode = request.param.split("-")
    return GuestConfig(kernel, "pti=off nokaslr" if kaslr_mode == "nokaslr" else "pti=off")


@pytest.fixture(scope="class")
def control_guest(host, config):
    with boot_linux(host, config, epti="off") as guest:
        guest.probe("touch-memory")
        yield guest


@pytest.fixture(scope="class")
def guest(host, config):
    with boot_linux(host, config) as guest:
        guest.probe("touch-memory")
        yield guest


def count_workload_exits(stat_deltas):
    """Return the VM exits in `stat_deltas`, except those due to timing or to the agent's I/O."""
    unrelated_counters = ("io_exits", "irq_exits", "irq_window_exits", "halt_exits")
    # After each timer interrupt the guest reprograms the timer, which causes a VM exit.
    return (
        stat_deltas["exits"]
        - sum(stat_deltas[name] for name in unrelated_counters)
        - stat_deltas["irq_injections"]
    )


class TestGuest:
    def test_kaslr_matches_the_command_line(self, guest, config):
        text_address = get_symbol_address(guest, "_stext")
        is_unrandomized = (
            text_address == UNRANDOMIZED_TEXT_ADDRESS
            and guest.secret_address >> 30 == UNRANDOMIZED_DIRECT_MAP_ADDRESS >> 30
        )
        assert is_unrandomized == ("nokaslr" in config.append)

    def test_status_is_protected_by_default_and_exposed_under_off(self, control_guest, guest):
        assert get_status(control_guest) == Status("off", "exposed", "policy-off", "none")
        assert get_status(guest) == Status("auto", "protected", "none", "root")
        assert guest.stats()["epti_patched_sites"] > 0

    def test_off_leaves_all_counters_at_zero(self, control_guest):
        nonzero_stats = {
            name for name, value in control_guest.stats().items() if "epti_" in name and value
        }
        status_stats = {"epti_state", "epti_reason", "epti_mds_state", "epti_mds_reason"}
        assert nonzero_stats == status_stats | {"epti_mds_policy", "epti_sequence", "epti_host"}

    def test_secret_leaks_only_in_the_control(self, control_guest, guest):
        assert is_secret_readable(control_guest)
        assert not is_secret_readable(guest)

    def test_secret_leaks_after_vmfunc_only_in_the_control(self, control_guest, guest):
        assert count_vmfunc_leaks(control_guest) == VMFUNC_ATTEMPT_COUNT
        assert count_vmfunc_leaks(guest) == 0

    def test_few_kernel_pages_translate(self, control_guest, guest, config):
        assert control_guest.probe("sweep")["kernel"] > config.memory_mib * PAGES_PER_MIB // 2
        assert_few_pages_translate(guest)

    @pytest.mark.parametrize(("operation", "run_count"), RUN_COUNTS.items())
    def test_steady_state_causes_no_vm_exits(self, control_guest, guest, operation, run_count):
        with start_repeat_probe(guest, operation, run_count) as run_round:
            for _ in range(MAX_WARMUP_ROUNDS):
                stat_deltas = run_round()
                if not stat_deltas["epti_exits"]:
                    break
        assert stat_deltas["epti_exits"] == 0, {
            name: count for name, count in stat_deltas.items() if count
        }

        # Confirm the result with KVM's own exit counter, relative to the control.
        control_exit_count = count_workload_exits(
            measure_stat_deltas(control_guest, operation, run_count)
        )
        assert count_workload_exits(stat_deltas) - control_exit_count < run_count // 2, stat_deltas

    def test_kernel_is_hidden_after_the_workloads(self, guest):
        assert_kernel_hidden(guest)
        assert get_status(guest).state == "protected"
