"""Copy the Python package src/epti to a host."""

import shlex
import shutil
import tempfile
from pathlib import Path

from .builders import debian
from .host import Host
from .paths import PROJECT_DIR
from .process import run_command

# Compiling the modules at their first import is about a hundred times slower in the emulator.
PACK_SCRIPT = "python3 -m compileall -q package && tar -cf epti.tar -C package ."


def install_epti_package(host: Host, package_directory: str) -> None:
    """Replace `package_directory` in `host` with the current src/epti and its bytecode."""
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        staging_directory = Path(temporary_directory)
        shutil.copytree(
            PROJECT_DIR / "src/epti",
            staging_directory / "package",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        run_command(debian.wrap_command("sh", "-c", PACK_SCRIPT, cwd=staging_directory))
        archive_name = host.put(staging_directory / "epti.tar")
    quoted_directory = shlex.quote(package_directory)
    host.run(
        f"rm -rf {quoted_directory} && mkdir {quoted_directory}"
        f" && tar -xf {archive_name} --no-same-owner -C {quoted_directory}"
    )
