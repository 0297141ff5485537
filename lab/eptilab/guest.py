"""A guest under QEMU, inside a host."""

import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import qemu
from .agent import DEFAULT_TIMEOUT_SECONDS, Agent, OutputCallback
from .builders import images, initrd, kernels, programs
from .errors import LabError
from .host import SHUTDOWN_TIMEOUT_SECONDS, Host
from .paths import LAB_DIR
from .qmp import Qmp
from .run_logs import summarize_logs

KERNEL_ARGUMENTS = (
    "console=ttyS0",
    "quiet",
    # With -no-reboot, QEMU exits on a panic.
    "panic=-1",
    # The remaining arguments only reduce the boot time.
    "cryptomgr.notests",
    "no_timer_check",
    images.SKIPPED_INITCALLS_ARGUMENT,
)


@dataclass(frozen=True)
class GuestConfig:
    kernel: str | Path = "6.12"
    append: str = "pti=off"
    vcpus: int = 1
    memory_mib: int = 192
    qemu_arguments: Sequence[str] = ()
    # The files to copy to /job in the guest. A C source is compiled first.
    files: Sequence[Path] = ()
    modules: Sequence[str] = ()
    # The QEMU variant, one of qemu.VARIANTS.
    qemu: str = "stock"
    accel: str = "kvm"

    def build_initrd(self) -> bytes:
        modules_directory = kernels.find_kernel(self.kernel).modules
        if self.modules and not modules_directory:
            raise LabError(
                f"cannot find the modules {', '.join(self.modules)} for the kernel file"
                f" {self.kernel}; pass them as files"
            )
        module_files = (
            initrd.resolve_modules(modules_directory, self.modules) if modules_directory else []
        )
        job_files = {
            f"job/{file.name}": file for file in map(programs.prepare_job_file, self.files)
        }
        return initrd.build_archive(
            LAB_DIR / "init/guest", module_files, {"bin/probe": programs.build_probe(), **job_files}
        )


def parse_counters(text: str) -> dict[str, int]:
    """Parse the "name value" lines that the lab's programs print."""
    return {name: int(value) for name, value in map(str.split, text.splitlines())}


def upload_boot_files(host: Host, kernel: str | Path, initrd_content: bytes) -> tuple[str, str]:
    """Copy `kernel` and `initrd_content` to `host`, and return their file names there."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        initrd_path = Path(temporary_directory) / "initrd"
        initrd_path.write_bytes(initrd_content)
        return host.put_once(kernels.find_kernel(kernel).image), host.put_once(initrd_path)


class GuestAgent(Agent):
    """The agent of a guest that booted the initrd of a GuestConfig."""

    def probe(self, *arguments: object, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> dict[str, int]:
        """Run lab/probe with `arguments`, and return the counters that it prints."""
        command = shlex.join(["probe", *map(str, arguments)])
        return parse_counters(self.run(command, timeout).stdout)


class Guest(GuestAgent):
    """A guest whose agent is connected to QEMU's stdin and stdout, and its console to stderr."""

    def __init__(
        self,
        host: Host,
        name: str,
        program: str,
        arguments: Sequence[str],
        on_console_output: OutputCallback,
    ) -> None:
        super().__init__(
            name,
            lambda data: self.qemu.write(data),  # noqa: PLW0108 (self.qemu does not exist yet)
            lambda: summarize_logs(host.directory, f"{name}.log", "host.log"),
        )
        self.host = host
        self.deadline = host.deadline
        # fmt: off
        command = [
            program, "-cpu", "host",
            "-nodefaults", "-display", "none", "-no-reboot",
            "-serial", "file:/dev/stderr",
            "-chardev", "stdio,id=agent,signal=off", "-serial", "chardev:agent",
            "-qmp", f"unix:{name}.qmp,server=on,wait=off",
            *arguments,
        ]
        # fmt: on
        on_console_output(f"{shlex.join(command)}\n".encode())
        self.qemu = host.start(
            f"exec {shlex.join(command)}",
            stdout=self.feed,
            stderr=on_console_output,
            on_end=lambda reason: self.disconnect(f"QEMU terminated ({reason})"),
        )

    @cached_property
    def qmp(self) -> Qmp:
        return Qmp(self.host, f"{self.name}.qmp")

    def stats(self) -> dict[str, int]:
        """Return KVM's statistics of the VM, and each vCPU statistic summed over all vCPUs."""
        totals: Counter[str] = Counter()
        for stats in (*self.qmp.query_stats("vm"), *self.qmp.query_stats("vcpu")):
            totals.update(stats)
        return dict(totals)

    def stop(self) -> None:
        self.qemu.kill()
        # Do not mask an earlier exception. If the host hangs, its next command fails.
        with suppress(LabError):
            self.qemu.wait(SHUTDOWN_TIMEOUT_SECONDS, check=False)

    def read_console(self) -> str:
        return (self.host.directory / f"{self.name}.log").read_text(errors="replace")


@contextmanager
def start_guest(host: Host, config: GuestConfig) -> Iterator[Guest]:
    """Start QEMU in `host`. The guest accepts commands once `wait_until_ready` has returned."""
    kernel_name, initrd_name = upload_boot_files(host, config.kernel, config.build_initrd())
    # fmt: off
    qemu_arguments = [
        "-accel", config.accel, "-kernel", kernel_name, "-initrd", initrd_name,
        "-append", " ".join((*KERNEL_ARGUMENTS, config.append)),
        "-smp", str(config.vcpus), "-m", str(config.memory_mib),
        *config.qemu_arguments,
    ]
    # fmt: on

    guest_name = f"guest-{next(host.guest_counter)}"
    log_path = host.directory / f"{guest_name}.log"

    def append_to_log(data: bytes) -> None:
        with log_path.open("ab") as log_file:
            log_file.write(data)

    guest = Guest(
        host, guest_name, qemu.get_program(host, config.qemu), qemu_arguments, append_to_log
    )
    try:
        yield guest
    finally:
        guest.stop()


@contextmanager
def booted_guest(
    host: Host, config: GuestConfig | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS
) -> Iterator[Guest]:
    """Boot a guest, waiting up to `timeout` seconds for its first process."""
    with start_guest(host, config or GuestConfig()) as guest:
        guest.wait_until_ready(timeout)
        yield guest
