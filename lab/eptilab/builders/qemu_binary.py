"""Build Debian's QEMU with qemu-patches/, in a separate Debian root."""

import re
import shutil
from functools import cache
from pathlib import Path

from ..cache import compute_digest, ensure_cache_entry, lock_path
from ..paths import BUILD_DIR, CACHE_DIR, PROJECT_DIR
from ..process import Command, run_command, run_step
from . import debian, qemu_headers, tree_sync

PROGRAM = "qemu-system-x86_64"
OUTPUT_PATH = BUILD_DIR / "qemu" / PROGRAM
PATCH_DIR = PROJECT_DIR / "qemu-patches"

# Debian's qemu-system-x86 depends on the library of each -dev package here.
PACKAGES = """
    dpkg-dev gcc make meson ninja-build pkgconf python3-venv python3-pip python3-setuptools
    python3-wheel libc6-dev libaio-dev libbpf-dev libcap-ng-dev libfdt-dev libglib2.0-dev
    libgnutls28-dev libjpeg-dev libnuma-dev libpixman-1-dev libpmem-dev libpng-dev libsasl2-dev
    libseccomp-dev libslirp-dev libudev-dev liburing-dev libusb-1.0-0-dev libusbredirparser-dev
    libzstd-dev zlib1g-dev
""".split()  # noqa: SIM905

FETCH_SOURCE_SCRIPT = """
apt-get source --download-only qemu; dpkg-source --no-check -x qemu_*.dsc qemu; rm qemu_*
"""

# The installation paths and hardening flags equal those of Debian's package. configure enables the
# other features according to the libraries installed in the build root.
CONFIGURE_SCRIPT = """
rm -rf "$1"
mkdir -p "$1/build"
cp -r /usr/src/qemu "$1/source"
cd "$1/build"
export DEB_CFLAGS_MAINT_STRIP=-g DEB_BUILD_MAINT_OPTIONS=reproducible=-all
flags() { dpkg-buildflags --get "$1"; }
version=$(dpkg-parsechangelog -l ../source/debian/changelog -S Version)
../source/configure --target-list=x86_64-softmmu --with-pkgversion="Debian $version+epti" \
    --prefix=/usr --sysconfdir=/etc --localstatedir=/var --libexecdir=/usr/lib/qemu \
    --libdir=/usr/lib/x86_64-linux-gnu --disable-relocatable \
    --firmwarepath=/usr/share/qemu:/usr/share/seabios:/usr/lib/ipxe/qemu \
    --extra-cflags="$(flags CFLAGS) $(flags CPPFLAGS)" --extra-ldflags="$(flags LDFLAGS)" \
    --enable-kvm --enable-tcg --enable-seccomp --enable-fdt=system \
    --disable-modules --disable-debug-info --disable-werror --disable-plugins --disable-selinux \
    --disable-docs --disable-tools --disable-guest-agent --disable-install-blobs \
    --disable-download --disable-containers --disable-dbus-display
touch ../configured
"""


@cache
def get_build_root() -> Path:
    """Return a root with the build's tools and libraries, and Debian's source in usr/src/qemu."""
    options = debian.get_build_root_options(PACKAGES, FETCH_SOURCE_SCRIPT)
    stock_version = run_command(debian.wrap_command("dpkg-query", "--show", "qemu-system-x86"))
    cache_inputs = [stock_version, *sorted(PACKAGES)]
    return debian.ensure_root("qemu-root", cache_inputs, "installing QEMU's build tools", options)


def get_source() -> Path:
    """Return QEMU's source tree, with Debian's patches and without EPTI's."""
    return get_build_root() / "usr/src/qemu"


def wrap_command(*command: str | Path) -> Command:
    """Return a command that runs `command` with the programs of QEMU's build root."""
    sandbox_prefix = debian.get_sandbox_prefix()
    for name in ("usr", "etc"):
        sandbox_prefix += ["--ro-bind", get_build_root() / name, f"/{name}"]
    for name in ("TMPDIR", "MAKEFLAGS"):
        sandbox_prefix += ["--unsetenv", name]
    return [*sandbox_prefix, "--chdir", "/", "--", *command]


def list_patches() -> list[Path]:
    return sorted(PATCH_DIR.glob("*.patch"))


def stage_patched_files(output_directory: Path) -> None:
    """Copy the files that EPTI's patches modify to `output_directory`, and patch the copies."""
    for patch in list_patches():
        for relative_path in re.findall(r"^--- a/(\S+)", patch.read_text(), re.MULTILINE):
            if not (output_directory / relative_path).exists():
                (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(get_source() / relative_path, output_directory / relative_path)
        run_command(
            ["patch", "-p1", "--batch", "--forward", "--no-backup-if-mismatch", "-i", patch],
            output_directory,
        )


def compile_qemu(output_directory: Path) -> None:
    """Write the stripped binary to `output_directory`.

    All builds share one build tree and are incremental.
    """
    build_tree = (
        CACHE_DIR / f"qemu-tree-{compute_digest([get_build_root().name, CONFIGURE_SCRIPT])}"
    )
    with lock_path(build_tree):
        if not (build_tree / "configured").exists():
            run_step(
                "configuring QEMU", wrap_command("sh", "-ec", CONFIGURE_SCRIPT, "-", build_tree)
            )
        tree_sync.sync_tree(build_tree / "source", stage_patched_files)
        # Restore the files that sync_tree deleted because no patch modifies them any more.
        run_command(
            wrap_command("cp", "-r", "--update=none", "/usr/src/qemu/.", build_tree / "source")
        )
        with qemu_headers.precompile_headers(build_tree / "build", wrap_command) as prefix:
            run_step("building QEMU", wrap_command(*prefix, "ninja", PROGRAM))
        run_command(
            wrap_command("strip", "-o", output_directory / PROGRAM, build_tree / "build" / PROGRAM)
        )


@cache
def build_qemu() -> Path:
    """Build QEMU, copy the binary to OUTPUT_PATH, and return that path."""
    cache_inputs: list[str | Path] = [get_build_root().name, CONFIGURE_SCRIPT, *list_patches()]
    binary_path = ensure_cache_entry("qemu", cache_inputs, compile_qemu) / PROGRAM
    with lock_path(OUTPUT_PATH):
        if not OUTPUT_PATH.exists() or compute_digest([OUTPUT_PATH]) != compute_digest(
            [binary_path]
        ):
            Path(shutil.copy(binary_path, OUTPUT_PATH.with_suffix(".partial"))).rename(OUTPUT_PATH)
    return OUTPUT_PATH
