"""The interface of a host that runs KVM, and the host that Bochs emulates."""

import itertools
import shlex
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import bochs
from .agent import DEFAULT_TIMEOUT_SECONDS, Agent, OutputCallback
from .builders import debug_kernel, images, preloaded_kernel
from .builders.initrd import get_module_name
from .cache import compute_digest
from .errors import LabError
from .kvm_modules import resolve_module_parameters
from .process import print_progress
from .run_logs import create_run_directory, summarize_logs

TRANSFER_DISK_BYTES = 1 << 30
TRANSFER_BLOCK_BYTES = 1 << 20
# The transfer disk has two mailboxes at the offset TRANSFER_DISK_BYTES. See network.py.
MAILBOX_BYTES = 1 << 20
SHUTDOWN_TIMEOUT_SECONDS = 15
# The RAM must hold the preloaded kernel, and the initrd above it.
MIN_MEMORY_MIB = 160


@dataclass(frozen=True)
class HostConfig:
    model: str = "skylake"
    cpus: int = 1
    memory_mib: int = 1536
    kvm: str = "epti"
    # Module parameters, each "name=value" for kvm_intel or "kvm.name=value" for kvm.
    parameters: Sequence[str] = ()
    append: str = ""
    md_clear: bool = False
    # Whether CPUID.1:ECX[31] is set, as on a host that is itself a VM.
    hypervisor_bit: bool = False
    cost_model: bool = False
    # A writable root disk that boots systemd, which then loads KVM. See clean_host.py.
    disk: Path | None = None

    def __post_init__(self) -> None:
        if self.memory_mib < MIN_MEMORY_MIB:
            raise LabError(
                f"the host needs at least {MIN_MEMORY_MIB} MiB, but memory_mib={self.memory_mib}"
            )


class Host(Agent, ABC):
    """A host that runs KVM. Commands start in its job directory, and logs are in `directory`."""

    def __init__(self, directory: Path, write: OutputCallback) -> None:
        super().__init__("host", write, lambda: summarize_logs(directory, "host.log", "bochs.out"))
        self.directory = directory
        self.guest_counter = itertools.count(1)
        self._uploaded_names: set[str] = set()

    @abstractmethod
    def put(self, file: Path, name: str | None = None) -> str:
        """Copy `file` to the job directory as an executable `name`, and return the name."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return the content of the host's file `name`. This method is much faster than `cat`."""

    def put_once(self, file: Path) -> str:
        """Copy `file` unless an earlier call copied it, and return its name in the host.

        Callers must not modify the copy.
        """
        name = f"{compute_digest([file])}-{file.name}"
        if name not in self._uploaded_names:
            self._uploaded_names.add(self.put(file, name))
        return name

    def read_dmesg(self) -> str:
        """Return the kernel log. Each line starts with its <priority>."""
        self.run("dmesg --raw > dmesg.log")
        return self.read("dmesg.log").decode(errors="replace")

    def set_parameters(self, **values: str) -> None:
        """Set each writable kvm_intel parameter in `values`."""
        for name, value in values.items():
            self.run(f"echo {shlex.quote(value)} > /sys/module/kvm_intel/parameters/{name}")

    def start_reader(self, read_bytes: Callable[[int], bytes], disconnect_reason: str) -> None:
        """Start a thread that passes the data from `read_bytes` to `feed`.

        At the end of the stream, the thread calls `disconnect` with `disconnect_reason`.
        """

        def read_until_eof() -> None:
            try:
                with suppress(OSError):
                    while data := read_bytes(1 << 16):
                        self.feed(data)
            finally:
                self.disconnect(disconnect_reason)

        threading.Thread(target=read_until_eof, daemon=True).start()


class EmulatedHost(Host):
    """A host that transfers files through a second disk, because the serial line is slow."""

    def put(self, file: Path, name: str | None = None) -> str:
        name = name or file.name
        content = file.read_bytes()
        if len(content) > TRANSFER_DISK_BYTES:
            raise LabError(
                f"{file} has {len(content)} bytes; the transfer disk holds {TRANSFER_DISK_BYTES}"
            )
        with (self.directory / "transfer.img").open("r+b") as transfer_disk:
            transfer_disk.write(content)
        quoted_name = shlex.quote(name)
        self.run(
            f"dd if=/dev/transfer of={quoted_name} iflag=direct bs={TRANSFER_BLOCK_BYTES}"
            f" count={-(-len(content) // TRANSFER_BLOCK_BYTES)}"
            f" && truncate -s {len(content)} {quoted_name} && chmod +x {quoted_name}"
        )
        return name

    def read(self, name: str) -> bytes:
        copy_command = (
            f"dd if={shlex.quote(name)} of=/dev/transfer bs={TRANSFER_BLOCK_BYTES} conv=fsync"
        )
        size_bytes = int(self.run(copy_command).stderr.splitlines()[-1].split()[0])
        with (self.directory / "transfer.img").open("rb") as transfer_disk:
            return transfer_disk.read(size_bytes)

    def load_kvm(self, kvm: str = "epti", parameters: Sequence[str] = ()) -> None:
        """Unload KVM, and load the variant `kvm` with the module `parameters`.

        `kvm` is "epti" for EPTI's modules, "stock" for Debian's, or "none" to load no module.
        """
        module_parameters = resolve_module_parameters(kvm, parameters)
        # A kernel worker can hold a reference to a VM briefly after its QEMU has exited.
        wait_command = "until grep -qx 0 /sys/module/kvm_intel/refcnt; do sleep 0.05; done"
        self.run(
            "[ ! -e /sys/module/kvm_intel ] ||"
            f" {{ timeout 5 sh -c '{wait_command}'; rmmod kvm_intel kvm; }}"
        )
        for module_path, options in module_parameters.items():
            insmod_command = shlex.join(["insmod", self.put_once(module_path), *options])
            self.run(f"[ -e /sys/module/{get_module_name(module_path.name)} ] || {insmod_command}")


def configure_machine(config: HostConfig, agent_port: int) -> bochs.Machine:
    """Return the Bochs machine for `config`. Its agent connects to local TCP port `agent_port`."""
    clock_argument = f"tsc_early_khz={bochs.COST_MODEL_HZ // 1000} " if config.cost_model else ""
    boot_cd = images.build_boot_cd(
        clock_argument + config.append, "systemd-host" if config.disk else "host"
    )
    devices = [
        "ata0-master: type=disk, path=root.img, mode=flat",
        "ata0-slave: type=disk, path=transfer.img, mode=flat",
        f"ata1-master: type=cdrom, path={boot_cd}, status=inserted",
        "boot: cdrom",
        "com1: enabled=1, mode=file, dev=host.log",
        f"com2: enabled=1, mode=socket-client, dev=127.0.0.1:{agent_port}",
    ]
    if not debug_kernel.is_enabled():
        ram_image = preloaded_kernel.build_kernel().ram_image
        devices.append(
            f"optramimage1: file={ram_image}, address={preloaded_kernel.LOAD_ADDRESS:#x}"
        )
    cpu_model = bochs.MODELS.get(config.model, config.model)
    return bochs.Machine(
        cpu_model,
        config.cpus,
        config.memory_mib,
        devices,
        config.md_clear,
        config.cost_model,
        slow_host=debug_kernel.is_enabled(),
        hypervisor_bit=config.hypervisor_bit,
    )


def accept_agent_connection(
    server: socket.socket,
    emulator: subprocess.Popen[bytes],
    run_directory: Path,
    emulator_name: str = "Bochs",
) -> socket.socket:
    """Return the connection that `emulator` makes to `server` for the agent's serial line.

    Raise LabError with `emulator_name` if `emulator` exits first, or does not connect within
    DEFAULT_TIMEOUT_SECONDS seconds.
    """
    server.settimeout(0.2)
    deadline = time.monotonic() + DEFAULT_TIMEOUT_SECONDS
    while emulator.poll() is None and time.monotonic() < deadline:
        with suppress(TimeoutError):
            connection, _ = server.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise LabError(
        f"{emulator_name} did not start\n"
        f"{summarize_logs(run_directory, f'{emulator_name.lower()}.out')}"
    )


@contextmanager
def emulated_host(
    config: HostConfig | None = None, timeout: float = float("inf")
) -> Iterator[EmulatedHost]:
    """Boot a host in Bochs. The deadline of all waits is `timeout` seconds after the builds."""
    config = config or HostConfig()
    # Build the modules and validate their parameters before the boot.
    resolve_module_parameters(config.kvm, config.parameters)
    root_disk = config.disk or images.build_root_disk()
    run_directory = create_run_directory()
    with ExitStack() as stack:
        # Bochs locks a disk by its path, so each run opens the shared disk through a symlink.
        root_symlink, transfer_disk = run_directory / "root.img", run_directory / "transfer.img"
        root_symlink.symlink_to(root_disk)
        transfer_disk.touch()
        images.pad_to_cylinder(transfer_disk, TRANSFER_DISK_BYTES + 2 * MAILBOX_BYTES)
        for path in (root_symlink, transfer_disk, f"{root_symlink}.lock", f"{transfer_disk}.lock"):
            stack.callback(Path(path).unlink, missing_ok=True)

        with socket.create_server(("127.0.0.1", 0)) as server:
            machine = configure_machine(config, server.getsockname()[1])
            print_progress(f"booting the emulated host; its logs are in {run_directory}")
            emulator = stack.enter_context(bochs.run_machine(machine, run_directory))
            connection = stack.enter_context(
                accept_agent_connection(server, emulator, run_directory)
            )
        host = EmulatedHost(run_directory, connection.sendall)
        host.deadline = time.monotonic() + timeout
        host.start_reader(connection.recv, "Bochs exited")
        host.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
        stack.callback(save_dmesg, host)
        if not config.disk:
            host.load_kvm(config.kvm, config.parameters)
        yield host


def save_dmesg(host: Host) -> None:
    host.deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    # If the host has crashed, host.log has its console output.
    with suppress(LabError):
        (host.directory / "dmesg.log").write_text(host.read_dmesg())
