"""EPTI's memory use is independent of a guest's forks and, except for EPT tables, its size."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
from eptilab.builders import debug_kernel
from eptilab.guest import parse_counters
from support.busy_guest import (
    BUSY_GUEST_CONFIG,
    PROTECTED_STATUS,
    TIMEOUT_SECONDS,
    assert_intact_and_protected,
    boot_busy_guest,
)
from support.host_settings import THP_CONTROL, enter_memory_cgroup, override_host_setting
from support.linux_guest import assert_kernel_hidden, boot_linux, get_status

pytestmark = pytest.mark.full

FORK_COUNT = 100_000
ROUND_COUNT = 10
# Without MBEC, each page of kernel text gets an override when it first runs.
MAX_ADDED_OVERRIDE_COUNT = 32

KIB = 1024
MAX_BYTES_PER_VM = 1024 * KIB
MAX_BYTES_PER_VCPU = 32 * KIB
VCPU_COUNT = 8

cgroup_ids = itertools.count()


def test_forks_do_not_increase_tracked_pages_or_overrides(host):
    """Use fork, because a child of vfork shares its parent's page tables."""
    with boot_busy_guest(host) as guest:
        tracked_page_counts, override_counts = [], []
        for _ in range(ROUND_COUNT):
            guest.run(f"echo | probe repeat fork {FORK_COUNT // ROUND_COUNT}", TIMEOUT_SECONDS)
            stats = guest.stats()
            tracked_page_counts.append(stats["epti_tracked_pages"])
            override_counts.append(stats["epti_overrides"])
        print(f"tracked pages {tracked_page_counts}, overrides {override_counts}")

        assert set(tracked_page_counts) == {1}
        assert max(override_counts) <= override_counts[0] + MAX_ADDED_OVERRIDE_COUNT
        assert_intact_and_protected(guest)


def measure_kernel_memory(host, config, meltdown_mode):
    """Return the bytes of host kernel memory that one QEMU uses: in total, and in EPT tables."""
    with ExitStack() as stack:
        with enter_memory_cgroup(host, f"vm-{next(cgroup_ids)}") as cgroup:
            guest = stack.enter_context(boot_linux(host, config, epti=meltdown_mode))
        # By default a large guest reserves more memory than the probe leaves free, so the OOM
        # killer would kill the probe.
        guest.run("sysctl -w vm.min_free_kbytes=1024 'vm.lowmem_reserve_ratio=0 0 0 0'")
        guest.probe("touch-memory", timeout=TIMEOUT_SECONDS)
        # EPTI allocates a vCPU's pages when the vCPU first runs user code.
        guest.run(f"for cpu in $(seq 0 {config.vcpus - 1}); do taskset -c $cpu ls /; done")
        if meltdown_mode != "off":
            assert_kernel_hidden(guest, config.vcpus)
            assert get_status(guest) == PROTECTED_STATUS
        # A cgroup's statistics may be two seconds old.
        memory_stats = parse_counters(host.run(f"sleep 2.5; cat {cgroup}/memory.stat").stdout)
    # These counters vary with the number of QEMU's threads.
    thread_bytes = memory_stats["kernel_stack"] + memory_stats["pagetables"]
    return memory_stats["kernel"] - thread_bytes, memory_stats["sec_pagetables"]


def measure_memory_overhead(host, memory_mib, vcpu_count):
    """Assert that EPTI's memory overhead for one VM is within bounds, and return it in bytes."""
    config = replace(BUSY_GUEST_CONFIG, memory_mib=memory_mib, vcpus=vcpu_count)
    # An inode is charged to the first cgroup that opens its file.
    host.run("qemu-system-x86_64 -version")
    with override_host_setting(host, THP_CONTROL, "always"):
        total_bytes, table_bytes = measure_kernel_memory(host, config, "auto")
        baseline_total_bytes, baseline_table_bytes = measure_kernel_memory(host, config, "off")
    print(
        f"{memory_mib} MiB, {vcpu_count} vCPUs: {total_bytes // KIB} KiB"
        f" with {table_bytes // KIB} in EPT tables;"
        " with epti=off"
        f" {baseline_total_bytes // KIB} KiB with {baseline_table_bytes // KIB}"
    )
    assert table_bytes > baseline_table_bytes > 0
    assert (
        total_bytes - baseline_total_bytes
        <= baseline_table_bytes + MAX_BYTES_PER_VM + MAX_BYTES_PER_VCPU * vcpu_count
    )
    return total_bytes - baseline_total_bytes


@pytest.mark.skipif(debug_kernel.is_enabled(), reason="KASAN enlarges every allocation")
class TestHostMemory:
    def test_overhead_of_a_large_guest_is_bounded(self, host):
        measure_memory_overhead(host, 1280, 1)

    def test_overhead_of_a_small_guest_and_of_each_vcpu_is_bounded(self, host):
        added_bytes = measure_memory_overhead(host, 128, VCPU_COUNT) - measure_memory_overhead(
            host, 128, 1
        )
        assert added_bytes <= MAX_BYTES_PER_VCPU * (VCPU_COUNT - 1)
