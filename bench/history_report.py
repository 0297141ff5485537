"""Measure the size of a year's history, and the CPU time of `epti report` on a fleet."""

import argparse
import contextlib
import os
import resource
import tempfile
import time
from pathlib import Path
from uuid import UUID

from epti.cli import main as run_epti
from epti.evidence import store
from epti.evidence.history import Context, Span, Versions
from epti.status.report import HAZARDS
from epti.system import local_host

# 2026-01-01T00:00:00Z
START_MS = 1_767_225_600_000
YEAR_MS = 365 * 86_400_000
MONTH_MS = YEAR_MS // 12
# The states of a guest after each migration, with their start and end within the month.
MONTHLY_STATES = (("pending", 0, 1000), ("protected", 1000, MONTH_MS - 10_000))


def write_host_history(path: Path, host_index: int, arguments: argparse.Namespace) -> None:
    """Write the history of a host whose guests all move to the next host each month."""
    spans = []
    for month in range(12):
        first_guest_index = (host_index - month) % arguments.hosts * arguments.guests
        for index in range(first_guest_index, first_guest_index + arguments.guests):
            project = f"project-{index % arguments.projects}"
            context = Context(
                str(UUID(int=index)),
                f"instance-{index:08x}",
                f"host-{host_index}",
                f"server-{index}",
                project,
                project,
                Versions("0.1.0", "0.1.0", "EPTI 0.1.0", f"6.12.{month}"),
            )
            month_ms = START_MS + month * MONTH_MS
            spans += [
                Span(context, hazard, month_ms + start_ms, month_ms + end_ms, state, "none")
                for hazard in HAZARDS
                for state, start_ms, end_ms in MONTHLY_STATES
            ]
    runs = {1: store.Run(1, START_MS, START_MS + YEAR_MS)}
    store.write_spans(path, runs, {(1, serial): span for serial, span in enumerate(spans)})


def measure_command(output_path: Path, *arguments: object) -> float:
    """Run `epti` with `arguments` and its output in `output_path`. Return the CPU seconds."""
    start_seconds = time.process_time()
    with output_path.open("w") as output_file, contextlib.redirect_stdout(output_file):
        if run_epti(list(map(str, arguments))) == 1:
            raise SystemExit(f"epti {arguments[0]} failed")
    return time.process_time() - start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=300)
    parser.add_argument("--guests", type=int, default=50, help="on each host")
    parser.add_argument("--projects", type=int, default=30)
    arguments = parser.parse_args()
    os.environ["LIBVIRT_DEFAULT_URI"] = "qemu:///system"
    with tempfile.TemporaryDirectory() as directory_name:
        directory, options, export_seconds = Path(directory_name), [], 0.0
        local_host.ROOT = directory
        database_path = local_host.LocalHost().get_path(store.DATABASE_PATH)
        for host_index in range(arguments.hosts):
            database_path.unlink(missing_ok=True)
            write_host_history(database_path, host_index, arguments)
            export_seconds += measure_command(directory / f"{host_index}.json", "history")
            options.append(f"--history={directory}/{host_index}.json")
        print(f"one host's database: {database_path.stat().st_size / 1e6:.2f} MB")
        print(f"one host's complete export: {export_seconds / arguments.hosts:.3f} s")
        html_path, json_path = directory / "report.html", directory / "report.json"
        options += ["--since=2026-01-01", "--until=2027-01-01", "--json", f"--html={html_path}"]
        for subject in (str(UUID(int=0)), "--project=project-0"):
            seconds = measure_command(json_path, "report", subject, *options)
            sizes = [f"{path.stat().st_size / 1e6:.2f} MB" for path in (html_path, json_path)]
            print(f"report {subject}: {seconds:.1f} s, HTML {sizes[0]}, JSON {sizes[1]}")
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
