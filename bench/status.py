"""Time `epti status` for many domains: `lab/run tool python3 bench/status.py [DOMAINS]`.

The domains belong to libvirt's test driver, in a private libvirtd. The time therefore includes
Python's startup, the libvirt calls and policy resolution, but not libvirt's query of each QEMU.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import libvirt

RUN_COUNT = 11
SOURCE_DIR = Path(__file__).resolve().parents[1] / "src"
SOCKET_DIR = Path("/run/libvirt")
URI = "test+unix:///default"
LIBVIRTD_CONFIG = """
auth_unix_ro = "none"
auth_unix_rw = "none"
log_outputs = "4:stderr"
"""

DISK_TEMPLATE = (
    """<disk type='file'><source file='/images/{0}.qcow2'/><target dev='vd{0}'/></disk>"""
)
DOMAIN_TEMPLATE = """
<domain type='test'>
  <name>guest-{number}</name>
  <metadata>
    <policy xmlns='urn:epti:policy:1'><meltdown mode='auto'/><passthrough mode='deny'/></policy>
  </metadata>
  <memory unit='MiB'>64</memory>
  <os><type>hvm</type></os>
  <devices>{disks}<interface type='bridge'><source bridge='br0'/></interface></devices>
</domain>
"""


def format_domain_xml(domain_index: int) -> str:
    return DOMAIN_TEMPLATE.format(
        number=domain_index, disks="".join(map(DISK_TEMPLATE.format, "abcd"))
    )


def read_libvirtd_pid() -> int:
    return int(Path("/run/libvirtd.pid").read_text())


def read_process_cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def read_cpu_seconds() -> float:
    """Return the CPU time of child processes and libvirtd. System load has little effect on it."""
    process_times = os.times()
    libvirtd_seconds = read_process_cpu_seconds(read_libvirtd_pid())
    return process_times.children_user + process_times.children_system + libvirtd_seconds


def measure_status(domain_count: int, bytecode_directory: str) -> None:
    connection = libvirt.open(URI)
    for domain_index in range(len(connection.listAllDomains()), domain_count):
        connection.createXML(format_domain_xml(domain_index))

    environment = {
        **os.environ,
        "PYTHONPATH": str(SOURCE_DIR),
        "PYTHONPYCACHEPREFIX": bytecode_directory,
    }
    wall_times, cpu_times = [], []
    for _ in range(RUN_COUNT):
        wall_start, cpu_start = time.monotonic(), read_cpu_seconds()
        command = [sys.executable, "-m", "epti", "status", "-c", URI]
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
        wall_times.append(time.monotonic() - wall_start)
        cpu_times.append(read_cpu_seconds() - cpu_start)
        if (reported_count := result.stdout.count(b"(no-devices)")) != domain_count:
            sys.exit(f"epti status reported {reported_count} of {domain_count} domains")
    wall_seconds, cpu_seconds = statistics.median(wall_times), statistics.median(cpu_times)
    print(
        f"{domain_count} domains: {wall_seconds:.2f} s, with {cpu_seconds:.2f} s of CPU;"
        f" load {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    if SOCKET_DIR.exists() or os.geteuid():
        sys.exit(f"run this script as root with `lab/run tool`, where {SOCKET_DIR} does not exist")
    SOCKET_DIR.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        config_path = Path(temporary_directory) / "libvirtd.conf"
        config_path.write_text(LIBVIRTD_CONFIG)
        # Without driver modules libvirtd has only its test driver.
        environment = {**os.environ, "LIBVIRT_DRIVER_DIR": temporary_directory}
        subprocess.run(
            ["libvirtd", "--daemon", "--config", config_path], env=environment, check=True
        )
        try:
            measure_status(int(sys.argv[1]) if sys.argv[1:] else 500, temporary_directory)
        finally:
            os.kill(read_libvirtd_pid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
