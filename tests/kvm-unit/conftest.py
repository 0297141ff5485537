"""Fixtures that share one emulated host per CPU model, and replace it after a crash."""

import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from eptilab.host import HostConfig, emulated_host

READ_WARNINGS_COMMAND = "dmesg --read-clear --level=emerg,alert,crit,err,warn"
# KVM logs this warning when the first VM is created.
EXPECTED_WARNING = "L1TF CPU bug present"
# On the model that has APICv, interrupts reach the stubs without a VM exit.
MODULE_PARAMETERS = ["enable_apicv=1"]


@pytest.fixture(scope="module")
def stale_translations():
    return "strict"


@pytest.fixture(scope="module")
def get_host(stale_translations):
    hosts = {}

    def get_host(model):
        if model not in hosts or hosts[model].disconnect_reason:
            hosts.clear()
            stack.close()
            # Enable MD_CLEAR on one model, to test exit stubs with and without VERW.
            config = HostConfig(model, parameters=MODULE_PARAMETERS, md_clear=model == "skylake")
            with patch.dict(os.environ, BOCHS_STALE=stale_translations):
                hosts[model] = stack.enter_context(emulated_host(config))
            hosts[model].run(READ_WARNINGS_COMMAND)
        return hosts[model]

    with ExitStack() as stack:
        yield get_host


@pytest.fixture
def host(get_host, model):
    host = get_host(model)
    yield host
    print(f"The logs are in {host.directory}")


@pytest.fixture
def host_without_ept(host):
    host.load_kvm("epti", ["ept=0"])
    yield host
    host.load_kvm("epti", MODULE_PARAMETERS)


@pytest.fixture
def read_new_warnings(host):
    return lambda: [
        line
        for line in host.run(READ_WARNINGS_COMMAND).stdout.splitlines()
        if EXPECTED_WARNING not in line
    ]
