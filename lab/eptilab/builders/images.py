"""The emulated host's boot media: a CD with its kernel, and a disk with the Debian root."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import bochs
from ..cache import ensure_cache_entry
from ..paths import LAB_DIR
from ..process import run_command, run_step
from . import debian, debug_kernel, initrd, preloaded_kernel, programs

DISK_MODULES = ("ata_piix", "sd_mod", "crc32c_generic")
# The kernel modules that each script in lab/init requires.
BOOT_MODULES = {
    "host": (*DISK_MODULES, "erofs", "overlay"),
    "systemd-host": (*DISK_MODULES, "ext4"),
}

# Skip the self-test of the jitter entropy source, and the substitution of enum values in the
# formats of built-in trace events. They take a quarter of the time from the kernel's entry to init.
SKIPPED_INITCALLS_ARGUMENT = "initcall_blacklist=jent_mod_init,trace_eval_init"

KERNEL_ARGUMENTS = (
    "console=ttyS0,115200",
    "quiet",
    # A panic causes a triple fault, on which Bochs exits.
    "panic=-1",
    "reboot=triple",
    # CPUID reports the real CPU's frequency, which would make timers expire too early.
    f"tsc_early_khz={bochs.INSTRUCTIONS_PER_SECOND // 1000}",
    # The remaining arguments only reduce the boot time.
    "cryptomgr.notests",
    "no_timer_check",
    "tsc=reliable",
    "init_on_alloc=0",
    SKIPPED_INITCALLS_ARGUMENT,
)

# Bochs derives a disk's geometry from its size: 16 heads of 63 sectors.
CYLINDER_SIZE_BYTES = 16 * 63 * 512


def resolve_debian_modules(module_names: Iterable[str]) -> list[Path]:
    """Return the module files for `module_names` and their dependencies, for the host's kernel."""
    modules_directory = debian.get_root() / "usr/lib/modules" / debian.get_kernel_release()
    return initrd.resolve_modules(modules_directory, module_names)


def pad_to_cylinder(disk_path: Path, size_bytes: int) -> None:
    """Resize the file `disk_path` to `size_bytes`, rounded up to a whole number of cylinders."""
    os.truncate(disk_path, size_bytes + -size_bytes % CYLINDER_SIZE_BYTES)


def build_root_disk() -> Path:
    """Return a read-only disk image of the lab's root."""

    def pack_disk(output_directory: Path) -> None:
        disk_path = output_directory / "root.erofs"
        command = ["mkfs.erofs", "--all-root", "--exclude-path=usr/src", str(disk_path)]
        run_step("packing the host's disk", debian.wrap_command(*command, debian.get_root()))
        pad_to_cylinder(disk_path, disk_path.stat().st_size)

    return ensure_cache_entry("disk", [debian.get_root().name], pack_disk) / "root.erofs"


def build_boot_cd(kernel_arguments: str, init_name: str = "host") -> Path:
    """Return a CD image that boots the host's kernel, with lab/init/`init_name` as init.

    Unless the debug kernel is enabled, the machine needs the RAM image of `preloaded_kernel`.
    """
    init_script, boot_modules = LAB_DIR / "init" / init_name, BOOT_MODULES[init_name]
    command_line = " ".join((*KERNEL_ARGUMENTS, kernel_arguments))
    if debug_kernel.is_enabled():
        kernel_image, driver_modules = debug_kernel.build_kernel() / "vmlinuz", []
    else:
        kernel_image = preloaded_kernel.build_kernel().boot_image
        driver_modules = resolve_debian_modules(boot_modules)
    root_directory = debian.get_root()

    def write_iso(output_directory: Path) -> None:
        staging_directory = output_directory / "files"
        staging_directory.mkdir()
        shutil.copy(root_directory / "usr/lib/ISOLINUX/isolinux.bin", staging_directory)
        shutil.copy(root_directory / "usr/lib/syslinux/modules/bios/ldlinux.c32", staging_directory)
        shutil.copy(kernel_image, staging_directory / "vmlinuz")
        (staging_directory / "initrd").write_bytes(
            initrd.build_archive(init_script, driver_modules, {})
        )
        boot_entry = f"default vmlinuz initrd=initrd {command_line}\n"
        (staging_directory / "isolinux.cfg").write_text(boot_entry)
        command = ["xorrisofs", "-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4"]
        command += ["-boot-info-table", "-o", str(output_directory / "boot.iso")]
        run_command(debian.wrap_command(*command, staging_directory))
        shutil.rmtree(staging_directory)

    cache_inputs: list[str | Path] = [
        root_directory.name,
        command_line,
        init_script,
        programs.build_agent(),
        kernel_image,
        *boot_modules,
    ]
    return ensure_cache_entry("cd", cache_inputs, write_iso) / "boot.iso"
