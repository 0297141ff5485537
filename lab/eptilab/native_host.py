"""A host that uses this machine's KVM instead of an emulator."""

import os
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .agent import DEFAULT_TIMEOUT_SECONDS
from .builders import debian, programs
from .errors import LabError
from .host import Host
from .run_logs import create_run_directory


class NativeHost(Host):
    def put(self, file: Path, name: str | None = None) -> str:
        destination_path = self.directory / "job" / (name or file.name)
        shutil.copyfile(file, destination_path)
        destination_path.chmod(0o755)
        return destination_path.name

    def read(self, name: str) -> bytes:
        self.run(f"cat {shlex.quote(name)} > ../transfer")
        return (self.directory / "transfer").read_bytes()


@contextmanager
def open_native_host(timeout: float = float("inf")) -> Iterator[NativeHost]:
    """Use this machine and the KVM that it has loaded, with the programs of the lab's root."""
    kvm_device, module_directory = Path("/dev/kvm"), Path("/sys/module/kvm_intel")
    if not module_directory.exists() or not os.access(kvm_device, os.R_OK | os.W_OK):
        raise LabError(f"--native requires the module kvm_intel, and write access to {kvm_device}")
    run_directory = create_run_directory()
    job_directory = run_directory / "job"
    job_directory.mkdir()
    agent_command = ["env", f"PATH={job_directory}:/usr/sbin:/usr/bin", str(programs.build_agent())]
    command = debian.wrap_command(
        *agent_command, shared_paths=[kvm_device, Path("/sys")], cwd=job_directory
    )
    connection, agent_socket = socket.socketpair()
    with (
        connection,
        subprocess.Popen(
            command, stdin=agent_socket.fileno(), stdout=agent_socket.fileno()
        ) as process,
    ):
        agent_socket.close()
        try:
            host = NativeHost(run_directory, connection.sendall)
            host.deadline = time.monotonic() + timeout
            host.start_reader(connection.recv, "the agent exited")
            host.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
            yield host
        finally:
            process.kill()
