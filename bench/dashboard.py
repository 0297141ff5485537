"""Time the dashboard's pages in Chromium: `make bench-dashboard [BENCH='HOSTS DOMAINS']`.

The hosts are those of fleet.py: each is a libvirtd with the test driver and DOMAINS domains. The
driver has no KVM, so the dashboard reports a problem for each domain. The dashboard polls the hosts
during the measurement.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eptilab.arguments import parse_positive_int
from eptilab.browser import launch_chromium, open_strict_page
from eptilab.builders import debian
from eptilab.dashboard import run_server
from playwright.sync_api import Page
from status import RUN_COUNT

STARTUP_TIMEOUT_SECONDS = 600
# Returns the seconds from the start of the navigation to the first frame after the load, the
# seconds until the server's response, and the server's CPU seconds for that response.
LOAD_TIME_SCRIPT = """() => new Promise(done => requestAnimationFrame(() => setTimeout(() => {
    const [entry] = performance.getEntriesByType("navigation");
    const times = [performance.now(), entry.responseEnd, entry.serverTiming[0].duration];
    done(times.map(milliseconds => milliseconds / 1000));
})))"""


@contextmanager
def run_fleet(host_count: int, domains_per_host: int) -> Iterator[str]:
    """Run the hosts in the lab's Debian root, and yield the path of their hosts file."""
    script_path = Path(__file__).resolve().with_name("fleet.py")
    command = debian.wrap_command(
        "python3", script_path, "--serve", str(host_count), str(domains_per_host)
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        if not (hosts_path := process.stdout.readline().strip()):
            sys.exit(f"{script_path} exited before it started the hosts")
        yield hosts_path


def measure_page(page: Page, title: str, path: str) -> None:
    samples = []
    for _ in range(RUN_COUNT):
        page.goto(path)
        samples.append(page.evaluate(LOAD_TIME_SCRIPT))
        # Spread the loads over time, so that some loads coincide with polls.
        time.sleep(0.3)
    load_times, response_times, cpu_times = zip(*samples, strict=True)
    print(
        f"{title}: median {statistics.median(load_times):.2f} s, slowest {max(load_times):.2f} s;"
        f" the server responds in {statistics.median(response_times):.2f} s,"
        f" with {statistics.median(cpu_times):.3f} s of CPU",
        flush=True,
    )


def measure_pages(page: Page, domain_count: int) -> None:
    page.goto("vms")
    page.get_by_text(f"{domain_count:,} VMs").wait_for(timeout=1000 * STARTUP_TIMEOUT_SECONDS)
    domain_path = page.locator("tbody a").first.get_attribute("href") or ""
    paths = {"overview": "/", "table": "vms", "search": "vms?q=guest-12", "one VM": domain_path}
    for title, path in (paths | {"hosts": "hosts"}).items():
        measure_page(page, title, path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-dashboard BENCH=", description=__doc__)
    parser.add_argument("hosts", type=parse_positive_int, nargs="?", default=300)
    parser.add_argument("domains", type=parse_positive_int, nargs="?", default=50)
    args = parser.parse_args()
    host_count, domains_per_host = args.hosts, args.domains
    with (
        run_fleet(host_count, domains_per_host) as hosts_path,
        launch_chromium() as browser,
        run_server("dashboard", f"--hosts={hosts_path}", "--listen=0") as url,
        open_strict_page(browser, url) as page,
    ):
        measure_pages(page, host_count * domains_per_host)
        print(f"{host_count} hosts of {domains_per_host} domains; load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
