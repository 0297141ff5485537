"""The daemon's PID file."""

from .local_host import RUN_DIRECTORY, LocalHost

PID_FILE = f"{RUN_DIRECTORY}/.daemon.pid"


def is_daemon_running(local_host: LocalHost) -> bool:
    pid_text = local_host.read_text(PID_FILE) or ""
    return pid_text.isdigit() and "\0daemon" in (
        local_host.read_text(f"/proc/{pid_text}/cmdline") or ""
    )
