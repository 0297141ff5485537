"""Decompress the host's kernel on this machine, which saves a third of an emulated boot.

Bochs loads the result into RAM. The boot loader gets a bzImage that only jumps to it.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

from ..cache import ensure_cache_entry
from ..paths import LAB_DIR
from ..process import run_command
from . import debian, programs

# The physical address of the kernel. The boot loader's heap is below it, and the initrd above it.
LOAD_ADDRESS = 64 << 20
# Linux's CONFIG_PHYSICAL_START
LINK_ADDRESS = 16 << 20
ENTRY_SOURCE = LAB_DIR / "boot/enter_kernel.S"

# Offsets in a bzImage, from Linux's Documentation/arch/x86/boot.rst
SETUP_SECTS_OFFSET = 0x1F1
RELOCATABLE_KERNEL_OFFSET = 0x234
PAYLOAD_RANGE_OFFSET = 0x248
SECTOR_BYTES = 512
# The payload ends with its decompressed size.
PAYLOAD_TRAILER_BYTES = 4
ELF_ENTRY_OFFSET = 24


@dataclass(frozen=True)
class PreloadedKernel:
    # The content of RAM at LOAD_ADDRESS.
    ram_image: Path
    boot_image: Path


def split_bzimage(content: bytes) -> tuple[bytearray, bytes]:
    """Return the setup code and the compressed kernel of the bzImage `content`."""
    setup_size = (content[SETUP_SECTS_OFFSET] + 1) * SECTOR_BYTES
    payload_offset, payload_size = struct.unpack_from("<II", content, PAYLOAD_RANGE_OFFSET)
    payload = content[setup_size + payload_offset :][: payload_size - PAYLOAD_TRAILER_BYTES]
    return bytearray(content[:setup_size]), payload


def build_kernel() -> PreloadedKernel:
    """Return the preloaded form of the kernel in the lab's root."""
    kernel_image = debian.get_kernel_image(debian.get_root())

    def write_images(output_directory: Path) -> None:
        setup_code, payload = split_bzimage(kernel_image.read_bytes())
        vmlinux = output_directory / "vmlinux"
        vmlinux.with_suffix(".zst").write_bytes(payload)
        run_command(debian.wrap_command("zstd", "-d", "--rm", vmlinux.with_suffix(".zst")))
        run_command(debian.wrap_command("objcopy", "-Obinary", vmlinux, output_directory / "ram"))
        (linked_entry,) = struct.unpack_from("<Q", vmlinux.read_bytes(), ELF_ENTRY_OFFSET)
        vmlinux.unlink()

        entry_flags = (
            f"-DKERNEL_ENTRY={linked_entry - LINK_ADDRESS + LOAD_ADDRESS}",
            "-nostdlib",
            "-Wl,--oformat=binary,--build-id=none,-Ttext=0x100000",
        )
        entry_code = programs.build_program("enter-kernel", ENTRY_SOURCE, flags=entry_flags)
        # The boot loader must leave the entry code at its link address.
        setup_code[RELOCATABLE_KERNEL_OFFSET] = 0
        (output_directory / "vmlinuz").write_bytes(setup_code + entry_code.read_bytes())

    cache_entry = ensure_cache_entry(
        "preloaded-kernel", [kernel_image, ENTRY_SOURCE, str(LOAD_ADDRESS)], write_images
    )
    return PreloadedKernel(cache_entry / "ram", cache_entry / "vmlinuz")
