"""A host with an IOMMU, which Bochs cannot emulate.

QEMU emulates this host with AMD's SVM, so EPTI's modules do not load on it.
"""

import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .agent import DEFAULT_TIMEOUT_SECONDS
from .builders import debian, images, initrd, iommu_kernel
from .host import TRANSFER_DISK_BYTES, EmulatedHost, accept_agent_connection, save_dmesg
from .paths import LAB_DIR
from .process import print_progress
from .run_logs import create_run_directory

BOOT_MODULES = ("virtio_pci", "virtio_scsi", "sd_mod", "crc32c_generic", "erofs", "overlay")
KERNEL_ARGUMENTS = "console=ttyS0 quiet panic=-1 cryptomgr.notests intel_iommu=on"


@dataclass(frozen=True)
class IommuHostConfig:
    # The arguments of QEMU's -device options, one for each device.
    devices: Sequence[str] = ()
    # Whether to boot the kernel of builders/iommu_kernel.py instead of Debian's.
    own_kernel: bool = False
    # The number of hardware threads of the host's only core.
    threads: int = 1
    append: str = ""


def build_qemu_command(
    config: IommuHostConfig, kernel_image: Path, agent_port: int
) -> list[str | Path]:
    """Return the emulator's command line. The agent connects to local TCP port `agent_port`."""
    # fmt: off
    return [
        "qemu-system-x86_64", "-accel", "tcg,thread=single", "-cpu", "EPYC,+svm,+npt", "-m", "1536",
        "-smp", f"cores=1,threads={config.threads}", "-machine", "q35,kernel-irqchip=split",
        "-device", "intel-iommu,intremap=on,caching-mode=on",
        "-nodefaults", "-display", "none", "-no-reboot",
        "-kernel", kernel_image, "-initrd", "initrd",
        "-append", f"{KERNEL_ARGUMENTS} {config.append}",
        # Behind the IOMMU, the machine's own AHCI controller times out on large reads.
        "-device", "virtio-scsi-pci",
        "-drive", f"if=none,id=root,file={images.build_root_disk()},format=raw,readonly=on",
        "-drive", "if=none,id=transfer,file=transfer.img,format=raw",
        "-device", "scsi-hd,drive=root", "-device", "scsi-hd,drive=transfer",
        "-serial", "file:host.log", "-serial", f"tcp:127.0.0.1:{agent_port},nodelay=on",
        *(argument for device in config.devices for argument in ("-device", device)),
    ]
    # fmt: on


@contextmanager
def iommu_host(config: IommuHostConfig) -> Iterator[EmulatedHost]:
    """Boot the lab's root, with stock KVM for AMD and VFIO loaded."""
    if config.own_kernel:
        kernel_image, driver_modules = iommu_kernel.build_kernel(), []
    else:
        kernel_image = debian.get_kernel_image(debian.get_root())
        driver_modules = images.resolve_debian_modules(BOOT_MODULES)
    run_directory = create_run_directory()
    with ExitStack() as stack:
        initrd_path, transfer_disk = run_directory / "initrd", run_directory / "transfer.img"
        initrd_path.write_bytes(initrd.build_archive(LAB_DIR / "init/host", driver_modules, {}))
        transfer_disk.touch()
        images.pad_to_cylinder(transfer_disk, TRANSFER_DISK_BYTES)
        for file in (initrd_path, transfer_disk):
            stack.callback(file.unlink)

        with socket.create_server(("127.0.0.1", 0)) as server:
            qemu_command = build_qemu_command(config, kernel_image, server.getsockname()[1])
            print_progress(f"booting the host with an IOMMU; its logs are in {run_directory}")
            output_file = stack.enter_context((run_directory / "qemu.out").open("wb"))
            emulator = subprocess.Popen(
                debian.wrap_command(*qemu_command, cwd=run_directory),
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
            )
            stack.enter_context(emulator)
            stack.callback(emulator.kill)
            connection = stack.enter_context(
                accept_agent_connection(server, emulator, run_directory, "QEMU")
            )
        host = EmulatedHost(run_directory, connection.sendall)
        host.start_reader(connection.recv, "QEMU exited")
        host.wait_until_ready(DEFAULT_TIMEOUT_SECONDS)
        stack.callback(save_dmesg, host)
        if not config.own_kernel:
            host.run("modprobe -a kvm_amd vfio_pci vfio_iommu_type1")
        yield host
