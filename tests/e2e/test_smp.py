"""Two vCPUs on two host CPUs, under a workload that verifies its results."""

import pytest
from eptilab.guest import GuestConfig
from support.linux_guest import (
    KERNEL_PARAMS,
    MAX_KERNEL_PAGES,
    assert_kernel_hidden,
    boot_linux,
    get_status,
)
from support.markers import skylake_by_default

pytestmark = skylake_by_default

CPU_COUNT = 2
ROUND_COUNT = 300
CONTROL_ROUND_COUNT = 10
SIGNALS_PER_ROUND = 8
TIMEOUT_SECONDS = 900


@pytest.fixture(scope="module")
def host_cpus():
    return CPU_COUNT


def build_config(host, kernel):
    host.run("truncate -s 4M disk")
    return GuestConfig(
        kernel,
        vcpus=CPU_COUNT,
        qemu_arguments=["-drive", "file=disk,format=raw,if=virtio"],
        modules=["virtio_pci", "virtio_blk"],
    )


def run_load_probe(guest, round_count):
    load_counters = guest.probe(
        "load", guest.secret_address, "/dev/vda", round_count, timeout=TIMEOUT_SECONDS
    )
    assert load_counters["cpus"] == CPU_COUNT
    assert load_counters["forks"] == 2 * round_count
    assert load_counters["signals"] == SIGNALS_PER_ROUND * round_count
    assert load_counters["blocks"] == round_count
    return load_counters


def test_every_read_leaks_with_epti_off(host):
    assert int(host.run("nproc").stdout) == CPU_COUNT
    with boot_linux(host, build_config(host, "6.12"), epti="off") as guest:
        load_counters = run_load_probe(guest, CONTROL_ROUND_COUNT)
    assert load_counters["leaks"] == load_counters["reads"] > 0
    assert load_counters["most_pages"] > MAX_KERNEL_PAGES


@pytest.mark.parametrize(
    ("parameters", "expected_state"),
    [
        pytest.param({}, "protected", id="default"),
        pytest.param({"epti_tracking": "cr3"}, "protected", id="cr3", marks=pytest.mark.full),
        pytest.param(
            {"epti_tracking": "cr3-target"}, "protected", id="cr3-target", marks=pytest.mark.full
        ),
        pytest.param(
            {"epti_trampolines": "N"}, "protected-slow", id="trap-path", marks=pytest.mark.full
        ),
    ],
)
@pytest.mark.parametrize("kernel", KERNEL_PARAMS)
def test_kernel_stays_hidden_under_load(host, kernel, parameters, expected_state):
    with boot_linux(host, build_config(host, kernel), **parameters) as guest:
        load_counters = run_load_probe(guest, ROUND_COUNT)
        assert load_counters["leaks"] == 0
        assert load_counters["most_pages"] <= MAX_KERNEL_PAGES
        assert_kernel_hidden(guest, CPU_COUNT)
        assert get_status(guest).state == expected_state
