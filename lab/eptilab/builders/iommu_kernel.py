"""A host kernel with iommufd, no-IOMMU mode, a sample mdev and core scheduling.

Debian's kernel has none of these features.
"""

import shutil
from functools import cache
from pathlib import Path

from ..cache import ensure_cache_entry, lock_path
from ..paths import BUILD_DIR, LAB_DIR
from ..process import run_step
from . import debian, kernel_tree

CONFIG_FRAGMENT = LAB_DIR / "iommu-kernel.config"


def compile_kernel(output_directory: Path) -> None:
    source_tree = BUILD_DIR / f"iommu-linux-{debian.get_kernel_release()}"
    with lock_path(source_tree):
        kernel_tree.unpack_source(source_tree)
        kernel_tree.configure_kernel(source_tree, CONFIG_FRAGMENT)
        # This kernel has TCP/IP, so disable get_make_command's workaround for request_sock.o.
        command = kernel_tree.get_make_command(source_tree, "CFLAGS_request_sock.o=", "bzImage")
        run_step("building the kernel with iommufd", command)
        shutil.copyfile(source_tree / "arch/x86/boot/bzImage", output_directory / "vmlinuz")


@cache
def build_kernel() -> Path:
    """Build the kernel and return its image."""
    cache_inputs: list[str | Path] = [debian.get_kernel_release(), CONFIG_FRAGMENT]
    return ensure_cache_entry("iommu-kernel", cache_inputs, compile_kernel) / "vmlinuz"
