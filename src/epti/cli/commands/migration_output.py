"""The options, signal handling and output of `epti migrate` and `epti host drain`."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
from rich import progress
from rich.live import Live

from ...core.model import ExitStatus
from ...core.output import create_console, escape_unprintable, print_line
from ...host.readiness import HostIssue, Impact
from ...migration.job import JobStats, MigrationOptions
from ...migration.migrate import MigrationResult
from ...nova.cloud import Cloud
from ...nova.compute import Compute
from .common import print_caveats
from .nova import cloud_option
from .options import connect_option, is_json_output, json_option, seconds_option

STATUS_COLOURS = {
    ExitStatus.SAFE: "green",
    ExitStatus.UNKNOWN: "yellow",
    ExitStatus.EXPOSED: "red",
    ExitStatus.ERROR: "red",
}
STATUS_LABELS = {
    ExitStatus.SAFE: "safe",
    ExitStatus.UNKNOWN: "unverified",
    ExitStatus.EXPOSED: "exposed",
    ExitStatus.ERROR: "blocked",
}
# The maximum of --bandwidth, in MiB/s. QEMU stores the bandwidth in bytes per second, as a signed
# 64-bit integer.
MAX_BANDWIDTH = (1 << 43) - 1
LIBVIRT_ONLY_OPTIONS = ("bandwidth", "auto_converge", "postcopy", "tls", "p2p", "migrate_uri")


def migration_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Add an option for each parameter of build_migration_options except `migrate_uri`."""
    for option in reversed(
        (
            click.option("--dry-run", is_flag=True, help="Run the checks without migrating."),
            click.option(
                "--allow-exposed",
                is_flag=True,
                help="Migrate a guest even if the destination would expose it.",
            ),
            click.option(
                "--allow-blocked",
                is_flag=True,
                help="Migrate a guest even if meltdown=require would pause it, and permit"
                " --postcopy if it might.",
            ),
            seconds_option(
                "--timeout",
                "timeout_seconds",
                default=MigrationOptions.timeout_seconds,
                help_text="Abort the migration after this time. 0 disables the timeout.",
            ),
            seconds_option(
                "--wait",
                "status_timeout_seconds",
                default=MigrationOptions.status_timeout_seconds,
                help_text="The timeout for the verdict on the destination.",
            ),
            click.option(
                "--bandwidth",
                type=click.IntRange(1, MAX_BANDWIDTH),
                metavar="MIB",
                help="The bandwidth limit, in MiB/s.",
            ),
            click.option(
                "--auto-converge",
                is_flag=True,
                help="Throttle the vCPUs if the migration does not converge.",
            ),
            click.option(
                "--postcopy",
                is_flag=True,
                help="Switch to postcopy after the first pass over memory. The migration then"
                " cannot be aborted.",
            ),
            click.option("--tls", is_flag=True, help="Encrypt the migration stream with TLS."),
            click.option(
                "--p2p",
                is_flag=True,
                help="Use peer-to-peer migration, controlled by the source's libvirt.",
            ),
            click.option(
                "--copy-storage",
                is_flag=True,
                help="Copy each disk file that the destination's storage pool does not have.",
            ),
            click.option(
                "--skip-cpu-check",
                is_flag=True,
                help="Leave the check of the guest's CPU to the destination's QEMU.",
            ),
            click.option(
                "--nova",
                "use_nova",
                is_flag=True,
                help="Migrate Nova's instances through Nova's API. --os-cloud implies this.",
            ),
            cloud_option,
            connect_option,
            json_option,
        )
    ):
        function = option(function)
    return function


def build_migration_options(
    use_nova: bool, cloud_name: str | None, **options: Any
) -> MigrationOptions:
    if not (use_nova or cloud_name):
        return MigrationOptions(**options)
    if option_name := next(filter(options.get, LIBVIRT_ONLY_OPTIONS), None):
        raise click.UsageError(
            f"--{option_name.replace('_', '-')} cannot be passed to Nova's API; set its equivalent"
            " in the section [libvirt] of nova.conf"
        )
    return MigrationOptions(**options, compute=Compute(Cloud(cloud_name)))


def format_duration(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"


def format_summary(result: MigrationResult) -> str:
    if result.blocker:
        suffix = f"; it stays on the source, {result.after}" if result.after else ""
        if result.blocker.code == "nova-unfinished":
            return result.blocker.message
        return f"not moved: {result.blocker.message}{suffix}"
    durations_ms = {
        "total": result.total_ms,
        "downtime": result.downtime_ms,
        "protected within": result.time_to_protected_ms,
    }
    durations_text = ", ".join(
        f"{label} {format_duration(duration_ms)}"
        for label, duration_ms in durations_ms.items()
        if duration_ms is not None
    )
    expected_status = STATUS_LABELS[result.exit_status]
    return {
        "moved": f"moved to {result.destination}: {result.after}; {durations_text}",
        "would-move": f"would move to {result.destination}: {expected_status}; {result.prediction}",
        "arrived": f"already runs on {result.destination}: {result.after}",
        "shut-off": "is shut off, and stays defined here",
        "gone": "has stopped, or was migrated to another host",
    }[result.outcome]


class TerminalObserver:
    """The Observer of concurrent migrations. With --json, it prints nothing to standard output."""

    def __init__(self) -> None:
        self.cancel = threading.Event()
        self._is_quiet = is_json_output()
        self._printed_issues: set[tuple[str | None, HostIssue]] = set()
        self._printed_caveats: set[str] = set()
        self._output_lock = threading.Lock()
        # One display has the bars of all migrations. It is started only while it has a bar.
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TextColumn("pass {task.fields[iteration]}"),
            progress.TimeElapsedColumn(),
            console=create_console(stderr=True),
        )

    @contextmanager
    def _hide_progress(self) -> Iterator[None]:
        """Remove the progress bars while the caller prints, or adds or removes a bar."""
        with self._output_lock:
            if self._progress.task_ids:
                self._progress.stop()
            try:
                yield
            finally:
                if self._progress.task_ids:
                    # A new display has no memory of the lines that the previous one erased.
                    self._progress.live = Live(
                        console=self._progress.console,
                        auto_refresh=False,
                        transient=True,
                        redirect_stdout=False,
                        redirect_stderr=False,
                        get_renderable=self._progress.get_renderable,
                    )
                    self._progress.start()

    def on_planned(self, result: MigrationResult) -> None:
        with self._hide_progress():
            for issue in result.issues:
                if not self._is_quiet and (result.destination, issue) not in self._printed_issues:
                    self._printed_issues.add((result.destination, issue))
                    style = "yellow" if issue.impact is Impact.NOTE else "red"
                    print_line(f"{result.destination}: {issue.problem} ({issue.code})", style)
                    print_line(f"  remedy: {issue.remedy}")

    def on_waiting(self, domain_name: str) -> None:
        with self._hide_progress():
            print_line(f"{domain_name}: waiting for a job that is in progress", stderr=True)

    @contextmanager
    def track_progress(self, domain_name: str) -> Iterator[Callable[[JobStats], None]]:
        if not self._progress.console.is_terminal:
            yield lambda _stats: None
            return
        with self._hide_progress():
            task_id = self._progress.add_task(
                escape_unprintable(domain_name), total=None, iteration=1
            )

        def show_progress(stats: JobStats) -> None:
            with self._output_lock:
                # data_remaining increases when the guest dirties pages, so progress can decrease.
                if total_bytes := stats.get("data_total"):
                    self._progress.update(
                        task_id,
                        total=total_bytes,
                        completed=total_bytes - stats["data_remaining"],
                        # While only disks are copied, libvirt has no memory statistics.
                        iteration=stats.get("memory_iteration", 1),
                    )
                self._progress.refresh()

        try:
            yield show_progress
        finally:
            with self._hide_progress():
                self._progress.remove_task(task_id)

    def on_finished(self, result: MigrationResult) -> None:
        if self._is_quiet:
            return
        with self._hide_progress():
            print_line(
                f"{result.label}: {format_summary(result)}", STATUS_COLOURS[result.exit_status]
            )
            for warning in result.warnings:
                print_line(f"{result.label}: {warning}", "yellow")
            if result.after and (caveats := result.after.caveats):
                print_line(f"{result.label}: caveats: {', '.join(caveats)}")
                print_caveats(set(caveats) - self._printed_caveats)
                self._printed_caveats.update(caveats)

    def remove_progress(self) -> None:
        """Erase the bars of abandoned migrations, and restore the terminal's cursor."""
        with self._output_lock:
            if self._progress.task_ids:
                self._progress.stop()


@contextmanager
def handle_cancel_signals() -> Iterator[TerminalObserver]:
    """Yield an observer whose `cancel` event is set by SIGINT, SIGTERM or SIGHUP.

    A SIGINT after `cancel` is set raises KeyboardInterrupt.
    """
    observer = TerminalObserver()

    def handle_signal(signal_number: int, _frame: object) -> None:
        if observer.cancel.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        # The interrupted thread may hold the event's lock, so set the event from a new thread.
        threading.Thread(target=observer.cancel.set).start()
        # After SIGHUP the terminal is closed, so the write can fail.
        with suppress(OSError):
            os.write(2, b"\nepti: cancelling; a migration in postcopy cannot be aborted\n")

    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # Install no handler for a signal that is ignored, such as SIGHUP under nohup.
    handled_signals = [
        signal_number
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in handled_signals
    }
    try:
        yield observer
    finally:
        observer.remove_progress()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
