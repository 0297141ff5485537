"""The Debian 13 root that contains the lab's tools and is the emulated host's file system."""

import os
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..cache import ensure_cache_entry
from ..paths import CACHE_DIR, LAB_DIR, PROJECT_DIR
from ..process import Command, run_command, run_step

SUITE = "trixie"
# glibc reads this directory before it requests transparent huge pages for Bochs.
HUGE_PAGE_SETTINGS_DIR = "/sys/kernel/mm/transparent_hugepage"

# An mmdebstrap hook that runs {commands} in the root's /usr/src, with source packages enabled.
SOURCE_HOOK_TEMPLATE = """
sed -n 's/^deb /deb-src /p' "$1/etc/apt/sources.list" > "$1/etc/apt/sources.list.d/source.list"
chroot "$1" sh -ec 'apt-get update; cd /usr/src; {commands}'
"""

# tar runs as the calling user, so using or deleting the extracted files requires no privilege.
# Without --ignore-zeros, tar exits at the end-of-archive marker, and the writer gets EPIPE on the
# padding that follows it.
UNPACK_SCRIPT = (
    "output_directory=$1; shift;"
    ' "$@" | tar -x --ignore-zeros -C "$output_directory" --exclude=./dev/* --no-same-owner'
)


def extract_output(title: str, command: Command, output_directory: Path) -> None:
    """Run `command` as the step `title`, and extract its tar output to `output_directory`."""
    run_step(
        title, ["bash", "-o", "pipefail", "-c", UNPACK_SCRIPT, "-", output_directory, *command]
    )


def bootstrap_root(title: str, suite: str, options: list[str], output_directory: Path) -> None:
    """Bootstrap the Debian release `suite` in `output_directory`, with mmdebstrap's `options`."""
    sudo_prefix = ["sudo", "--preserve-env=http_proxy,https_proxy"] if os.geteuid() else []
    # INITRD=No: the lab builds its own initrd. setsid: on failure, mmdebstrap sends SIGHUP to its
    # process group, which would terminate make before the error is printed.
    command_prefix = [*sudo_prefix, "setsid", "--wait", "env", "INITRD=No"]
    mmdebstrap_command = [*command_prefix, "mmdebstrap", "--mode=root", "--format=tar"]
    extract_output(title, [*mmdebstrap_command, *options, suite], output_directory)


def ensure_root(name: str, inputs: Iterable[str], title: str, options: list[str]) -> Path:
    """Return the cache entry `name` for `inputs`: a root of SUITE, installed with `options`."""
    return ensure_cache_entry(
        name,
        [SUITE, *inputs],
        lambda output_directory: bootstrap_root(title, SUITE, options, output_directory),
    )


def get_build_root_options(packages: Iterable[str], source_commands: str) -> list[str]:
    """Return mmdebstrap options that install `packages` and run `source_commands` in /usr/src."""
    return [
        "--variant=apt",
        f"--include={','.join(packages)}",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        f"--customize-hook={SOURCE_HOOK_TEMPLATE.format(commands=source_commands)}",
    ]


@cache
def get_root() -> Path:
    """Return the lab's root, with the packages of lab/packages.txt and Bochs's source."""
    lines = (LAB_DIR / "packages.txt").read_text().splitlines()
    packages = sorted(line for line in lines if line and not line.startswith("#"))
    options = get_build_root_options(packages, "apt-get source --download-only bochs")
    return ensure_root("root", packages, "installing Debian 13", options)


def get_kernel_image(root: Path) -> Path:
    """Return the only kernel image in `root`/boot."""
    (image,) = (root / "boot").glob("vmlinuz-*")
    return image


def get_kernel_release(root: Path | None = None) -> str:
    """Return the `uname -r` of the kernel in `root`, or in the lab's root if `root` is None."""
    return get_kernel_image(root or get_root()).name.removeprefix("vmlinuz-")


def get_sandbox_prefix(
    shared_paths: Iterable[Path] = (), root_directory: Path | None = None
) -> list[str | Path]:
    """Return the bubblewrap command that enters `root_directory`.

    If `root_directory` is None, the lab's root is used. The project, the cache, /tmp and
    `shared_paths` are mounted at their own paths.
    """
    command: list[str | Path] = ["bwrap", "--die-with-parent", "--unshare-pid"]
    for directory_name in ("usr", "etc", "var", "boot"):
        command += [
            "--ro-bind",
            (root_directory or get_root()) / directory_name,
            f"/{directory_name}",
        ]
    for directory_name in ("bin", "sbin", "lib", "lib32", "lib64"):
        command += ["--symlink", f"usr/{directory_name}", f"/{directory_name}"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    command += ["--ro-bind-try", HUGE_PAGE_SETTINGS_DIR, HUGE_PAGE_SETTINGS_DIR]
    for shared_path in (Path("/tmp"), PROJECT_DIR, CACHE_DIR, *shared_paths):
        command += ["--dev-bind", shared_path, shared_path]
    return [*command, "--setenv", "PATH", "/usr/sbin:/usr/bin", "--setenv", "LC_ALL", "C.UTF-8"]


def wrap_command(
    *command: str | Path,
    shared_paths: Iterable[Path] = (),
    cwd: Path | None = None,
    root_directory: Path | None = None,
) -> Command:
    """Return a command that runs `command` in `cwd`, in the sandbox of `get_sandbox_prefix`."""
    options: Command = ("--unsetenv", "TMPDIR", "--chdir", cwd or PROJECT_DIR)
    return [*get_sandbox_prefix(shared_paths, root_directory), *options, "--", *command]


@cache
def query_archive_version(package: str) -> str:
    """Return the version of `package` in Debian's archive. The installed version may be older."""
    with tempfile.TemporaryDirectory(dir="/tmp") as lists_directory:
        options = [f"-oDir::State::Lists={lists_directory}", f"-oDir::Cache={lists_directory}"]
        update_options = [*options, "-oAPT::Sandbox::User=root", "--error-on=any"]
        run_command(wrap_command("apt-get", *update_options, "update"))
        policy_output = run_command(wrap_command("apt-cache", *options, "policy", package))
    return policy_output.split("Candidate:")[1].split()[0]
