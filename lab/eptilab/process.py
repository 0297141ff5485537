"""Run commands on this machine, and report their progress."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from .errors import LabError

type Command = Sequence[str | Path]

PROGRESS_INTERVAL_SECONDS = 20
LOG_TAIL_LINE_COUNT = 40


def print_progress(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def run_command(command: Command, cwd: Path | None = None) -> str:
    """Run `command` in `cwd` and return its standard output. Raise LabError if it fails."""
    result = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if result.returncode:
        command_line = " ".join(map(str, command))
        # Omit the sandbox's arguments, which end at "--".
        raise LabError(
            f"{command_line.split(' -- ', 1)[-1]} failed:\n{result.stdout}{result.stderr}"
        )
    return result.stdout


def run_step(title: str, command: Command, show_output: bool = False) -> None:
    """Run a long-running `command`, and print `title` every PROGRESS_INTERVAL_SECONDS.

    If `command` fails, raise LabError with its last lines of output. If `show_output` is true,
    print the whole output instead, also on success.
    """
    print_progress(title)
    start_time = time.monotonic()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=PROGRESS_INTERVAL_SECONDS)
                break
            except subprocess.TimeoutExpired:
                print_progress(f"{title} ({time.monotonic() - start_time:.0f} s)")
    if show_output:
        print(output, end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise LabError(f"{title} failed" + ("" if show_output else f":\n{get_last_lines(output)}"))


def get_last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-LOG_TAIL_LINE_COUNT:])
