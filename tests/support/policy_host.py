"""Set and query policies on an emulated host with libvirtd, the hook and the daemon."""

import json
import shlex
from contextlib import contextmanager

from eptilab import qemu
from eptilab.libvirt_host import TIMEOUT_SECONDS, install_hook, running_libvirt

from support.policy_xml import NAMESPACE

CONFIG_PATH = "/etc/epti/epti.toml"


def store_live_policy(libvirt, domain_name, policy_body):
    quoted_xml = shlex.quote(f"<policy>{policy_body}</policy>")
    libvirt.virsh(f"metadata {domain_name} {NAMESPACE} --key epti --live --set {quoted_xml}")


def set_live_meltdown_mode(libvirt, domain_name, mode):
    store_live_policy(libvirt, domain_name, f"<meltdown mode='{mode}'/>")


def get_domain_report(libvirt, domain_name, options=""):
    result = libvirt.epti(f"status {domain_name} --json {options}")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)["hosts"][0]["domains"][0]


class Daemon:
    def __init__(self, host):
        # The emulator skips idle time, so periodic polling would cause continuous CPU load. With
        # this interval, the daemon acts only on events.
        self.process = host.start("exec epti daemon --interval 86400 2>&1")
        self.log_lines = []
        self.wait_for_log("connected")

    def wait_for_log(self, event, *substrings):
        """Return the next log line that starts with `event` and contains all `substrings`."""
        while True:
            line = self.process.read_line(TIMEOUT_SECONDS)
            print(line)
            self.log_lines.append(line)
            if line.startswith(f"{event} ") and all(substring in line for substring in substrings):
                return line

    def kill(self):
        self.process.kill()
        self.process.wait(check=False)


@contextmanager
def run_daemon(host):
    daemon = Daemon(host)
    try:
        yield daemon
    finally:
        daemon.kill()


@contextmanager
def run_libvirt_with_epti(host):
    """Install EPTI's QEMU and hook on `host`, and run libvirtd there."""
    qemu.install(host)
    install_hook(host)
    with running_libvirt(host) as libvirt:
        yield libvirt
