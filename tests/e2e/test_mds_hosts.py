"""MDS on a host that clears the CPU buffers at each VM entry, and on one without MD_CLEAR."""

import pytest
from support.cpu_buffers import (
    assert_buffers_always_cleared,
    assert_buffers_never_cleared,
    boot_mds_guest,
    get_mds_status,
    measure_clearing,
)
from support.linux_guest import is_secret_readable
from support.recovery import wait_for_fast_path

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]


def parametrize_host(**options):
    return pytest.mark.parametrize("host_options", [options], indirect=True, ids=[str(options)])


@pytest.fixture(scope="module")
def host_options(request):
    return request.param


@parametrize_host(md_clear=True)
def test_the_hosts_verw_covers_the_trap_path_but_not_the_fast_path(host, host_options):
    assert "Clear CPU buffers;" in host.run("cat /sys/devices/system/cpu/vuln*/mds").stdout
    with boot_mds_guest(host, epti_mds="off") as guest:
        wait_for_fast_path(guest)
        assert measure_clearing(guest, "clearing syscall")["uncleared"]

    with boot_mds_guest(host, epti_trampolines="N") as guest:
        assert_buffers_always_cleared(guest)


@parametrize_host(md_clear=False)
def test_without_microcode_mds_clear_is_exposed(host, host_options):
    with boot_mds_guest(host, epti_mds="clear") as guest:
        wait_for_fast_path(guest)
        assert get_mds_status(guest) == ("clear", "exposed", "no-microcode")
        assert_buffers_never_cleared(guest)
        assert not is_secret_readable(guest)
