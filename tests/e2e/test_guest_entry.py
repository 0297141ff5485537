"""Uncommon kernel entry and exit paths: Linux's x86 selftests, and 32-bit system calls."""

import re
import shlex
from contextlib import contextmanager

import pytest
from eptilab.builders import debug_kernel
from eptilab.guest import GuestConfig
from support.host_settings import use_kvm_without_epti
from support.linux_guest import boot_linux
from support.markers import build_old_kernel_param
from support.programs import build_guest_program, build_selftests_archive
from support.recovery import assert_recovers, wait_for_fast_path

pytestmark = pytest.mark.full

SELFTEST_TIMEOUT_SECONDS = 20
FAILED_CHECK_PATTERN = r"^\[FAIL\]|^not ok"
# Some selftests fail or are skipped on the emulated CPU, with any KVM.
MIN_PASSING_SELFTESTS = 25

# Injection takes longer on the debug kernel, and the guest must run between two NMIs.
NMI_INTERVAL_SECONDS = 0.2 if debug_kernel.is_enabled() else 0.02
MIN_NMI_COUNT = 100
# Under NMIs, this selftest has the same run time as all other selftests combined.
SLOWEST_SELFTEST = "syscall_numbering_64"
# Bash's `read -t` on an empty pipe sleeps without a fork.
INJECT_NMIS_SCRIPT = f"""
exec 3<> <(:)
{{
    echo '{{"execute": "qmp_capabilities"}}'
    while echo '{{"execute": "inject-nmi"}}'; do read -t {NMI_INTERVAL_SECONDS} -u 3; done
}} | socat - UNIX-CONNECT:nmi.qmp > /dev/null
"""

RUN_COUNT = 1000
MAX_WARMUP_ROUNDS = 5


@contextmanager
def boot_with_selftests(host, kernel):
    config = GuestConfig(
        kernel,
        "pti=off vsyscall=emulate",
        files=[build_selftests_archive()],
        qemu_arguments=["-qmp", "unix:nmi.qmp,server=on,wait=off"],
    )
    with boot_linux(host, config) as guest:
        # The kernel logs the tests' faults as "traps:". An oops is still detected by its taint.
        guest.run("tar -xf selftests.tar -C / && dmesg -n 1")
        yield guest


def run_selftest(guest, selftest_name):
    """Return the exit status of the selftest `selftest_name`, and its count of failed checks."""
    output = guest.run(
        "cd /selftests;"
        f" timeout -s KILL {SELFTEST_TIMEOUT_SECONDS} ./{selftest_name}"
        f" > /tmp/{selftest_name} 2>&1;"
        f" echo $? $(grep -Ec '{FAILED_CHECK_PATTERN}' /tmp/{selftest_name})"
    ).stdout
    exit_status, failed_check_count = map(int, output.split())
    return exit_status, failed_check_count


def assert_selftest_results(guest, expected_results):
    results = {name: run_selftest(guest, name) for name in expected_results}
    differing_names = [name for name in expected_results if results[name] != expected_results[name]]
    assert results == expected_results, "".join(
        f"{name}:\n{guest.run(f'tail -n 15 /tmp/{name}').stdout}" for name in differing_names
    )


def count_nmis(guest):
    return int(re.search(r"NMI: +(\d+)", guest.run("grep NMI: /proc/interrupts").stdout)[1])


@contextmanager
def inject_nmis(guest):
    # Disable console messages, because the kernel would log each NMI to the slow serial console.
    guest.run("echo 0 > /proc/sys/kernel/printk")
    injector = guest.host.start(f"exec bash -c {shlex.quote(INJECT_NMIS_SCRIPT)}")
    try:
        yield
    finally:
        injector.kill()
        injector.wait(check=False)


# Among Debian's kernels, only the generic ones support 16-bit segments and therefore espfix.
@pytest.fixture(scope="class", params=["6.12-generic", build_old_kernel_param()])
def kernel(request):
    return request.param


@pytest.fixture(scope="class")
def expected_results(host, kernel):
    with use_kvm_without_epti(host), boot_with_selftests(host, kernel) as control_guest:
        selftest_names = control_guest.run("ls /selftests").stdout.split()
        results = {name: run_selftest(control_guest, name) for name in selftest_names}
    print("Without EPTI:", {name: result for name, result in results.items() if result != (0, 0)})
    assert list(results.values()).count((0, 0)) >= MIN_PASSING_SELFTESTS, results
    return results


class TestSelftests:
    def test_results_are_unchanged_on_the_fast_path(self, host, kernel, expected_results):
        with boot_with_selftests(host, kernel) as guest:
            wait_for_fast_path(guest)
            assert_selftest_results(guest, expected_results)
            assert_recovers(guest)

    def test_results_are_unchanged_under_nmis(self, host, kernel, expected_results):
        with boot_with_selftests(host, kernel) as guest:
            wait_for_fast_path(guest)
            fast_selftests = {
                name: result
                for name, result in expected_results.items()
                if name != SLOWEST_SELFTEST
            }
            with inject_nmis(guest):
                assert_selftest_results(guest, fast_selftests)
            assert count_nmis(guest) >= MIN_NMI_COUNT
            assert_recovers(guest)


def count_steady_state_exits(guest, command):
    process = guest.start(f"exec {command} {RUN_COUNT}")
    exit_count = guest.stats()["epti_exits"]
    for _ in range(MAX_WARMUP_ROUNDS):
        process.write(b"\n")
        assert process.read_line() == f"runs {RUN_COUNT}"
        previous_exit_count, exit_count = exit_count, guest.stats()["epti_exits"]
        if exit_count == previous_exit_count:
            break
    process.close_stdin()
    process.wait()
    return exit_count - previous_exit_count


@pytest.mark.parametrize("kernel_name", ["6.12", "6.1", "5.10", build_old_kernel_param()])
def test_32_bit_system_calls_cause_no_vm_exit(host, kernel_name):
    with boot_linux(
        host, GuestConfig(kernel_name, files=[build_guest_program("compat_calls", "-m32")])
    ) as guest:
        wait_for_fast_path(guest)
        exit_counts = {
            entry_method: count_steady_state_exits(guest, f"compat_calls {entry_method}")
            for entry_method in ("vdso", "int80")
        }
        assert exit_counts == {"vdso": 0, "int80": 0}
        assert_recovers(guest)
