"""The command-line interface of lab/run."""

import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from eptilab.paths import LAB_DIR

TIMEOUT_SECONDS = 1200

HELLO_SOURCE = """
#include <stdio.h>
#include "oracle.h"
int main(void) { printf("oracle: %d\\n", oracle_is_present()); return 0; }
"""


def run_lab_command(*arguments, **options):
    command = [LAB_DIR / "run", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False, **options
    )


def get_run_directory(result):
    return Path(re.search(r"logs are in (\S+)", result.stderr)[1])


def test_host_job_returns_output_and_status(tmp_path):
    (tmp_path / "input").write_text("file content\n")
    script = "cat input /sys/module/kvm_intel/parameters/nested; echo error >&2; exit 7"
    result = run_lab_command(
        "host", "--kvm=stock", "-p", "nested=0", "-f", tmp_path / "input", script
    )
    assert (result.returncode, result.stdout) == (7, "file content\nN\n")
    assert result.stderr.endswith("error\n")
    assert "Linux version" in (get_run_directory(result) / "dmesg.log").read_text()


def test_guest_job_runs_a_c_file_and_reports_a_kernel_panic(tmp_path):
    (tmp_path / "hello.c").write_text(HELLO_SOURCE)
    script = "hello; uname -r; sleep 1; echo c > /proc/sysrq-trigger"
    options = ["--kvm=stock", "-k", "6.1", "-f", tmp_path / "hello.c", "--after", "hostname"]
    result = run_lab_command("guest", *options, script)
    assert re.fullmatch(r"oracle: 1\n6\.1\.\S+-cloud-amd64\nhost\n", result.stdout)
    assert result.returncode == 125
    assert "QEMU terminated" in result.stderr
    assert "Kernel panic" in (get_run_directory(result) / "guest-1.log").read_text()


def test_timeout_terminates_a_job():
    result = run_lab_command("host", "--kvm=none", "--timeout=2", "sleep infinity")
    assert result.returncode == 124
    assert "timed out" in result.stderr


@pytest.mark.full
def test_interactive_shell_runs_commands_on_a_terminal():
    master_fd, slave_fd = pty.openpty()
    command = [LAB_DIR / "run", "host", "--kvm=none", "--timeout=300"]
    with subprocess.Popen(command, stdin=slave_fd, stdout=subprocess.PIPE) as shell_process:
        # Wait for the first byte of the prompt.
        assert shell_process.stdout.read(1)
        os.write(master_fd, b"echo $((6 * 7)) on $(tty); exit 3\r")
        assert b"42 on /dev/pts/0" in shell_process.stdout.read()
    os.close(master_fd)
    os.close(slave_fd)
    assert shell_process.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["guest", "-k", "7.x"], "the kernel '7.x' is neither a file nor 5.10"),
        (["guest", "--module", "warp_drive"], "has no module 'warp_drive'"),
        (["guest", "--vcpus", "0"], "'0' is not a positive number"),
        (["host", "--host-memory", "64"], "needs at least 160 MiB, but memory_mib=64"),
        (["host", "-f", "absent"], "'absent' is not a file"),
        (["host", "-p", "epti"], "'epti' is not [kvm.|kvm_intel.]NAME=VALUE"),
        (["host", "--kvm=stock", "-p", "epti=off"], "kvm_intel has no parameter 'epti'"),
        (["host", "--kvm=none", "--cpu", "z80"], "Bochs did not start"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(arguments, expected_message):
    result = run_lab_command(*arguments, "true")
    assert result.returncode in (2, 125)
    assert expected_message in result.stderr
