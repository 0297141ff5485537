"""Boot one host per module and CPU model, and fail a test that logs a kernel warning."""

import pytest
from eptilab.bochs import MODELS
from eptilab.host import HostConfig, emulated_host

EXPECTED_WARNINGS = (
    # The kernel logs this warning when it loads an out-of-tree module.
    "taints kernel",
    # KVM logs this warning on a host with two emulated CPUs, which Linux treats as sibling threads.
    "L1TF CPU bug present and SMT on",
)


class HostLog:
    def __init__(self, host):
        self.host = host
        self.consumed_line_count = 0

    def read_new_warnings(self):
        lines = self.host.run("dmesg --level=emerg,alert,crit,err,warn").stdout.splitlines()
        new_lines, self.consumed_line_count = lines[self.consumed_line_count :], len(lines)
        return [
            line
            for line in new_lines
            if not any(expected_warning in line for expected_warning in EXPECTED_WARNINGS)
        ]


@pytest.fixture(scope="module")
def host_cpus():
    return 1


@pytest.fixture(scope="module")
def host_options():
    return {}


@pytest.fixture(scope="module", params=MODELS)
def host(request, host_cpus, host_options):
    with emulated_host(HostConfig(request.param, host_cpus, kvm="none", **host_options)) as host:
        host.log = HostLog(host)
        # Discard the boot's warnings, which concern the emulated hardware.
        host.log.read_new_warnings()
        host.load_kvm("epti")
        yield host
        host.load_kvm("none")
        assert host.log.read_new_warnings() == []


@pytest.fixture(autouse=True)
def check_host_log(request):
    host = request.getfixturevalue("host") if "host" in request.fixturenames else None
    yield
    if host:
        print(f"The logs are in {host.directory}")
        assert host.log.read_new_warnings() == []
