"""Build the KVM modules with EPTI against the lab kernel's headers, using host/dkms."""

from functools import cache
from pathlib import Path

from ..cache import ensure_cache_entry, lock_path
from ..paths import BUILD_DIR, PROJECT_DIR
from ..process import Command, run_command, run_step
from . import debian
from .tree_sync import sync_tree

BUILD_TREE = BUILD_DIR / "linux"
OUTPUT_DIR = BUILD_DIR / "modules"
MODULE_NAMES = ("kvm", "kvm-intel", "kvm-amd")
DKMS_DIR = PROJECT_DIR / "host/dkms"


def get_linux_source() -> Path:
    """Return the unpatched x86, KVM and i915 source of the lab's kernel."""
    unpack_script, release = DKMS_DIR / "unpack-source", debian.get_kernel_release()
    return ensure_cache_entry(
        "linux",
        [unpack_script, release],
        lambda output_directory: run_step(
            "unpacking Linux", debian.wrap_command(unpack_script, release, output_directory)
        ),
    )


def patch_linux(output_directory: Path) -> None:
    """Write the patched sources to `output_directory`, at their paths in the Linux tree."""
    run_command(
        debian.wrap_command(
            DKMS_DIR / "build",
            "patch",
            get_linux_source(),
            output_directory,
            shared_paths=[output_directory],
        )
    )


def stage_sources(output_directory: Path) -> None:
    """Write the patched sources to `output_directory`, arranged for an out-of-tree build."""
    run_command(
        debian.wrap_command(
            DKMS_DIR / "build",
            "stage",
            get_linux_source(),
            output_directory,
            shared_paths=[output_directory],
        )
    )


def get_kbuild_command(*arguments: str) -> Command:
    """Return the command that runs kbuild with `arguments` on BUILD_TREE."""
    return debian.wrap_command(
        DKMS_DIR / "build", "kvm", debian.get_kernel_release(), BUILD_TREE, *arguments
    )


def publish_module(module_path: Path) -> None:
    """Copy `module_path` to OUTPUT_DIR without debug information, unless the copy is current."""
    output_path = OUTPUT_DIR / module_path.name
    if not output_path.exists() or output_path.stat().st_mtime < module_path.stat().st_mtime:
        OUTPUT_DIR.mkdir(exist_ok=True)
        partial_path = output_path.with_suffix(".partial")
        run_command(debian.wrap_command("objcopy", "--strip-debug", module_path, partial_path))
        partial_path.rename(output_path)


@cache
def build_modules() -> Path:
    """Build the modules and return their directory. BUILD_TREE has the unstripped copies."""
    with lock_path(BUILD_TREE):
        sync_tree(BUILD_TREE, stage_sources)
        run_step("building the modules", get_kbuild_command("-s", "modules"), show_output=True)
        for module_name in MODULE_NAMES:
            publish_module(BUILD_TREE / f"arch/x86/kvm/{module_name}.ko")
    return OUTPUT_DIR


def build_all_modules() -> Path:
    """Build the KVM modules and kvmgt.ko, and return their directory.

    The emulated host does not load kvmgt.ko.
    """
    build_modules()
    with lock_path(BUILD_TREE):
        arguments = ("kvmgt", debian.get_kernel_release(), BUILD_TREE, get_linux_source())
        run_step(
            "building kvmgt", debian.wrap_command(DKMS_DIR / "build", *arguments), show_output=True
        )
        publish_module(BUILD_TREE / "drivers/gpu/drm/i915/kvmgt.ko")
    return OUTPUT_DIR
