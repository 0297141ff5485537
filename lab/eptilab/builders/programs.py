"""Build static programs, which run in the emulated host and in any guest."""

import shutil
from pathlib import Path

from ..cache import ensure_cache_entry
from ..paths import BUILD_DIR, LAB_DIR
from ..process import run_command
from . import debian

SOURCE_DIR = LAB_DIR / "guest"
WARNING_FLAGS = ("-Wall", "-Wextra", "-Wno-unused-parameter")
CFLAGS = ("-std=gnu23", "-O2", *WARNING_FLAGS, "-pthread", f"-I{SOURCE_DIR}")


def build_program(
    name: str, *sources: Path, flags: tuple[str, ...] = (), includes: tuple[Path, ...] = ()
) -> Path:
    """Compile the C or assembly `sources` with `flags` into the program `name`.

    The program is rebuilt if one of these files changes: `sources`, `includes`, the headers in
    lab/guest, and the headers in the directories of `sources`.
    """
    sources = tuple(source.resolve() for source in sources)
    source_directories = sorted({source.parent for source in sources})
    headers = sorted(
        header
        for include_directory in {SOURCE_DIR, *source_directories}
        for header in include_directory.glob("*.h")
    )

    def link_program(output_directory: Path) -> None:
        command = ["gcc", *CFLAGS, *flags, "-static", "-s", "-o", str(output_directory / name)]
        run_command(debian.wrap_command(*command, *sources, shared_paths=source_directories))

    cache_inputs: list[str | Path] = [name, *CFLAGS, *flags, *sources, *headers, *includes]
    return ensure_cache_entry("program", cache_inputs, link_program) / name


def publish_program(program_path: Path, directory_name: str) -> Path:
    """Copy `program_path` to build/`directory_name`, and return its path there."""
    output_directory = BUILD_DIR / directory_name
    output_directory.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(program_path, output_directory))


def build_agent() -> Path:
    return build_program("agent", SOURCE_DIR / "agent.c", flags=("-Werror",))


def build_probe() -> Path:
    return build_program("probe", *sorted((LAB_DIR / "probe").glob("*.c")), flags=("-Werror",))


def prepare_job_file(file_path: Path) -> Path:
    """Return the compiled program if `file_path` is a C source, or else `file_path` itself."""
    return build_program(file_path.stem, file_path) if file_path.suffix == ".c" else file_path
