"""A host with CPUID.1:ECX[31] set protects its guests and reports `protected-slow`."""

import pytest
from eptilab.abi import Status
from support.linux_guest import assert_kernel_hidden, boot_linux, get_status, measure_stat_deltas

KVM_EPTI_HOST_NESTED = 1 << 7
SYSCALL_COUNT = 1000

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]


@pytest.fixture(scope="module")
def host_options(request):
    return {"hypervisor_bit": request.param}


@pytest.mark.parametrize(
    ("host_options", "expected_status"),
    [
        pytest.param(True, Status("require", "protected-slow", "nested-host", "root"), id="nested"),
        pytest.param(False, Status("require", "protected", "none", "root"), id="bare-metal"),
    ],
    indirect=["host_options"],
    scope="module",
)
def test_the_hypervisor_bit_changes_only_the_reported_status(host, host_options, expected_status):
    is_nested = host_options["hypervisor_bit"]
    assert ("hypervisor" in host.run("grep -m1 ^flags /proc/cpuinfo").stdout.split()) == is_nested

    # The policy `require` would pause the guest if the status counted as unprotected.
    with boot_linux(host, epti="require") as guest:
        assert_kernel_hidden(guest)
        # The system calls run through the trampolines, not the trap path.
        assert (
            measure_stat_deltas(guest, "syscall", SYSCALL_COUNT)["epti_slow_entries"]
            < SYSCALL_COUNT // 10
        )
        assert get_status(guest) == expected_status
        assert bool(guest.stats()["epti_host"] & KVM_EPTI_HOST_NESTED) == is_nested
