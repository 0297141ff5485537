"""Time the command, the hook and the daemon under large rule sets: `python3 bench/rules.py`.

The domains belong to libvirt's test driver, and the host's files are in a temporary directory.
Each figure is the CPU time of one run in a new process, without the time to start Python and to
define the domains.
"""

import argparse
import io
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import libvirt

from epti import cli, hook
from epti.daemon.service import Daemon, Task
from epti.system import local_host

URI = "test:///default"
DOMAIN_TEMPLATE = """<domain type='test'><name>guest-{0}</name>
<uuid>{0:08x}-0000-4000-8000-000000000000</uuid>
<memory>8192</memory><os><type>hvm</type></os></domain>"""


def format_one_rule(pattern: str, pattern_count: int) -> str:
    quoted_patterns = ", ".join(f'"{pattern.format(index)}"' for index in range(pattern_count))
    return f'[[rule]]\nname = [{quoted_patterns}]\nmds = "clear"\n'


def format_many_rules(pattern: str, pattern_count: int) -> str:
    return "".join(format_one_rule(pattern.format(index), 1) for index in range(pattern_count))


# Each value is the formatter of epti.toml, its pattern, the pattern count and the domain count.
CASES = {
    "no rules, few domains": (format_many_rules, "", 0, 10),
    "names in one rule": (format_one_rule, "other-{}", 33_000, 10),
    "globs in one rule": (format_one_rule, "*other-{}-*", 33_000, 10),
    "no rules": (format_many_rules, "", 0, 500),
    "rules": (format_many_rules, "guest-{}", 5_000, 500),
    "rules that all match": (format_many_rules, "*", 5_000, 500),
}


def run_command(*arguments: str) -> None:
    if cli.main([*arguments, "-c", URI]) == 1:
        raise RuntimeError(f"epti {' '.join(arguments)} failed")


def run_hook(_connection: libvirt.virConnect) -> None:
    sys.stdin = io.TextIOWrapper(io.BytesIO(DOMAIN_TEMPLATE.format(0).encode()))
    if hook.main(["guest-0", "prepare"]):
        raise RuntimeError("the hook failed")


def run_daemon_reload(connection: libvirt.virConnect) -> None:
    daemon = Daemon(URI, interval=15)
    for domain in connection.listAllDomains():
        daemon._reconcile_domain(connection, domain.UUIDString(), Task.APPLY)


WORKLOADS: dict[str, Callable[[libvirt.virConnect], None]] = {
    "status": lambda _: run_command("status", "--timeout", "3600"),
    "validate": lambda _: run_command("policy", "validate", "--all"),
    "hook": run_hook,
    "daemon": run_daemon_reload,
}


def measure_workload(workload_name: str, root_directory: Path, domain_count: int) -> float:
    local_host.ROOT = root_directory
    connection = libvirt.open(URI)
    connection.lookupByName("test").destroy()
    connection.lookupByName("test").undefine()
    for index in range(domain_count):
        connection.createXML(DOMAIN_TEMPLATE.format(index))
    start_seconds = time.process_time()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        WORKLOADS[workload_name](connection)
    return time.process_time() - start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiply patterns and domains")
    parser.add_argument("--timeout", type=float, default=120, help="timeout of a run, in seconds")
    options = parser.parse_args()
    for label, (format_config, pattern, pattern_count, domain_count) in CASES.items():
        scaled_pattern_count, scaled_domain_count = (
            pattern_count * options.scale,
            domain_count * options.scale,
        )
        sizes = f"{scaled_pattern_count} patterns, {scaled_domain_count} domains"
        print(f"{label} ({sizes}):", end="", flush=True)
        for workload in WORKLOADS:
            with (
                tempfile.TemporaryDirectory() as temporary_directory,
                multiprocessing.get_context("fork").Pool(1) as pool,
            ):
                root_directory = Path(temporary_directory)
                (root_directory / "run").mkdir()
                (root_directory / "etc/epti").mkdir(parents=True)
                (root_directory / "etc/epti/epti.toml").write_text(
                    format_config(pattern, scaled_pattern_count)
                )
                result = pool.apply_async(
                    measure_workload, (workload, root_directory, scaled_domain_count)
                )
                try:
                    print(f" {workload} {result.get(options.timeout):.2f} s", end="", flush=True)
                except multiprocessing.TimeoutError:
                    print(f" {workload} timed out", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
