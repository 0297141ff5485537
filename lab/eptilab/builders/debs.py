"""Build the packages of debian/, in a Debian root that can build Debian's QEMU."""

import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from ..cache import compute_digest, lock_path
from ..paths import BUILD_DIR, CACHE_DIR, PROJECT_DIR
from ..process import run_step
from . import debian, modules

OUTPUT_DIR = BUILD_DIR / "debs"
SOURCE_PATHS = (
    "Kconfig.epti",
    "README.md",
    "CHANGELOG.md",
    "pyproject.toml",
    "bench/calibrate",
    "debian",
    "docs",
    "guest-tools",
    "host",
    "kvm",
    "monitoring",
    "qemu-patches",
    "src",
)

FETCH_QEMU_SCRIPT = """
apt-get --yes --no-install-recommends --arch-only -Pnocheck build-dep qemu
apt-get source --download-only qemu; dpkg-source --no-check -x qemu_*.dsc qemu; rm qemu_*
"""


def read_build_dependencies() -> list[str]:
    """Return the package names in the Build-Depends field of debian/control."""
    depends_field = (PROJECT_DIR / "debian/control").read_text().split("Build-Depends:\n")[1]
    return re.findall(
        r"^ ([\w-]+)", re.split(r"^\S", depends_field, flags=re.MULTILINE)[0], re.MULTILINE
    )


@cache
def get_build_root() -> Path:
    """Return the Debian root in which the packages are built.

    The root is rebuilt for each QEMU version in Debian's archive, because EPTI's QEMU package
    depends on an exact version of Debian's.
    """
    packages = ["build-essential", *read_build_dependencies()]
    options = debian.get_build_root_options(packages, FETCH_QEMU_SCRIPT)
    return debian.ensure_root(
        "debs-root",
        [debian.query_archive_version("qemu-system-x86"), *packages],
        "installing the packaging tools",
        [*options, "--dpkgopt=force-unsafe-io"],
    )


def get_qemu_tree() -> Path:
    """Return the directory in which package builds keep QEMU's object files."""
    return CACHE_DIR / f"debs-qemu-{compute_digest([get_build_root().name])}"


def copy_sources(output_directory: Path) -> None:
    ignore_generated_files = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for source_path in SOURCE_PATHS:
        if (PROJECT_DIR / source_path).is_dir():
            shutil.copytree(
                PROJECT_DIR / source_path,
                output_directory / source_path,
                ignore=ignore_generated_files,
            )
        else:
            shutil.copy(PROJECT_DIR / source_path, output_directory)


@cache
def build_packages() -> Path:
    """Build the packages, and return their directory."""
    build_root, qemu_tree = get_build_root(), get_qemu_tree()
    with lock_path(qemu_tree), tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        work_directory = Path(temporary_directory)
        (work_directory / "epti").mkdir()
        copy_sources(work_directory / "epti")
        environment = ("env", "-u", "MAKEFLAGS", f"HOME={work_directory}", f"QEMU_TREE={qemu_tree}")
        linux_source = f"LINUX_SOURCE={modules.get_linux_source()}"
        command = (*environment, linux_source, "dpkg-buildpackage", "--build=binary", "--no-sign")
        run_step(
            "building the packages",
            debian.wrap_command(*command, cwd=work_directory / "epti", root_directory=build_root),
        )
        shutil.rmtree(OUTPUT_DIR, ignore_errors=True)
        OUTPUT_DIR.mkdir(parents=True)
        for package in work_directory.glob("*.deb"):
            shutil.copy(package, OUTPUT_DIR)
    return OUTPUT_DIR
