"""Build small initrds, which contain BusyBox, the agent, an init script and kernel modules."""

import lzma
import stat
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from ..cache import ensure_cache_entry
from ..errors import LabError
from ..process import run_command
from . import debian, programs

INITRD_DIRECTORIES = ("bin", "dev", "job", "mnt", "modules", "proc", "sys", "tmp")


def strip_module(module_path: Path) -> Path:
    """Return a copy of `module_path` without compression, BTF or signature.

    Decompression, BTF parsing and signature verification are slow in the emulator.
    """
    output_name = module_path.name.removesuffix(".xz")

    def write_stripped_module(output_directory: Path) -> None:
        content = module_path.read_bytes()
        (output_directory / output_name).write_bytes(
            lzma.decompress(content) if module_path.suffix == ".xz" else content
        )
        run_command(
            debian.wrap_command("objcopy", "--remove-section=.BTF", output_directory / output_name)
        )

    return (
        ensure_cache_entry("module", [output_name, module_path], write_stripped_module)
        / output_name
    )


def resolve_modules(modules_directory: Path, module_names: Iterable[str]) -> list[Path]:
    """Return the module files for `module_names` and their dependencies, in load order.

    `modules_directory` is the kernel's directory with modules.dep and modules.builtin.
    """
    required_files = {}
    for line in (modules_directory / "modules.dep").read_text().splitlines():
        relative_path, _, dependencies = line.partition(":")
        required_files[get_module_name(relative_path)] = [
            *reversed(dependencies.split()),
            relative_path,
        ]
    for relative_path in (modules_directory / "modules.builtin").read_text().split():
        required_files[get_module_name(relative_path)] = []
    try:
        relative_paths = dict.fromkeys(
            relative_path
            for module_name in module_names
            for relative_path in required_files[get_module_name(module_name)]
        )
    except KeyError as error:
        raise LabError(f"Linux {modules_directory.name} has no module {error}") from None
    return [strip_module(modules_directory / relative_path) for relative_path in relative_paths]


def get_module_name(module_path: str) -> str:
    """Return the kernel's name for the module at `module_path`, such as kvm_intel."""
    return Path(module_path).name.split(".")[0].replace("-", "_")


@cache
def list_busybox_applets() -> list[str]:
    return run_command(debian.wrap_command("busybox", "--list")).split()


def encode_cpio_entry(member_name: str, mode: int, content: bytes = b"") -> bytes:
    """Encode one member of a cpio archive in the "newc" format, owned by root."""
    encoded_name = member_name.encode() + b"\0"
    header_fields = (0, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(encoded_name), 0)
    header = b"070701" + b"".join(b"%08x" % field for field in header_fields) + encoded_name
    return b"".join(entry_part + bytes(-len(entry_part) % 4) for entry_part in (header, content))


def build_archive(
    init_script: Path, module_files: Iterable[Path], files: Mapping[str, Path]
) -> bytes:
    """Return an initrd with `init_script`, `module_files` and `files`.

    The keys of `files` are paths in the initrd. The file names in /modules sort in the order of
    `module_files`.
    """
    source_paths = {
        "init": init_script,
        "bin/agent": programs.build_agent(),
        "bin/busybox": debian.get_root() / "usr/bin/busybox",
        **{f"modules/{index:02}-{file.name}": file for index, file in enumerate(module_files)},
        **files,
    }
    cpio_entries = [encode_cpio_entry(name, stat.S_IFDIR | 0o755) for name in INITRD_DIRECTORIES]
    cpio_entries += [
        encode_cpio_entry(f"bin/{applet}", stat.S_IFLNK | 0o777, b"busybox")
        for applet in list_busybox_applets()
        if f"bin/{applet}" not in source_paths
    ]
    cpio_entries += [
        encode_cpio_entry(name, stat.S_IFREG | 0o755, file.read_bytes())
        for name, file in source_paths.items()
    ]
    return b"".join(cpio_entries) + encode_cpio_entry("TRAILER!!!", 0)
