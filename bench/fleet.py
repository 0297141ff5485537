"""Time `epti status` for many hosts: `lab/run tool python3 bench/fleet.py [HOSTS [GUESTS]]`.

Each host is a libvirtd with the test driver, which `epti` treats as remote. Its guests have Nova's
metadata and a host record. The time excludes SSH and libvirt's query of each QEMU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import libvirt
from status import LIBVIRTD_CONFIG, SOURCE_DIR, format_domain_xml, read_process_cpu_seconds

sys.path.insert(0, str(SOURCE_DIR))
from epti.core.domain_xml import DomainConfig
from epti.status.assessment import assess_domain, write_record
from epti.system.local_host import LocalHost
from epti.virt.hosts import raise_file_limit

RUN_COUNT = 3
START_TIMEOUT_SECONDS = 120
PROJECT_COUNT = 1000
NOVA_TEMPLATE = """<metadata>
<instance xmlns='http://openstack.org/xmlns/libvirt/nova/1.1'>
  <name>server-{0}</name><flavor name='m1.small'/>
  <owner><project uuid='{1:032x}'>project-{1}</project></owner>
</instance>"""


def start_libvirtd(directory: Path, exit_stack: ExitStack) -> int:
    """Start a libvirtd with its sockets in `directory`, and return its PID."""
    directory.mkdir()
    (directory / "conf").write_text(f'{LIBVIRTD_CONFIG}unix_sock_dir = "{directory}"\n')
    command = ["libvirtd", f"--config={directory}/conf", f"--pid-file={directory}/pid"]
    # Without driver modules libvirtd has only its test driver.
    environment = {**os.environ, "LIBVIRT_DRIVER_DIR": str(directory)}
    process = exit_stack.enter_context(subprocess.Popen(command, env=environment))
    exit_stack.callback(process.kill)
    return process.pid


def start_guests(directory: Path, guest_indices: range) -> libvirt.virConnect:
    """Start guests on the libvirtd in `directory`. They last until the result is closed."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not (directory / "libvirt-sock-ro").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    connection = libvirt.open(f"test+unix:///default?socket={directory}/libvirt-sock")
    default_domain = connection.lookupByName("test")
    default_domain.destroy()
    default_domain.undefine()
    hostname, local_host = connection.getHostname(), LocalHost()
    for index in guest_indices:
        nova_xml = NOVA_TEMPLATE.format(index, index % PROJECT_COUNT)
        xml = format_domain_xml(index).replace("<metadata>", nova_xml)
        domain = connection.createXML(xml)
        domain_config = DomainConfig.from_xml(domain.XMLDesc())
        write_record(domain, domain_config, hostname, assess_domain(domain_config, local_host))
    return connection


def measure_status(hosts_path: Path, pids: list[int], guest_count: int) -> None:
    def read_clocks() -> tuple[float, float, float]:
        times = os.times()
        libvirtd_seconds = sum(map(read_process_cpu_seconds, pids))
        return times.elapsed, times.children_user + times.children_system, libvirtd_seconds

    command = [sys.executable, "-m", "epti", "status", f"--hosts={hosts_path}", "--timeout=600"]
    environment = {**os.environ, "PYTHONPATH": str(SOURCE_DIR)}
    durations = []
    for _ in range(RUN_COUNT):
        start_times = read_clocks()
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
        durations.append(
            [end - start for start, end in zip(start_times, read_clocks(), strict=True)]
        )
        if (reported_count := result.stdout.count(b"(no-devices)")) != guest_count:
            sys.exit(f"epti status reported {reported_count} of {guest_count} guests")
    wall_seconds, epti_seconds, libvirtd_seconds = map(
        statistics.median, zip(*durations, strict=True)
    )
    print(
        f"{guest_count} guests on {len(pids)} hosts: {wall_seconds:.2f} s, with {epti_seconds:.2f}"
        f" s of CPU in epti and {libvirtd_seconds:.2f} s in libvirtd; load {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", type=int, nargs="?", default=300)
    parser.add_argument("guests", type=int, nargs="?", default=50)
    parser.add_argument(
        "--serve",
        action="store_true",
        help="measure nothing: print the path of a hosts file, and run until standard input ends",
    )
    args = parser.parse_args()
    host_count, guests_per_host = args.hosts, args.guests
    raise_file_limit()
    with ExitStack() as exit_stack:
        root_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        directories = [root_directory / str(index) for index in range(host_count)]
        pids = [start_libvirtd(directory, exit_stack) for directory in directories]
        for index, directory in enumerate(directories):
            guest_indices = range(index * guests_per_host, (index + 1) * guests_per_host)
            exit_stack.callback(start_guests(directory, guest_indices).close)
        hosts_path = root_directory / "hosts"
        hosts_path.write_text(
            "".join(f"test+unix:///default?socket={path}/libvirt-sock-ro\n" for path in directories)
        )
        if args.serve:
            print(hosts_path, flush=True)
            sys.stdin.read()
        else:
            measure_status(hosts_path, pids, host_count * guests_per_host)


if __name__ == "__main__":
    main()
