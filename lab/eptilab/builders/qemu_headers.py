"""Precompile qemu/osdep.h, which every C file of QEMU includes first.

That saves about a third of the time of a full build, and does not change the objects.
"""

import json
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..process import Command, run_command

# The minimum number of files with equal compiler flags for which a header is precompiled.
MIN_FILE_COUNT = 50
# Without -fpch-deps, ninja would not rebuild an object after a change of a precompiled header.
COMPILER_WRAPPER = '#!/bin/sh\nexec /usr/bin/cc -fpch-deps "$@"\n'


def list_common_commands(build_directory: Path) -> list[list[str]]:
    """Return the compiler commands, without file arguments, that MIN_FILE_COUNT files share."""
    entries = json.loads((build_directory / "compile_commands.json").read_text())
    file_counts = Counter(
        entry["command"].partition(" -MD ")[0]
        for entry in entries
        if entry["output"].startswith("lib")
    )
    return [
        shlex.split(command) for command, count in file_counts.items() if count >= MIN_FILE_COUNT
    ]


@contextmanager
def precompile_headers(
    build_directory: Path, wrap_command: Callable[..., Command]
) -> Iterator[Command]:
    """Yield the prefix with which a ninja command in `build_directory` uses precompiled headers.

    `wrap_command` runs a command in QEMU's build root. The sources must not change in the context.
    """
    # GCC searches `build_directory` before the source, and selects the variant for its flags.
    header_directory = build_directory / "qemu"
    variant_directory = header_directory / "osdep.h.gch"
    variant_directory.mkdir(parents=True, exist_ok=True)
    try:
        (header_directory / "cc").write_text(COMPILER_WRAPPER)
        (header_directory / "cc").chmod(0o755)
        prefix = (
            "env",
            f"--chdir={build_directory}",
            f"PATH={header_directory}:/usr/sbin:/usr/bin",
        )
        run_command(wrap_command(*prefix, "ninja", "config-poison.h"))
        for index, command in enumerate(list_common_commands(build_directory)):
            file_arguments = (
                "../source/include/qemu/osdep.h",
                "-o",
                variant_directory / str(index),
            )
            dependency_options = ("-MD", "-MF", "/dev/null")
            run_command(
                wrap_command(*prefix, *command, *dependency_options, "-xc-header", *file_arguments)
            )
        yield prefix
    finally:
        shutil.rmtree(header_directory)
