"""Unpack, configure and build a full Linux source tree."""

import os
from pathlib import Path

from ..errors import LabError
from ..process import Command, run_command, run_step
from . import debian, extras

UNPACK_SCRIPT = """
rm -rf "$1" "$1.partial"
mkdir "$1.partial"
tar -xf /usr/src/linux-source-6.12.tar.xz -C "$1.partial" --strip-components=1 \
    --exclude='*/drivers/gpu/drm/amd/include' --exclude='*/arch/*/boot/dts'
mv "$1.partial" "$1"
"""


def get_make_command(source_tree: Path, *arguments: str) -> Command:
    """Return the command that runs make with `arguments` in `source_tree`."""
    tools_prefix = extras.extract_packages("bc", "bison", "flex", "libelf-dev") / "usr"
    return debian.wrap_command(
        *("env", "-u", "MAKEFLAGS", "-u", "MAKELEVEL"),
        f"PATH=/usr/sbin:/usr/bin:{tools_prefix}/bin",
        f"BISON_PKGDATADIR={tools_prefix}/share/bison",
        *("make", "-s", f"-j{os.cpu_count()}", f"--directory={source_tree}"),
        # The default jobserver FIFO is named after make's PID, which is equal in all sandboxes.
        "--jobserver-style=pipe",
        f"HOSTCFLAGS=-idirafter {tools_prefix}/include",
        f"HOSTLDFLAGS=-L{tools_prefix}/lib/x86_64-linux-gnu",
        # Instrument only KVM's modules: a fully instrumented kernel is too slow in the emulator.
        "KASAN_SANITIZE=$(if $(part-of-module),y,n)",
        # Without TCP/IP, which is slow to build, 6.12.y has dead code that does not link.
        "CFLAGS_request_sock.o=-D__reqsk_free=machine_halt",
        *arguments,
    )


def unpack_source(source_tree: Path) -> None:
    """Unpack Debian's Linux source to `source_tree`, unless `source_tree` exists."""
    if not source_tree.exists():
        run_step(
            "unpacking the Linux source",
            debian.wrap_command("sh", "-ec", UNPACK_SCRIPT, "-", source_tree),
        )


def configure_kernel(source_tree: Path, config_fragment: Path) -> None:
    """Configure `source_tree` with allnoconfig and `config_fragment`.

    Raise LabError if the resulting .config lacks a line of `config_fragment`.
    """
    run_command(
        get_make_command(source_tree, f"KCONFIG_ALLCONFIG={config_fragment}", "allnoconfig")
    )
    requested_lines = {
        line for line in config_fragment.read_text().splitlines() if line.startswith("CONFIG_")
    }
    if dropped_lines := requested_lines - set((source_tree / ".config").read_text().splitlines()):
        raise LabError(
            f"Kconfig dropped these lines of {config_fragment}: {' '.join(sorted(dropped_lines))}"
        )
