"""A host kernel with EPTI built in its tree, and with lockdep, KASAN and fault injection."""

import os
import shutil
from functools import cache
from pathlib import Path

from ..cache import lock_path
from ..paths import BUILD_DIR, LAB_DIR
from ..process import run_step
from . import debian, modules, tree_sync
from .kernel_tree import configure_kernel, get_make_command, unpack_source

ENABLE_VARIABLE = "EPTI_DEBUG_KERNEL"
CONFIG_FRAGMENT = LAB_DIR / "debug-kernel.config"
# The directory of each module in the kernel tree, in load order.
MODULE_DIRECTORIES = {
    "irqbypass.ko": "virt/lib",
    "kvm.ko": "arch/x86/kvm",
    "kvm-intel.ko": "arch/x86/kvm",
}


def is_enabled() -> bool:
    return bool(os.environ.get(ENABLE_VARIABLE))


@cache
def build_kernel() -> Path:
    """Build the kernel, and return a directory with vmlinuz and the KVM modules."""
    kernel_tree = BUILD_DIR / f"debug-linux-{debian.get_kernel_release()}"
    output_directory = BUILD_DIR / "debug-kernel"
    with lock_path(kernel_tree):
        unpack_source(kernel_tree)
        tree_sync.sync_tree(kernel_tree, modules.patch_linux)
        configure_kernel(kernel_tree, CONFIG_FRAGMENT)
        run_step(
            "building the debug kernel",
            get_make_command(kernel_tree, "bzImage", "modules"),
            show_output=True,
        )
        output_directory.mkdir(exist_ok=True)
        shutil.copyfile(kernel_tree / "arch/x86/boot/bzImage", output_directory / "vmlinuz")
        for module_file_name, module_directory in MODULE_DIRECTORIES.items():
            shutil.copyfile(
                kernel_tree / module_directory / module_file_name,
                output_directory / module_file_name,
            )
    return output_directory
