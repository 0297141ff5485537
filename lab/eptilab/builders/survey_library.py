"""Build libepti-survey.so from kvm/survey and the extension's parsers."""

import shutil
from functools import cache
from pathlib import Path

from ..cache import ensure_cache_entry
from ..paths import BUILD_DIR, PROJECT_DIR
from ..process import run_command
from . import debian, modules

SOURCE_DIR = PROJECT_DIR / "kvm/survey"
LIBRARY_NAME = "libepti-survey.so"


@cache
def build_library() -> Path:
    """Build the library and return its path in the cache."""
    linux_source = modules.get_linux_source()

    def run_make(output_directory: Path) -> None:
        variables = (f"O={output_directory}", f"LINUX_SOURCE={linux_source}", "CFLAGS=-O2 -Werror")
        run_command(
            debian.wrap_command("env", "-u", "MAKEFLAGS", "make", "-C", SOURCE_DIR, *variables)
        )

    sources = sorted([*SOURCE_DIR.iterdir(), *(PROJECT_DIR / "kvm/eptI").iterdir()])
    return ensure_cache_entry("survey", [linux_source.name, *sources], run_make) / LIBRARY_NAME


def publish_library() -> Path:
    """Copy the library to build/survey and return its path there."""
    output_directory = BUILD_DIR / "survey"
    output_directory.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(build_library(), output_directory))
