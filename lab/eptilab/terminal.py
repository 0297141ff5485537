"""An interactive shell in the host or in a guest."""

import os
import select
import shutil
import sys
import termios
import tty

from .agent import Agent
from .errors import LabError

POLL_INTERVAL_SECONDS = 0.1


def write_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def write_stderr(data: bytes) -> None:
    sys.stderr.buffer.write(data)
    sys.stderr.buffer.flush()


def run_interactive_shell(machine: Agent) -> int:
    """Connect this process's terminal to a shell in `machine`, and return its exit status."""
    stdin_fd = sys.stdin.fileno()
    if not os.isatty(stdin_fd):
        raise LabError("standard input is not a terminal, which a shell requires; pass a command")
    column_count, row_count = shutil.get_terminal_size()
    command = f'stty rows {row_count} cols {column_count}; exec "$(command -v bash || echo sh)" -i'
    terminal_settings = termios.tcgetattr(stdin_fd)
    tty.setraw(stdin_fd)
    try:
        shell_process = machine.start(command, terminal=True, stdout=write_stdout)
        while shell_process.status is None and machine.disconnect_reason is None:
            if select.select([stdin_fd], [], [], POLL_INTERVAL_SECONDS)[0]:
                shell_process.write(os.read(stdin_fd, 4096))
    finally:
        termios.tcsetattr(stdin_fd, termios.TCSADRAIN, terminal_settings)
    return shell_process.wait(check=False).status
