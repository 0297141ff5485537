"""A guest that booted on an immune host migrates to an affected EPTI host, and back."""

import pytest
from eptilab.libvirt_host import install_hook
from support.linux_guest import assert_kernel_hidden, is_secret_readable
from support.offload import (
    MELTDOWN_OFFLOAD,
    boot_default_guest,
    build_model_xml,
    read_vulnerability,
)
from support.policy_host import CONFIG_PATH
from support.two_hosts import LONG_TIMEOUT_OPTIONS, parse_json_result, start_two_hosts

pytestmark = pytest.mark.full

# The features of a model that both hosts have, and the immunity that only one has.
IMMUNE_CPU_XML = build_model_xml("Westmere", "arch-capabilities", "rdctl-no")


def run_migrate_command(source, destination, expected_status):
    result = source.epti(f"migrate web {destination.uri} {LONG_TIMEOUT_OPTIONS} --json")
    return parse_json_result(result, expected_status)


def test_a_guest_from_a_stock_immune_host_is_protected_and_returns():
    with (
        start_two_hosts(stock_model="tigerlake", prepare_epti_host=install_hook) as hosts,
        boot_default_guest(hosts.stock, "web", IMMUNE_CPU_XML, "") as guest,
    ):
        immune, affected = hosts.stock, hosts.epti
        assert read_vulnerability(guest, "meltdown") == "Not affected"
        # The control. The oracle reads whatever translates, also on a CPU model without Meltdown.
        assert is_secret_readable(guest)

        guest.admit(affected)
        blocker = run_migrate_command(immune, affected, 1)["obstacle"]
        assert blocker["code"] == "offload-unavailable"
        assert "offload=off" in blocker["message"]

        affected.write_file(CONFIG_PATH, "defaults.offload = 'on'")
        immune.virsh(f"migrate --live --persistent --undefinesource web {affected.uri}")
        guest.libvirt = affected
        assert_kernel_hidden(guest)
        assert guest.stats()["epti_offload"] == MELTDOWN_OFFLOAD

        report = run_migrate_command(affected, immune, 0)
        assert report["before"]["offload"] == ["meltdown"]
        guest.libvirt = immune
        assert is_secret_readable(guest)

        result = immune.epti(f"migrate web {affected.uri} --dry-run --json")
        assert parse_json_result(result, 3)["result"] == "would-move"
