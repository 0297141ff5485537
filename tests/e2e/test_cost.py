"""Instruction counts of each path, which are deterministic in the emulator."""

import pytest
from eptilab.guest import GuestConfig
from support.host_settings import use_kvm_modules
from support.linux_guest import KERNEL_PARAMS, boot_linux
from support.markers import skylake_by_default

pytestmark = skylake_by_default

# The probe sends itself an interrupt through /dev/mem. norandmaps makes fork costs repeatable.
KERNEL_ARGUMENTS = "pti=off nox2apic iomem=relaxed norandmaps"

MAX_ADDED_INSTRUCTIONS = {"syscall": 24, "fault": 50, "interrupt": 50, "return to kernel": 4}
MAX_ADDED_INSTRUCTIONS_PER_VM_EXIT = 250
MAX_FORK_COST_RATIO = 1.05

# Relative difference of the minimum fork cost between two boots of one configuration.
FORK_COST_TOLERANCE = 0.01
# With epti=off, each hook on the VM exit path only tests a flag.
MAX_EXIT_OVERHEAD_RATIO = 0.02


def count_instructions(host, kernel, **parameters):
    with boot_linux(host, GuestConfig(kernel, KERNEL_ARGUMENTS), **parameters) as guest:
        operations = ("fork", "syscall", "fault", "kernel-fault", "vm-exit")
        instruction_counts = {
            operation: guest.probe("count", operation)["ticks"] for operation in operations
        }
        instruction_counts["interrupt"] = guest.probe("count-interrupt")["instructions"]
    instruction_counts["return to kernel"] = (
        instruction_counts.pop("kernel-fault") - instruction_counts["syscall"]
    )
    print(f"{kernel} {parameters}: {instruction_counts}")
    return instruction_counts


@pytest.fixture(scope="class", params=KERNEL_PARAMS)
def kernel(request):
    return request.param


@pytest.fixture(scope="class")
def off_counts(host, kernel):
    return count_instructions(host, kernel, epti="off")


@pytest.fixture(scope="class")
def protected_counts(host, kernel):
    return count_instructions(host, kernel)


@pytest.fixture(scope="class")
def stock_counts(host, kernel):
    with use_kvm_modules(host, "stock"):
        host.run("test ! -e /sys/module/kvm_intel/parameters/epti")
        return count_instructions(host, kernel)


class TestCost:
    def test_the_counts_include_the_trampolines(self, off_counts, protected_counts):
        assert all(
            protected_counts[path] > off_counts[path] for path in ("syscall", "fault", "interrupt")
        )

    @pytest.mark.parametrize("path", MAX_ADDED_INSTRUCTIONS)
    def test_added_instructions_are_bounded(self, off_counts, protected_counts, path):
        assert protected_counts[path] - off_counts[path] <= MAX_ADDED_INSTRUCTIONS[path]

    def test_overhead_of_an_unrelated_vm_exit_is_bounded(self, off_counts, protected_counts):
        assert (
            protected_counts["vm-exit"] - off_counts["vm-exit"]
            <= MAX_ADDED_INSTRUCTIONS_PER_VM_EXIT
        )

    def test_fork_overhead_is_bounded(self, off_counts, protected_counts):
        assert protected_counts["fork"] <= off_counts["fork"] * MAX_FORK_COST_RATIO

    def test_counts_with_epti_off_match_debians_modules(self, off_counts, stock_counts):
        assert {path: off_counts[path] for path in MAX_ADDED_INSTRUCTIONS} == {
            path: stock_counts[path] for path in MAX_ADDED_INSTRUCTIONS
        }
        assert off_counts["fork"] == pytest.approx(stock_counts["fork"], rel=FORK_COST_TOLERANCE)
        assert off_counts["vm-exit"] <= stock_counts["vm-exit"] * (1 + MAX_EXIT_OVERHEAD_RATIO)
