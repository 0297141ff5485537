"""On a CPU that Meltdown does not affect, `require` blocks no guest."""

import pytest
from eptilab.host import HostConfig, emulated_host
from support.idle_vm import start_idle_vm


@pytest.mark.full
def test_a_guest_runs_under_require_on_an_unaffected_cpu():
    with (
        emulated_host(HostConfig("tigerlake", parameters=["ept=0"])) as host,
        start_idle_vm(host, accel="kvm,epti=require") as vm,
    ):
        vm.execute("cont")
        host.run("sleep 0.2")
        epti_info = vm.query_epti()
        assert not epti_info["host"]["affected"]
        assert not epti_info["host"]["supported"]
        assert epti_info["meltdown"]["state"] == "not-needed"
        assert vm.get_run_state() == "running"
