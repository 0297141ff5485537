"""Every supported kernel, with KPTI enabled and disabled."""

import pytest
from eptilab.abi import Status
from eptilab.builders.kernels import DEBIAN_KERNELS
from eptilab.guest import GuestConfig
from support.linux_guest import (
    FORCED_KPTI_STATUS,
    assert_kernel_hidden,
    boot_linux,
    get_status,
    is_secret_readable,
)
from support.markers import build_full_param, build_old_kernel_param
from support.recovery import assert_guest_works, assert_recovers

# test_protection.py and test_modes.py cover 6.12 without --full.
KERNELS = [build_full_param(name) for name in DEBIAN_KERNELS]


@pytest.mark.parametrize("kernel", [*KERNELS, build_old_kernel_param()])
def test_kernel_leaks_without_epti(host, kernel):
    with boot_linux(host, GuestConfig(kernel), epti="off") as guest:
        assert is_secret_readable(guest)


@pytest.mark.parametrize("kernel", [*KERNELS, build_old_kernel_param()])
def test_kernel_is_protected(host, kernel):
    with boot_linux(host, GuestConfig(kernel)) as guest:
        assert_recovers(guest)


@pytest.mark.parametrize("kernel", KERNELS)
def test_epti_deactivates_for_a_kpti_kernel(host, kernel):
    with boot_linux(host, GuestConfig(kernel, "pti=on")) as guest:
        assert_guest_works(guest)
        assert not is_secret_readable(guest)
        assert get_status(guest) == Status("auto", "not-needed", "guest-kpti", "none")


@pytest.mark.parametrize("kernel", KERNELS)
def test_force_protects_a_kpti_kernel(host, kernel):
    with boot_linux(host, GuestConfig(kernel, "pti=on"), epti="force") as guest:
        assert_guest_works(guest)
        assert_kernel_hidden(guest)
        assert get_status(guest) == FORCED_KPTI_STATUS
