"""The benchmark guest under QEMU, controlled through a shell on a virtio serial port."""

import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..core.errors import EptiError
from ..core.qmp import QmpClient
from .kvm import Kvm
from .machines import Machine

QEMU = "qemu-system-x86_64"
IMAGE_FILES = ("vmlinux", "initrd", "root.qcow2", "rows.toml")
KERNEL_ARGUMENTS = (
    "console=ttyS0",
    "quiet",
    # With -no-reboot, a panic makes QEMU exit.
    "panic=-1",
    # A mapping's address determines how many page tables it needs, which varies a row by 10%.
    "norandmaps",
    # These arguments only reduce the boot time.
    "cryptomgr.notests",
    "no_timer_check",
)

READ_TIMEOUT_SECONDS = 900
ERROR_CONTEXT_LINES = 30
EXIT_STATUS_PREFIX = "@done "
PRINT_EXIT_STATUS = f"printf '\\n{EXIT_STATUS_PREFIX}%d\\n' $s"


def build_output_error(message: str, output: str) -> EptiError:
    """Return an error with `message`, followed by the last lines of `output`."""
    return EptiError("\n".join([message, *output.strip().splitlines()[-ERROR_CONTEXT_LINES:]]))


def check_prerequisites(image_directory: Path) -> None:
    for program in (QEMU, "qemu-img"):
        if not shutil.which(program):
            raise EptiError(f"the benchmarks need {program}, which is not installed")
    for file_name in IMAGE_FILES:
        if not (image_directory / file_name).is_file():
            raise EptiError(
                f"{image_directory / file_name} does not exist; `make bench-image` builds the image"
            )


class LineChannel:
    """A line-oriented socket connection to QEMU."""

    def __init__(self, log_path: Path) -> None:
        self._log_path = log_path
        self._socket, self.peer_socket = socket.socketpair()
        self._socket.settimeout(READ_TIMEOUT_SECONDS)
        self._input = self._socket.makefile(encoding="utf-8", errors="replace")

    def write_line(self, text: str) -> None:
        # The next read_line() reports the failure, with QEMU's log.
        with suppress(ConnectionError):
            self._socket.sendall(f"{text}\n".encode())

    def read_line(self) -> str:
        message = "QEMU has exited"
        try:
            if line := self._input.readline():
                return line
        except TimeoutError:
            message = f"no output from QEMU or the guest for {READ_TIMEOUT_SECONDS} seconds"
        except ConnectionError:
            pass
        raise build_output_error(message, self._log_path.read_text(errors="replace"))

    def close(self) -> None:
        for resource in (self._input, self._socket, self.peer_socket):
            resource.close()


class QemuProcess:
    def __init__(self, qemu_arguments: Sequence[str], working_directory: Path) -> None:
        log_path = working_directory / "console.log"
        self.shell, self._monitor = LineChannel(log_path), LineChannel(log_path)
        self.qmp = QmpClient(self._monitor)
        shell_socket, monitor_socket = self.shell.peer_socket, self._monitor.peer_socket
        # fmt: off
        command = [
            QEMU, "-accel", "kvm", "-nodefaults", "-display", "none", "-no-reboot",
            "-chardev", f"file,id=console,path={log_path.name},append=on",
            "-serial", "chardev:console",
            "-chardev", f"socket,id=monitor,fd={monitor_socket.fileno()}",
            "-mon", "monitor,mode=control",
            "-chardev", f"socket,id=shell,fd={shell_socket.fileno()}",
            "-device", "virtio-serial,max_ports=2", "-device", "virtserialport,chardev=shell",
            *qemu_arguments,
        ]
        # fmt: on
        with shell_socket, monitor_socket, log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                command,
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                stderr=log_file,
                pass_fds=(shell_socket.fileno(), monitor_socket.fileno()),
            )

    def start_migration(self, qmp_command: str) -> None:
        capabilities = [{"capability": "events", "state": True}]
        self.qmp.execute("migrate-set-capabilities", {"capabilities": capabilities})
        self.qmp.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        self.qmp.events.clear()
        self.qmp.execute(qmp_command, {"uri": "unix:migration"})

    def wait_for_migration(self) -> None:
        event = self.qmp.wait_for_event(
            "MIGRATION", lambda event: event["data"]["status"] in ("completed", "failed")
        )
        if event["data"]["status"] == "failed":
            raise EptiError(f"migration failed: {self.qmp.execute('query-migrate')['error-desc']}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.shell.close()
        self._monitor.close()


class BenchGuest:
    """One boot of the guest. Its disk is a qcow2 overlay, so the image is not modified."""

    def __init__(
        self,
        kvm: Kvm,
        module_parameters: Mapping[str, str],
        qemu_arguments: Sequence[str],
        stack: ExitStack,
    ) -> None:
        self._kvm, self._module_parameters, self._qemu_arguments = (
            kvm,
            module_parameters,
            qemu_arguments,
        )
        self._stack = stack
        self._pids: set[int] = set()
        temporary_directory = tempfile.TemporaryDirectory(prefix="epti-bench-")
        self.working_directory = Path(stack.enter_context(temporary_directory))
        self._qemu: QemuProcess

    def boot(self) -> None:
        self._qemu = self._start_qemu()
        # Wait for the shell's first line. The port drops input until the guest has opened it.
        self._qemu.shell.read_line()

    def _start_qemu(self, *extra_arguments: str) -> QemuProcess:
        with self._kvm.override_parameters(self._module_parameters, self._pids):
            qemu = QemuProcess([*self._qemu_arguments, *extra_arguments], self.working_directory)
            self._stack.callback(qemu.stop)
            self._pids.add(qemu.process.pid)
            qemu.qmp.negotiate_capabilities()
        return qemu

    def run_script(self, script: str) -> str:
        """Run `script` and return its output, which is buffered so that its transfer is untimed."""
        redirected_script = f"{{ {script}\n}} < /dev/null > /tmp/output 2>&1"
        self._qemu.shell.write_line(
            f"{redirected_script}; s=$?; cat /tmp/output; {PRINT_EXIT_STATUS}"
        )
        return self._read_output(script)

    def run_across_migration(self, program: str) -> str:
        """Start `program`, migrate after its first line, send it a line, and return its output."""
        self._qemu.shell.write_line(f"{program} 2>&1; s=$?; {PRINT_EXIT_STATUS}")
        self._qemu.shell.read_line()
        self._migrate()
        self._qemu.shell.write_line("")
        return self._read_output(program)

    def _read_output(self, script: str) -> str:
        output = ""
        while not (line := self._qemu.shell.read_line()).startswith(EXIT_STATUS_PREFIX):
            output += line
        if exit_status := int(line.removeprefix(EXIT_STATUS_PREFIX)):
            raise build_output_error(
                f"in the guest, `{script}` exited with status {exit_status}", output
            )
        return output

    def get_stats(self) -> dict[str, int]:
        replies = self._qemu.qmp.query_stats("vm")
        return {name: value for stats in replies for name, value in stats.items()}

    def get_vcpu_counter(self, name: str) -> int:
        """Return the sum over the vCPUs of KVM's counter `name`, or 0 if KVM lacks it."""
        return sum(stats.get(name, 0) for stats in self._qemu.qmp.query_stats("vcpu"))

    def _migrate(self) -> None:
        """Migrate to a new QEMU process, and resume the guest after the source has exited."""
        source, destination = self._qemu, self._start_qemu("-S", "-incoming", "defer")
        destination.start_migration("migrate-incoming")
        source.start_migration("migrate")
        source.wait_for_migration()
        destination.wait_for_migration()
        source.stop()
        self._qemu = destination
        destination.qmp.execute("cont")


@contextmanager
def boot_guest(
    kvm: Kvm,
    image_directory: Path,
    machine: Machine,
    cpu_model: str,
    module_parameters: Mapping[str, str],
    kernel_arguments: Sequence[str],
) -> Iterator[BenchGuest]:
    image_directory = image_directory.resolve()
    base_disk = image_directory / "root.qcow2"
    # fmt: off
    qemu_arguments = [
        "-cpu", cpu_model, *machine.qemu_arguments,
        "-kernel", str(image_directory / "vmlinux"), "-initrd", str(image_directory / "initrd"),
        "-append", " ".join((*KERNEL_ARGUMENTS, *machine.kernel_arguments, *kernel_arguments)),
        "-drive", "file=disk.qcow2,format=qcow2,if=virtio,cache=unsafe",
    ]
    # fmt: on
    with ExitStack() as stack:
        guest = BenchGuest(kvm, module_parameters, qemu_arguments, stack)
        overlay_options = ["-f", "qcow2", "-F", "qcow2", "-b", str(base_disk), "disk.qcow2"]
        result = subprocess.run(
            ["qemu-img", "create", *overlay_options],
            cwd=guest.working_directory,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise EptiError(f"cannot create an overlay of {base_disk}: {result.stderr.strip()}")
        guest.boot()
        yield guest
