"""The MDS status on an affected CPU with two sibling threads and no core scheduling."""

import pytest
from eptilab import qemu
from eptilab.libvirt_host import install_hook, running_libvirt
from support.policy_host import get_domain_report

pytestmark = [pytest.mark.full, pytest.mark.parametrize("host", ["skylake"], indirect=True)]

SMT_DIRECTORY = "/sys/devices/system/cpu/smt"


@pytest.fixture(scope="module")
def host_cpus():
    return 2


@pytest.fixture(scope="module")
def host_options():
    return {"md_clear": True}


def test_auto_is_exposed_until_smt_is_off(host):
    assert host.run(f"cat {SMT_DIRECTORY}/active").stdout.strip() == "1"
    qemu.install(host)
    install_hook(host)
    with running_libvirt(host) as libvirt:
        libvirt.define_empty_domain("empty")
        libvirt.virsh("start empty --paused")
        try:
            report = get_domain_report(libvirt, "empty")
            assert report["mds"] == {"state": "exposed", "reason": "shared-siblings"}
            assert (report["in_effect"]["smt"], report["drift"]) == ("share", {})

            host.run(f"echo off > {SMT_DIRECTORY}/control")
            report = get_domain_report(libvirt, "empty")
            assert (report["mds"]["state"], report["in_effect"]["smt"]) == ("pending", "isolate")
        finally:
            libvirt.virsh("destroy empty")
