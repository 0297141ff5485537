"""`make dashboard`: serve the dashboard for an emulated host with guests in different states.

The dashboard runs on this machine, and connects to the host's read-only libvirt socket.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import qemu
from .builders import qemu_binary
from .errors import LabError
from .guest import GuestConfig
from .host import EmulatedHost, HostConfig, emulated_host
from .libvirt_host import TIMEOUT_SECONDS, Domain, Libvirt, install_hook, running_libvirt
from .paths import BUILD_DIR, PROJECT_DIR
from .process import print_progress
from .tunnel import forward_libvirt_socket

VENV_PYTHON = BUILD_DIR / "venv/bin/python"
HOST_NAME = "lab-1"

METADATA_TEMPLATE = """
<policy xmlns='urn:epti:policy:1'><meltdown mode='{mode}'/></policy>
<nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'>
  <nova:owner><nova:project>{project}</nova:project></nova:owner>
</nova:instance>
"""
# The workload runs in bursts of random size, so that the rates in the charts vary.
WORKLOAD_SCRIPT = (
    "while :; do for i in $(seq $((RANDOM % 8))); do ls / > /dev/null; done; sleep 1; done"
)


@dataclass(frozen=True)
class DemoGuest:
    name: str
    project: str
    mode: str
    pti: str = "off"


DEMO_GUESTS = (
    DemoGuest("web", "shop", "require"),
    DemoGuest("batch", "research", "off"),
    # A guest with KPTI stays on the trap path.
    DemoGuest("database", "shop", "force", pti="on"),
)


@contextmanager
def run_server(command: str, *arguments: str) -> Iterator[str]:
    """Run `epti` with `command` ("dashboard" or "metrics"), and yield the server's URL."""
    with subprocess.Popen(
        [VENV_PYTHON, "-m", "epti", command, *arguments],
        env={**os.environ, "PYTHONPATH": str(PROJECT_DIR / "src")},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout
            if not (url_line := process.stdout.readline()):
                raise LabError(f"epti {command} exited before it printed its URL")
            yield url_line.split()[-1]
        finally:
            process.terminate()


@contextmanager
def run_policy_services(host: EmulatedHost) -> Iterator[Libvirt]:
    """Run libvirtd in `host`, with EPTI's QEMU, hook and daemon."""
    qemu.install(host)
    install_hook(host)
    with running_libvirt(host, HOST_NAME) as libvirt:
        # The emulator skips idle time, so a short polling interval would cause continuous CPU load.
        daemon = host.start("exec epti daemon --interval 86400 2> /var/log/epti.log")
        try:
            yield libvirt
        finally:
            daemon.kill()


def boot_demo_guest(libvirt: Libvirt, demo_guest: DemoGuest) -> Domain:
    print_progress(f"booting the guest {demo_guest.name}, with the policy {demo_guest.mode}")
    config = GuestConfig(append=f"pti={demo_guest.pti}", memory_mib=128)
    metadata = METADATA_TEMPLATE.format(mode=demo_guest.mode, project=demo_guest.project)
    domain = libvirt.define_linux_domain(demo_guest.name, config, metadata)
    domain.boot()
    domain.start(WORKLOAD_SCRIPT)
    return domain


def serve_dashboard(listen_address: str) -> None:
    """Boot the demo guests, and serve the dashboard at `listen_address` until interrupted."""
    report_options = (
        ["--reports", str(BUILD_DIR / "bench")] if (BUILD_DIR / "bench").is_dir() else []
    )
    qemu_binary.build_qemu()
    with (
        emulated_host(HostConfig(md_clear=True)) as host,
        run_policy_services(host) as libvirt,
        forward_libvirt_socket(host) as uri,
        run_server(
            "dashboard",
            f"-c{uri}",
            f"--listen={listen_address}",
            f"--timeout={TIMEOUT_SECONDS}",
            *report_options,
        ) as url,
    ):
        print_progress(f"the dashboard is at {url}; the guests appear there as they boot")
        for demo_guest in DEMO_GUESTS:
            boot_demo_guest(libvirt, demo_guest)
        print(f"\nOpen {url}, and press Ctrl-C to stop.")
        print("KVM, QEMU, libvirt and the guests are real. The CPU is emulated, so the rates are")
        print("modelled: emulated events per second of wall-clock time.", flush=True)
        while host.disconnect_reason is None:
            time.sleep(1)
        raise LabError(f"the host disconnected: {host.disconnect_reason}; see {host.directory}")
