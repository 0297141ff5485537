"""Linux features that use the upper half in user mode, or generate, patch or read kernel code."""

import pytest
from eptilab.builders import initrd, kernels
from eptilab.guest import GuestConfig
from support.linux_guest import (
    assert_kernel_hidden,
    boot_linux,
    get_status,
    get_symbol_address,
    run_and_parse_counters,
)
from support.markers import OLD_KERNEL, build_full_param, build_old_kernel_param, haswell_by_default
from support.programs import build_guest_program
from support.recovery import assert_guest_works, assert_recovers, wait_for_fast_path

pytestmark = haswell_by_default

TRACEFS = "/sys/kernel/debug/tracing"
CALL_COUNT = 50
MODULE_LOAD_COUNT = 10


@pytest.fixture(scope="class", params=["6.12", build_old_kernel_param()])
def kernel(request):
    return request.param


@pytest.fixture(scope="class")
def guest(host, kernel):
    guest_files = [build_guest_program("features"), build_guest_program("kcore")]
    if modules_directory := kernels.find_kernel(kernel).modules:
        guest_files += initrd.resolve_modules(modules_directory, ["dummy"])
    with boot_linux(host, GuestConfig(kernel, files=guest_files)) as guest:
        guest.run("mount -t debugfs debug /sys/kernel/debug")
        # Each test must start on the fast path, so that it exercises the patched code.
        wait_for_fast_path(guest)
        yield guest


def use_feature(guest, feature):
    results = run_and_parse_counters(guest, f"features {feature} {guest.secret_address}")
    assert not results.pop("secret_translated")
    return results


def assert_ldt_works(guest):
    segment_counts = use_feature(guest, "ldt")
    assert (
        segment_counts["passed"]
        == segment_counts["passed_in_child"]
        == segment_counts["created"]
        > 0
    )
    assert segment_counts["passed_after_clear"] == 0


def get_kernel_text_range(guest):
    """Return the address and size of the kernel's text, without reading all of /proc/kallsyms."""
    text_address = get_symbol_address(guest, "_stext")
    first_physical_address, last_physical_address = (
        guest.run("grep 'Kernel code' /proc/iomem").stdout.split()[0].split("-")
    )
    return text_address, int(last_physical_address, 16) + 1 - int(first_physical_address, 16)


def call_getppid(guest):
    guest.run(f"echo | probe repeat syscall {CALL_COUNT}")


def count_trace_lines(guest, pattern):
    return int(guest.run(f"grep -c '{pattern}' {TRACEFS}/trace; echo > {TRACEFS}/trace").stdout)


class TestSharedGuest:
    def test_ldt_segments_are_accessible(self, guest):
        assert_ldt_works(guest)
        assert_recovers(guest)

    def test_ioperm_controls_port_access(self, guest):
        low_port_bit, high_port_bit = 1, 2
        assert use_feature(guest, "ioperm") == {
            "none": 0,
            "low": low_port_bit,
            "both": low_port_bit | high_port_bit,
            "child_without_low": high_port_bit,
            "parent": low_port_bit | high_port_bit,
            "revoked": 0,
        }
        assert_recovers(guest)

    def test_bpf_filters_work_after_repeated_loads(self, guest):
        guest.run("sysctl net.core.bpf_jit_enable=1")
        filter_counts = use_feature(guest, "bpf")
        assert filter_counts["passed"] == filter_counts["created"] > 0
        assert_recovers(guest)

    def test_guest_recovers_from_repeated_module_loads(self, guest, kernel):
        if kernel == OLD_KERNEL:
            pytest.skip("EPTI_OLD_KERNEL comes without modules")
        guest.run(
            f"set -e; for load in $(seq {MODULE_LOAD_COUNT}); do"
            " insmod dummy.ko numdummies=1; ip link set dummy0 up; rmmod dummy; done"
        )
        assert_recovers(guest)

    @pytest.mark.parametrize("optimized", [0, 1], ids=["int3", "jump"])
    def test_kprobes_count_every_call(self, guest, optimized):
        # A probe at offset 0 would use ftrace's call instead of a breakpoint. That call ends at
        # offset 5, or at 9 after an ENDBR.
        probe_locations = "__x64_sys_getppid+5 __x64_sys_getppid+9 sys_getppid+5"
        guest.run(
            f"set -e; sysctl debug.kprobes-optimization={optimized}; cd {TRACEFS};"
            f' for location in {probe_locations}; do echo "p:inside $location" > kprobe_events'
            " && break; done;"
            ' echo "r:returning ${location%+*}" >> kprobe_events;'
            " echo 1 > events/kprobes/enable; sleep 0.5"
        )
        try:
            call_getppid(guest)
            assert_kernel_hidden(guest)
            profile_lines = guest.run(f"cat {TRACEFS}/kprobe_profile").stdout.splitlines()
        finally:
            guest.run(f"cd {TRACEFS}; echo 0 > events/kprobes/enable; echo > kprobe_events")
        hit_counts = {name: int(count) for name, count, _ in map(str.split, profile_lines)}
        assert hit_counts["inside"] == hit_counts["returning"] >= CALL_COUNT
        assert_recovers(guest)

    @pytest.mark.full
    def test_kernel_stays_hidden_while_ftrace_traces_every_function(self, guest):
        guest.run(f"echo function > {TRACEFS}/current_tracer")
        try:
            assert_kernel_hidden(guest)
            guest.run(
                f"cd {TRACEFS}; echo > trace; echo | probe repeat syscall 1; echo 0 > tracing_on"
            )
            assert guest.run(f"grep -m1 sys_getppid {TRACEFS}/trace").stdout
        finally:
            guest.run(f"cd {TRACEFS}; echo nop > current_tracer; echo 1 > tracing_on")
        assert_recovers(guest)

    def test_static_key_changes_take_effect(self, guest):
        """Tracepoints use static keys, and these tracepoints are closest to the entry code."""
        enable_files = f"{TRACEFS}/events/raw_syscalls/enable {TRACEFS}/events/exceptions/enable"
        enable_files += f" {TRACEFS}/events/irq_vectors/enable"
        guest.run(f"echo > {TRACEFS}/trace; echo 1 | tee {enable_files}")
        try:
            call_getppid(guest)
        finally:
            guest.run(f"echo 0 | tee {enable_files}")
        assert count_trace_lines(guest, "sys_enter: NR 110 ") >= CALL_COUNT
        call_getppid(guest)
        assert count_trace_lines(guest, "sys_enter") == 0
        assert_recovers(guest)

    def test_kcore_content_equals_the_kernel_text_in_ram(self, host, guest):
        assert guest.stats()["epti_patched_sites"] > 0
        text_address, text_size = get_kernel_text_range(guest)
        kcore_checksum = guest.run(
            f"set -o pipefail; kcore {text_address} {text_size} | md5sum"
        ).stdout
        guest.qmp.execute("memsave", {"val": text_address, "size": text_size, "filename": "text"})
        assert kcore_checksum == host.run("md5sum < text && rm text").stdout
        assert_recovers(guest)

    @pytest.mark.full
    def test_page_table_dump_lists_kernel_addresses(self, guest):
        dump_paths = guest.run(
            "cd /sys/kernel/debug; ls -d $PWD/kernel_page_tables $PWD/page_tables/*", check=False
        ).stdout.split()
        if not dump_paths:
            pytest.skip("this kernel has no page table dump in debugfs")
        for dump_path in dump_paths:
            assert int(guest.run(f"grep -c 0xffffffff {dump_path}").stdout) > 0
        assert_recovers(guest)


@pytest.mark.full
def test_ldt_segments_are_accessible_under_kpti(host):
    """A KPTI kernel maps the LDT through per-process page tables."""
    config = GuestConfig(append="pti=on", files=[build_guest_program("features")])
    with boot_linux(host, config, epti="force") as guest:
        for _ in range(2):
            assert_ldt_works(guest)
        assert get_status(guest).tracking == "cr3-target"
        assert_guest_works(guest)
        assert_kernel_hidden(guest)


@pytest.mark.parametrize(
    ("kernel", "mode", "expected_calls", "expected_reads"),
    [
        build_full_param("6.12", "none", 0, 0),
        build_full_param("6.12", "xonly", 1, 0),
        build_full_param("6.12", "emulate", 1, 1),
        build_old_kernel_param("none", 0, 0),
        build_old_kernel_param("emulate", 1, 1),
        build_old_kernel_param("native", 1, 1),
    ],
)
def test_vsyscall_permissions_match_the_mode(host, kernel, mode, expected_calls, expected_reads):
    config = GuestConfig(
        kernel, f"pti=off vsyscall={mode}", files=[build_guest_program("features")]
    )
    with boot_linux(host, config) as guest:
        wait_for_fast_path(guest)
        assert use_feature(guest, "vsyscall") == {
            "calls": expected_calls,
            "reads": expected_reads,
            "writes": 0,
        }
        assert_recovers(guest)
