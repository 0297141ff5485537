"""epti-guest reports the protection that the guest's current host provides."""

import json
from dataclasses import replace

import pytest
from eptilab.builders import guest_tools
from eptilab.guest import GuestConfig, booted_guest
from eptilab.migration import listen_for_migration, start_incoming_guest, wait_for_status
from support.cpu_buffers import UNMITIGATED_ARGUMENTS
from support.guest_migration import migrate_guest, start_destination
from support.host_settings import override_kvm_parameters, use_kvm_modules
from support.linux_guest import boot_linux, get_symbol_address, is_secret_readable
from support.markers import build_old_kernel_param, skylake_by_default
from support.recovery import wait_for_fast_path

pytestmark = skylake_by_default

EXIT_SAFE, EXIT_ERROR, EXIT_EXPOSED, EXIT_UNKNOWN = range(4)
VULNERABILITIES_DIRECTORY = "/sys/devices/system/cpu/vulnerabilities"


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True}


@pytest.fixture(scope="module")
def config():
    return GuestConfig(
        append=UNMITIGATED_ARGUMENTS, memory_mib=128, files=[guest_tools.build_program()]
    )


def run_epti_guest(guest, arguments):
    result = guest.run(f"epti-guest {arguments} --json", check=False)
    return result.status, json.loads(result.stdout)


def get_verdicts(guest):
    """Return the exit status of `epti-guest status`, and its Meltdown and MDS verdicts."""
    exit_status, report = run_epti_guest(guest, "status")
    assert report["not_covered"] == ["spectre", "l1tf", "mds-siblings"]
    format_line = "{source} {policy} {state} {reason}".format_map
    return exit_status, format_line(report["meltdown"]), format_line(report["mds"])


def run_selftest(guest, arguments=""):
    exit_status, report = run_epti_guest(guest, f"selftest {arguments}")
    return exit_status, report["result"]


def assert_protected(guest):
    wait_for_fast_path(guest)
    assert get_verdicts(guest) == (
        EXIT_SAFE,
        "host auto protected none",
        "host auto protected none",
    )
    assert run_selftest(guest) == (EXIT_SAFE, "hidden")
    assert not is_secret_readable(guest)


def assert_exposed(guest):
    assert get_verdicts(guest) == (
        EXIT_EXPOSED,
        "guest None exposed no-epti",
        "guest None exposed no-epti",
    )
    assert run_selftest(guest) == (EXIT_EXPOSED, "readable")
    assert is_secret_readable(guest)


def override_sysfs_status(guest, meltdown_text, mds_text):
    """Replace the kernel's vulnerability files with `meltdown_text` and `mds_text`, in a tmpfs."""
    guest.run(f"mount -t tmpfs none {VULNERABILITIES_DIRECTORY}")
    for file_name, content in {"meltdown": meltdown_text, "mds": mds_text}.items():
        if content:
            guest.run(f"echo '{content}' > {VULNERABILITIES_DIRECTORY}/{file_name}")


def test_status_is_exposed_after_migration_to_a_vm_without_epti(host, config):
    with boot_linux(host, config) as source:
        assert source.run(f"cat {VULNERABILITIES_DIRECTORY}/meltdown").stdout == "Vulnerable\n"
        assert_protected(source)
        status_output = source.run("epti-guest status").stdout
        assert all(
            expected_word in status_output
            for expected_word in ("protected", "Spectre", "L1TF", "sibling")
        )

        # The emulator has no cache, so the timing selftest's control measurement fails.
        assert run_selftest(source, "--timing") == (EXIT_UNKNOWN, "inconclusive")

        with start_destination(host, config, epti="off") as target:
            migrate_guest(source, target, live=False)
            assert_exposed(target)


@pytest.mark.full
def test_status_is_exposed_after_migration_to_stock_kvm(host, config):
    with boot_linux(host, config) as source:
        assert_protected(source)
        source.qmp.execute("stop")
        source.qmp.execute("migrate", {"uri": "file:guest.state"})
        wait_for_status(source, "completed")

    with use_kvm_modules(host, "stock"), start_incoming_guest(host, config) as target:
        listen_for_migration(target, "file:guest.state")
        wait_for_status(target, "completed")
        target.qmp.execute("cont")
        target.secret_address = source.secret_address
        assert_exposed(target)


@pytest.mark.full
def test_only_a_guest_mitigation_overrides_the_hosts_status(host, config):
    with boot_linux(host, replace(config, append="pti=on"), epti_mds="off") as guest:
        assert run_selftest(guest) == (EXIT_SAFE, "hidden")
        kpti_verdict = "host auto not-needed guest-kpti"
        assert get_verdicts(guest) == (EXIT_SAFE, kpti_verdict, "guest off not-needed guest-clears")

        # sysfs contains these values after a boot on an unaffected CPU.
        override_sysfs_status(guest, "Not affected", "Not affected")
        assert get_verdicts(guest) == (EXIT_EXPOSED, kpti_verdict, "host off exposed policy-off")


@pytest.mark.parametrize("kernel", [build_old_kernel_param()])
def test_a_pre_kpti_kernel_is_reported_as_protected(host, config, kernel):
    with boot_linux(host, replace(config, kernel=kernel)) as guest:
        assert_protected(guest)


@pytest.mark.parametrize("kernel", [build_old_kernel_param()])
def test_every_command_and_the_sweep_work_on_an_old_kernel(host, config, kernel):
    """This writes no secret, so the kernel needs no /proc/kcore."""
    with booted_guest(host, replace(config, kernel=kernel)) as guest:
        assert get_verdicts(guest)[1] == "host auto protected none"
        assert run_selftest(guest) == (EXIT_SAFE, "hidden")
        assert run_selftest(guest, "--timing") == (EXIT_UNKNOWN, "inconclusive")
        assert run_epti_guest(guest, "cost --samples 10")[1]["calls"]["getpid"]["median"] > 0
        assert run_epti_guest(guest, "tlb --samples 10")[1]["hit_cycles"] > 0

        # The GDT, the shadow IDT and the shadow TSS.
        page_counts = guest.probe("sweep")
        assert page_counts["kernel"] > 0
        assert page_counts["exposed"] == 0


@pytest.mark.parametrize("kernel", [build_old_kernel_param()])
def test_the_tss_of_an_unprotected_old_kernel_is_exposed(host, config, kernel):
    with (
        override_kvm_parameters(host, epti="off"),
        booted_guest(host, replace(config, kernel=kernel)) as guest,
    ):
        assert run_selftest(guest) == (EXIT_EXPOSED, "readable")
        page_counts = guest.probe("sweep")
    # Only the GDT and the IDT are allow-listed. The TSS shares its page with the I/O bitmap.
    assert 1 <= page_counts["kernel"] - page_counts["exposed"] <= 2


@pytest.fixture(scope="class")
def guest(host, config):
    with use_kvm_modules(host, "stock"), boot_linux(host, config) as guest:
        yield guest


class TestOnStockKvm:
    def test_status_is_exposed(self, host, guest):
        assert_exposed(guest)

    @pytest.mark.full
    def test_selftest_matches_only_the_banner_address(self, host, guest):
        address = get_symbol_address(guest, "linux_proc_banner")
        assert run_selftest(guest, f"{address:x}") == (EXIT_EXPOSED, "readable")
        assert run_selftest(guest, f"{address + 1:#x}")[1] != "readable"

    @pytest.mark.full
    def test_without_an_address_the_selftest_is_inconclusive(self, host, guest):
        guest.run("echo 2 > /proc/sys/kernel/kptr_restrict")
        try:
            assert run_selftest(guest) == (EXIT_UNKNOWN, "inconclusive")
        finally:
            guest.run("echo 0 > /proc/sys/kernel/kptr_restrict")

    @pytest.mark.parametrize(
        ("meltdown", "mds", "expected_exit_status", "expected_states"),
        [
            (None, None, EXIT_UNKNOWN, ["unknown", "unknown"]),
            ("Mitigation: PTI", None, EXIT_UNKNOWN, ["not-needed", "unknown"]),
            ("Vulnerable", None, EXIT_EXPOSED, ["exposed", "unknown"]),
            ("Not affected", "Not affected", EXIT_SAFE, ["not-needed", "not-needed"]),
            ("Unknown", "Mitigation: Clear CPU buffers; SMT vulnerable", EXIT_EXPOSED,
             ["unknown", "exposed"]),
        ],
    )  # fmt: skip
    def test_status_falls_back_to_sysfs(
        self, host, guest, meltdown, mds, expected_exit_status, expected_states
    ):
        override_sysfs_status(guest, meltdown, mds)
        exit_status, report = run_epti_guest(guest, "status")
        guest.run(f"umount {VULNERABILITIES_DIRECTORY}")
        assert (exit_status, [report[name]["state"] for name in ("meltdown", "mds")]) == (
            expected_exit_status,
            expected_states,
        )

    @pytest.mark.parametrize(
        "arguments",
        ["", "stat", "status now", "status --timing", "--jason", "status > /dev/full"]
        + [
            f"selftest -- {address}"
            for address in ("''", "1000", "-1", "ffffffff8000000g", "f" * 17)
        ],
    )
    def test_errors_are_written_to_stderr_with_exit_status_1(self, host, guest, arguments):
        result = guest.run(f"epti-guest {arguments}", check=False)
        assert (result.status, result.stdout) == (EXIT_ERROR, "")
        assert "epti-guest" in result.stderr
