"""The host remaps, merges, splits and swaps out the memory of a protected guest."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
from eptilab.abi import Status
from eptilab.builders import debug_kernel, images
from eptilab.guest import GuestConfig, parse_counters
from eptilab.migration import add_qemu_arguments, wait_for_status
from eptilab.polling import wait_until_on_host_clock
from support.busy_guest import (
    BUSY_GUEST_CONFIG,
    PROTECTED_STATUS,
    TIMEOUT_SECONDS,
    assert_intact_and_exposed,
    assert_intact_and_protected,
    boot_busy_guest,
    check_guest_memory,
)
from support.guest_migration import start_migration
from support.host_settings import (
    KVM_PARAMETER_DIRECTORY,
    THP_CONTROL,
    enter_memory_cgroup,
    override_host_setting,
    use_kvm_modules,
)
from support.linux_guest import boot_linux, get_status, is_secret_readable, run_and_parse_counters
from support.programs import build_guest_program
from support.recovery import assert_guest_works

pytestmark = pytest.mark.full

MIB = 1 << 20
PAGE_SIZE = 4096
KSM_DIRECTORY = "/sys/kernel/mm/ksm"
# A lower bound of the size of a guest kernel's text.
MIN_TEXT_PAGES = 12 * MIB // PAGE_SIZE

# Writes the i440FX PAM register, which makes the BIOS's 64 KiB read-only (0x10) or writable (0x30).
WRITE_PAM_COMMAND = "dd of=/sys/bus/pci/devices/0000:00:00.0/config bs=1 seek=89"


@pytest.fixture(scope="module")
def _swap(host):
    if not debug_kernel.is_enabled():
        (module_path,) = images.resolve_debian_modules(["brd"])
        host.run(f"insmod {host.put(module_path)} rd_nr=1 rd_size=262144")
    host.run("mkswap /dev/ram0 && swapon /dev/ram0")


@pytest.fixture(scope="class")
def guest(host):
    with ExitStack() as stack:
        with enter_memory_cgroup(host, "shared") as cgroup:
            guest = stack.enter_context(boot_busy_guest(host))
        guest.cgroup = cgroup
        yield guest


def run_workload(guest):
    guest.run("for i in 1 2 3; do ls /proc > /dev/null; sleep 0.1; done")
    assert check_guest_memory(guest)["leaks"] == 0


class TestSharedGuest:
    def test_guest_stays_protected_when_nx_huge_pages_changes(self, host, guest):
        """Each change of nx_huge_pages also makes both views' roots obsolete."""
        with override_host_setting(host, f"{KVM_PARAMETER_DIRECTORY}/nx_huge_pages", "N"):
            run_workload(guest)
            assert guest.stats()["pages_2m"] > 0
            assert guest.stats()["nx_lpage_splits"] == 0
            assert_intact_and_protected(guest)
        with override_host_setting(host, f"{KVM_PARAMETER_DIRECTORY}/nx_huge_pages", "Y"):
            run_workload(guest)
            assert guest.stats()["nx_lpage_splits"] > 0
            with (
                override_host_setting(
                    host, f"{KVM_PARAMETER_DIRECTORY}/nx_huge_pages_recovery_ratio", 1
                ),
                override_host_setting(
                    host, f"{KVM_PARAMETER_DIRECTORY}/nx_huge_pages_recovery_period_ms", 100
                ),
            ):
                initial_fault_count = guest.stats()["pf_fixed"]
                run_workload(guest)
                assert guest.stats()["pf_fixed"] > initial_fault_count
            assert_intact_and_protected(guest)

    def test_dirty_logging_splits_huge_pages(self, host, guest):
        """KVM makes the pages of a split NX huge page executable.

        In the kernel view, those pages must stay non-executable.
        """
        with override_host_setting(host, f"{KVM_PARAMETER_DIRECTORY}/nx_huge_pages", "Y"):
            run_workload(guest)
            # After touch-memory, the probe's code may be in any of the huge pages.
            guest.probe("touch-memory")
            assert guest.stats()["pages_2m"] > 0
            start_migration(guest, "exec:cat > /dev/null")
            assert guest.stats()["pages_2m"] == 0
            assert_intact_and_protected(guest)
            guest.qmp.execute("migrate_cancel")
            wait_for_status(guest, "cancelled")
            assert_intact_and_protected(guest)

    def test_main_memslot_is_recreated(self, guest):
        """QEMU merges writable BIOS memory with the RAM above it, which contains the kernel."""

        def get_main_memslot():
            memory_tree = guest.qmp.execute_hmp("info mtree -f")
            end_address = f"-{BUSY_GUEST_CONFIG.memory_mib * MIB - 1:016x}"
            return {line.split("-")[0] for line in memory_tree.splitlines() if end_address in line}

        for pam_value in (0x30, 0x10):
            previous_memslot = get_main_memslot()
            guest.run(f"printf '\\{pam_value:o}' | {WRITE_PAM_COMMAND}")
            assert get_main_memslot() != previous_memslot
            assert_intact_and_protected(guest)

    @pytest.mark.usefixtures("_swap")
    def test_guest_stays_protected_during_page_aging_and_swapping(self, host, guest):
        def reclaim_memory(reclaim_size):
            # The write fails if less than `reclaim_size` is reclaimed, which is expected here.
            command = f"echo {reclaim_size} swappiness=200 > {guest.cgroup}/memory.reclaim"
            host.run(command, TIMEOUT_SECONDS, check=False)

        # A view has no accessed bits, so the next access to an aged page is a fast page fault.
        initial_fault_count = guest.stats()["pf_fast"]
        for _ in range(3):
            reclaim_memory("16M")
            run_workload(guest)
        assert guest.stats()["pf_fast"] > initial_fault_count
        assert_intact_and_protected(guest)

        reclaim_memory("1G")
        memory_stats = parse_counters(host.run(f"grep '^anon ' {guest.cgroup}/memory.stat").stdout)
        swapped_bytes = int(host.run(f"cat {guest.cgroup}/memory.swap.current").stdout)
        # The debug kernel is so slow that the guest swaps many pages in during the reclaim.
        assert swapped_bytes > (2 if debug_kernel.is_enabled() else 4) * memory_stats["anon"]
        run_workload(guest)
        assert_intact_and_protected(guest)


def test_modules_unload_only_without_a_running_vm(host):
    """rmmod fails while a VM runs. The later tests use the reloaded modules."""
    with boot_busy_guest(host) as guest:
        assert "in use" in host.run("rmmod kvm_intel", check=False).stderr
        assert_intact_and_protected(guest)
    host.load_kvm("none")
    assert host.run("test -e /dev/kvm", check=False).status
    host.load_kvm("epti")


def test_guest_is_protected_without_huge_pages(host):
    with override_host_setting(host, THP_CONTROL, "never"), boot_busy_guest(host) as guest:
        run_workload(guest)
        assert guest.stats()["pages_2m"] == 0
        assert_intact_and_protected(guest)


def test_guest_is_protected_on_hugetlbfs(host):
    backend_options = (
        f"memory-backend-memfd,id=ram,size={BUSY_GUEST_CONFIG.memory_mib}M,hugetlb=on,prealloc=on"
    )
    config = add_qemu_arguments(
        BUSY_GUEST_CONFIG, "-object", backend_options, "-machine", "memory-backend=ram"
    )
    with (
        override_host_setting(host, THP_CONTROL, "never"),
        override_host_setting(host, "/proc/sys/vm/nr_hugepages", BUSY_GUEST_CONFIG.memory_mib // 2),
        boot_busy_guest(host, config) as guest,
    ):
        run_workload(guest)
        assert guest.stats()["pages_2m"] > 0
        assert_intact_and_protected(guest)


def test_guests_with_three_policies_share_pages(host):
    """Without KASLR, KSM merges the text that EPTI patches in only two of the three guests."""

    def read_ksm_counter(counter_name):
        return int(host.run(f"cat {KSM_DIRECTORY}/{counter_name}").stdout)

    def assert_all_guests_intact():
        assert_intact_and_protected(auto_guest)
        assert_intact_and_protected(
            require_guest, replace(PROTECTED_STATUS, policy="require", tracking="cr3-target")
        )
        # The oracle does not fault in a page that KSM has unmapped.
        control_guest.run("md5sum /secret")
        assert_intact_and_exposed(control_guest)
        assert control_guest.stats()["epti_exits"] == 0

    config = replace(BUSY_GUEST_CONFIG, append="pti=off nokaslr", memory_mib=128)
    with (
        boot_busy_guest(host, config) as auto_guest,
        boot_busy_guest(host, config, epti="off") as control_guest,
        boot_busy_guest(host, config, epti="require", epti_tracking="cr3-target") as require_guest,
        override_host_setting(host, f"{KSM_DIRECTORY}/pages_to_scan", 20000),
    ):
        assert_all_guests_intact()
        with override_host_setting(host, f"{KSM_DIRECTORY}/run", 1):
            # The first scan only computes checksums.
            wait_until_on_host_clock(host, lambda: read_ksm_counter("full_scans") >= 2, "KSM")
        assert read_ksm_counter("pages_sharing") > 2 * MIN_TEXT_PAGES
        assert_all_guests_intact()
        with override_host_setting(host, f"{KSM_DIRECTORY}/run", 2):
            assert read_ksm_counter("pages_sharing") == 0
        assert_all_guests_intact()


def test_shadow_paging_behaves_as_in_stock_kvm(host):
    config = GuestConfig(files=[build_guest_program("nested_vm")], modules=["kvm_intel"])
    with use_kvm_modules(host, "epti", "ept=0"), boot_linux(host, config) as guest:
        assert get_status(guest) == Status("auto", "exposed", "host-unsupported", "none")
        assert_guest_works(guest)
        assert run_and_parse_counters(guest, f"nested_vm {guest.secret_address}").keys() == {
            "secret_translated"
        }
        guest.run("md5sum /secret")
        assert is_secret_readable(guest)
